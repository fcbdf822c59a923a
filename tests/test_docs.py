"""Tests of the README and the manual: examples, printed output, links, file paths and structure."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
MANUAL_PAGES = sorted((ROOT / "docs").glob("*.md"))
PAGES = [README, ROOT / "CONTRIBUTING.md", *MANUAL_PAGES]
NAVIGATION = {
    title: file_names if isinstance(file_names, list) else [file_names]
    for section in tomllib.loads((ROOT / "zensical.toml").read_text("utf-8"))["project"]["nav"]
    for title, file_names in section.items()
}
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
SOURCE_DIRECTORIES = [*PYPROJECT["tool"]["pyright"]["include"], "benchmarks", "examples", "tests"]


def find_examples(page):
    """Return each Python block with the text block that directly follows it, or with ""."""
    pattern = r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?"
    return re.findall(pattern, page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def remove_uncertainties(text):
    """Remove the checker's error estimates, which depend on the platform's rounding."""
    return re.sub(r"± \S+", "±", text)


@pytest.mark.parametrize("page", list(filter(find_examples, PAGES)), ids=lambda page: page.name)
def test_examples_run_and_print_the_documented_output(page, tmp_path):
    examples = find_examples(page)
    script = tmp_path / "page.py"
    script.write_text("\n".join(code for code, _ in examples), "utf-8")
    result = subprocess.run(
        [sys.executable, "-X", "utf8", script], cwd=tmp_path, capture_output=True, encoding="utf-8"
    )
    assert result.returncode == 0, result.stderr
    for _, expected_output in examples:
        assert remove_uncertainties(expected_output) in remove_uncertainties(result.stdout)


def test_link_targets_exist():
    broken_links = [
        (page.name, target)
        for page in [*PAGES, ROOT / "CHANGELOG.md"]
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
        if not (page.parent / target).exists()
    ]
    assert broken_links == []


def test_source_paths_exist():
    pattern = rf"`(?:python )?((?:{'|'.join(SOURCE_DIRECTORIES)})/[\w./]*)"
    paths = {path for page in PAGES for path in re.findall(pattern, page.read_text("utf-8"))}
    assert "jit/jit.py" in paths
    assert sorted(path for path in paths if not (ROOT / path).exists()) == []


def test_navigation_lists_every_page_once():
    listed_names = [name for file_names in NAVIGATION.values() for name in file_names]
    assert sorted(listed_names) == sorted(page.name for page in MANUAL_PAGES)


def test_readme_links_to_every_page_except_the_package_references():
    readme = README.read_text("utf-8")
    names = [page.name for page in MANUAL_PAGES if not page.name.startswith("reference-")]
    assert [name for name in names if f"(docs/{name})" not in readme] == []


@pytest.mark.parametrize("file_name", NAVIGATION["Guides"])
def test_guide_ends_with_a_table_of_edge_cases(file_name):
    last_section = (ROOT / "docs" / file_name).read_text("utf-8").rpartition("\n## ")[2]
    assert last_section.startswith("Edge cases\n") and last_section.endswith(" |\n")
