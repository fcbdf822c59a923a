"""A machine processes large inputs in chunks, on several threads."""

import threading
import tracemalloc

import numpy as np
import pytest

from bprop.machines import Classifier, Regressor
from bprop.modules import LSTM, Embedding, Identity, NN2Layer, Select, Sequential

X = np.random.default_rng(0).standard_normal((150_000, 3))


def test_chunk_results_preserve_row_order():
    net = NN2Layer(3, 4, 3, rng=0)
    machine, expected = Classifier(net), net(X)
    np.testing.assert_allclose(machine.outputs(X), expected, atol=1e-14)
    np.testing.assert_allclose(machine.activations(X)["layers[0]"], net[0](X), atol=1e-14)
    labels = X.argmax(axis=1)
    assert machine.evaluate(X, labels).error_rate == np.mean(expected.argmax(axis=1) != labels)


def test_error_message_identifies_the_first_invalid_row():
    x = X.copy()
    x[[70_000, 75_000], 1] = np.nan
    with pytest.raises(ValueError, match="row 70000, column 1"):
        Classifier(NN2Layer(3, 4, 3, rng=0)).predict(x)


def test_user_defined_module_runs_on_calling_thread():
    threads = set()

    class RecordsThread(Identity):
        def fprop(self, inp, out):
            threads.add(threading.get_ident())
            out.x = inp.x

    Classifier(Sequential(NN2Layer(3, 4, 3, rng=0), RecordsThread())).predict(X)
    assert threads == {threading.get_ident()}


def test_sequence_prediction_has_bounded_memory():
    net = Sequential(Embedding(50, 16, rng=0), LSTM(16, 128, rng=0), Select(-1))
    tracemalloc.start()
    Regressor(net).predict(np.zeros((1500, 32), int))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 400e6  # a single batch would allocate over 1 GB
