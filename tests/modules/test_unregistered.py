"""Training reports parameters that are hidden in helper objects and closures."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

from bprop import modules as m
from bprop.machines import Regressor
from bprop.trainers import Trainer

X = np.random.default_rng(0).normal(size=(6, 3))


@dataclasses.dataclass(slots=True)
class Config:
    weight: object


class Configured(m.Identity):
    def __init__(self, config):
        self.config = config


def create_trainer(config, linear=None):
    net = m.Sequential(linear or m.Linear(3, 1), Configured(config))
    return Trainer(Regressor(net), engine="numpy")


@pytest.mark.parametrize(
    "wrap", [Config, lambda weight: [SimpleNamespace(weight=weight)], lambda weight: lambda: weight]
)
def test_hidden_param_is_rejected_by_path(wrap):
    trainer = create_trainer(wrap(m.Param(1.0)))
    message = r"net\.layers\[1\]\.config(\[0\])?\.weight is inside"
    with pytest.raises(m.ModuleError, match=message):
        trainer.fit(X, X[:, 0], 1)
    with pytest.raises(m.ModuleError, match=message):
        trainer.step(X, X[:, 0])


@pytest.mark.filterwarnings("error")
def test_tied_and_frozen_params_and_other_trainers_are_accepted():
    linear = m.Linear(3, 1)
    config = Config([linear.weight, m.Linear(3, 1).freeze(), create_trainer(None)])
    assert create_trainer(config, linear).fit(X, X[:, 0], 1).epochs == 1


@pytest.mark.parametrize("select", [lambda teacher: teacher, lambda teacher: teacher.weight])
def test_other_network_causes_a_warning_and_is_not_trained(select):
    teacher = m.Linear(3, 1)
    expected = teacher.weight.x.copy()
    with pytest.warns(UserWarning, match=r"config\.weight is inside"):
        create_trainer(Config(select(teacher))).fit(X, X[:, 0], 1)
    np.testing.assert_array_equal(teacher.weight.x, expected)
