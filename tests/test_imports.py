"""Packages import only lower layers, and numpy is the core's only third-party import."""

import ast
import collections
import graphlib
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from bprop import modules

ROOT = Path(__file__).parents[1]
UNLISTED_STDLIB_MODULES = {"__mp_main__", "_missing_stdlib_info"}
DIRECT_DEPENDENCIES = {
    "_common": [],
    "modules": ["_common"],
    "engine": ["_common"],
    "datasets": ["_common"],
    "jit": ["modules", "engine"],
    "machines": ["jit"],
    "gradcheck": ["modules"],
    "trainers": ["machines", "engine"],
    "reports": ["machines"],
    "estimators": ["trainers"],
    "homeworks": ["trainers", "gradcheck", "datasets", "reports"],
    "cli": ["homeworks", "estimators"],
}


def get_allowed_packages(package):
    return {package}.union(*map(get_allowed_packages, DIRECT_DEPENDENCIES[package]))


def get_module_name(path):
    parts = ["bprop", *path.relative_to(ROOT).with_suffix("").parts]
    return ".".join(parts).removesuffix(".__init__")


MODULE_PATHS = {
    get_module_name(path): path
    for package in DIRECT_DEPENDENCIES
    for path in (ROOT / package).rglob("*.py")
}


def find_imported_modules(path):
    """Yield the bprop modules that the file at `path` imports, at any nesting level."""
    parts = ["bprop", *path.relative_to(ROOT).parts]
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in MODULE_PATHS)
        elif isinstance(node, ast.ImportFrom):
            start = parts[: -node.level] if node.level else []
            base = ".".join([*start, node.module] if node.module else start)
            for alias in node.names:
                yield from [
                    name for name in (f"{base}.{alias.name}", base) if name in MODULE_PATHS
                ][:1]


def find_imported_packages(path):
    return {name.split(".")[1] for name in find_imported_modules(path)}


def test_the_tests_import_the_checkout_and_not_an_installed_copy():
    assert (ROOT / "modules" / "__init__.py").samefile(modules.__file__), "run: pip install -e ."


def test_every_top_level_package_is_installed_type_checked_and_layered():
    tools = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]
    packages = {path.parent.name for path in ROOT.glob("*/__init__.py")}
    installed = set(tools["hatch"]["build"]["targets"]["wheel"]["only-include"])
    assert {name for name in installed if (ROOT / name).is_dir()} == packages
    assert {path.parent.name for path in ROOT.glob("*/py.typed")} == packages
    assert set(tools["pyright"]["include"]) == set(DIRECT_DEPENDENCIES) == packages
    assert {"modules", "machines"} <= set(find_imported_packages(ROOT / "trainers" / "trainer.py"))


@pytest.mark.parametrize("package", DIRECT_DEPENDENCIES)
def test_package_imports_only_lower_layers(package):
    files = (ROOT / package).rglob("*.py")
    assert not {
        (file.name, name)
        for file in files
        for name in set(find_imported_packages(file)) - get_allowed_packages(package)
    }


def test_import_graph_is_acyclic():
    graph = {name: set(find_imported_modules(path)) for name, path in MODULE_PATHS.items()}
    assert "bprop.trainers.epochs" in graph["bprop.trainers.trainer"]
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError with the cycle


def test_public_class_names_are_unique():
    names = collections.Counter(
        node.name
        for path in MODULE_PATHS.values()
        if path.name != "lush_solution.py"  # the exercise's solution reuses the built-in names
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize("package", ["modules", "machines", "trainers", "gradcheck"])
def test_core_packages_import_only_numpy(package):
    code = f"""
import sys, numpy, numpy.random
before = set(sys.modules)
import bprop.{package}
print(*{{name.partition(".")[0] for name in set(sys.modules) - before}})
"""
    process = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    loaded = (
        set(process.stdout.split()) - sys.stdlib_module_names - {"numpy", *UNLISTED_STDLIB_MODULES}
    )
    assert loaded == {"bprop"}
