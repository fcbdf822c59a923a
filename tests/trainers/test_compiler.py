"""The compiler as a trainer uses it: long programs, invalid indices, caching, and no llvmlite."""

import subprocess
import sys

import numpy as np
import pytest
from both_engines import assert_engines_agree, train_network, wrap_layer

from bprop import modules as m
from bprop.engine import program
from bprop.jit.tracing import FunctionTracer
from bprop.machines import Regressor
from bprop.trainers import SGD, Adam, Trainer


class Loop(m.Identity):
    def __init__(self, length):
        self.length = length

    def fprop(self, inp, out):
        states = np.zeros_like(inp.x, shape=(self.length, *inp.x.shape))
        for t in range(self.length):
            states[t] = np.tanh(inp.x + 0.5 * states[t - 1][:, ::-1])
        out.x = states.mean(axis=0)


class LookUp(m.Module):
    def __init__(self, to_index=lambda x: x.astype(int)):
        self.table, self.to_index = m.Param(np.arange(10.0)[:, None]), to_index

    def fprop(self, inp, out):
        out.x = self.table.x[self.to_index(inp.x[:, 0])]

    def bprop(self, inp, out):
        np.add.at(self.table.dx, self.to_index(inp.x[:, 0]), out.dx)


@pytest.fixture
def programs(monkeypatch):
    """An empty program cache, which records the programs that are compiled."""
    monkeypatch.setattr(program, "_programs", program.OrderedDict())
    return program._programs


def test_code_size_is_independent_of_loop_length(programs):
    for length in 100, 1000:
        assert_engines_agree(lambda n=length: wrap_layer(Loop(n)), rows=10, epochs=1)
    short, long = (entry.text.count("\n") for entry in programs.values())
    assert long < 1.2 * short


def test_200_residual_blocks_compile():
    def build_network():
        blocks = [m.Residual(m.Linear(3, 3, rng=seed), m.Tanh(3)) for seed in range(200)]
        return wrap_layer(m.Sequential(*blocks))

    assert_engines_agree(build_network, lambda: SGD(1e-9), rows=5, epochs=1, tolerance=1e-6)


def test_hyperparameter_sweep_compiles_once(programs):
    for rate, decay, gain in (0.01, 0.02, 1.5), (0.003, 0.07, 2.5):
        assert_engines_agree(
            lambda gain=gain: wrap_layer(m.Sigmoid(3, gain)),
            lambda rate=rate, decay=decay: Adam(rate, weight_decay=decay),
        )
    assert len(programs) == 1


@pytest.mark.parametrize("invalid_index", [10, -11, 1e9])
@pytest.mark.parametrize("engine", ["numpy", "auto", "compiled"])
def test_index_error_contains_the_module_name(engine, invalid_index):
    ids = np.arange(40.0)[:, None] % 10
    ids[33] = invalid_index
    trainer = Trainer(Regressor(LookUp()), batch_size=4, shuffle=False, engine=engine)
    with pytest.raises(IndexError, match=r"LookUp.*out of bounds"):
        trainer.fit(ids, ids)


def test_integer_too_large_for_dtype_falls_back_to_numpy():
    def train(engine):
        ids = np.arange(40.0)[:, None]
        net = LookUp(lambda x: x.astype(int) * 1_000_003 % 10)
        trainer = Trainer(
            Regressor(net, dtype=np.float32), batch_size=4, shuffle=False, engine=engine
        )
        return trainer.fit(ids, ids, 3).train_loss

    with pytest.warns(UserWarning, match="exact range"):
        assert train("auto") == train("numpy")


def test_program_text_contains_fused_update():
    trainer = Trainer(Regressor(m.Linear(4, 3)), batch_size=5)
    with pytest.raises(ValueError, match="call fit or step first"):
        trainer.program()
    trainer.fit(np.ones((10, 4)), np.ones((10, 3)), 1)
    assert "weight[" in (line := trainer.program().splitlines()[-1])
    assert "- (rate * sum(" in line


WITHOUT_LLVMLITE = """
import sys
sys.modules["llvmlite"] = None
import numpy as np
from bprop.machines import Regressor
from bprop.modules import Linear
from bprop.trainers import Trainer

trainer, x = Trainer(Regressor(Linear(2, 2))), np.eye(2)
history = trainer.fit(x, x, 50)
assert history.train_loss[-1] < history.train_loss[0]
assert trainer.step(x, x) > trainer.step(x, x)
assert len({trainer.machine.predict(x).tobytes() for _ in range(30)}) == 1
print(history.engine, history.engine_reason)
"""


def test_missing_llvmlite_falls_back_to_numpy_with_reason():
    run = subprocess.run([sys.executable, "-c", WITHOUT_LLVMLITE], capture_output=True, text=True)
    assert run.stdout.startswith("numpy the compiler needs llvmlite"), run.stderr
    assert run.stderr.count("training in numpy") == 1


def test_invalid_bprop_cpu_raises(monkeypatch):
    monkeypatch.setenv("BPROP_CPU", "fast")
    with pytest.raises(ValueError, match="BPROP_CPU is 'fast'"):
        train_network("auto", lambda: wrap_layer(m.ReLU()))


def test_subsequent_fit_retraces_only_after_a_mutation(monkeypatch):
    traces, trace = [], FunctionTracer.trace

    def count_trace(*args, **kwargs):
        traces.append(1)
        return trace(*args, **kwargs)

    monkeypatch.setattr(FunctionTracer, "trace", count_trace)
    x, results = np.random.default_rng(0).normal(size=(3, 12, 4)), []
    for engine in "numpy", "compiled":
        machine = Regressor(wrap_layer(m.Sigmoid(3)))
        trainer = Trainer(machine, Adam(), batch_size=5, rng=0, engine=engine)
        for rows in x:
            trainer.fit(rows, rows[:, :3], 2)
        assert len(traces) == (2 if engine == "compiled" else 0)  # one trace per batch size
        machine.net[1].gain = 3.0
        trainer.fit(x[0], x[0, :, :3], 2)
        machine.cost = m.Absolute()
        trainer.fit(x[0], x[0, :, :3], 2)
        results.append(machine.net[0].weight.x)
    np.testing.assert_allclose(*results, atol=1e-12)
