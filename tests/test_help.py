"""Tests of the docstrings, the reference page, the tutorial and the version."""

import doctest
import importlib
import json
import tomllib
from pathlib import Path

import pytest
from public_names import DOCS_DIRECTORY, GUIDES, get_public_objects, render_reference_pages

from bprop.cli.main import main

ROOT = Path(__file__).parents[1]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
MODULES_WITH_DOCTESTS = [
    ".".join(["bprop", *path.relative_to(ROOT).with_suffix("").parts]).removesuffix(".__init__")
    for package in PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["only-include"]
    for path in sorted((ROOT / package).rglob("*.py"))
    if ">>> " in path.read_text("utf-8")
]
MAIN_NAMES = {
    "bprop.modules": "State Param Buffer Module Linear Sequential",
    "bprop.machines": "Classifier Regressor Standardise",
    "bprop.trainers": "Trainer holdout sweep",
    "bprop.reports": "Page curve_plot trace",
    "bprop.homeworks.exercise": "grade",
}


@pytest.mark.parametrize("package", GUIDES)
def test_every_public_name_has_a_docstring(package):
    names = get_public_objects(package)
    # A dataclass without a docstring gets its signature as __doc__.
    undocumented = [
        name
        for name, value in names.items()
        if not value.__doc__ or value.__doc__.startswith(f"{name}(")
    ]
    assert names and not undocumented


@pytest.mark.parametrize("package", MAIN_NAMES)
def test_primary_public_apis_have_a_doctest(package):
    names = get_public_objects(package)
    assert [name for name in MAIN_NAMES[package].split() if ">>> " not in names[name].__doc__] == []


@pytest.mark.parametrize("name", MODULES_WITH_DOCTESTS)
def test_doctests_pass(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module(name)
    results = doctest.testmod(module, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert results.attempted and not results.failed


def test_reference_pages_list_every_public_name():
    actual = {path.name: path.read_text("utf-8") for path in DOCS_DIRECTORY.glob("reference*.md")}
    assert actual == render_reference_pages(), "run: python tests/support/public_names.py"


def test_tutorial_notebook_runs_and_is_never_overwritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["tutorial"]) == 0
    cells = json.loads((tmp_path / "tutorial.ipynb").read_bytes())["cells"]
    assert cells[0]["cell_type"] == "markdown"
    assert not [cell for cell in cells if "```" in cell["source"]]
    namespace = {"__name__": "__main__"}
    for cell in cells:
        if cell["cell_type"] == "code":
            exec(cell["source"], namespace)
    assert namespace["accuracy"] > 0.85

    (tmp_path / "tutorial.ipynb").write_text("my work")
    assert main(["tutorial"]) == 1
    assert (tmp_path / "tutorial.ipynb").read_text() == "my work"


def test_version_option_prints_the_project_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"bprop {PYPROJECT['project']['version']}\n"
