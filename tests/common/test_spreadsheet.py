import pytest

from bprop._common.spreadsheet import escape_cell


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "\r-A1"])
def test_formula_prefix_is_escaped_with_an_apostrophe(text):
    assert escape_cell(text) == f"'{text}"


@pytest.mark.parametrize("text", ["", "setosa", "a=b", "-1", "+1", "-0.5", "-1,5", "+", "-"])
def test_text_and_signed_numbers_are_unchanged(text):
    assert escape_cell(text) == text
