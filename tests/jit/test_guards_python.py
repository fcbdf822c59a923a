"""Constructs of Python 3.14 and 3.15 compile like their older equivalents."""

import subprocess
import sys
import textwrap

import pytest

requires_python_315 = pytest.mark.skipif(sys.version_info < (3, 15), reason="needs Python 3.15")

SCRIPT = """
import numpy as np
from bprop.machines import Regressor
from bprop.modules import Linear, Module, Sequential
from bprop.trainers import SGD, Trainer

{setup}

class Gain(Module):
    def fprop(self, inp, out):
        out.x = inp.x * get_gain()

    def bprop(self, inp, out):
        inp.dx = out.dx * get_gain()

x = np.random.default_rng(0).normal(size=(16, 3))
machines = [Regressor(Sequential(Linear(3, 3, rng=0), Gain())) for _ in range(2)]
trainers = [
    Trainer(machine, SGD(0.01), batch_size=4, rng=0, engine=engine)
    for machine, engine in zip(machines, ["compiled", "numpy"])
]
for _ in range(2):
    losses = [trainer.fit(x, x, epochs=2).train_loss for trainer in trainers]
    np.testing.assert_allclose(*losses)
    {mutation}
"""


def run_script(directory, setup, mutation="", options=()):
    """Train on both engines before and after `mutation`, in a new interpreter."""
    (directory / "settings").mkdir()
    (directory / "settings" / "__init__.py").write_text("lazy from .gains import GAIN")
    (directory / "settings" / "gains.py").write_text("GAIN = 2.0")
    script = directory / "script.py"
    script.write_text(SCRIPT.format(setup=textwrap.dedent(setup), mutation=mutation))
    result = subprocess.run([sys.executable, *options, script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_integer_functions_and_deferred_annotations_compile(tmp_path):
    setup = """
        import math
        from numpy.typing import NDArray

        def get_gain():
            def double(value: NDArray) -> Undefined:
                return 2 * value
            return double(math.isqrt(4) + math.gcd(4, 6))
    """
    run_script(tmp_path, setup)


@requires_python_315
def test_lazy_imports_compile_and_are_guarded(tmp_path):
    setup = """
        lazy import settings.gains
        lazy from settings.gains import GAIN

        def get_gain():
            return settings.GAIN + settings.gains.GAIN + GAIN
    """
    run_script(tmp_path, setup, "settings.gains.GAIN = 1.0")


@requires_python_315
def test_frozendict_and_sentinel_compile_when_all_imports_are_lazy(tmp_path):
    setup = """
        import math

        MISSING = sentinel("MISSING")
        OPTIONS = frozendict(gains=[2.0])

        def get_gain(default=MISSING):
            return np.sqrt(OPTIONS["gains"][0]) * math.pi if default is MISSING else default
    """
    run_script(tmp_path, setup, "OPTIONS['gains'][0] = 1.0", ["-X", "lazy_imports=all"])
