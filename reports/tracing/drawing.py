"""Draw a trace, with the input at the bottom, arrows up for values and down for gradients."""

import base64
import io
import math
from collections.abc import Mapping, Sequence

import matplotlib.image
import numpy as np
from matplotlib.colors import to_hex, to_rgb

from ...modules import Module, Parallel, Param
from ...modules.attributes import find_members
from ...modules.state import Array
from ..layout import (
    CHARACTER_WIDTH,
    SPACING,
    Block,
    add_frame,
    chain_blocks,
    draw_edge,
    draw_rectangle,
    draw_text,
    render_block,
)
from ..picture import COLOURS, Picture, format_label
from .recorder import ModuleCall, TracedState
from .table import format_number, summarise_array, to_small_matrix

_VALUE_COLOUR, _GRADIENT_COLOUR = COLOURS[:2]
_NEGATIVE_COLOUR = "#5b6470"
_WARNING_COLOUR = "#c4122f"
_PADDING = 8
_LINE_HEIGHT = 17  # also the height of a matrix cell
_SMALL_FONT = 'font-size="11"'
_SMALL_CHARACTER_WIDTH = 6.6
_MAX_HEAT_MAP_WIDTH, _MAX_HEAT_MAP_HEIGHT = 230, 64


def draw_trace(
    inputs: Sequence[TracedState],
    net: ModuleCall,
    target: TracedState,
    cost: ModuleCall,
    params: Mapping[Param, TracedState],
) -> Picture:
    renderer = _CallRenderer(params)
    net_block = renderer.draw_call(net, [_draw_state(state) for state in inputs])
    target_panels = [
        _draw_array("target.x", target.x, _VALUE_COLOUR),
        _draw_array("target.dx", target.dx, _GRADIENT_COLOUR),
    ]
    cost_box = renderer.draw_module(cost.module, cost.module.params(), target_panels, target.notes)
    graph = chain_blocks([_draw_state(cost.result), cost_box, net_block], _draw_arrow_pair)
    return render_block(_stack_vertically([graph, _draw_legend()], spacing=_PADDING))


class _CallRenderer:
    """A renderer of a call tree. A shared parameter's gradient is drawn only at its first use."""

    def __init__(self, params: Mapping[Param, TracedState]) -> None:
        self.params = params
        self.drawn_params: set[Param] = set()

    def draw_call(self, call: ModuleCall, input_blocks: list[Block]) -> Block:
        """Draw `call` with its result above it and `input_blocks` below it."""
        direct_params = [param for _, param in find_members(call.module, (Param,))]
        if _is_sequential(call) and not direct_params:
            block = self.draw_call(call.children[0], input_blocks)
            for child in call.children[1:]:
                block = self.draw_call(child, [block])
            return block
        if isinstance(call.module, Parallel) and len(call.children) > 1:
            *branches, join = call.children
            if len(input_blocks) == len(branches):
                pairs = zip(branches, input_blocks, strict=True)
                blocks = [self.draw_call(branch, [block]) for branch, block in pairs]
                return self.draw_call(join, blocks)
            blocks = [self.draw_call(branch, []) for branch in branches]
            fork = _draw_branches(blocks, has_shared_input=True)
            return self.draw_call(join, [_connect_to_inputs([fork], input_blocks)])

        if not call.children:
            box = self.draw_module(call.module, call.module.params())
            return _connect_to_inputs([_draw_state(call.result), box], input_blocks)
        # Only the container's code defines how its children are connected, so no edges are drawn.
        children = [
            _draw_label(f"… {child} more …")
            if isinstance(child, int)
            else self.draw_call(child, [])
            for child in call.get_visible_children()
        ]
        contents = [_stack_horizontally(children, SPACING)]
        if direct_params:
            contents.append(self.draw_module(call.module, direct_params))
        title = type(call.module).__name__
        frame = add_frame(title, _stack_vertically(contents, SPACING), is_connected=False)
        return _connect_to_inputs([_draw_state(call.result), frame], input_blocks)

    def draw_module(
        self,
        module: Module,
        params: Sequence[Param],
        extra_panels: Sequence[Block] = (),
        notes: Sequence[str] = (),
    ) -> Block:
        """Draw a box for `module`, with the gradient of each parameter that is not yet drawn."""
        title = [_draw_label(format_label(f"{module:short}", 40), 'font-weight="bold"')]
        if any(param in self.drawn_params for param in params):
            title.append(_draw_label("shared weights", _SMALL_FONT))
        panels = [_stack_vertically(title)]
        notes = list(notes)
        for param in params:
            if param in self.params and param not in self.drawn_params:
                self.drawn_params.add(param)
                traced = self.params[param]
                name = format_label(traced.name.rpartition(".")[2], 24)
                panels.append(_draw_array(f"{name}.dx", traced.dx, _GRADIENT_COLOUR))
                notes += [f"{name}: {note}" for note in traced.notes]
        row = _stack_horizontally([*panels, *extra_panels], 2 * _PADDING, is_centred=True)
        return _draw_box([row], notes, "#e9edf3")


