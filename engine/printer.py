"""Formats an optimised program as pseudocode: one loop nest per kernel call."""

import itertools
from collections import Counter
from collections.abc import Iterator

from .ops import Op
from .optimise.kernels import EXTERNAL_BUFFERS, RANDOM_SAMPLES, Allocation, KernelCall, KernelKind
from .optimise.pipeline import Section
from .target import Target

_TITLES: dict[Section, str] = {
    "full": "Step",
    "last": "Step for the short last batch of an epoch",
    "before": "Prologue of each block of steps",
    "after": "Epilogue",
    "rollback": "Rollback after a non-finite update",
}
_LOOP_VARIABLES = "ijklmnopqrstuvwxyz"


def format_program(
    calls: dict[Section, list[KernelCall]], names: dict[Allocation, str], target: Target
) -> str:
    """Format `calls`. Arrays that are not in `names` are temporaries, named t1, t2 and so on."""
    names, counter = dict(names), itertools.count(1)
    lines = [f"# Target: {target.name}, {target.lanes} lanes per vector."]
    for section, section_calls in calls.items():
        lines.append(f"# {_TITLES[section]}:")
        for call in section_calls:
            for allocation in call.allocations:
                if allocation is not None and allocation not in names:
                    names[allocation] = f"t{next(counter)}"
            lines += _format_call(call, names)
    return "\n".join(lines)


def _format_call(call: KernelCall, names: dict[Allocation, str]) -> Iterator[str]:
    kernel = call.kernel

    def format_loops(first_axis: int, sizes: tuple[int, ...]) -> str:
        suffixes = {kernel.vector_axis: " in vectors"}
        return ", ".join(
            f"{_LOOP_VARIABLES[axis]} < {size}{suffixes.get(axis, '')}"
            for axis, size in enumerate(sizes, first_axis)
        )

    def format_element(operand_index: int, indices: list[str]) -> str:
        """Subscript an operand with `indices`, then with its loop variables, outermost first."""
        operand, allocation = kernel.operands[operand_index], call.allocations[operand_index]
        if operand.base_index == RANDOM_SAMPLES:
            return "random samples"
        if allocation is None:
            return f"rows of table {operand.base_index - EXTERNAL_BUFFERS}"
        axes = [axis for axis, stride in enumerate(operand.strides) if stride]
        axes.sort(key=lambda axis: -abs(operand.strides[axis]))
        subscript = ", ".join([*indices, *(_LOOP_VARIABLES[axis] for axis in axes)])
        return f"{names[allocation]}[{subscript}]" if subscript else names[allocation]

    indent = "    " if kernel.shape else ""
    if kernel.shape:
        yield f"for {format_loops(0, kernel.shape)}:"
    if kernel.kind is KernelKind.COPY:
        yield f"{indent}{format_element(1, [])} = {format_element(0, [])}"
    use_counts = Counter(arg for instruction in kernel.body for arg in instruction.args)
    expressions: list[str] = []
    for index, (op, arg_indices, operand_index) in enumerate(kernel.body):
        args, symbol = [expressions[arg] for arg in arg_indices], op.properties.symbol
        if op is Op.ACCUMULATOR:
            term = " * ".join(format_element(factor, []) for factor in range(kernel.factor_count))
            loops = format_loops(len(kernel.shape), kernel.reduction_shape)
            text = f"{kernel.kind.name.lower()}({term} for {loops})"
        elif op is Op.LOAD:
            text = format_element(operand_index, args)
        elif op.is_write:
            text = ""
            yield f"{indent}{format_element(operand_index, args[1:])} {symbol} {args[0]}"
        elif symbol:
            text = f"({args[0]} {symbol} {args[1]})"
        else:
            text = f"{op.name.lower()}({', '.join(args)})"
        if op is not Op.LOAD and use_counts[index] > 1:
            yield f"{indent}v{index} = {text}"
            text = f"v{index}"
        expressions.append(text)
