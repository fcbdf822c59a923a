import numpy as np
import pytest

from bprop.trainers import Perceptron, Trainer

CORNERS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])


@pytest.mark.parametrize("engine", ["numpy", "compiled"])
@pytest.mark.parametrize(("n_out", "n_classes"), [(1, 2), (3, 3)])
def test_updates_match_perceptron_rule(n_out, n_classes, engine):
    rng = np.random.default_rng(0)
    x, labels = rng.integers(-3, 4, (40, 4)), rng.integers(n_classes, size=40)
    expected = np.zeros((n_out, 5))
    for row, label in [*zip(x, labels, strict=True)] * 3:
        for weights, class_index in zip(expected, range(n_classes)[-n_out:], strict=True):
            target = 1 if label == class_index else -1
            if target * (weights @ [*row, 1]) <= 0:
                weights += 0.5 * target * np.array([*row, 1])

    trainer = Perceptron(4, n_out, lr=0.5, shuffle=False, engine=engine)
    assert trainer.fit(x, labels, epochs=3).engine == engine
    weight, bias = trainer.machine.params()
    assert np.array_equal(np.column_stack([weight.x, bias.x]), expected)


def test_fit_converges_on_separable_data():
    trainer = Perceptron(2, rng=0)
    history = trainer.fit(CORNERS, ["no", "no", "no", "yes"], epochs=100)
    assert history.stop_reason.startswith("converged") and history.epochs < 100
    assert trainer.machine.predict(CORNERS).tolist() == ["no", "no", "no", "yes"]


@pytest.mark.parametrize("shuffle", [False, True])
def test_fit_does_not_report_convergence_on_xor(shuffle):
    history = Perceptron(2, shuffle=shuffle, rng=0).fit(CORNERS, [0, 1, 1, 0], epochs=50)
    assert history.stop_reason == "ran all 50 epochs"


def test_checkpoint_loads_as_perceptron(tmp_path):
    Perceptron(2, rng=0).fit(CORNERS, [0, 0, 0, 1], epochs=1, checkpoint=tmp_path / "p.npz")
    resumed = Trainer.load(tmp_path / "p.npz")
    assert resumed.fit(CORNERS, [0, 0, 0, 1], epochs=100).stop_reason.startswith("converged")
