"""Decides when a Python function may be replaced by its compiled form.

Compiled code repeats one traced call, so it is correct only while everything that the function
reads is unchanged. There are two checks. The guards (guard_set.py) cover all that the bytecode
can reach, and reject code that they cannot cover. The audit (verification.py) compares the compiled
code with numpy periodically. jit.py is the entry point, and runs the whole sequence.
"""

from .invocation import Invocation
from .jit import CacheEntry, Jit
from .traceable import Traceable

__all__ = ["CacheEntry", "Invocation", "Jit", "Traceable"]