def _is_sequential(call: ModuleCall) -> bool:
    """Return whether each child's only input is the previous child's output."""
    if call.has_distinct_result or isinstance(call.module, Parallel):
        return False
    expected_inputs = [set(call.inputs), *({child.out} for child in call.children[:-1])]
    return [set(child.inputs) for child in call.children] == expected_inputs


def _connect_to_inputs(blocks: list[Block], input_blocks: list[Block]) -> Block:
    if len(input_blocks) > 1:
        input_blocks = [_draw_branches(input_blocks, has_shared_input=False)]
    return chain_blocks([*blocks, *input_blocks], _draw_arrow_pair)


def _draw_branches(blocks: list[Block], has_shared_input: bool) -> Block:
    """Arrange `blocks` in a row, with edges that merge above, and below for a shared input."""
    row = _stack_horizontally(blocks, SPACING)
    height = row.height + (2 * _PADDING if has_shared_input else 0) + 2 * _PADDING
    svg = row.draw_at(0, 2 * _PADDING)
    left = -row.width / 2
    for block in blocks:
        centre = left + block.width / 2
        junction_x = _PADDING * np.sign(-centre)
        svg += draw_edge(f"M{junction_x:g} 0H{centre:g}V{2 * _PADDING}")
        if has_shared_input:
            bottom = 2 * _PADDING + block.height
            svg += draw_edge(f"M{centre:g} {bottom:g}V{height:g}H{junction_x:g}")
        left += block.width + SPACING
    return Block(row.width, height, svg)


def _draw_arrow_pair(top: float, bottom: float) -> str:
    up_arrow = _draw_arrow(-_PADDING, bottom, top, _VALUE_COLOUR)
    return up_arrow + _draw_arrow(_PADDING, top, bottom, _GRADIENT_COLOUR)


def _draw_arrow(x: float, start_y: float, end_y: float, colour: str) -> str:
    base_y = end_y + math.copysign(8, start_y - end_y)  # the base of the arrowhead
    shaft = f'<path d="M{x:g} {start_y:g}V{base_y:g}" stroke="{colour}" stroke-width="2"/>'
    return f'{shaft}<path d="M{x:g} {end_y:g}L{x - 5:g} {base_y:g}h10z" fill="{colour}"/>'


def _draw_legend() -> Block:
    colours = {
        "↑ x, the value": _VALUE_COLOUR,
        "↓ dx, the gradient": _GRADIENT_COLOUR,
        "grey: negative": _NEGATIVE_COLOUR,
    }
    labels = [_draw_label(text, f'fill="{fill}" {_SMALL_FONT}') for text, fill in colours.items()]
    return _stack_horizontally(labels, 0)


def _draw_state(state: TracedState) -> Block:
    """Draw a box with the value of `state` on the left and its gradient on the right."""
    title = _draw_label(f"{format_label(state.name, 48)}  {state.x.shape}", _SMALL_FONT)
    panels = [
        _draw_array("x", state.x, _VALUE_COLOUR, has_batch_axis=True),
        _draw_array("dx", state.dx, _GRADIENT_COLOUR, has_batch_axis=True),
    ]
    return _draw_box([title, _stack_horizontally(panels, 3 * _PADDING)], state.notes, "white")


def _draw_box(contents: list[Block], notes: Sequence[str], fill: str) -> Block:
    warnings = [_draw_label(note, f'fill="{_WARNING_COLOUR}" font-weight="bold"') for note in notes]
    column = _stack_vertically([*contents, *warnings])
    width, height = column.width + 2 * _PADDING, column.height + 1.5 * _PADDING
    style = f'fill="{fill}"'
    if notes:
        style += f' style="stroke:{_WARNING_COLOUR};stroke-width:2"'
    svg = draw_rectangle(width, height, style) + column.draw_at(0, 0.6 * _PADDING)
    return Block(width, height, svg)


def _draw_array(name: str, array: Array, colour: str, has_batch_axis: bool = False) -> Block:
    """Draw `array` below `name`: as numbers if it is small, and otherwise as a heat map."""
    style = f'fill="{colour}" {_SMALL_FONT}'
    matrix = to_small_matrix(array)
    if matrix is not None:
        return _stack_vertically([_draw_label(name, style), _draw_matrix(matrix, colour)])
    if has_batch_axis and array.ndim > 2:
        name, matrix = f"{name}[0]", _tile_channels(array[0])
    else:
        matrix = array.reshape(len(array) if array.ndim > 1 else 1, -1)
    summary = _draw_label(summarise_array(array), _SMALL_FONT)
    return _stack_vertically([_draw_label(name, style), _draw_heat_map(matrix, colour), summary])


