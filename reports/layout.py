"""SVG primitives and block layout, shared by the network diagrams and the picture of a trace."""

from collections.abc import Callable
from dataclasses import dataclass
from html import escape

from .picture import Picture, format_label

SPACING = 26
MARGIN = 12
CHARACTER_WIDTH = 7.4  # an upper estimate of a character's width in the default font
_ARROWHEAD_MARKER = (
    '<marker id="tip" markerWidth="7" markerHeight="6" refX="7" refY="3" orient="auto">'
    '<path d="M0 0L7 3L0 6z" fill="#525d6b"/></marker>'
)


@dataclass(frozen=True)
class Block:
    """An SVG fragment centred on x = 0. Edges connect to the centres of its top and bottom."""

    width: float
    height: float
    svg: str

    def draw_at(self, x: float, y: float) -> str:
        return f'<g transform="translate({x:g} {y:g})">{self.svg}</g>'


def draw_text(x: float, y: float, text: str, anchor: str = "middle", style: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}" {style}>{escape(text)}</text>'


def draw_rectangle(width: float, height: float, style: str) -> str:
    geometry = f'x="{-width / 2:g}" width="{width:g}" height="{height:g}"'
    return f'<rect {geometry} rx="6" stroke="#525d6b" {style}/>'


def draw_edge(path: str, has_arrowhead: bool = False) -> str:
    marker = ' marker-end="url(#tip)"' if has_arrowhead else ""
    return f'<path d="{path}" fill="none" stroke="#525d6b"{marker}/>'


def draw_down_arrow(top: float, bottom: float) -> str:
    return draw_edge(f"M0 {top:g}V{bottom:g}", has_arrowhead=True)


def make_picture(width: float, height: float, svg: str) -> Picture:
    """Wrap the fragment `svg` in an SVG document with a white background."""
    return Picture(
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:g}" height="{height:g}" '
        f'viewBox="0 0 {width:g} {height:g}" font-family="sans-serif" font-size="13">'
        f'<rect width="100%" height="100%" fill="white"/>{svg}</svg>'
    )


def render_block(block: Block) -> Picture:
    """Return a picture of `block` with a margin."""
    width, height = block.width + 2 * MARGIN, block.height + 2 * MARGIN
    return make_picture(width, height, _ARROWHEAD_MARKER + block.draw_at(width / 2, MARGIN))


def add_frame(title: str, content: Block, is_connected: bool) -> Block:
    """Surround `content` with a dashed frame. If `is_connected`, edges join it to the frame."""
    title = format_label(title, 32)
    width = max(content.width, 2 * CHARACTER_WIDTH * len(title) + 12) + 2 * MARGIN
    height = content.height + SPACING + MARGIN
    svg = draw_rectangle(width, height, 'fill="none" stroke-dasharray="4 3"')
    svg += draw_text(8 - width / 2, 16, title, "start") + content.draw_at(0, SPACING)
    if is_connected:
        svg += draw_edge(f"M0 0V{SPACING}M0 {height - MARGIN:g}V{height:g}")
    return Block(width, height, svg)


def chain_blocks(
    blocks: list[Block], draw_link: Callable[[float, float], str] = draw_down_arrow
) -> Block:
    """Stack `blocks` from top to bottom, and call `draw_link(top, bottom)` between each pair."""
    svg = ""
    top = 0.0
    for block in blocks:
        if top:
            svg += draw_link(top - SPACING, top)
        svg += block.draw_at(0, top)
        top += block.height + SPACING
    return Block(max(block.width for block in blocks), top - SPACING, svg)


def arrange_row(blocks: list[Block], is_connected: bool) -> Block:
    """Arrange `blocks` in a row. If `is_connected`, edges fan out above and merge below them."""
    width = sum(block.width + SPACING for block in blocks) - SPACING
    top = SPACING if is_connected else 0
    height = max(block.height for block in blocks) + 1.5 * top
    svg = ""
    left = -width / 2
    for block in blocks:
        centre = left + block.width / 2
        svg += block.draw_at(centre, top)
        if is_connected:
            svg += draw_edge(f"M0 0V8H{centre:g}V{top}", has_arrowhead=True)
            svg += draw_edge(f"M{centre:g} {top + block.height:g}V{height:g}H0")
        left += block.width + SPACING
    return Block(width, height, svg)
