"""Tests of resuming a fit, in the same trainer or from a checkpoint."""

from pathlib import Path

import numpy as np
import pytest

from bprop import modules as m
from bprop.machines import Classifier, Standardise, load
from bprop.trainers import SGD, Adam, Cosine, DiagonalLM, EarlyStopping, Rprop, Trainer

OPTIMISERS = [
    SGD(Cosine(0.1, 6), 0.9),
    Adam(0.01, weight_decay=0.1),
    Rprop(),
    DiagonalLM(samples=9),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.npz"


def create_stochastic_machine(dtype=np.float64):
    shared = m.NNLayer(3, 3, rng=0)
    net = m.Sequential(m.GaussianNoise(), shared, m.Dropout(0.2), shared, m.Linear(3, 2, rng=1))
    return Classifier(net, m.SoftmaxCE(), encoder=Standardise(), dtype=dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("optimiser", OPTIMISERS, ids=lambda optimiser: type(optimiser).__name__)
def test_resumed_fit_is_bitwise_identical(optimiser, dtype, rows, path, make_trainer, weights):
    uninterrupted, resumed = (
        make_trainer(optimiser, create_stochastic_machine(dtype), batch_size=7) for _ in range(2)
    )
    losses = uninterrupted.fit(*rows, 6).train_loss
    resumed.fit(*rows, 2)
    resumed.save(path)
    for trainer in resumed, Trainer.load(path):
        assert trainer.fit(*rows, 4).train_loss == losses[2:]
        np.testing.assert_array_equal(weights(trainer), weights(uninterrupted), strict=True)


def test_fit_resumed_after_crash_matches_uninterrupted_fit(rows, path, make_trainer, weights):
    options = {"validation": 0.4, "stop": EarlyStopping(patience=6)}
    uninterrupted, crashed = (
        make_trainer(Adam(0.1), create_stochastic_machine()) for _ in range(2)
    )
    expected = uninterrupted.fit(*rows, 100, **options)
    crash_epoch = expected.best_epoch + 3  # the best weights must be loaded from the checkpoint
    with pytest.raises(ZeroDivisionError):
        crashed.fit(
            *rows,
            100,
            checkpoint=path,
            callbacks=lambda t, _: 1 / (crash_epoch - t.epoch),
            **options,
        )

    resumed = Trainer.load(path)
    assert resumed.epoch == crash_epoch - 1
    assert resumed.fit(*rows, 100 - resumed.epoch, **options) == expected
    assert (weights(resumed) == weights(uninterrupted)).all()


def test_resuming_with_different_metrics_resets_history(rows, path, make_trainer):
    make_trainer().fit(*rows, 3, checkpoint=path)
    history = Trainer.load(path).fit(*rows, 4, validation=0.2, stop=EarlyStopping())
    assert history.epochs == len(history.validation_loss) == len(history.score) == 4


def test_user_defined_schedule_must_be_passed_to_load(rows, path, make_trainer):
    def halve(epoch):
        return 0.5**epoch

    trainer = make_trainer(SGD(halve))
    trainer.fit(*rows, 2, checkpoint=path)
    assert Trainer.load(path, [halve]).optimiser.lr is halve
    with pytest.raises(ValueError, match=r"classes=\[halve\]"):
        Trainer.load(path)
    assert (load(path).outputs(rows[0]) == trainer.machine.outputs(rows[0])).all()


def test_trainer_load_rejects_machine_file(path):
    create_stochastic_machine().save(path)
    with pytest.raises(ValueError, match="contains no trainer"):
        Trainer.load(path)


# Never regenerate these files: they represent users' existing files. The checkpoint is from epoch 2
# of a fit on these rows, and the machine is from the end of epoch 5.
FORMAT_1 = Path(__file__).with_name("format1")
X = np.arange(96).reshape(24, 4) * 7 % 11
LABELS = np.array(["low", "high"])[(X[:, 0] > 4).astype(int)]
OUTPUTS = [[-3.898447503, 2.087620694], [2.932343971, -2.210166407]]


def test_version_1_machine_loads_and_predicts():
    machine = load(FORMAT_1 / "machine.npz")
    np.testing.assert_allclose(machine.outputs(X[:2]), OUTPUTS, atol=1e-8)
    assert machine.predict(X[:2]).tolist() == ["low", "high"]


def test_version_1_checkpoint_resumes():
    trainer = Trainer.load(FORMAT_1 / "checkpoint.npz")
    history = trainer.fit(X, LABELS, 3, validation=(X, LABELS), stop=EarlyStopping())
    assert history.epochs == 5
    np.testing.assert_allclose(trainer.machine.outputs(X[:2]), OUTPUTS, atol=1e-8)