def _draw_matrix(matrix: Array, colour: str) -> Block:
    max_length = max(len(format_number(value)) for value in matrix.flat)
    cell_width = _SMALL_CHARACTER_WIDTH * max_length + _PADDING
    rgb = _map_to_colours(matrix, colour, intensity=0.45)
    width = cell_width * matrix.shape[1]
    svg = ""
    for (row, column), value in np.ndenumerate(matrix):
        left, top = column * cell_width - width / 2, row * _LINE_HEIGHT
        geometry = f'x="{left:g}" y="{top:g}" width="{cell_width:g}" height="{_LINE_HEIGHT}"'
        svg += f'<rect {geometry} fill="{to_hex(tuple(rgb[row, column]))}" stroke="#d5dbe3"/>'
        right = left + cell_width - _PADDING / 2
        svg += draw_text(right, top + 12.5, format_number(value), "end", _SMALL_FONT)
    return Block(width, _LINE_HEIGHT * len(matrix), svg)


def _draw_heat_map(matrix: Array, colour: str) -> Block:
    row_stride = math.ceil(len(matrix) / _MAX_HEAT_MAP_HEIGHT)
    column_stride = math.ceil(matrix.shape[1] / _MAX_HEAT_MAP_WIDTH)
    matrix = matrix[::row_stride, ::column_stride]
    cell_size = min(12, _MAX_HEAT_MAP_HEIGHT / len(matrix), _MAX_HEAT_MAP_WIDTH / matrix.shape[1])
    width, height = max(cell_size * matrix.shape[1], 24), max(cell_size * len(matrix), 12)
    png = io.BytesIO()
    rgb = _map_to_colours(matrix, colour)
    matplotlib.image.imsave(png, rgb, origin="upper", metadata={"Software": ""})
    data_url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    geometry = f'x="{-width / 2:g}" width="{width:g}" height="{height:g}"'
    style = 'preserveAspectRatio="none" style="image-rendering:pixelated"'
    image = f'<image {geometry} {style} href="{data_url}"/>'
    return Block(width, height, f'{image}<rect {geometry} fill="none" stroke="#d5dbe3"/>')


def _tile_channels(sample: Array) -> Array:
    """Tile an image's channels in a grid that fits a heat map. A sequence is returned unchanged."""
    if sample.ndim == 2:
        return sample
    channels = sample.reshape(-1, *sample.shape[-2:])
    padding = 1 if channels[0].size > 1 else 0
    n_rows = max(1, round(math.sqrt(len(channels) * _MAX_HEAT_MAP_HEIGHT / _MAX_HEAT_MAP_WIDTH)))
    n_columns = math.ceil(len(channels) / n_rows)
    channels = np.pad(channels, [(0, -len(channels) % n_columns), (0, padding), (0, padding)])
    return np.block([list(row) for row in channels.reshape(-1, n_columns, *channels.shape[1:])])


def _map_to_colours(matrix: Array, colour: str, intensity: float = 1) -> Array:
    """Return (rows, columns, RGB), from white at zero to `colour` at the largest magnitude."""
    is_finite = np.isfinite(matrix)
    magnitudes = np.abs(np.where(is_finite, matrix, 0)).astype(float)
    fractions = np.where(is_finite, magnitudes / (magnitudes.max() or 1), 1)[..., None]
    base_rgb = np.where((matrix < 0)[..., None], to_rgb(_NEGATIVE_COLOUR), to_rgb(colour))
    base_rgb = np.where(is_finite[..., None], base_rgb, to_rgb(_WARNING_COLOUR))
    return 1 - intensity * fractions * (1 - base_rgb)


def _draw_label(text: str, style: str = "") -> Block:
    character_width = _SMALL_CHARACTER_WIDTH if _SMALL_FONT in style else 1.08 * CHARACTER_WIDTH
    return Block(character_width * len(text), _LINE_HEIGHT, draw_text(0, 12.5, text, style=style))


def _stack_vertically(blocks: list[Block], spacing: float = 0) -> Block:
    svg = ""
    top = 0.0
    for block in blocks:
        svg += block.draw_at(0, top)
        top += block.height + spacing
    return Block(max(block.width for block in blocks), top - spacing, svg)


def _stack_horizontally(blocks: list[Block], spacing: float, is_centred: bool = False) -> Block:
    width = sum(block.width + spacing for block in blocks) - spacing
    height = max(block.height for block in blocks)
    svg = ""
    left = -width / 2
    for block in blocks:
        top = (height - block.height) / 2 if is_centred else 0
        svg += block.draw_at(left + block.width / 2, top)
        left += block.width + spacing
    return Block(width, height, svg)
