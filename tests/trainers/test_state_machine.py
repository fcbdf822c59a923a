"""Any sequence of operations gives numpy's results, and leaves the weights of a completed step."""

import contextlib
import copy
import linecache
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from bprop import modules as m
from bprop.machines import Regressor
from bprop.trainers import SGD, Adam, DivergenceError, EarlyStopping, Trainer, prune

X = np.random.default_rng(0).normal(size=(10, 3))
Y = np.tanh(X @ np.random.default_rng(1).normal(size=(3, 2)))
BATCH_SIZE = 4
TOLERANCE = {"rtol": 1e-6, "atol": 1e-8}


class Leaky(m.Module):
    """A user-defined module with a setting, a scratch attribute and a counter."""

    def __init__(self, slope=0.1):
        self.slope, self.count = slope, m.Buffer(0)

    def fprop(self, inp, out):
        self.mask = inp.x > 0
        if inp.training:
            self.count.x += 1
        out.x = np.where(self.mask, 1, self.slope) * inp.x

    def bprop(self, inp, out):
        inp.dx = np.where(self.mask, 1, self.slope) * out.dx

    def bbprop(self, inp, out):
        inp.ddx = np.where(self.mask, 1, self.slope) ** 2 * out.ddx


def create_machine(seed):
    layers = m.Linear(3, 4, rng=seed), m.BatchNorm(4), Leaky(), m.Dropout(0.1)
    return Regressor(m.Sequential(*layers, m.Linear(4, 2, rng=seed)))


def get_layers(trainer):
    return getattr(trainer.machine.net, "net", trainer.machine.net).layers


def copy_values(trainer):
    return np.concatenate([variable.x.ravel() for variable in trainer.machine.variables()])


@contextlib.contextmanager
def interrupt_at_line(line_index):
    """Raise KeyboardInterrupt at the `line_index`-th (1-based) line event in bprop's code.

    Yields a one-element list that contains the number of line events traced.
    """
    line_count = [0]

    def trace_line(frame, event, argument):
        # A line event also precedes `__exit__`, where Python never delivers a real signal.
        source = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
        if event == "line" and not source.lstrip().startswith("with "):
            line_count[0] += 1
            if line_count[0] == line_index:
                raise KeyboardInterrupt
        return trace_line

    def trace_call(frame, event, argument):
        is_library = frame.f_globals.get("__name__", "").startswith("bprop.")
        return trace_line if is_library else None

    previous = sys.gettrace()
    sys.settrace(trace_call)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield line_count
    finally:
        sys.settrace(previous)


SETTINGS = [
    lambda trainer: setattr(trainer.optimiser, "lr", 0.02),
    lambda trainer: setattr(trainer.optimiser, "weight_decay", 0.1),
    lambda trainer: setattr(trainer, "optimiser", Adam(0.01, eps=1e-3)),
    lambda trainer: setattr(trainer, "clip", 0.5),
    lambda trainer: setattr(get_layers(trainer)[2], "slope", 0.3),
    lambda trainer: setattr(trainer.machine, "cost", m.Huber()),
]
OPERATIONS = {
    "fit": lambda trainer: trainer.fit(X, Y, 2),
    "step": lambda trainer: trainer.step(X[:BATCH_SIZE], Y[:BATCH_SIZE]),
    "predict": lambda trainer: trainer.machine.predict(X),
}


