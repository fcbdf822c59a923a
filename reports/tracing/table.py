"""Format a trace as a text table."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ...modules.state import Array
from ..picture import format_label
from .diagnostics import compute_norm
from .recorder import ModuleCall, TracedState

# An array with more rows or columns is summarised instead of printed.
_MAX_ROWS = 6
_MAX_COLUMNS = 6
_MAX_NAME_LENGTH = 24

type Row = list[list[str]] | str  # the lines of each cell, or one line that spans all columns


def format_trace(
    inputs: Sequence[TracedState],
    net: ModuleCall,
    target: TracedState,
    cost: ModuleCall,
    params: Iterable[TracedState],
) -> str:
    """Return a table of the states, from the input to the energy, and a table of the parameters."""
    rows: list[Row] = [[["state"], ["made by"], ["shape"], ["x"], ["dx"]]]
    rows += (row for state in inputs for row in _format_state(state, ""))
    rows += [*_format_call(net), *_format_state(target, ""), *_format_call(cost)]
    lines = _align_rows(rows)
    if param_rows := [row for param in params for row in _format_state(param)]:
        lines += ["", *_align_rows([[["parameter"], ["shape"], ["x"], ["dx"]], *param_rows])]
    return "\n".join(lines)


def to_small_matrix(array: Array) -> Array | None:
    """Return `array` reshaped to two axes, or None if it is too large to print."""
    matrix = array.reshape(-1, array.shape[-1] if array.ndim else 1)
    return matrix if len(matrix) <= _MAX_ROWS and matrix.shape[1] <= _MAX_COLUMNS else None


def format_number(value: float) -> str:
    return f"{value + 0.0:.3g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def summarise_array(array: Array) -> str:
    """Format the root mean square and the range of the finite elements."""
    finite = array[np.isfinite(array)]
    if not finite.size:
        return "no finite element"
    rms = compute_norm(finite) / np.sqrt(finite.size)
    low, high = format_number(finite.min()), format_number(finite.max())
    return f"rms {format_number(rms)}, {low} to {high}"


def _format_call(call: ModuleCall) -> Iterator[Row]:
    for child in call.get_visible_children():
        yield from [f"... {child} more calls"] if isinstance(child, int) else _format_call(child)
    if call.has_distinct_result:
        yield from _format_state(call.result, format_label(f"{call.module:short}", 28))


def _format_state(state: TracedState, *extra_cells: str) -> Iterator[Row]:
    name = format_label(state.name, 200)
    if len(name) > _MAX_NAME_LENGTH:  # a separate line keeps the name column narrow
        yield name
        name = ""
    text_cells = [[cell] for cell in (name, *extra_cells, str(state.x.shape))]
    yield [*text_cells, _format_array(state.x), _format_array(state.dx)]
    yield from (f"  ! {note}" for note in state.notes)


def _align_rows(rows: list[Row]) -> list[str]:
    columns = zip(*(row for row in rows if not isinstance(row, str)), strict=True)
    widths = [max(len(line) for cell in column for line in cell) for column in columns]
    lines = []
    for row in rows:
        if isinstance(row, str):
            lines.append(row)
        else:
            for cells in itertools.zip_longest(*row, fillvalue=""):
                lines.append("  ".join(map(str.ljust, cells, widths, strict=True)).rstrip())
    return lines


def _format_array(array: Array) -> list[str]:
    matrix = to_small_matrix(array)
    if matrix is None:
        return [summarise_array(array)]
    texts = [[format_number(value) for value in row] for row in matrix]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    return [f"[{' '.join(map(str.rjust, row, widths, strict=True))}]" for row in texts]
