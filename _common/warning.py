"""Warnings that are attributed to the calling line of user code."""

import sys
import warnings

_PACKAGE_PREFIX = __name__.partition(".")[0] + "."


def warn_caller(message: str) -> None:
    """Issue a `UserWarning` from the innermost frame that is outside this library."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_PACKAGE_PREFIX):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)
