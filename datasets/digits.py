"""The reader for files of 14 by 14 digit images."""

import re
from array import array

import numpy as np

from .lines import FilePath, open_lines, quote_fields
from .names import DIGIT_IMAGE_SIZE
from .records import Samples


def read_digits(path: FilePath, min_rows: int = 1) -> Samples:
    """Read a file of 14 by 14 digit images. Each image becomes one row of `x`, in row-major order.

    A record is a name such as `train4-17`, 14 lines of 14 pixels, and a line of 10 one-hot targets.
    A malformed file, or one with fewer than `min_rows` images, raises a ValueError.
    """
    pixels, labels = array("d"), []
    with open_lines(path) as lines:

        def read_numbers(count: int, description: str) -> list[float]:
            return lines.parse_floats(
                lines.require_field_count(lines.read_fields(), count, f"{count} {description}")
            )

        for fields in lines:
            name = re.fullmatch(r"[A-Za-z]*([0-9])-[0-9]+", " ".join(fields))
            if name is None:
                raise lines.make_error("an image's name such as train4-17", quote_fields(*fields))
            digit = int(name[1])
            for _ in range(DIGIT_IMAGE_SIZE):
                pixels.fromlist(read_numbers(DIGIT_IMAGE_SIZE, "pixels"))
            targets = read_numbers(10, "targets")
            if targets != [index == digit for index in range(10)]:
                found = quote_fields(*(f"{target:g}" for target in targets))
                raise lines.make_error(f"one-hot targets for the digit {digit}", found)
            labels.append(digit)
        lines.require_min_rows(len(labels), min_rows)
    return Samples(np.asarray(pixels).reshape(-1, DIGIT_IMAGE_SIZE**2), np.array(labels, np.int64))
