"""Ids, sequences, soft labels and pruning, through the public interface of machines."""

import numpy as np
import pytest

from bprop import modules as m
from bprop.machines import Classifier, Regressor, Standardise, load
from bprop.trainers import LBFGS, SGD, Adam, DiagonalLM, Rprop, Trainer, prune, saliencies

RNG = np.random.default_rng(0)
IDS = [RNG.integers(4, size=RNG.integers(2, 7)) for _ in range(60)]
TAGS = [
    np.array(["even", "odd"])[np.r_[0, ids[:-1]] % 2] for ids in IDS
]  # each tag is the parity of the previous id
X = RNG.normal(size=(80, 4))


def fit_machine(machine, x, y, epochs=1, optimiser=None, **settings):
    trainer = Trainer(machine, optimiser or Adam(0.05), rng=0, progress=False, engine="numpy")
    trainer.fit(x, y, epochs, **settings)
    return trainer


def build_tagger(n_out=2):
    layers = m.Embedding(4, 4, rng=0), m.GRU(4, 6, rng=1), m.Linear(6, n_out, rng=2), m.Bias(n_out)
    return m.Sequential(m.Padding(-1), *layers)


# Tests of id inputs


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("invalid_id", [-1, 2.5, 5, 1e30])
def test_invalid_id_raises_with_the_module_name(invalid_id, dtype):
    machine = Regressor(m.Sequential(m.Embedding(5, 1), m.Flatten()), dtype=dtype)
    x = np.array([[0], [1], [4], [invalid_id]])
    for entry_point in machine.predict, lambda x: fit_machine(machine, x, np.ones(4)):
        with pytest.raises(m.ModuleError, match=r"Embedding\(5, 1\) got the id .* 0 to 4"):
            entry_point(x)


def test_float32_rejects_ids_that_it_cannot_represent():
    table = m.Embedding(3, 1)
    table.n_ids = 2**24 + 1  # allocating a table of this size would slow the tests
    with pytest.raises(m.ModuleError, match="float64"):
        Regressor(table, dtype=np.float32).predict([[1]])
    table.n_ids = 2**24
    with pytest.raises(m.ModuleError, match="got the id 16777216"):
        Regressor(table, dtype=np.float32).predict([[2**24 + 1]])


def test_sgd_updates_only_the_embedding_rows_that_were_read():
    table = m.Embedding(6, 2, rng=0)
    before = table.weight.x.copy()
    fit_machine(Regressor(table), [[1, 4], [4, 4]], np.ones((2, 2, 2)), optimiser=SGD(0.1))
    assert np.flatnonzero((table.weight.x != before).any(axis=1)).tolist() == [1, 4]


def test_batch_norm_statistics_ignore_a_last_batch_of_one_row():
    norm = m.BatchNorm(4, momentum=1)
    Trainer(Regressor(norm), shuffle=False, engine="numpy").fit(X[:33], X[:33], 1)
    np.testing.assert_allclose(norm.variance.x, X[:32].var(axis=0, ddof=1))


# Tests of per-position targets


@pytest.mark.parametrize(("n_out", "cost"), [(2, m.SoftmaxCE()), (1, m.BinaryCE()), (2, None)])
def test_a_classifier_learns_a_label_per_position(n_out, cost, tmp_path):
    x, y = m.pad_sequences(IDS, -1), m.pad_sequences(TAGS, "")
    machine = Classifier(build_tagger(n_out), cost)
    history = fit_machine(machine, x, y, 80, validation=(x, y)).history
    machine.save(tmp_path / "tagger.npz")
    machine = load(tmp_path / "tagger.npz")
    assert machine.classes.tolist() == ["even", "odd"]
    assert (machine.predict(x) == y)[x >= 0].all()
    assert machine.predict_proba(x).shape == (*x.shape, 2)
    assert machine.evaluate(x, y).confusion.sum() == sum(map(len, IDS))
    assert history.validation_error[-1] == 0


