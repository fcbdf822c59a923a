import numpy as np
import pytest

from bprop.gradcheck import check_torch

torch = pytest.importorskip("torch")
torch.set_num_threads(1)  # thread synchronisation dominates on tiny tensors under CPU contention


def get_failed_arguments(report):
    return [finding.argument for finding in report.findings]


def make_scaled_cube(factor):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, gain, offset):
            ctx.save_for_backward(x, gain)
            return gain * x**3 + offset

        @staticmethod
        def backward(ctx, dy):
            x, gain = ctx.saved_tensors
            return dy * 3 * gain * x**2, factor * (dy * x**3).sum(0), None

    return Cube


def test_an_autograd_function_is_checked_for_the_selected_inputs():
    x, gain = torch.randn(3, 4, requires_grad=True), torch.randn(4, requires_grad=True)
    assert check_torch(make_scaled_cube(1), x, gain, 2.0)
    arrays = np.ones((3, 4)), np.ones(4), np.ones(4)
    assert "constants=[2]" in check_torch(make_scaled_cube(1), *arrays).reason
    assert check_torch(make_scaled_cube(1), *arrays, constants=[2])
    assert get_failed_arguments(check_torch(make_scaled_cube(-1), x, gain, 2.0)) == [1]
    assert check_torch(make_scaled_cube(-1), x, gain.detach(), 2.0).checked == (0,)
    assert get_failed_arguments(check_torch(lambda x, gain: x * gain.detach(), x, gain)) == [1]
    assert x.grad is None


