"""Rebuild the shipped files from the packages that CREDITS.md names. Needs `pip install rdata`.

Usage: python datasets/shipped/rebuild.py spam.rda Mushroom.rda iris.csv.gz
"""

import gzip
import sys
from collections.abc import Iterable
from pathlib import Path

import rdata  # pyright: ignore[reportMissingImports]

from bprop.datasets.names import IRIS_CLASSES  # pyright: ignore[reportMissingImports]

# The R package stores each category as a word. UCI's symbol is its initial, except as listed.
SYMBOL_BY_WORD = {
    "convex": "x", "scaly": "y", "brown": "n", "green": "r", "purple": "u", "red": "e",
    "bruises": "t", "no": "f", "anise": "l", "fishy": "y", "crowded": "w", "black": "k",
    "chocolate": "h", "silky": "k", "ibrous": "f", "several": "v", "solitary": "y", "woods": "d",
}  # fmt: skip


def write_csv(name: str, rows: Iterable[Iterable[str]]) -> None:
    text = "".join(",".join(row) + "\n" for row in rows)
    Path(__file__).with_name(f"{name}.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


def to_symbol(word: object) -> str:
    return SYMBOL_BY_WORD.get(word, word[0]) if isinstance(word, str) else "?"


def main(spam: str, mushroom: str, iris: str) -> None:
    emails = rdata.read_rda(spam)["spam"].to_numpy()
    write_csv(
        "spambase.data",
        (
            [*(f"{value:.10g}" for value in row), str(int(label == "spam"))]
            for *row, label in emails
        ),
    )
    mushrooms = rdata.read_rda(mushroom)["Mushroom"].to_numpy()
    write_csv("agaricus-lepiota.data", (map(to_symbol, row) for row in mushrooms))
    flowers = (
        line.split(",") for line in gzip.decompress(Path(iris).read_bytes()).decode().split()
    )
    write_csv("iris.data", ([*row, IRIS_CLASSES[int(species)]] for *row, species in flowers))


if __name__ == "__main__":
    main(*sys.argv[1:])