def test_scores_are_independent_of_padding_length_and_padding_labels():
    def compute_scores(extra, padding_label):
        x = np.pad(m.pad_sequences(IDS, -1), [(0, 0), (0, extra)], constant_values=-1)
        y = np.full(x.shape, padding_label, object)
        y[x >= 0] = np.concatenate(TAGS)
        machine = Classifier(build_tagger(), m.SoftmaxCE())
        fit_machine(machine, x, y)
        score = machine.evaluate(x, y)
        return score.loss, score.error_rate

    assert compute_scores(0, "odd") == pytest.approx(compute_scores(3, None), rel=1e-10)


def test_regressor_scores_exclude_padding():
    x, y = m.pad_sequences(IDS, -1), m.pad_sequences(IDS, 1000)
    machine = Regressor(build_tagger(1))
    fit_machine(machine, x, y)
    errors = np.concatenate([machine.predict([ids])[0] - ids for ids in IDS])
    score = machine.evaluate(x, y)
    assert score.rmse == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert score.mae == pytest.approx(np.abs(errors).mean())
    assert score.loss == pytest.approx(0.5 * np.sum(errors**2) / len(IDS))


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([0, 1], r"label for each.*Select\(-1\)"),
        ([[0, 1], [1, 0]], r"\(3,\) positions.*\(2,\)"),
        ([[0, 1, 9], [1, np.nan, 9]], "row 1 has no label"),
        ([[0, 1, 9], [1, 2, 9]], "3 classes"),
    ],
)
def test_label_shape_that_mismatches_the_sequence_shape_raises(y, message):
    with pytest.raises(ValueError, match=message):
        fit_machine(Classifier(build_tagger()), [[1, 2, -1], [3, 0, -1]], y)


def test_unknown_label_raises_with_its_row_index():
    with pytest.raises(ValueError, match="row 1 has the label 7"):
        Classifier(build_tagger(), classes=[0, 1]).evaluate([[1, -1], [3, 0]], [[0, 9], [1, 7]])


def test_encoder_is_rejected_for_a_padded_network():
    with pytest.raises(ValueError, match="before padding"):
        Classifier(build_tagger(), encoder=Standardise())
    with pytest.raises(ValueError, match="before padding"):
        fit_machine(Regressor(build_tagger(1), target_encoder=Standardise()), [[1, -1]], [[0.5, 0]])


# Tests of soft labels


@pytest.mark.parametrize(("n_out", "cost"), [(2, m.SoftmaxCE()), (1, m.BinaryCE()), (2, None)])
def test_soft_labels_are_learned_as_probabilities(n_out, cost):
    p = np.array([[0.2, 0.8], [0.9, 0.1]])
    machine = Classifier(m.Linear(2, n_out, rng=0), cost, classes=["no", "yes"])
    fit_machine(machine, np.eye(2), p, 50, LBFGS())
    np.testing.assert_allclose(machine.predict_proba(np.eye(2)), p, atol=1e-5)
    assert machine.predict(np.eye(2)).tolist() == ["yes", "no"]
    assert machine.evaluate(np.eye(2), p).error_rate == 0


def test_one_hot_targets_and_labels_produce_equal_scores():
    x, y = m.pad_sequences(IDS, -1), m.pad_sequences([ids % 2 for ids in IDS], 0)
    one_hot = np.eye(2)[y] * (x >= 0)[..., None]
    hard, soft = (Classifier(build_tagger(), m.SoftmaxCE()).evaluate(x, t) for t in (y, one_hot))
    assert soft.loss == pytest.approx(hard.loss)
    assert (soft.confusion == hard.confusion).all()


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([[1, 0], [1, 1]], "row 1 .*summing to 1"),
        ([[1.5, -0.5], [1, 0]], "row 0 .*summing to 1"),
        ([[1, 0], [np.nan, 1]], "NaN in row 1"),
        ([[1, 0, 0], [0, 1, 0]], r"\(2, 3\).*2 classes"),
    ],
)
def test_soft_labels_must_be_probabilities(y, message):
    with pytest.raises(ValueError, match=message):
        fit_machine(Classifier(m.Linear(2, 2)), np.eye(2), y)


