import tracemalloc

import numpy as np
import pytest

from bprop.machines import Chain, Classifier, Log, Standardise
from bprop.modules import NN2Layer
from bprop.trainers import Trainer


@pytest.mark.parametrize("validation", [None, 0.2])
@pytest.mark.parametrize("encoder", [None, Standardise()])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fit_copies_data_only_once(dtype, encoder, validation):
    x = np.random.default_rng(0).random((40_000, 200))
    labels = x[:, 0] > 0.5
    machine = Classifier(NN2Layer(200, 3, 2, rng=0), encoder=encoder, dtype=dtype)
    tracemalloc.start()
    Trainer(machine, batch_size=500, engine="numpy").fit(x, labels, 1, validation=validation)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.2 * x.nbytes


@pytest.mark.parametrize(
    ("engine", "batch", "shuffle"), [("numpy", 300, True), ("auto", 300, True), ("auto", 1, False)]
)
def test_memory_mapped_array_trains_identically_without_copy(engine, batch, shuffle, tmp_path):
    x = np.random.default_rng(0).random((200_003, 100), np.float32)
    np.save(tmp_path / "x.npy", x)

    def compute_losses(rows):
        machine = Classifier(NN2Layer(100, 20, 2, rng=0), encoder=Standardise())
        trainer = Trainer(machine, batch_size=batch, shuffle=shuffle, rng=0, engine=engine)
        history = trainer.fit(rows, x[:, 0] > 0.5, 3, validation=0.2)
        return history.train_loss + history.validation_loss

    expected = compute_losses(x)
    tracemalloc.start()
    mapped = compute_losses(np.load(tmp_path / "x.npy", mmap_mode="r"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert mapped == expected
    assert peak < 0.7 * x.nbytes  # a copy of `x` in the machine's dtype takes 2 * x.nbytes


def test_nan_in_memory_mapped_array_raises_before_training(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", float, (30_000, 100))
    x[29_000, 7] = np.nan
    machine = Classifier(NN2Layer(100, 3, 2), encoder=Chain(Log(), Standardise()))
    with pytest.raises(ValueError, match="row 29000, column 7"):
        Trainer(machine).fit(x, np.arange(30_000) % 2, validation=0.2)
