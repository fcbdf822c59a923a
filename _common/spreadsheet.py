"""Escape text for a CSV file, so that a spreadsheet does not evaluate it as a formula."""

import re

_FORMULA_PREFIXES = ("=", "+", "-", "@")
_SIGNED_NUMBER = re.compile(r"[-+][\d.,]*")


def escape_cell(text: str) -> str:
    """Prefix an apostrophe if `text` starts like a formula and is not a number such as -1."""
    if text.lstrip().startswith(_FORMULA_PREFIXES) and not _SIGNED_NUMBER.fullmatch(text):
        return f"'{text}"
    return text
