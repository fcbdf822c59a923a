import tracemalloc
import types

import numpy as np
import pytest

from bprop.gradcheck import assert_gradients, check, check_bbprop
from bprop.modules import (
    Buffer,
    Conv2D,
    Dropout,
    Euclidean,
    Linear,
    Module,
    NN2Layer,
    NNLayer,
    Param,
    PerceptronCost,
    ReLU,
    Residual,
    Sequential,
    Sigmoid,
    Tanh,
)


def bprop_without_bias(self, inp, out):
    inp.dx = out.dx * (1 - np.tanh(inp.x) ** 2)
    self.bias.dx += inp.dx.sum(axis=0)


def bprop_overwriting_param_dx(self, inp, out):
    self.bias.dx = 0
    Tanh.bprop(self, inp, out)


def bprop_accumulating_input_dx(self, inp, out):
    old = inp.dx.copy()
    Tanh.bprop(self, inp, out)
    inp.dx += old


def bprop_updating_param(self, inp, out):
    Tanh.bprop(self, inp, out)
    self.bias.x -= 0.1 * self.bias.dx


def bprop_modifying_upstream(self, inp, out):
    Tanh.bprop(self, inp, out)
    out.dx = inp.dx


def bprop_without_batch_sum(self, inp, out):
    inp.dx = out.dx * (1 - out.x**2)
    self.bias.dx += inp.dx


def bprop_summing_three_rows(self, inp, out):
    inp.dx = out.dx * (1 - out.x**2)
    self.bias.dx += inp.dx[:3].sum(axis=0)


def bprop_requiring_three_rows(self, inp, out):
    inp.dx = out.dx * (np.ones((3, 4)) - out.x**2)
    self.bias.dx += inp.dx.sum(axis=0)


def fprop_in_place(self, inp, out):
    inp.x += 1
    out.x = np.tanh(inp.x - 1 + self.bias.x)


def fprop_with_stale_cache(self, inp, out):
    out.x = out.saved.setdefault("first", np.tanh(inp.x + self.bias.x))


@pytest.mark.parametrize(
    ("methods", "argument", "expected_text"),
    [
        ({"bprop": bprop_without_bias}, "bias", "does bprop omit a parameter"),
        ({"bprop": bprop_overwriting_param_dx}, "bias", "must accumulate"),
        ({"bprop": bprop_accumulating_input_dx}, 0, "must be overwritten"),
        ({"bprop": bprop_updating_param}, "bias", "bprop modifies its value"),
        ({"bprop": bprop_modifying_upstream}, "out", "may only read"),
        ({"bprop": bprop_without_batch_sum}, "bias", "not summed over the batch"),
        ({"bprop": bprop_summing_three_rows}, "bias", "not for a batch of 4"),
        ({"bprop": bprop_requiring_three_rows}, 0, "not for a batch of 4"),
        ({"fprop": fprop_in_place}, 0, "fprop modifies its value"),
        ({"fprop": fprop_with_stale_cache}, "out", "a second fprop"),
    ],
)
def test_a_contract_violation_is_reported(make_tanh, methods, argument, expected_text):
    report = check(make_tanh(4, **methods), (3, 4))
    assert any(f.argument == argument and expected_text in f.hint for f in report.findings), report


def test_a_matmul_shape_error_reports_its_source_line():
    class Untransposed(Linear):
        def bprop(self, inp, out):
            inp.dx = out.dx @ self.weight.x
            self.weight.dx += out.dx @ inp.x

    (finding,) = check(Untransposed(4, 5), (3, 4)).findings
    assert (finding.argument, finding.kind) == ("weight", "shape")
    assert finding.pattern.endswith(": self.weight.dx += out.dx @ inp.x")


def test_an_exception_in_a_builtin_bprop_reports_the_calling_user_line():
    class Reshaping(Conv2D):
        def bprop(self, inp, out):
            weight, self.weight = self.weight, Param(np.ones((3, 3, 3, 3)))
            try:
                super().bprop(inp, out)
            finally:
                self.weight = weight

    (finding,) = check(Reshaping(1, 2, 2, rng=0), (2, 1, 4, 4)).findings
    assert finding.pattern.endswith("super().bprop(inp, out)")


def test_findings_identify_the_innermost_incorrect_module(make_tanh):
    block = Residual(Dropout(0.2), make_tanh(5, bprop=bprop_without_bias))
    report = check(Sequential(Linear(4, 5, rng=0), block, NNLayer(5, 2, rng=1)), (3, 4))
    path = "layers[1].parallel.branches[1].layers[1]"
    assert {(f.argument, f.module) for f in report.findings} == {(0, path), (f"{path}.bias", path)}
    assert f"{path} = PatchedTanh(5)" in str(report)


