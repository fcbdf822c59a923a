"""numpy's type promotion, for rules that are compositions of other operations."""

import numpy as np

from .context import Rule, Value
from .tracer import Tracer


def apply_type_promotion(ufunc: Value, rule: Rule, *operands: Value) -> Tracer:
    """Call `rule` with the input dtypes, and return the output dtype, that `ufunc` resolves to."""
    *input_dtypes, output_dtype = ufunc.resolve_dtypes((*map(get_operand_type, operands), None))
    inputs = [
        x.wrap_view(x.view, dtype) if type(x) is Tracer else x
        for x, dtype in zip(operands, input_dtypes, strict=True)
    ]
    next(x for x in inputs if type(x) is Tracer).context.check_dtype(output_dtype)
    result = rule(*inputs)
    return result.wrap_result(result.view, output_dtype)


def get_common_dtype(*operands: Value) -> np.dtype:
    """Return `np.result_type` of tracers, array-likes and Python scalars."""
    return np.result_type(
        *[x if type(x) in (int, float) else get_operand_type(x) for x in operands]
    )


def get_operand_type(operand: Value) -> type | np.dtype:
    """Return the dtype of `operand`, or its class if it is a weakly typed Python int or float."""
    if type(operand) is Tracer:
        return operand.dtype
    return type(operand) if type(operand) in (int, float) else np.asarray(operand).dtype
