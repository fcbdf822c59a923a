import numpy as np
import pytest

from bprop.modules import Tanh


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def make_tanh():
    """A factory for instances of a Tanh subclass in which the given methods are replaced."""
    return lambda size, **methods: type("PatchedTanh", (Tanh,), methods)(size)
