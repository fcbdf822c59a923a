"""Apply encoders to tracers, whose values cannot be validated or used as dictionary keys."""

import numbers

import numpy as np

from ...engine import Unreplayable
from ...modules.state import Array
from ..encoders import Chain, Encoder, Log, OneHot, TableEncoder


def list_stages(encoder: Encoder | None) -> list[Encoder]:
    """Return the encoders that `encoder` applies in sequence, with nested chains flattened."""
    if isinstance(encoder, Chain) and type(encoder).encode is Chain.encode:
        return [stage for child in encoder.encoders for stage in list_stages(child)]
    return [] if encoder is None else [encoder]


def check_numeric(encoder: Encoder) -> None:
    """Raise `Unreplayable` if `encoder` accepts input that is not numeric."""
    advice = "export a machine that takes the encoded rows"
    if isinstance(encoder, TableEncoder):
        raise Unreplayable(
            f"a TableEncoder takes non-numeric input (named columns, text and dates); {advice}"
        )
    if isinstance(encoder, OneHot):
        for symbol in (symbol for column in encoder.symbols for symbol in column):
            if not isinstance(symbol, numbers.Real | np.bool_):
                raise Unreplayable(
                    f"OneHot has the symbol {symbol!r}, which is not a number; {advice}"
                )


def is_sensitive_to_rounding(encoder: Encoder, samples: list[Array], dtype: np.dtype) -> bool:
    """Return whether rounding `samples` to `dtype` would change their encoding."""
    first_stage = list_stages(encoder)[0]
    if (
        isinstance(first_stage, OneHot)
        and (_flatten_symbols(first_stage).astype(dtype) != _flatten_symbols(first_stage)).any()
    ):
        return True
    rows = np.concatenate(samples)
    rounded_encoding = encoder.transform(rows.astype(dtype).astype(float))
    return not np.allclose(rounded_encoding, encoder.transform(rows), rtol=1e-4, atol=1e-4)


def encode_traced_rows(encoder: Encoder | None, rows: Array) -> Array:
    """Return `encoder.transform(rows)`, without validating the values of `rows`."""
    for stage in list_stages(encoder):
        if isinstance(stage, Log) and type(stage).encode is Log.encode:
            rows = np.log(rows + stage.shift)
        elif isinstance(stage, OneHot) and type(stage).encode is OneHot.encode:
            columns = np.repeat(
                range(len(stage.symbols)), [len(symbols) for symbols in stage.symbols]
            )
            rows = (rows.take(columns, axis=1) == _flatten_symbols(stage)).astype(float)
        else:
            rows = stage.encode(rows.copy())
    return rows


def _flatten_symbols(encoder: OneHot) -> Array:
    return np.array([symbol for column in encoder.symbols for symbol in column], float)
