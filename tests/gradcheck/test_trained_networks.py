"""The checker accepts a network in any state that results from training."""

import numpy as np
import pytest

from bprop.gradcheck import check, check_bbprop, jacobian
from bprop.machines import Regressor
from bprop.modules import BatchNorm, Linear, Sequential, Tanh
from bprop.trainers import SGD, Trainer


def test_a_network_without_gradients_after_a_compiled_fit_is_checked(rng):
    network = Sequential(Linear(3, 4, rng=0), Tanh(4), Linear(4, 1, rng=1))
    x, y = rng.normal(size=(8, 3)), rng.normal(size=(8, 1))
    Trainer(Regressor(network), SGD(0.1), engine="compiled").fit(x, y, epochs=2)
    for param in network.params():
        param.discard_dx()  # the last step may or may not have stored `param.dx`
    weights = [param.x.copy() for param in network.params()]

    assert check(network, x).checked == (0, *network.named_params())
    assert check_bbprop(network, x)
    assert np.abs(jacobian(network, x, argument="layers[0].weight").error).max() < 1e-8
    for param, weight in zip(network.params(), weights, strict=True):
        assert np.array_equal(param.x, weight)
        with pytest.raises(ValueError, match="unavailable"):
            param.dx.sum()


class DoubledWhenFrozen(BatchNorm):
    def bprop(self, inp, out):
        super().bprop(inp, out)
        inp.dx *= 2 if self.mean.frozen else 1


@pytest.mark.parametrize(("cls", "verdict"), [(BatchNorm, "pass"), (DoubledWhenFrozen, "fail")])
def test_a_frozen_network_is_checked_in_its_frozen_state(rng, cls, verdict):
    normalisation = cls(4)
    normalisation.mean.x, normalisation.variance.x = rng.uniform(0.5, 2, (2, 4))
    network = Sequential(Linear(3, 4, rng=0), normalisation, Tanh(4))
    assert check(network, (5, 3))

    report = check(network.freeze(), (5, 3))
    assert (report.verdict, report.checked) == (verdict, (0, *network.named_params())), report
    assert all(param.frozen for param in network.params())
