"""An SVG picture, and the formatting of the labels in it."""

import os
from dataclasses import dataclass
from pathlib import Path

# A palette that most colour-blind readers can distinguish.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")


@dataclass(frozen=True, repr=False)
class Picture:
    """A plot or a diagram. A notebook displays it, and `Page.picture` embeds it in a page.

    Attributes:
        svg: The SVG document.
    """

    svg: str

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the picture to `path`, which must end in `.svg`."""
        if Path(path).suffix.lower() != ".svg":
            raise ValueError(f"path must end in .svg, as pictures are SVG; got {os.fspath(path)!r}")
        Path(path).write_text(self.svg, encoding="utf-8")

    def _repr_svg_(self) -> str:
        return self.svg


def format_label(value: object, max_length: int = 70) -> str:
    """Return `value` as one truncated line, without the control characters that XML forbids."""
    line = " ".join(str(value).split())
    text = "".join(character if character.isprintable() else "\ufffd" for character in line)
    return text if len(text) <= max_length else text[: max_length - 1] + "…"
