"""Two diagrams of a network: its modules as boxes, or its units and weights."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ..modules import Fork, Linear, Module, Parallel, Sequential
from .layout import (
    CHARACTER_WIDTH,
    Block,
    add_frame,
    arrange_row,
    chain_blocks,
    draw_rectangle,
    draw_text,
    make_picture,
    render_block,
)
from .picture import COLOURS, Picture, format_label

_ELLIPSIS_INDEX = -1  # a placeholder for the units that are omitted


def diagram(net: Module) -> Picture:
    """Draw the modules of `net` as boxes, with the input at the top and the output at the bottom.

    A user-defined container is drawn as a frame around its children, without edges, because only
    its code defines how they are connected.
    """
    first, last = (Block(60, 18, draw_text(0, 13, name)) for name in ("input", "output"))
    return render_block(chain_blocks([first, _draw_module(net, []), last]))


def _draw_module(module: Module, visited: list[Module]) -> Block:
    if isinstance(module, Sequential):
        content = chain_blocks([_draw_module(layer, visited) for layer in module.layers])
    elif isinstance(module, Parallel | Fork):
        parallel = module.parallel if isinstance(module, Fork) else module
        branches = [_draw_module(branch, visited) for branch in parallel.branches]
        row = arrange_row(branches, is_connected=True)
        content = chain_blocks([row, _draw_module(parallel.join, visited)])
    else:
        is_shared = any(module is earlier for earlier in visited)
        visited.append(module)
        children = [] if is_shared else module.named_children().values()
        if not children:
            return _draw_box(module, is_shared)
        blocks = [_draw_module(child, visited) for child in children]
        content = arrange_row(blocks, is_connected=False)
        return add_frame(type(module).__name__, content, is_connected=False)
    if type(module) is Sequential:
        return content
    return add_frame(type(module).__name__, content, is_connected=True)


def _draw_box(module: Module, is_shared: bool) -> Block:
    n_weights = sum(param.x.size for param in module.params())
    lines = [format_label(f"{module:short}", 48)]
    if n_weights:
        lines.append(f"{n_weights:,} parameter{'s' * (n_weights > 1)}{', shared' * is_shared}")
    width = CHARACTER_WIDTH * max(map(len, lines)) + 24
    height = 12 + 17 * len(lines)
    texts = (draw_text(0, 19 + 17 * i, line) for i, line in enumerate(lines))
    fill = "#dcecf7" if n_weights else "#f0f3f7"
    return Block(width, height, draw_rectangle(width, height, f'fill="{fill}"') + "".join(texts))


def unit_diagram(
    net: Module, inputs: Sequence[str] = (), outputs: Sequence[str] = (), most: int = 14
) -> Picture:
    """Draw the units of a sequence of `Linear` layers, with one line per weight.

    A positive weight is blue and a negative one orange. Larger magnitudes are darker.

    Args:
        net: A `Linear` layer, or a `Sequential` without branches.
        inputs: The names of the input units.
        outputs: The names of the output units.
        most: The maximum number of units per layer. A wider input layer shows the units with the
            largest weights, and any other layer shows its first and last units.
    """
    weights = [layer.weight.x for layer in _flatten_layers(net) if isinstance(layer, Linear)]
    if not weights:
        raise ValueError(f"net={net:short} has no Linear layer; use diagram(net)")
    sizes = [weights[0].shape[1], *(len(weight) for weight in weights)]
    for parameter, names, size in ("inputs", inputs, sizes[0]), ("outputs", outputs, sizes[-1]):
        if len(names) not in (0, size):
            raise ValueError(f"{parameter} has {len(names)} names, but the layer has {size} units")
    left_margin, right_margin = (
        60 + CHARACTER_WIDTH * max((len(format_label(name, 28)) for name in names), default=0)
        for names in (inputs, outputs)
    )
    height = 30 * min(max(sizes), most + 1) + 40
    visible_units = [_select_largest_inputs(weights[0], most)]
    visible_units += [_select_head_and_tail(size, most) for size in sizes[1:]]
    columns = [
        (left_margin + 220 * i, _compute_y_coordinates(units, height))
        for i, units in enumerate(visible_units)
    ]

    svg = ""
    for weight, ((x1, sources), (x2, targets)) in zip(weights, pairwise(columns), strict=True):
        magnitude = np.abs(weight) / (np.abs(weight).max() or 1)
        svg += "".join(
            f'<path d="M{x1:g} {y1:g}L{x2:g} {y2:g}" stroke="{COLOURS[int(weight[j, i] < 0)]}" '
            f'opacity="{0.12 + 0.88 * magnitude[j, i]:.2f}"/>'
            for i, y1 in sources.items()
            for j, y2 in targets.items()
            if _ELLIPSIS_INDEX not in (i, j)
        )
    roles = ["input", *["hidden unit"] * (len(sizes) - 2), "output"]
    for (x, y_by_unit), size, role in zip(columns, sizes, roles, strict=True):
        svg += draw_text(x, 16, f"{size} {role}{'s' * (size > 1)}")
        for unit, y in y_by_unit.items():
            if unit == _ELLIPSIS_INDEX:
                svg += draw_text(x, y + 5, "⋮")
                continue
            svg += f'<circle cx="{x:g}" cy="{y:g}" r="10" fill="#f0f3f7" stroke="#525d6b"/>'
            if role == "input" and len(inputs):
                svg += draw_text(x - 18, y + 4, format_label(inputs[unit], 28), "end")
            elif role == "output" and len(outputs):
                svg += draw_text(x + 18, y + 4, format_label(outputs[unit], 28), "start")
    return make_picture(columns[-1][0] + right_margin, height, svg)


def _flatten_layers(module: Module) -> list[Module]:
    if isinstance(module, Sequential):
        return [leaf for layer in module.layers for leaf in _flatten_layers(layer)]
    if module.named_children():
        raise ValueError(
            f"net contains {module:short}, which is not a Sequential; use diagram(net)"
        )
    return [module]


def _select_largest_inputs(weight: np.ndarray, max_count: int) -> list[int]:
    """Return the indices of the columns of `weight` with the largest norms, in ascending order."""
    ranking = np.argsort(-np.linalg.norm(weight, axis=0), stable=True).tolist()
    return sorted(ranking[:max_count]) + ([_ELLIPSIS_INDEX] if len(ranking) > max_count else [])


def _select_head_and_tail(size: int, max_count: int) -> list[int]:
    if size <= max_count:
        return [*range(size)]
    half = max_count // 2
    return [*range(half), _ELLIPSIS_INDEX, *range(size - half, size)]


def _compute_y_coordinates(units: list[int], height: float) -> dict[int, float]:
    top = height / 2 + 15 - 15 * (len(units) - 1)
    return {unit: top + 30 * index for index, unit in enumerate(units)}
