"""Files and pickles written by released versions load completely, and resume training."""

import json
import pickle
import zipfile

import numpy as np
import pytest
import saved_fixtures as fixtures
from saved_fixtures import FIXTURE_DIRECTORY, INPUTS, X, Y

from bprop import machines, modules
from bprop.machines import load
from bprop.trainers import Trainer


def read_member(commit, name):
    with zipfile.ZipFile(FIXTURE_DIRECTORY / f"{commit}.zip") as archive:
        return archive.read(name)


COMMITS = ["3ca24ff", "b924a50"]
EXPECTED = {commit: json.loads(read_member(commit, "expected.json")) for commit in COMMITS}


def list_cases(section):
    return [(commit, name) for commit in COMMITS for name in EXPECTED[commit][section]]


@pytest.fixture
def extract_file(tmp_path):
    def extract(commit, name):
        path = tmp_path / f"{name}.npz"
        path.write_bytes(read_member(commit, path.name))
        return path

    return extract


@pytest.mark.parametrize(("commit", "name"), list_cases("machines"))
def test_released_machine_reproduces_its_predictions_before_and_after_resaving(
    commit, name, extract_file
):
    input_name, outputs, predictions, description = EXPECTED[commit]["machines"][name]
    path, x = extract_file(commit, name), INPUTS[input_name]
    loaded = load(path)
    loaded.save(path)
    for machine in loaded, load(path), pickle.loads(pickle.dumps(loaded)):
        rtol = 1e-5 if machine.dtype == np.float32 else 1e-10
        np.testing.assert_allclose(machine.outputs(x), outputs, rtol=rtol)
        if isinstance(machine, machines.Classifier):
            assert machine.predict(x).tolist() == predictions
        else:
            np.testing.assert_allclose(machine.predict(x), predictions, rtol=rtol)
        assert repr(machine.net) == description


def test_fixtures_contain_every_module_and_encoder_of_the_release(extract_file):
    headers = ""
    for name in [*EXPECTED["b924a50"]["machines"], "table"]:
        with np.load(extract_file("b924a50", name)) as archive:
            headers += archive["header"].tobytes().decode()
    classes = [
        getattr(package, name) for package in (modules, machines) for name in package.__all__
    ]
    bases = modules.Module, machines.Encoder
    names = {cls.__name__ for cls in classes if isinstance(cls, type) and issubclass(cls, bases)}
    missing = {name for name in names if f'"bprop.{name}"' not in headers}
    assert missing == {"Module", "Layer", "Cost", "Elementwise", "Encoder", "Scaler"}


@pytest.mark.parametrize("commit", COMMITS)
def test_released_table_model_reproduces_its_predictions(commit, extract_file):
    machine = load(extract_file(commit, "table"))
    outputs = machine.outputs(machine.encoder.parse(fixtures.TABLE))
    np.testing.assert_allclose(outputs, EXPECTED[commit]["table"], rtol=1e-4, atol=1e-6)


def test_released_buffers_are_frozen_only_with_all_parameters_of_their_module(extract_file):
    net = load(extract_file("b924a50", "normalised")).net
    assert [buffer.frozen for buffer in net.named_buffers().values()] == [True, True, False, False]


def test_released_pruned_weights_remain_zero_in_training(extract_file):
    machine = load(extract_file("b924a50", "pruned"))
    Trainer(machine, rng=0, engine="numpy").fit(X, Y, 2)
    assert sum((param.x == 0).sum() for param in machine.params()) == 10


@pytest.mark.parametrize(("commit", "name"), list_cases("trainers"))
def test_released_checkpoint_resumes_to_the_same_result(commit, name, extract_file):
    trainer = Trainer.load(extract_file(commit, name))
    trainer.fit(X, Y, 2)
    expected = EXPECTED[commit]["trainers"][name]
    np.testing.assert_allclose(trainer.machine.outputs(X[:4]), expected, rtol=1e-7)


@pytest.mark.parametrize("commit", COMMITS)
def test_released_mid_fit_checkpoint_restores_its_best_weights(commit, extract_file):
    trainer, expected = Trainer.load(extract_file(commit, "mid_fit")), EXPECTED[commit]["mid_fit"]
    assert trainer.epoch == expected["saved_epoch"]
    history = fixtures.fit_with_early_stopping(trainer, 20)
    assert history.best_epoch == expected["best_epoch"] < expected["saved_epoch"]
    np.testing.assert_allclose(history.validation_loss, expected["validation_loss"], rtol=1e-7)
    np.testing.assert_allclose(trainer.machine.outputs(X[:4]), expected["outputs"], rtol=1e-7)


@pytest.mark.parametrize("name", EXPECTED["b924a50"]["estimators"])
def test_released_estimator_pickle_reproduces_predictions_and_resumed_training(name):
    expected = EXPECTED["b924a50"]["estimators"][name]
    unpickled = pickle.loads(read_member("b924a50", f"{name}.pickle"))
    for estimator in pickle.loads(pickle.dumps(unpickled)), unpickled:
        np.testing.assert_allclose(fixtures.get_outputs(estimator), expected["outputs"], rtol=1e-9)
        fixtures.train_estimator(estimator, name)
        outputs = fixtures.get_outputs(estimator)
        np.testing.assert_allclose(outputs, expected["resumed_outputs"], rtol=1e-6)
        np.testing.assert_allclose(estimator.loss_curve_, expected["resumed_loss_curve"], rtol=1e-6)
