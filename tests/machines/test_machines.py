"""Tests of a machine's labels, targets, decisions and scores."""

import numpy as np
import pytest

from bprop import modules as m
from bprop.machines import Classifier, Regressor, Standardise, load
from bprop.trainers import LBFGS, SGD, Trainer

X = np.random.default_rng(0).normal(size=(60, 3))
CLASS_INDICES = X.argmax(axis=1)


class UnknownRange(m.Module):
    """An identity module that declares no `output_range`."""

    def fprop(self, inp, out):
        out.x = inp.x


def train(machine, x, y, optimiser=None, epochs=50):
    Trainer(machine, optimiser or LBFGS(), engine="numpy", rng=0).fit(x, y, epochs)
    return machine


@pytest.mark.parametrize(
    "names",
    [
        np.array(["pear", "apple", "fig"]),
        np.array(["pear", "apple", "fig"], object),
        np.array([70, -3, 5]),
        np.array([0.5, 0.25, 1.0]),
        np.array(["2020-03-01", "2020-01-01", "2020-02-01"], "datetime64[D]"),
    ],
    ids=lambda names: str(names.dtype),
)
def test_labels_of_any_dtype_round_trip(names):
    machine = train(Classifier(m.Linear(3, 3, rng=0), m.SoftmaxCE()), X, names[CLASS_INDICES])
    np.testing.assert_array_equal(machine.predict(X), names[CLASS_INDICES], strict=True)
    assert (machine.classes[machine.predict_proba(X).argmax(axis=1)] == names[CLASS_INDICES]).all()


@pytest.mark.parametrize(
    ("last", "cost", "targets", "low", "high"),
    [
        (m.Tanh(2), m.Euclidean(), None, -1, 1),
        (UnknownRange(), m.Euclidean(), None, -1, 1),
        (m.Sigmoid(2), m.Euclidean(), None, 0, 1),
        (m.Softmax(), m.Euclidean(), None, 0, 1),
        (m.Bias(2), m.SoftmaxCE(), None, 0, 1),
        (m.Bias(2), m.BinaryCE(), None, 0, 1),
        (m.Sigmoid(2), m.Euclidean(), np.array([0.1, 0.9]), 0.1, 0.9),
    ],
)
def test_cost_and_last_layer_determine_targets(last, cost, targets, low, high):
    machine = Classifier(m.Sequential(m.Linear(3, 2), last), cost, targets=targets)
    examples = machine.examples(X[:2], ["b", "a"], fit=True)
    assert examples.targets.tolist() == [[low, high], [high, low]]


@pytest.mark.parametrize(
    ("net", "cost", "targets", "threshold"),
    [
        (m.Tanh(1), None, None, 0),
        (m.Sigmoid(1), None, None, 0),
        (m.Identity(), m.BinaryCE(), None, 0),
        (UnknownRange(), None, (2, 4), 3),
    ],
)
def test_single_output_is_thresholded_at_midpoint(net, cost, targets, threshold):
    machine = Classifier(net, cost, targets=targets, classes=["no", "yes"])
    x = [[threshold - 0.01], [threshold + 0.01]]
    assert machine.predict(x).tolist() == ["no", "yes"]
    np.testing.assert_allclose(machine.predict_proba(x), 0.5, atol=0.01)


def test_single_output_of_unknown_range_requires_the_targets_argument():
    with pytest.raises(ValueError, match=r"targets=\(low, high\)"):
        Classifier(UnknownRange()).predict([[1.0]])


def test_softmax_before_cross_entropy_warns():
    with pytest.warns(UserWarning, match="takes logits"):
        Classifier(m.Softmax(), m.SoftmaxCE())


def test_classifier_score_accumulates_over_chunks():
    x = np.tile([[1.0, 0], [0, 1], [0, 1], [0, 1]], (1500, 1))
    score = Classifier(m.Identity(), classes=["z", "a"]).evaluate(x, ["z", "z", "z", "a"] * 1500)
    assert score.confusion.tolist() == [[1500, 3000], [0, 1500]]
    assert (score.error_rate, score.accuracy) == (0.5, 0.5)
    assert score.loss == pytest.approx((0.5 + 2.5 + 2.5 + 0.5) / 4)


def test_regressor_score_has_loss_rmse_and_mae():
    score = Regressor(m.Identity()).evaluate([[1], [2]], [4, -2])
    assert (score.loss, score.rmse, score.mae) == pytest.approx((6.25, 12.5**0.5, 3.5))


