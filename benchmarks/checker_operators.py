"""Run `check_torch` on the operator database that ships with PyTorch.

    python benchmarks/checker_operators.py [--samples N] [--seed N] [--verbose] [OPERATOR ...]

It needs `pip install torch expecttest`. Each operator with a float64 gradient on the CPU is called
on its sample inputs, as `check_torch(operator, input, *args, **kwargs)`. Each sample that passes is
checked again, with a 1% error injected into one element of one gradient.
"""

import argparse
import time
import warnings
from collections import Counter
from collections.abc import Iterator

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import OpInfo, SampleInput
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from bprop.gradcheck import check_torch

# The limit on input or output elements keeps a run to a few minutes.
MAX_ELEMENTS = 1000


def is_known_to_fail(operator: OpInfo) -> bool:
    """Return whether PyTorch exempts the operator from its own finite-difference test."""
    test = "TestBwdGradients", "test_fn_grad", "cpu", torch.float64, {}
    marks = [mark for mark in operator.decorators if getattr(mark, "cls_name", "") == test[0]]
    return any(mark.is_active(*test) for mark in marks)


def has_gradient(operator: OpInfo) -> bool:
    types = set(operator.supported_dtypes("cpu")) & set(operator.supported_backward_dtypes("cpu"))
    return operator.supports_autograd and torch.float64 in types


def get_arguments(sample: SampleInput) -> tuple[list, dict]:
    return [sample.input, *sample.args], sample.kwargs


def find_differentiable_tensors(pytree: object) -> list[torch.Tensor]:
    tensors = [x for x in tree_leaves(pytree) if isinstance(x, torch.Tensor)]
    return [x for x in tensors if x.requires_grad and x.numel()]


def select_samples(operator: OpInfo, count: int) -> Iterator[SampleInput]:
    """Yield up to `count` evenly spaced samples that have 1 to `MAX_ELEMENTS` elements."""
    eligible = []
    for sample in operator.sample_inputs("cpu", torch.float64, requires_grad=True):
        inputs, keywords = get_arguments(sample)
        size = sum(x.numel() for x in find_differentiable_tensors((inputs, keywords)))
        if 0 < size <= MAX_ELEMENTS:
            output_size = sum(
                y.numel() for y in find_differentiable_tensors(operator(*inputs, **keywords))
            )
            eligible += [sample] if 0 < output_size <= MAX_ELEMENTS else []
    for n in np.unique(np.linspace(0, len(eligible) - 1, min(count, len(eligible))).round()):
        yield eligible[int(n)]


class ScaleGradient(torch.autograd.Function):
    """The identity function, with its gradient multiplied by `factors`."""

    @staticmethod
    def forward(ctx, x, factors):  # noqa: ANN001, ANN205
        ctx.factors = factors
        return x.view_as(x)

    @staticmethod
    def backward(ctx, dy):  # noqa: ANN001, ANN205
        return dy.to_dense() * ctx.factors, None


def inject_error(operator: OpInfo, sample: SampleInput, rng: np.random.Generator):  # noqa: ANN201
    """Return the operator with a 1% error in one gradient element, or None if all are zero."""
    inputs, keywords = get_arguments(sample)
    leaves = tree_leaves((inputs, keywords))
    outputs = [y.to_dense() for y in find_differentiable_tensors(operator(*inputs, **keywords))]
    upstream = [torch.rand(y.shape).to(y.dtype) * y.isfinite() for y in outputs]
    leaf_indices = [
        n
        for n, x in enumerate(leaves)
        if find_differentiable_tensors(x) and x.layout == torch.strided
    ]
    for leaf_index in rng.permutation(leaf_indices):
        (gradient,) = torch.autograd.grad(
            outputs, leaves[leaf_index], upstream, retain_graph=True, materialize_grads=True
        )
        # Exclude rounding error.
        element_indices = np.flatnonzero(gradient.to_dense().abs().numpy() > 1e-10)
        if not element_indices.size:
            continue
        factors = torch.ones(gradient.shape, dtype=torch.float64)
        factors.view(-1)[rng.choice(element_indices)] = 1.01

        def call_with_error(
            *inputs: object,
            _leaf_index: int = leaf_index,
            _factors: torch.Tensor = factors,
            **keywords: object,
        ) -> object:
            leaves, structure = tree_flatten((list(inputs), keywords))
            leaves[_leaf_index] = ScaleGradient.apply(leaves[_leaf_index], _factors)
            inputs, keywords = tree_unflatten(leaves, structure)
            return operator(*inputs, **keywords)

        return call_with_error
    return None


def check_sample(function: object, sample: SampleInput, seed: int) -> tuple[str, str]:
    inputs, keywords = get_arguments(sample)
    try:
        report = check_torch(function, *inputs, rng=seed, **keywords)
    except Exception as error:
        return "raises", repr(error)
    return report.verdict, str(report)


def main() -> None:
    parser = argparse.ArgumentParser(description="Check PyTorch's own operators.")
    parser.add_argument("operators", nargs="*", help="names, such as linalg.eigh (default: all)")
    parser.add_argument("--samples", type=int, default=2, help="for each operator (default: 2)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="print each unexpected report")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    rng = np.random.default_rng(args.seed)

    counts = {name: Counter() for name in ("correct", "exempt", "injected")}
    start = time.process_time()
    operators = [op for op in op_db if op.full_name in args.operators or not args.operators]
    for operator in filter(has_gradient, operators):
        group = "exempt" if is_known_to_fail(operator) else "correct"
        for sample in select_samples(operator, args.samples):
            verdict, text = check_sample(operator.op, sample, args.seed)
            counts[group][verdict] += 1
            if verdict != "pass" and args.verbose:
                print(f"{operator.full_name} ({group}): {text}", flush=True)
            if verdict != "pass" or group == "exempt":
                continue
            if not (call_with_error := inject_error(operator, sample, rng)):
                continue
            verdict, text = check_sample(call_with_error, sample, args.seed)
            counts["injected"][verdict] += 1
            if verdict != "fail" and args.verbose:
                print(f"{operator.full_name} (injected): {text}", flush=True)

    verdicts = "pass", "inconclusive", "fail", "raises"
    print(f"| samples | total | {' | '.join(verdicts)} |\n{'| --- ' * 6}|")
    titles = "as PyTorch ships them", "exempt from PyTorch's own test", "with an injected error"
    for title, count in zip(titles, counts.values(), strict=True):
        cells = [f"{count[v]} ({count[v] / (count.total() or 1):.1%})" for v in verdicts]
        print(f"| {title} | {count.total()} | {' | '.join(cells)} |")
    print(f"\nPyTorch {torch.__version__}, {time.process_time() - start:.0f} s of CPU time")


if __name__ == "__main__":
    main()
