"""A self-contained HTML page. All text that is added to it is escaped."""

import base64
import os
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Protocol
from urllib.parse import quote

_STYLE = """
body { font: 16px/1.55 system-ui, sans-serif; color: #1c2430; background: #fff;
       max-width: 54rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h1 { line-height: 1.2 }
h1 + ul { background: #e3f1fa; padding: .7rem 2rem; font-weight: 600 }
h2 { margin-top: 2.4rem; border-bottom: 2px solid #d5dbe3 }
h3 { margin: 1.8rem 0 .4rem }
h3 span { color: #0072b2; margin-right: .3rem }
figure { margin: 1.4rem 0; overflow-x: auto; break-inside: avoid }
figcaption { color: #525d6b; font-size: .88rem; margin-bottom: .35rem }
img { max-width: 100% }
table { border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .65rem; border-bottom: 1px solid #d5dbe3; text-align: left }
th { background: #f0f3f7; vertical-align: bottom }
.number { text-align: right }
td.number { white-space: nowrap }
tr.chosen { background: #e3f1fa; font-weight: 600 }
pre { background: #f5f7fa; padding: .7rem .9rem; font-size: .8rem; line-height: 1.4;
      white-space: pre-wrap }
summary { cursor: pointer; color: #0072b2 }
"""


class SupportsSVG(Protocol):
    """An object that implements Jupyter's SVG display protocol."""

    def _repr_svg_(self) -> str: ...


class Page:
    """A self-contained HTML page. Add elements from top to bottom, then call `write`.

    All text is escaped, so it is never interpreted as markup.

    Args:
        title: The page's title and main heading.

    Examples:
        >>> page = Page("Results")
        >>> page.table(["net", "error"], [("linear", "7.0%"), ("two layers", "5.9%")])
        >>> "two layers" in page.html()
        True
    """

    def __init__(self, title: str) -> None:
        self.title = title
        self._elements = [_render_element("h1", title)]

    def section(self, title: str) -> None:
        """Add a section heading."""
        self._elements.append(_render_element("h2", title))

    def question(self, number: str, title: str) -> None:
        """Add a numbered subheading. `number` is also its anchor, as in `report.html#2.1`."""
        self._elements.append(
            f'<h3 id="{escape(number)}">{_render_element("span", number)} {escape(title)}</h3>'
        )

    def text(self, paragraph: str) -> None:
        """Add a paragraph."""
        self._elements.append(_render_element("p", paragraph))

    def items(self, items: Iterable[str], under_title: bool = False) -> None:
        """Add a bulleted list. With `under_title`, insert it below the title, as a summary."""
        markup = f"<ul>{''.join(_render_element('li', item) for item in items)}</ul>"
        self._elements.insert(1 if under_title else len(self._elements), markup)

    def link(self, text: str, path: str) -> None:
        """Add a link with the label `text` to the file at `path`, relative to this page."""
        self._elements.append(f'<p><a href="./{quote(path)}">{escape(text)}</a></p>')

    def code(self, code: str, folded_under: str = "") -> None:
        """Add monospaced text. With `folded_under`, it is collapsed under that label."""
        block = _render_element("pre", code.strip("\n"))
        if folded_under:
            block = f"<details>{_render_element('summary', folded_under)}{block}</details>"
        self._elements.append(block)

    def table(
        self,
        header: Sequence[object],
        rows: Iterable[Sequence[object]],
        caption: str = "",
        chosen: int | None = None,
    ) -> None:
        """Add a table. Numeric columns are right-aligned.

        Args:
            header: The column names.
            rows: The rows, each with one cell per column. Cells are converted with `str`.
            caption: The text above the table.
            chosen: The index of a row to highlight.
        """
        cells = [[str(cell) for cell in row] for row in rows]
        if invalid_rows := [row for row in cells if len(row) != len(header)]:
            raise ValueError(
                f"header has {len(header)} columns, but rows contains {invalid_rows[0]}"
            )
        column_classes = [
            "number" if all(row[column].lstrip("+-")[:1].isdigit() for row in cells) else ""
            for column in range(len(header))
        ]

        def render_row(tag: str, row: Sequence[object], css_class: str = "") -> str:
            markup = "".join(
                _render_element(tag, *pair) for pair in zip(row, column_classes, strict=True)
            )
            return f"<tr{_render_class_attribute(css_class)}>{markup}</tr>"

        body = (render_row("td", row, "chosen" * (i == chosen)) for i, row in enumerate(cells))
        self._add_figure(f"<table>{render_row('th', header)}{''.join(body)}</table>", caption)

    def picture(self, picture: SupportsSVG, caption: str = "") -> None:
        """Add a `Picture` or a `PassTrace`, with `caption` above it."""
        svg = picture._repr_svg_().encode()
        data_url = "data:image/svg+xml;base64," + base64.b64encode(svg).decode()
        self._add_figure(f'<img src="{data_url}" alt="{escape(caption)}">', caption)

    def html(self) -> str:
        """Return the page as an HTML document."""
        head = [
            '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"{_render_element('title', self.title)}<style>{_STYLE}</style></head><body>",
        ]
        return "\n".join([*head, *self._elements, "</body></html>\n"])

    def write(self, path: str | os.PathLike[str]) -> None:
        """Write the page to `path`, creating its parent directories if necessary."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(self.html(), encoding="utf-8", errors="replace")

    def _add_figure(self, markup: str, caption: str) -> None:
        caption_markup = _render_element("figcaption", caption) if caption else ""
        self._elements.append(f"<figure>{caption_markup}{markup}</figure>")


def _render_element(tag: str, text: object, css_class: str = "") -> str:
    return f"<{tag}{_render_class_attribute(css_class)}>{escape(str(text))}</{tag}>"


def _render_class_attribute(css_class: str) -> str:
    return f' class="{css_class}"' if css_class else ""
