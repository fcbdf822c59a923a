"""Compose a machine from an encoder, a residual network and a cost; train, save and load it."""

import tempfile
from pathlib import Path

import numpy as np

from bprop.datasets import load_spambase
from bprop.machines import Chain, Classifier, Log, Standardise, load
from bprop.modules import Bias, Dropout, Linear, NNLayer, Residual, Sequential, SoftmaxCE
from bprop.trainers import Adam, EarlyStopping, Trainer, holdout

rng = np.random.default_rng(0)
spam = load_spambase()
train, test = holdout(len(spam.x), 0.25, rng, spam.labels)

net = Sequential(
    NNLayer(57, 24, rng),
    Residual(Dropout(0.2), NNLayer(24, 24, rng)),
    Linear(24, 2, rng),
    Bias(2),
)
machine = Classifier(net, SoftmaxCE(), encoder=Chain(Log(0.1), Standardise()))
history = Trainer(machine, Adam(lr=0.003), rng=rng).fit(
    spam.x[train], spam.labels[train], epochs=100, validation=0.2, stop=EarlyStopping(patience=5)
)
print(net)
print(history.stop_reason)

with tempfile.TemporaryDirectory() as directory:
    machine.save(Path(directory, "spam.npz"))
    loaded = load(Path(directory, "spam.npz"))
print(f"test error {loaded.evaluate(spam.x[test], spam.labels[test]).error_rate:.2%}")
