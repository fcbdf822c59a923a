import json
import re

import pytest

from bprop.cli.main import main
from bprop.homeworks.exercise import blank_file, grade, load_checked

TANH = "out.x = np.tanh(inp.x + self.bias.x)"
UNRELATED_CELLS = [
    "%matplotlib inline\n!pip install bprop\nfiles = !ls\nnp.tanh?",
    "%%bash\nrm modules.py",
    "from google.colab import drive\ndrive.mount('/content')",
    "net = NN2Layer(2, 3, 1)\nwhile True:\n    x = net([1, 2])",
    "assert False",
    "this is not Python",
]


def convert_to_notebook(script, before=(), after=(), name="work.ipynb"):
    """Replace `script` with a notebook that has one cell for the imports and one per class."""
    code = [*before, *re.split(r"\n\n\n", script.read_text("utf-8")), *after]
    cells = [{"cell_type": "code", "source": cell.splitlines(True)} for cell in code]
    cells.insert(0, {"cell_type": "markdown", "source": "# class Tanh: ..."})
    path = script.with_name(name)
    path.write_text(json.dumps({"cells": cells, "nbformat": 4}), "utf-8")
    script.unlink()
    return path


def test_correct_notebook_receives_the_maximum_score_despite_unrelated_cells(submit):
    path = convert_to_notebook(submit(), before=UNRELATED_CELLS[:3], after=UNRELATED_CELLS[3:])
    assert grade(path).is_full
    assert main(["grade", str(path.parent)]) == 0
    assert load_checked(path).NN2Layer(2, 3, 1)([1, 2]).shape == (1, 1)


def test_dependencies_are_run_and_the_last_definition_is_used(submit):
    helpers = [
        "%%time\nTABLE = []\nTABLE.append(np.tanh)",
        "def activate(z):\n    return TABLE[0](z)",
    ]
    script = submit({TANH: "out.x = activate(inp.x + self.bias.x)"})
    assert grade(convert_to_notebook(script, before=[blank_file()], after=helpers)).is_full


def test_cell_that_rebinds_a_comprehension_variable_name_is_not_executed(submit):
    cells = [
        "SIZES = [2**i for i in range(3)]\nclass Settings:\n    sizes = SIZES",
        "for i in range(3):\n    data = open(f'missing_fold_{i}.csv').read()",
        "from __future__ import annotations",
    ]
    assert grade(convert_to_notebook(submit(), after=cells)).is_full


def test_hint_contains_the_cell_number(submit):
    (finding,) = grade(convert_to_notebook(submit({TANH: "out.x = oops"}))).findings()
    assert finding.startswith("Tanh fprop: crashed. Code cell 4, line 15: NameError")


def test_syntax_error_fails_only_the_class_in_its_cell(submit):
    (finding,) = grade(convert_to_notebook(submit({TANH: "out.x = ("}))).findings()
    assert finding.startswith("Tanh: ") and "Code cell 4, line 15: SyntaxError" in finding


def test_solution_may_be_a_notebook(submit):
    solution = convert_to_notebook(submit(), after=[*UNRELATED_CELLS, "MARKS = {'Tanh': 30}"])
    marks = grade(submit(), against=solution).marks
    assert sum(mark.score for mark in marks if mark.module == "Tanh") == 30


@pytest.mark.parametrize("text", ["", "class Tanh: pass", "[1]", '{"cells": [{}]}'])
def test_invalid_notebook_is_reported(tmp_path, text):
    (tmp_path / "work.ipynb").write_text(text)
    assert "not a Jupyter notebook" in grade(tmp_path / "work.ipynb").findings()[0]