class Training(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        options = {"batch_size": BATCH_SIZE, "shuffle": False, "rng": 0}
        self.trainers = [
            Trainer(create_machine(0), SGD(0.05, 0.5), engine=engine, **options)
            for engine in ("numpy", "auto")
        ]

    @rule(has_validation=st.booleans())
    def fit(self, has_validation):
        options = {"validation": (X, -Y), "stop": EarlyStopping(2)} if has_validation else {}
        expected, actual = (trainer.fit(X, Y, 3, **options) for trainer in self.trainers)
        assert actual.engine == "compiled"
        np.testing.assert_allclose(actual.train_loss, expected.train_loss, **TOLERANCE)

    @rule(row_count=st.sampled_from([BATCH_SIZE, 10]))
    def step(self, row_count):
        for _ in range(2):
            losses = [trainer.step(X[:row_count], Y[:row_count]) for trainer in self.trainers]
            np.testing.assert_allclose(*losses, **TOLERANCE)

    @rule()
    def predict(self):
        expected = self.trainers[0].machine.net(X)
        for _ in range(18):
            np.testing.assert_allclose(self.trainers[1].machine.predict(X), expected, **TOLERANCE)

    @rule(change=st.sampled_from(SETTINGS))
    def change_setting(self, change):
        for trainer in self.trainers:
            change(trainer)

    @rule(seed=st.integers(1, 3))
    def replace_layer(self, seed):
        for trainer in self.trainers:
            get_layers(trainer)[1:3] = m.BatchNorm(4), Leaky(seed / 10)

    @rule(seed=st.integers(1, 3))
    def replace_machine(self, seed):
        for trainer in self.trainers:
            trainer.machine = create_machine(seed)

    @rule(index=st.integers(0, 2), is_frozen=st.booleans())
    def set_layer_frozen(self, index, is_frozen):
        for trainer in self.trainers:
            get_layers(trainer)[index].freeze(is_frozen)

    @rule()
    def prune(self):
        for trainer in self.trainers:
            prune(trainer, X, Y, 0.2)

    @rule()
    def save_and_load(self):
        with tempfile.TemporaryDirectory() as directory:
            self.trainers[1].save(Path(directory, "run.npz"))
            self.trainers[1] = Trainer.load(Path(directory, "run.npz"), classes=[Leaky])

    @rule(name=st.sampled_from(["fit", "step"]))
    def diverge(self, name):
        for trainer in self.trainers:
            before, optimiser = copy_values(trainer), trainer.optimiser
            old = optimiser.lr, optimiser.weight_decay
            optimiser.lr = optimiser.weight_decay = 1e300
            optimiser.decoupled = True
            try:
                OPERATIONS[name](trainer)
            except DivergenceError:
                assert (copy_values(trainer) == before).all()
            else:
                raise AssertionError(f"{name} did not diverge")
            (optimiser.lr, optimiser.weight_decay), optimiser.decoupled = old, False

    @rule(name=st.sampled_from(list(OPERATIONS)), index=st.integers(0, 1), fraction=st.floats(0, 1))
    def interrupt(self, name, index, fraction):
        operation, trainer = OPERATIONS[name], self.trainers[index]
        for each in self.trainers:
            operation(each)
        with interrupt_at_line(None) as line_count:
            operation(trainer)
        operation(self.trainers[1 - index])

        reference = copy.deepcopy(self.trainers[0])
        completed = [copy_values(reference)]
        for start in {"fit": [0, 4, 8] * 2, "step": [0], "predict": []}[name]:
            reference.step(X[start : start + BATCH_SIZE], Y[start : start + BATCH_SIZE])
            completed.append(copy_values(reference))
        with interrupt_at_line(round(fraction * line_count[0])):
            operation(trainer)
        assert any(np.allclose(copy_values(trainer), x, **TOLERANCE) for x in completed)

        # The interrupted trainer continues, and a deep copy of it replaces the other trainer.
        self.trainers[1 - index] = copy.deepcopy(trainer)
        self.trainers[1 - index].engine = "auto" if index == 0 else "numpy"

    @invariant()
    def check_that_the_engines_agree(self):
        np.testing.assert_allclose(*map(copy_values, self.trainers), **TOLERANCE)

    @invariant()
    def check_that_pruned_weights_are_zero(self):
        net = self.trainers[1].machine.net
        if isinstance(net, m.Pruned):
            assert sum((weight.x == 0).sum() for weight in net.params() if weight.x.ndim > 1) >= 2


def test_interleaved_operations_match_numpy():
    Training.TestCase.settings = settings(max_examples=15, stateful_step_count=15)
    with warnings.catch_warnings(action="error", category=UserWarning):
        Training.TestCase().runTest()


def test_interrupt_at_any_line_of_a_compiled_fit_leaves_state_at_a_step_boundary():
    trainer = Trainer(Regressor(m.NNLayer(3, 2, rng=0)), Adam(0.01), batch_size=None)
    trainer.fit(X, Y, 1)
    with interrupt_at_line(None) as line_count:
        trainer.fit(X, Y, 1)
    for line_index in range(1, line_count[0]):
        before, reference = copy_values(trainer), copy.deepcopy(trainer)
        reference.engine = "numpy"
        reference.step(X, Y)
        with interrupt_at_line(line_index):
            trainer.fit(X, Y, 1)
        after = copy_values(trainer)
        assert (after == before).all() or np.allclose(after, copy_values(reference), 0, 1e-12)
