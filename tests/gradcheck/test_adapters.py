import numpy as np

from bprop.gradcheck import check_object, check_pair


def get_failed_arguments(report):
    return [finding.argument for finding in report.findings]


def test_check_pair_checks_gradients_without_modifying_arguments(rng):
    def forward(x, w, settings):
        settings["calls"] += 1
        return settings["gain"] * x @ w, (x, w, settings["gain"])

    def backward(dout, cache, factor=1):
        x, w, gain = cache
        return gain * dout @ w.T, factor * gain * x.T @ dout

    inputs = rng.normal(size=(3, 4)), rng.normal(size=(4, 2)), {"gain": 3, "calls": 0}
    assert check_pair(forward, backward, *inputs)
    assert get_failed_arguments(
        check_pair(forward, lambda *a: backward(*a, factor=2), *inputs)
    ) == [1]
    assert inputs[2]["calls"] == 0


class Dense:
    def __init__(self, includes_bias):
        self.W, self.b = np.linspace(-1, 1, 8).reshape(4, 2), np.zeros(2)
        self.includes_bias = includes_bias

    def forward(self, x):
        self.x = x
        return np.sin(x @ self.W + self.b)

    def backward(self, dout):
        dz = dout * np.cos(self.x @ self.W + self.includes_bias * self.b)
        self.dW, self.grad_b, self.dx = self.x.T @ dz, dz.sum(0), dz @ self.W.T
        return self.dx


def test_check_object_pairs_parameters_with_gradient_attributes(rng):
    layer, x = Dense(True), rng.normal(size=(3, 4))
    report = check_object(layer, x)
    assert report and report.checked == (0, "W", "b")
    assert not hasattr(layer, "x")
    assert check_object(layer, x, gradients={"W": "dW"}).checked == (0, "W")
    assert "b" in get_failed_arguments(check_object(Dense(False), x))