def test_finding_is_attributed_to_the_container_if_its_children_are_correct():
    class Halving(Sequential):
        def bprop(self, *states):
            super().bprop(*states)
            states[0].dx /= 2

    (finding,) = check(Halving(Linear(4, 5), Tanh(5)), (3, 4)).findings
    assert (finding.argument, finding.module, finding.kind) == (0, None, "factor")


class Lookup(Module):
    def __init__(self, add=np.add.at):
        self.table, self.add = Param(np.arange(12.0).reshape(4, 3) / 9), add

    def fprop(self, inp, out):
        if (inp.x % 1).any():
            raise ValueError("ids must be integers")
        out.x = self.table.x[inp.x[:, 0].astype(int)]

    def bprop(self, inp, out):
        self.add(self.table.dx, inp.x[:, 0].astype(int), out.dx)

    def bbprop(self, inp, out):
        self.add(self.table.ddx, inp.x[:, 0].astype(int), out.ddx)


def test_integer_inputs_require_no_gradient():
    def scatter_by_assignment(total, ids, values):
        total[ids] += values

    ids = np.array([[1], [3], [1]])
    assert check(Lookup(), ids).checked == ("table",)
    assert check_bbprop(Sequential(Lookup(), Tanh(3)), ids)
    (finding,) = check(Sequential(Lookup(scatter_by_assignment), Tanh(3)), ids).findings
    assert (finding.argument, finding.module) == ("layers[0].table", "layers[0]")


def test_a_composition_of_valid_subgradients_passes():
    assert check(Sequential(Linear(1, 9, rng=0), ReLU(), Linear(9, 6, rng=1)), np.zeros((2, 1)))


def test_the_module_and_its_input_are_not_modified(make_tanh, rng):
    module, x = (
        make_tanh(4, bprop=bprop_updating_param, fprop=fprop_in_place),
        rng.normal(size=(3, 4)),
    )
    module.bias.cast(np.float32)
    module.bias.dx, before = 7, x.copy()
    assert not check(module, x)
    assert (module.bias.x.dtype, module.bias.x.any(), set(module.bias.dx)) == ("f", False, {7})
    assert np.array_equal(x, before)


@pytest.mark.parametrize("generator", [np.random.default_rng(0), np.random.RandomState(0), None])
def test_rng_state_is_restored_and_a_resampled_mask_fails(generator):
    class Drop(Module):
        def __init__(self, resamples):
            self.resamples, self.generator = resamples, generator

        def sample_mask(self, inp):
            return (self.generator or np.random).random(inp.x.shape) < 0.5

        def fprop(self, inp, out):
            self.mask = self.sample_mask(inp) if inp.training else 1
            out.x = inp.x * self.mask

        def bprop(self, inp, out):
            inp.dx = out.dx * (self.sample_mask(inp) if self.resamples else self.mask)

    assert check(Drop(resamples=False), (3, 4))
    assert check(Drop(resamples=True), (3, 4)).verdict == "fail"


def test_random_inputs_are_sampled_inside_the_domain():
    class Log(Module):
        def fprop(self, inp, out):
            out.x = np.log(inp.x)

        def bprop(self, inp, out):
            inp.dx = out.dx / inp.x

    assert_gradients(Log(), (3, 4))
    assert check(Log(), -np.ones(4)).verdict == "inconclusive"


def test_invalid_arguments_raise_descriptive_errors():
    with pytest.raises(ValueError, match="takes 2 input"):
        check(Euclidean(), (3, 4))
    with pytest.raises(ValueError, match="got 5 features"):
        check(Tanh(4), (3, 5))
    with pytest.raises(TypeError, match="instance of Module"):
        check(Tanh, (3, 4))


def test_call_count_and_peak_memory_are_bounded():
    assert check(NNLayer(617, 80, rng=0), (8, 617)).calls <= 100
    module = Linear(1000, 1000, rng=0)
    tracemalloc.start()
    try:
        assert check(module, (2, 1000))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4.5 * (module.weight.x.nbytes + module.weight.dx.nbytes)


def bbprop_without_square(self, inp, out):
    inp.ddx = out.ddx * (1 - out.x**2)
    self.bias.ddx += inp.ddx.sum(axis=0)


def bbprop_overwriting_param_ddx(self, inp, out):
    self.bias.ddx = 0
    Tanh.bbprop(self, inp, out)


@pytest.mark.parametrize(
    ("bbprop", "kind"),
    [(bbprop_without_square, "curvature"), (bbprop_overwriting_param_ddx, "overwrites")],
)
def test_an_incorrect_bbprop_is_located_inside_a_network(make_tanh, bbprop, kind):
    network = Sequential(NN2Layer(3, 5, 4, rng=0), make_tanh(4, bbprop=bbprop))
    assert {(f.kind, f.module) for f in check_bbprop(network, (2, 3)).findings} == {
        (kind, "layers[1]")
    }


