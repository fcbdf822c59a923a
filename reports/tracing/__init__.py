"""The values and gradients of one forward and backward pass, as a table or a picture.

`recorder` records the pass, `diagnostics` flags numerical problems, and `table` and `drawing`
render the result.
"""

from .recorder import TracedState
from .result import PassTrace, trace

__all__ = ["PassTrace", "TracedState", "trace"]
