"""User code with deferred annotations (Python 3.14), `frozendict` and `sentinel` (3.15)."""

import builtins
import sys
from types import MappingProxyType
from typing import TYPE_CHECKING

import numpy as np
import pytest

from bprop.gradcheck import check_function, check_jax, check_object, check_pair, check_torch
from bprop.gradcheck.classes import check_class
from bprop.modules import Module

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from bprop.modules import State

X = np.random.default_rng(0).normal(size=(3, 4))
WEIGHT = np.random.default_rng(1).normal(size=(4, 2))
VERDICTS = pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (2, "fail")])
requires_python_315 = pytest.mark.skipif(sys.version_info < (3, 15), reason="requires Python 3.15")


@pytest.fixture(params=["mappingproxy", pytest.param("frozendict", marks=requires_python_315)])
def mapping_type(request):
    return MappingProxyType if request.param == "mappingproxy" else builtins.frozendict


@VERDICTS
def test_type_checking_only_annotations_are_not_evaluated(factor, verdict):
    def forward(x: NDArray, gain: NDArray = 1) -> NDArray:
        return gain * np.sin(x)

    def vjp(dy: NDArray, x: NDArray, *, gain: NDArray = 1) -> NDArray:
        return factor * gain * dy * np.cos(x)

    class Sine:
        def forward(self, x: NDArray) -> NDArray:
            self.x = x
            return np.sin(x)

        def backward(self, dy: NDArray) -> NDArray:
            return vjp(dy, self.x)

    assert check_function(forward, vjp, X, gain=3).verdict == verdict
    assert check_pair(lambda x: (forward(x), x), vjp, X).verdict == verdict
    assert check_object(Sine(), X).verdict == verdict


def test_constructor_arguments_are_inferred_despite_type_checking_only_annotations():
    class Scale(Module):
        def __init__(self, factor: float, offset: NDArray | None = None):
            self.factor = factor

        def fprop(self, inp: State, out: State):
            out.x = inp.x * self.factor

        def bprop(self, inp: State, out: State):
            inp.dx = out.dx * self.factor

    report = check_class(Scale, seed=0)
    assert report and report.name == "Scale(0.3)"


@VERDICTS
def test_immutable_mapping_argument_type_is_preserved(mapping_type, factor, verdict):
    def multiply(params, x):
        assert type(params) is mapping_type
        return mapping_type({"y": x @ params["W"]})

    def vjp(dy, params, x):
        return mapping_type({"W": factor * x.T @ dy["y"]}), dy["y"] @ params["W"].T

    report = check_function(multiply, vjp, mapping_type({"W": WEIGHT}), X)
    assert (report.verdict, report.checked) == (verdict, ("input 0['W']", 1))


@requires_python_315
@VERDICTS
def test_frozendict_parameters_are_checked_and_sentinel_identity_is_preserved(factor, verdict):
    missing = builtins.sentinel("missing")

    class Dense:
        def __init__(self):
            self.params, self.offset = builtins.frozendict(W=WEIGHT, gain=0.5), missing

        def forward(self, x, mask=missing):
            assert mask is missing and self.offset is missing
            self.x = x
            return self.params["gain"] * x @ self.params["W"]

        def backward(self, dy):
            weight, gain = self.params.values()
            self.grads = builtins.frozendict(
                W=factor * gain * self.x.T @ dy, gain=(dy * (self.x @ weight)).sum()
            )
            return gain * dy @ weight.T

    report = check_object(Dense(), X, mask=missing)
    assert (report.verdict, report.checked) == (verdict, (0, "params['W']", "params['gain']"))


@pytest.mark.parametrize(("library", "checker"), [("torch", check_torch), ("jax", check_jax)])
def test_framework_arrays_are_found_in_an_immutable_mapping(mapping_type, library, checker):
    pytest.importorskip(library)
    report = checker(lambda params, x: x @ params["W"], mapping_type({"W": WEIGHT}), X)
    assert report and report.checked == ("input 0['W']", 1)