def test_the_bbprop_of_a_cost_must_include_the_second_derivative():
    class NoSecondDerivative(Euclidean):
        def bbprop(self, inp, target, energy):
            inp.ddx = target.ddx = energy.ddx * (inp.x - target.x) ** 2

    assert (
        "second derivative" in check_bbprop(NoSecondDerivative(), (3, 2), (3, 2)).findings[0].hint
    )


def test_a_bbprop_that_skips_a_child_does_not_pass():
    class Skipping(Sequential):
        def bbprop(self, inp, out):
            self.layers[1].bbprop(out.saved.hidden[0], out)

    assert not check_bbprop(Skipping(Linear(3, 4), Tanh(4)), (2, 3))


def test_a_missing_bbprop_is_an_error():
    with pytest.raises(NotImplementedError, match="has no bbprop"):
        check_bbprop(PerceptronCost(), (3, 1), (3, 1))


class Centre(Module):
    """A minimal batch normalisation: subtract the batch mean or the running mean, and scale."""

    def __init__(self, bug=""):
        self.mean, self.scale, self.bug = Buffer(np.zeros(4)), Buffer(np.ones(4)), bug

    def fprop(self, inp, out):
        out.saved.scale = 1.0 if inp.training else self.scale.x.copy()
        out.x = (inp.x - (inp.x.mean(0) if inp.training else self.mean.x)) * out.saved.scale
        if inp.training:
            out.x += self.mean.x  # the output then depends on whether `mean` is restored
            self.mean.x = 0.9 * self.mean.x + 0.1 * inp.x.mean(0)
            self.scale.x = 0.9 * self.scale.x + 0.1 / (1 + inp.x.var(0))

    def bprop(self, inp, out):
        inp.dx = out.dx * (1 if self.bug == "scale" else out.saved.scale)
        if inp.training or self.bug == "mode":
            inp.dx -= out.dx.mean(0)


def test_a_module_with_buffers_is_checked_in_both_modes_and_not_modified():
    module = Centre()
    assert check(module, (3, 4))
    assert not module.mean.x.any() and (module.scale.x == 1).all()
    for bug in "mode", "scale":
        (finding,) = check(Sequential(Linear(2, 4, rng=0), Centre(bug)), (3, 2)).findings
        assert finding.module == "layers[1]" and "evaluation mode" in finding.hint


def test_a_bprop_that_modifies_saved_values_fails():
    class ModifiesSaved(Module):
        def fprop(self, inp, out):
            out.x = out.saved.derivative = np.exp(inp.x)

        def bprop(self, inp, out):
            out.saved.derivative *= out.dx
            inp.dx = out.saved.derivative

    assert "a second bprop" in check(ModifiesSaved(), (2, 3)).findings[0].hint


def test_wants_dx_false_must_not_change_parameter_gradients(make_tanh):
    def bprop(self, inp, out):
        if inp.wants_dx:
            Tanh.bprop(self, inp, out)

    (finding,) = check(make_tanh(4, bprop=bprop), (3, 4)).findings
    assert (finding.argument, finding.kind) == ("bias", "wants_dx")


@pytest.mark.parametrize("compare", [np.less, np.less_equal])
def test_ties_are_checked_when_inputs_are_specified_as_shapes(compare):
    class Maximum(Module):
        def fprop(self, a, b, out):
            out.x = np.maximum(a.x, b.x)

        def bprop(self, a, b, out):
            a.dx, b.dx = out.dx * (a.x >= b.x), out.dx * compare(a.x, b.x)

    assert bool(check(Maximum(), (2, 3), (2, 3))) == (compare is np.less)


def test_a_param_missing_from_named_params_is_inconclusive():
    class UnregisteredParam(Module):
        def __init__(self):
            self.holder = types.SimpleNamespace(gain=Param(np.ones(3)))

        def fprop(self, inp, out):
            out.x = inp.x * self.holder.gain.x

        def bprop(self, inp, out):
            inp.dx = out.dx * self.holder.gain.x

    assert "named_params" in check(UnregisteredParam(), (2, 3)).reason


def make_residual_network(depth, **replacements):
    blocks = [
        Residual(Linear(6, 6, rng=n), replacements.get(f"at_{n}", Tanh(6))) for n in range(depth)
    ]
    return Sequential(*blocks)


def test_the_call_count_of_a_deep_network_is_bounded(make_tanh):
    report = check(make_residual_network(30), (3, 6))
    assert report and len(report.checked) == 61 and report.calls < 150
    incorrect = make_residual_network(7, at_5=make_tanh(6, bprop=bprop_without_bias))
    assert {f.module.partition(".")[0] for f in check(incorrect, (3, 6)).findings} == {"layers[5]"}


def test_a_network_with_a_vanishing_gradient_is_checked_per_submodule():
    assert check(Sequential(*(Sigmoid(3, 0.01) for _ in range(9))), (2, 3))