def test_validation_fraction_accepts_soft_and_per_position_labels():
    soft = Classifier(m.Linear(4, 3)), X, RNG.dirichlet([1, 1, 1], len(X))
    tags = Classifier(build_tagger()), m.pad_sequences(IDS, -1), m.pad_sequences(TAGS, "")
    for case in soft, tags:
        assert len(fit_machine(*case, validation=0.25).history.validation_error) == 1
    with pytest.raises(ValueError, match="one label per row"):
        fit_machine(*tags, class_weight="balanced")


# Tests of pruning


def test_saliency_equals_the_energy_increase_at_a_linear_minimum():
    x = RNG.normal(size=(600, 4)) * [1, 10, 0.1, 1]
    y = x @ [1, 0.2, 5, 0] + RNG.normal(size=600)
    machine = Regressor(m.Linear(4, 1))
    weight = machine.net.weight
    best = weight.x = np.linalg.lstsq(x, y)[0]
    minimum_loss, saliency = machine.evaluate(x, y).loss, saliencies(machine, x, y)["weight"]
    for i in range(4):
        weight.x = best * (np.arange(4) != i)
        assert saliency[0, i] == pytest.approx(machine.evaluate(x, y).loss - minimum_loss)

    weight.x = best
    prune(Trainer(machine), x, y, 0.5)
    assert (weight.x != 0).tolist() == [[True, True, False, False]]  # the largest weight is pruned


@pytest.mark.parametrize("engine", ["numpy", "compiled"])
@pytest.mark.parametrize(
    "optimiser", [SGD(0.01, 0.9, 0.01), Adam(0.01), Rprop(), DiagonalLM()], ids=repr
)
def test_pruned_weights_remain_zero_in_training_and_after_loading(optimiser, engine, tmp_path):
    machine, y = Classifier(m.NN2Layer(4, 5, 2, rng=0), dtype=np.float32), X[:, 0] > X[:, 1]
    trainer = Trainer(machine, optimiser, rng=0, engine=engine, progress=False)

    def concatenate_weights(machine):
        return np.concatenate([p.x.ravel() for p in machine.params() if p.x.ndim > 1])

    is_pruned = np.zeros(30, bool)
    for fraction, pruned_count in (0.3, 9), (0.6, 18), (0.1, 18):
        trainer.fit(X, y, 2)
        prune(trainer, X, y, fraction)
        before = concatenate_weights(machine)
        assert not before[is_pruned].any()
        is_pruned = before == 0
        trainer.fit(X, y, 2)
        assert is_pruned.sum() == pruned_count
        assert ((concatenate_weights(machine) == before) == is_pruned).all()

    machine.save(tmp_path / "pruned.npz")
    loaded = load(tmp_path / "pruned.npz")
    fit_machine(loaded, X, y, 3, LBFGS())
    assert ((concatenate_weights(loaded) == 0) == is_pruned).all()
    loaded.net.forget(0)
    assert concatenate_weights(loaded).all()
    assert all(mask.x.all() for mask in loaded.buffers())


def test_saliencies_do_not_fit_an_untrained_machine():
    machine = Classifier(build_tagger(), m.SoftmaxCE())
    saliency = saliencies(machine, m.pad_sequences(IDS, -1), m.pad_sequences(TAGS, ""))
    assert saliency["layers[1].weight"].all()
    assert machine.classes is None


def test_failed_pruning_leaves_the_machine_unchanged():
    net = m.Linear(4, 1)
    trainer = Trainer(Regressor(net, m.PerceptronCost()))
    with pytest.raises(ValueError, match="from 0 to 1"):
        prune(trainer, X, X[:, 0], 50)
    with pytest.raises(NotImplementedError, match="has no bbprop"):
        prune(trainer, X, X[:, 0], 0.5)
    assert trainer.machine.net is net
