"""Signatures of callables whose annotations may refer to undefined names."""

import inspect
from annotationlib import Format
from collections.abc import Callable


def get_signature(function: Callable[..., object]) -> inspect.Signature:
    """Return the signature of `function`.

    Unlike `inspect.signature`, this does not raise for a deferred annotation that names something
    undefined, such as an import under `TYPE_CHECKING`. That annotation becomes a `ForwardRef`.
    """
    return inspect.signature(function, annotation_format=Format.FORWARDREF)
