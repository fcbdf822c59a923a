"""`bprop tutorial [FILE]`: the manual's tutorial page as a Jupyter notebook."""

import argparse
import json
import re
from pathlib import Path

TUTORIAL_PATH = Path(__file__).parents[1] / "docs" / "tutorial.md"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    help_text = "the output file, which must not exist (default: tutorial.ipynb)"
    parser.add_argument("file", nargs="?", default="tutorial.ipynb", metavar="FILE", help=help_text)


def run(args: argparse.Namespace) -> int:
    path = Path(args.file)
    if path.suffix.lower() != ".ipynb":
        raise ValueError(f"FILE must end in .ipynb, got {path}")
    if path.exists():
        raise FileExistsError(f"{path} already exists and was not overwritten; pass another FILE")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        json.dumps(convert_to_notebook(TUTORIAL_PATH.read_text("utf-8")), indent=1) + "\n"
    )
    print(f"Wrote {path}. Open it in Jupyter, or in an editor that runs notebooks.")
    return 0


def convert_to_notebook(markdown: str) -> dict[str, object]:
    """Convert the Python blocks of `markdown` to code cells, and the rest to Markdown cells."""
    segments = re.split(r"^```python\n(.*?)^```$", markdown, flags=re.DOTALL | re.MULTILINE)
    cells = []
    for index, segment in enumerate(segments):
        cell = {"id": f"cell-{index}", "metadata": {}, "source": segment.strip("\n")}
        if index % 2:
            cells.append({"cell_type": "code", **cell, "execution_count": None, "outputs": []})
        elif segment.strip():
            cells.append({"cell_type": "markdown", **cell})
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return {"cells": cells, "metadata": {"kernelspec": kernel}, "nbformat": 4, "nbformat_minor": 5}
