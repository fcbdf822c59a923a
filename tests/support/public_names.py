"""The public names, and their reference page. To write it: python tests/support/public_names.py"""

import importlib
import inspect
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "reference.md"
MANUALS = {
    "bprop.modules": "modules.md",
    "bprop.gradcheck": "checker.md",
    "bprop.gradcheck.strategies": "checker.md",
    "bprop.machines": "training.md",
    "bprop.trainers": "training.md",
    "bprop.estimators": "estimators.md",
    "bprop.datasets": "data.md",
    "bprop.reports": "homeworks.md",
    "bprop.homeworks.exercise": "exercise.md",
}
INTRODUCTION = """\
# Reference

Every public name, with its arguments and the start of its docstring. `help(NAME)` gives the rest:
shapes, methods and examples. `bprop --help` lists the commands.

<!-- Written by `python tests/support/public_names.py`; edit the docstrings, and run that again. -->
"""


def public_names(package):
    module = importlib.import_module(package)
    own = [
        name
        for name, value in vars(module).items()
        if getattr(value, "__module__", "") == package and not name.startswith("_")
    ]
    names = sorted(getattr(module, "__all__", own), key=str.lower)
    return {name: getattr(module, name) for name in names}


def call(name, value):
    """The name with its arguments, without their types."""
    is_class = isinstance(value, type)
    if not callable(value) or (is_class and not inspect.isfunction(value.__init__)):
        return name
    if is_class and value.__init__.__module__ == "enum":
        return name
    parameters = list(inspect.signature(value.__init__ if is_class else value).parameters.values())
    bare = [
        p.replace(
            annotation=p.empty, default=p.empty if p.default is p.empty else Default(p.default)
        )
        for p in parameters[1 if is_class else 0 :]
    ]
    return f"{name}{inspect.Signature(bare)}"


class Default:
    def __init__(self, value):
        self.value = value

    def __repr__(self):
        text = getattr(self.value, "__name__", None) or repr(self.value)
        return "..." if text.startswith("<") else text


def page():
    parts = [INTRODUCTION]
    for package, manual in MANUALS.items():
        rows = [
            f"## `{package}`",
            "",
            f"See [{manual}]({manual}).",
            "",
            "| name | |",
            "| --- | --- |",
        ]
        for name, value in public_names(package).items():
            summary = " ".join((inspect.getdoc(value) or "").split("\n\n")[0].split())
            cells = (cell.replace("|", "\\|") for cell in (f"`{call(name, value)}`", summary))
            rows.append(f"| {' | '.join(cells)} |".replace("](", "] ("))
        parts.append("\n".join(rows) + "\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
