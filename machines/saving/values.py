"""Immutable values that serve as labels, such as dates. Each is saved as a type name and fields."""

import builtins
import datetime
import decimal
import fractions
import importlib
import sys
from collections.abc import Callable

BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
_DATE_FIELDS = ("year", "month", "day")
_TIME_FIELDS = ("hour", "minute", "second", "microsecond", "tzinfo")

# The types whose constructor takes these attributes, in this order.
_FIELDS: dict[type, tuple[str, ...]] = {
    complex: ("real", "imag"),
    datetime.date: _DATE_FIELDS,
    datetime.time: _TIME_FIELDS,
    datetime.datetime: (*_DATE_FIELDS, *_TIME_FIELDS, "fold"),
    datetime.timedelta: ("days", "seconds", "microseconds"),
    fractions.Fraction: ("numerator", "denominator"),
}
_DECODERS: dict[str, Callable[..., object]] = {
    **{cls.__name__: cls for cls in _FIELDS},
    "datetime": lambda *fields: datetime.datetime(*fields[:-1], fold=fields[-1]),
    "bytes": bytes.fromhex,
    "Decimal": decimal.Decimal,
    # The import is deferred because `zoneinfo` is slow to import.
    "ZoneInfo": lambda key: importlib.import_module("zoneinfo").ZoneInfo(key),
    "timezone": datetime.timezone,
}


def encode_value(value: object) -> tuple[str, list[object]] | None:
    """Return the type name and the fields of `value`, or None if its type is not supported."""
    cls = type(value)
    if cls in _FIELDS:
        fields = [getattr(value, name) for name in _FIELDS[cls]]
        if isinstance(value, datetime.datetime):
            fields[-2] = _get_time_zone(value)
        return cls.__name__, fields
    if type(value) is bytes:
        return "bytes", [value.hex()]
    if type(value) is decimal.Decimal:
        return "Decimal", [str(value)]
    if cls.__module__ == "zoneinfo" and (key := getattr(value, "key", None)):
        return "ZoneInfo", [key]
    if type(value) is datetime.timezone:
        return "timezone", [value.utcoffset(None)]
    return _encode_pandas(value) if "pandas" in sys.modules else None


def decode_value(type_name: str, fields: list[object]) -> object:
    """Return the value that `encode_value` encoded."""
    decoders = _get_pandas_decoders() if type_name.startswith("pandas.") else _DECODERS
    return decoders[type_name](*fields)


def is_sentinel(value: object) -> bool:
    """Return whether `value` is an instance of Python 3.15's `sentinel`."""
    return type(value) is getattr(builtins, "sentinel", None)


def _get_time_zone(timestamp: datetime.datetime) -> datetime.tzinfo | None:
    """Return the time zone. A third-party time zone is replaced by its offset at `timestamp`."""
    offset = timestamp.utcoffset()
    if offset is None:
        return None
    return timestamp.tzinfo if encode_value(timestamp.tzinfo) else datetime.timezone(offset)


def _encode_pandas(value: object) -> tuple[str, list[object]] | None:
    pandas = sys.modules["pandas"]
    names = {
        pandas.Interval: ("left", "right", "closed"),
        pandas.Period: ("ordinal", "freqstr"),
        pandas.Timedelta: ("asm8",),
        pandas.Timestamp: ("asm8",),  # a numpy datetime64, in UTC
    }
    if type(value) not in names:
        return None
    fields = [getattr(value, name) for name in names[type(value)]]
    if isinstance(value, datetime.datetime):
        fields.append(_get_time_zone(value))
    return f"pandas.{type(value).__name__}", fields


def _get_pandas_decoders() -> dict[str, Callable[..., object]]:
    import pandas

    return {
        "pandas.Interval": pandas.Interval,
        "pandas.Period": lambda ordinal, freq: pandas.Period(ordinal=ordinal, freq=freq),
        "pandas.Timedelta": pandas.Timedelta,
        "pandas.Timestamp": lambda utc, zone: pandas.Timestamp(utc, tz="UTC").tz_convert(zone),
    }