def test_a_module_is_checked_without_being_modified():
    nn = torch.nn

    class Gained(nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.gain, self.factor = nn.Parameter(torch.ones(5)), factor

        def forward(self, x):
            return make_scaled_cube(self.factor).apply(x, self.gain, 0.0)

    def make_network(factor):
        parts = nn.Linear(4, 5), nn.BatchNorm1d(5), nn.ReLU(inplace=True), nn.Dropout(0.2)
        return nn.Sequential(*parts, Gained(factor))

    torch.manual_seed(0)
    correct, incorrect, x = make_network(1), make_network(2), torch.randn(6, 4)
    lstm, state = nn.LSTM(4, 2), torch.get_rng_state()
    assert check_torch(correct, x)
    assert check_torch(lstm, x)
    assert get_failed_arguments(check_torch(incorrect, x)) == ["4.gain"]
    assert torch.equal(state, torch.get_rng_state())
    assert correct[0].weight.dtype == torch.float32 and not correct[1].running_mean.any()


def make_function(forward, backward):
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Custom", (torch.autograd.Function,), methods)


def make_sine(backward):
    def forward(ctx, x):
        ctx.x, ctx.derivative = x, x.cos()
        return x.sin()

    return make_function(forward, backward)


def forward_two_outputs(ctx, x):
    ctx.set_materialize_grads(False)
    return 2 * x, 3 * x


def view_as_contiguous(x):
    return x.as_strided(x.shape, (x.shape[1], 1))


USAGE_BUGS = {
    "mutation": make_sine(lambda ctx, g: g.mul_(ctx.derivative)),
    "second call": make_sine(lambda ctx, g: ctx.derivative.mul_(g).clone()),
    "strides": make_sine(lambda ctx, g: view_as_contiguous(g) * ctx.derivative),
    "strides of the input": make_sine(lambda ctx, g: g * view_as_contiguous(ctx.x).cos()),
    "raised on a view": make_sine(
        lambda ctx, g: (g.view(-1) * ctx.derivative.flatten()).view(g.shape)
    ),
    "raised on None": make_function(forward_two_outputs, lambda ctx, g, h: 2 * g + 3 * h),
    "unused output": make_function(
        forward_two_outputs, lambda ctx, g, h: None if g is None or h is None else 2 * g + 3 * h
    ),
}


@pytest.mark.parametrize("name", USAGE_BUGS)
def test_backward_that_violates_the_autograd_calling_contract_fails(name):
    (finding,) = check_torch(USAGE_BUGS[name], torch.randn(3, 4)).findings
    assert name.startswith(finding.kind)


def test_an_incorrect_needs_input_grad_index_fails():
    def backward(ctx, g):
        return g if ctx.needs_input_grad[0] else None, -g if ctx.needs_input_grad[0] else None

    report = check_torch(make_function(lambda ctx, a, b: a - b, backward), *torch.randn(2, 3))
    assert [(f.argument, f.kind) for f in report.findings] == [(1, "needs_input_grad")]


def test_tensors_are_found_in_nested_and_keyword_arguments():
    incorrect = make_sine(lambda ctx, g: g).apply

    def f(pair, *, table, gain):
        return {"y": [pair[0] * incorrect(table["w"][0])], "z": gain * pair[1]}

    a, b, w = torch.randn(3, 4)
    assert get_failed_arguments(check_torch(f, (a, b), table={"w": [w]}, gain=0.5)) == [
        "table['w'][0]"
    ]


@pytest.mark.parametrize("factor", [1, 2])
def test_captured_parameters_are_checked_and_restored(factor):
    net = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    gain = torch.ones(4, requires_grad=True)
    gain.grad = torch.full((4,), 5.0)
    before = {name: x.clone() for name, x in net.state_dict().items()}
    address = net[0].weight.data_ptr()

    report = check_torch(
        lambda x: make_scaled_cube(factor).apply(net(x), gain, 0.0), torch.randn(5, 3)
    )
    assert len(report.checked) == 6 and len(report.findings) == factor - 1
    assert report.verdict == ("pass" if factor == 1 else "fail")
    for name, x in net.state_dict().items():
        assert torch.equal(x, before[name]) and x.dtype == before[name].dtype
    assert net[0].weight.grad is None and net[0].weight.data_ptr() == address
    assert gain.dtype == gain.grad.dtype == torch.get_default_dtype() == torch.float32
    assert (gain == 1).all() and (gain.grad == 5).all()


def test_lazy_modules_and_modules_with_stored_outputs_are_checked():
    class StoresOutput(torch.nn.LazyLinear):
        cls_to_become = None

        def forward(self, x):
            self.last = super().forward(x) + torch.zeros(2)
            return self.last

    module, x = StoresOutput(2), torch.randn(3, 4)
    assert check_torch(module, x).checked == (0, "weight", "bias")
    assert module.has_uninitialized_params()
    module(x)
    assert check_torch(module, x)


def test_complex_bfloat16_scalar_and_sparse_inputs_are_checked():
    z = torch.randn(3, dtype=torch.complex64)
    assert check_torch(torch.fft.fft, z)
    assert (
        check_torch(make_sine(lambda ctx, g: g * ctx.derivative), z).findings[0].kind == "conjugate"
    )
    assert check_torch(torch.tanh, torch.randn(3).bfloat16()).agreement < 1e-6
    assert check_torch(torch.sin, 0.3)
    assert check_torch(torch.nn.Embedding(4, 2, sparse=True), torch.tensor([1, 1, 3]))
    assert check_torch(torch.sparse.mm, torch.eye(3).to_sparse(), torch.randn(3, 2)).checked == (
        0,
        1,
    )


@pytest.mark.parametrize("factor", [1, 1.02])
def test_a_float32_only_kernel_is_checked(factor):
    w = torch.randn(4, 2)
    kernel = make_function(lambda ctx, x: x @ w, lambda ctx, g: factor * g @ w.T)
    assert check_torch(kernel, torch.randn(3, 4)).verdict == ("pass" if factor == 1 else "fail")


def test_a_probe_outside_the_domain_does_not_raise():
    p, labels = torch.tensor([0.2, 1 - 1e-6]), torch.tensor([0.0, 1.0])
    assert check_torch(torch.nn.functional.binary_cross_entropy, p, labels)


def test_a_nondifferentiable_argument_is_listed_in_a_note():
    x, labels, weight = torch.randn(3, 2), torch.tensor([0, 1, 1]), torch.rand(2)
    report = check_torch(torch.nn.functional.nll_loss, x, labels, weight=weight)
    assert report.checked == (0,) and "weight" in report.notes[0]


def test_order_2_checks_the_double_backward():
    x = torch.randn(4)
    assert check_torch(make_sine(lambda ctx, g: g * ctx.x.cos()), x, order=2)
    assert check_torch(torch.nn.Linear(4, 2), x, order=2)
    detached = make_sine(lambda ctx, g: g * ctx.derivative)
    assert check_torch(detached, x)
    assert "double backward" in check_torch(detached, x, order=2).findings[0].hint
    once = make_sine(torch.autograd.function.once_differentiable(lambda ctx, g: g * ctx.x.cos()))
    assert not check_torch(once, x, order=2)


@pytest.mark.parametrize("factor", [1, 1.01])
def test_jvp_must_be_consistent_with_the_backward_pass(factor):
    custom = make_sine(lambda ctx, g: g * ctx.derivative)
    custom.jvp = staticmethod(lambda ctx, tangent: factor * tangent * ctx.derivative)
    assert bool(check_torch(custom, torch.randn(5))) == (factor == 1)


def test_reentrant_checkpoints_and_precomputed_tensors_pass():
    from torch.utils.checkpoint import checkpoint

    layer, x = torch.nn.Linear(3, 2), torch.randn(4, 3)
    report = check_torch(lambda x: checkpoint(layer, x, use_reentrant=True), x)
    assert report and len(report.checked) == 3 and layer.weight.grad is None
    w = torch.randn(3, dtype=torch.float64, requires_grad=True)
    doubled = 2 * w
    report = check_torch(lambda x: x * doubled, x)
    assert report and "before the call" in report.notes[0] and w.grad is None


@pytest.mark.parametrize("seed", range(4))
def test_rounding_error_in_a_zero_gradient_passes(seed):
    x, gain = np.random.default_rng(seed).uniform(-9, 9, (2, 1))
    assert check_torch(torch.nn.functional.layer_norm, x, (1,), gain)


def test_a_piecewise_constant_function_with_zero_gradient_does_not_fail():
    x = torch.linspace(500, 900, 9)
    assert check_torch(lambda x: (x * 3.3).floor(), x).verdict != "fail"


def test_an_asymmetric_input_to_a_hermitian_operator_is_inconclusive():
    a = torch.tensor([[2.0, 5.0], [0.5, 3.0]])
    assert "symmetric" in check_torch(torch.linalg.pinv, a, hermitian=True).reason


def test_an_exported_module_has_its_parameters_checked(rng):
    program = torch.export.export(torch.nn.Linear(3, 2), (torch.zeros(4, 3),))
    report = check_torch(program.module(), rng.normal(size=(4, 3)))
    assert report and {"weight", "bias"} <= set(report.checked), report


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (2, "fail")])
def test_clear_saved_tensors_on_access_is_supported(factor, verdict):
    class Sine(torch.autograd.Function):
        clear_saved_tensors_on_access = True

        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, dy):
            (x,) = ctx.saved_tensors
            return factor * dy * x.cos()

    x = torch.linspace(-1, 1, 12).reshape(3, 4)
    assert check_torch(Sine, x, order=2).verdict == verdict
    assert check_torch(lambda x: Sine.apply(x).tanh(), x).verdict == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (0, "fail")])
def test_a_parameter_captured_by_a_lambda_is_checked(factor, verdict):
    class Gain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.ones(4))
            self.scale = lambda x: make_scaled_cube(factor).apply(x, self.gain, 0.0)

        def forward(self, x):
            return self.scale(x)

    report = check_torch(Gain(), torch.linspace(-1, 1, 12).reshape(3, 4))
    assert (report.verdict, report.checked) == (verdict, (0, "gain"))
