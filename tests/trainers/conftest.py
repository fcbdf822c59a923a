import numpy as np
import pytest

from bprop.machines import Classifier
from bprop.modules import NN2Layer
from bprop.trainers import Trainer


@pytest.fixture
def rows():
    """Fifty read-only rows of three features, and two noisy classes."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(50, 3))
    y = (x[:, 0] + rng.normal(size=50) > 0).astype(int)
    x.flags.writeable = y.flags.writeable = False
    return x, y


@pytest.fixture
def make_trainer():
    """Return a factory of seeded numpy trainers, by default for a small classifier."""

    def create_trainer(optimiser=None, machine=None, **options):
        machine = machine or Classifier(NN2Layer(3, 4, 2, rng=0))
        return Trainer(machine, optimiser, **({"engine": "numpy", "rng": 0} | options))

    return create_trainer


@pytest.fixture
def weights():
    """Return a function that copies all of a trainer's weights into one vector."""
    return lambda trainer: np.concatenate([p.x.ravel() for p in trainer.machine.params()])