def test_evaluate_does_not_fit_classes_or_encoder():
    machine = Classifier(m.Linear(3, 3), encoder=Standardise())
    machine.evaluate(X, CLASS_INDICES)
    assert machine.classes is None
    assert not machine.encoder.fitted


def test_error_message_contains_the_unknown_label():
    machine = Classifier(m.Identity(), classes=[0, 1, 2])
    for labels, message in ([0, 7], "row 1 has the label 7"), (["0", "1"], "label '0'"):
        with pytest.raises(ValueError, match=message):
            machine.evaluate(X[:2], labels)


def test_predict_rejects_nan_outputs():
    machine = Classifier(m.Linear(3, 2))
    machine.net.weight.x[1] = np.nan
    with pytest.raises(FloatingPointError, match="NaN for row 0"):
        machine.predict(X)


@pytest.mark.parametrize("shape", [(60,), (60, 1)])
def test_predictions_have_the_targets_shape_and_units(shape):
    y = (1e6 + X @ [1e3, 0, -2e3]).reshape(shape)
    net = m.Sequential(m.Linear(3, 1, rng=0), m.Bias(1))
    machine = train(Regressor(net, target_encoder=Standardise()), X, y)
    np.testing.assert_allclose(machine.predict(X), y, atol=0.01, strict=True)
    assert machine.evaluate(X, y + 50).rmse == pytest.approx(50, abs=0.01)


def test_data_is_not_scaled_without_an_encoder():
    assert (Regressor(m.Identity()).predict(100 * X) == 100 * X).all()


def test_encoder_is_fitted_only_in_first_fit():
    machine = train(Regressor(m.Linear(3, 3), encoder=Standardise()), X, X, SGD(0), 1)
    train(machine, X + 9, X, SGD(0), 1)
    np.testing.assert_allclose(machine.encoder.offset, X.mean(axis=0))


def test_multiple_inputs_are_passed_as_tuple():
    machine = Regressor(m.Parallel(m.Linear(3, 1, 0), m.Linear(2, 1, 1), join=m.Add()))
    x, y = (X, X[::-1, :2]), X[:, 0] - X[::-1, 1]
    np.testing.assert_allclose(train(machine, x, y).predict(x), y, atol=1e-5)
    with pytest.raises(ValueError, match="takes 2 inputs; pass x as a tuple"):
        machine.predict(X)
    with pytest.raises(ValueError, match=r"\[60, 59\] rows"):
        machine.predict((X, X[1:, :2]))


def test_activations_are_keyed_by_module_path():
    net = m.NN2Layer(3, 4, 2, rng=0)
    x = np.tile(X, (50, 1))  # the row count exceeds the chunk size
    activations = Regressor(net).activations(x)
    assert list(activations) == list(net.named_modules())[1:]
    np.testing.assert_allclose(activations["layers[0].layers[0]"], net[0][0](x))
    np.testing.assert_allclose(activations["layers[0]"], net[0](x))
    np.testing.assert_allclose(activations["layers[1]"], net(x))


def test_activations_include_children_of_user_defined_container():
    class Pair(m.Module):
        def __init__(self):
            self.first, self.second = m.Linear(3, 2), m.Tanh(2)

        def fprop(self, inp, out):
            out.saved.hidden = m.State()
            self.first.fprop(inp, out.saved.hidden)
            self.second.fprop(out.saved.hidden, out)

    net = Pair()
    np.testing.assert_allclose(Regressor(net).activations(X)["first"], net.first(X))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cost": m.Euclidean}, "cost must be a module"),
        ({"encoder": Standardise}, r"Standardise\(\)"),
        ({"dtype": np.float16}, "float32 or float64"),
        ({"targets": (1, 0)}, "low < high"),
        ({"classes": ["a", "a"]}, "duplicate"),
    ],
)
def test_invalid_argument_raises_specific_error(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Classifier(m.Identity(), **options)


def test_row_shapes_are_stored_at_first_successful_fit(tmp_path):
    machine = Regressor(m.Sequential(m.Flatten(), m.Linear(6, 1, rng=0)))
    with pytest.raises(ValueError, match="5 features"):
        machine.examples(np.ones((4, 5)), np.ones(4), fit=True)
    assert machine.row_shapes is None
    machine.examples(np.ones((4, 2, 3)), np.ones(4), fit=True)
    machine.examples(np.ones((4, 6)), np.ones(4), fit=True)
    machine.save(tmp_path / "machine.npz")
    assert load(tmp_path / "machine.npz").row_shapes == ((2, 3),)
