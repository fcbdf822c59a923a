"""Round trips of saved machines, atomic writes, and the rejection of invalid files."""

import json
import os
import subprocess
import sys
from collections import OrderedDict

import numpy as np
import pytest

from bprop import modules as m
from bprop.machines import Chain, Classifier, Log, MinMax, OneHot, Regressor, Standardise, load
from bprop.trainers import Trainer

X = np.random.default_rng(0).random((20, 3))
LABELS = np.array(["spam", "ham"] * 10)
CLASSES = [getattr(m, name) for name in m.__all__]


class Scale(m.Module):
    def __init__(self, size, squash=None):
        self.gain, self.squash = m.Param(np.ones(size)), squash or np.tanh
        self.mean, self.scratch = np.zeros(size), m.State()

    def fprop(self, inp, out):
        out.x = self.squash(self.gain.x * inp.x - self.mean)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "machine.npz"


@pytest.fixture
def saved_path(path):
    Regressor(m.NNLayer(3, 300, rng=0)).save(path)
    return path


def save_and_load(machine, path, classes=()):
    machine.save(path)
    return load(path, classes)


def rewrite_header(path, edit):
    with np.load(path) as file:
        arrays = dict(file)
    arrays["header"] = np.frombuffer(edit(arrays["header"].tobytes()), np.uint8)
    np.savez(path, **arrays)


@pytest.mark.parametrize(
    ("net", "shapes"),
    [
        *(
            (example[0], example[1:])
            for example in (cls.example() for cls in CLASSES if hasattr(cls, "example"))
        ),
        (m.Sequential(m.Sigmoid(3, 4), m.Dropout(0.1), m.LeakyReLU(0.2), m.Softmax()), [(2, 3)]),
        (m.Conv2D(2, 2, 2, table=[(1, 0), (0, 1)], rng=np.random.default_rng(0)), [(2, 2, 3, 3)]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_save_load_round_trip_preserves_builtin_modules(net, shapes, path):
    rng = np.random.default_rng(0)
    for param in net.params():
        param.x = rng.normal(size=param.x.shape)
    inputs = [rng.normal(size=x) if isinstance(x, tuple) else x for x in shapes]
    loaded = save_and_load(Regressor(net), path).net
    assert repr(loaded) == repr(net)
    assert (loaded(*inputs) == net(*inputs)).all()


@pytest.mark.parametrize("labels", [LABELS, LABELS.astype(object), LABELS == "ham"])
def test_classifier_preserves_its_labels_encoder_and_dtype(labels, path):
    encoder = Chain(Log(0.1), Standardise())
    machine = Classifier(m.NNLayer(3, 2), encoder=encoder, dtype=np.float32, targets=(-0.8, 0.8))
    Trainer(machine, engine="numpy").fit(X, labels, epochs=1)
    loaded = save_and_load(machine, path)
    for method in Classifier.predict, Classifier.predict_proba:
        np.testing.assert_array_equal(method(loaded, X), method(machine, X), strict=True)
    assert loaded.evaluate(X, labels).loss == machine.evaluate(X, labels).loss


def test_regressor_preserves_its_input_and_target_encoders(path):
    x, y = [["a", 1], ["b", None], ["a", 2.5]], [10, 30, 70]
    machine = Regressor(m.Linear(4, 1), m.Huber(0.3), encoder=OneHot(), target_encoder=MinMax())
    Trainer(machine, engine="numpy").fit(x, y, epochs=1)
    np.testing.assert_array_equal(
        save_and_load(machine, path).predict(x), machine.predict(x), strict=True
    )


def test_tied_weights_frozen_flags_and_modified_settings_are_restored(path):
    layer, other = m.NNLayer(3, 3), m.NN2Layer(3, 3, 3)
    other[1][0].weight = layer[0].weight
    net = m.Sequential(layer, layer, other, m.LeakyReLU(), m.Tanh(3))
    net[3].leak, net.layers[4] = 0.5, m.Sigmoid(3).freeze()
    loaded = save_and_load(Regressor(net), path).net
    assert loaded[0] is loaded[1]
    assert loaded[2][1][0].weight is loaded[0][0].weight
    assert [p.frozen for p in loaded.params()] == [p.frozen for p in net.params()]
    assert (loaded(X) == net(X)).all()


def test_user_defined_class_must_be_passed_to_load(path):
    net = Scale(3)
    net.gain.x, net.mean = [1, 2, 3], X.mean(axis=0)
    assert (save_and_load(Regressor(net), path, Scale).predict(X) == net(X)).all()
    with pytest.raises(ValueError, match=r"classes=\[Scale\]"):
        load(path)


def test_function_argument_must_be_passed_to_load(path):
    machine = Regressor(Scale(3, np.sin))
    assert (save_and_load(machine, path, [Scale, np.sin]).predict(X) == np.sin(X)).all()
    with pytest.raises(ValueError, match="user-defined sin"):
        load(path, [Scale])


def test_generator_attribute_resumes_from_its_saved_state(path):
    class Sampling(m.Module):
        def __init__(self, rng):
            self.rng, self.layers = rng, OrderedDict(first=m.Linear(3, 3, rng))

    net = Sampling(np.random.default_rng(0))
    assert save_and_load(Regressor(net), path, [Sampling]).net.rng.random() == net.rng.random()


@pytest.mark.parametrize(
    ("init", "message"),
    [
        (lambda self: None, "Scale rejected its saved arguments"),
        (lambda self, size: setattr(self, "extra", m.Bias(size)), "no `extra`"),
    ],
)
def test_load_rejects_an_incompatible_class_definition(init, message, path):
    with pytest.raises(ValueError, match=message):
        save_and_load(Regressor(Scale(3)), path, [type("Scale", (m.Module,), {"__init__": init})])


def test_rejected_save_leaves_the_existing_file_unchanged(saved_path):
    original, stateful = saved_path.read_bytes(), Scale(3)
    stateful.recent = {1.0}
    lambdas = m.Sequential(Scale(3, lambda x: x), Scale(3, lambda x: -x))
    for net, message in (stateful, "recent, which is a set"), (lambdas, "functions named <lambda>"):
        with pytest.raises(ValueError, match=message):
            Regressor(net).save(saved_path)
    assert [file.read_bytes() for file in saved_path.parent.iterdir()] == [original]


def test_saved_file_contains_no_pickle_and_no_extension_is_appended(tmp_path):
    Classifier(m.Linear(3, 2), classes=np.array(["a", "b"], object)).save(tmp_path / "model")
    with np.load(tmp_path / "model", allow_pickle=False) as file:
        assert json.loads(dict(file)["header"].tobytes())["version"] == 3


def test_load_imports_no_module_named_in_the_file(saved_path):
    rewrite_header(saved_path, lambda text: text.replace(b"bprop.Tanh", b"colorsys.rgb_to_hls"))
    sys.modules.pop("colorsys", None)
    with pytest.raises(ValueError, match="never imports"):
        load(saved_path)
    assert "colorsys" not in sys.modules


def test_newer_format_version_raises_an_upgrade_error(saved_path):
    rewrite_header(saved_path, lambda text: text.replace(b'"version": 3', b'"version": 4'))
    with pytest.raises(ValueError, match=r"version 4.*upgrade"):
        load(saved_path)


@pytest.mark.parametrize(
    "write",
    [
        lambda file: None,
        lambda file: file.write(b"1,2,3\n"),
        lambda file: np.save(file, X),
        lambda file: np.savez(file, weights=X),
        lambda file: np.savez(file, header=X),
    ],
)
def test_unrecognised_file_format_raises_an_error_with_the_path(write, path):
    with path.open("wb") as file:
        write(file)
    with pytest.raises(ValueError, match=r"machine\.npz.*not a saved bprop machine"):
        load(path)


def test_truncated_file_raises_a_corruption_error(saved_path):
    original = saved_path.read_bytes()
    for length in [*range(2, len(original), 499), len(original) - 1]:
        saved_path.write_bytes(original[:length])
        with pytest.raises(ValueError, match="truncated or corrupt"):
            load(saved_path)


def test_flipped_bit_is_detected_or_has_no_effect(saved_path):
    original, expected = saved_path.read_bytes(), load(saved_path).predict(X)
    shape_offset, rejected_count = original.index(b"(300, 3)") + 1, 0
    for offset in [shape_offset, *range(0, len(original), 61)]:
        damaged = bytearray(original)
        damaged[offset] ^= 1
        saved_path.write_bytes(damaged)
        try:
            np.testing.assert_array_equal(load(saved_path).predict(X), expected)
        except ValueError as error:
            assert saved_path.name in str(error)
            rejected_count += 1
    assert rejected_count > 200


def test_process_killed_during_save_leaves_the_existing_file_unchanged(saved_path):
    code = """
import sys, numpy
from bprop.machines import Regressor
from bprop.modules import Linear

def write_prefix_and_block(file, *args, **kwargs):
    file.write(b"the start of an array")
    print("writing", flush=True)
    sys.stdin.read()

numpy.lib.format.write_array = write_prefix_and_block
Regressor(Linear(3, 2)).save(sys.argv[1])
"""
    original, pipes = saved_path.read_bytes(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, saved_path], **pipes) as process:
        line = process.stdout.readline()
        process.kill()
    assert line.strip() == b"writing"
    assert saved_path.read_bytes() == original


def test_save_preserves_permissions_and_symlinks(saved_path):
    saved_path.chmod(0o600)
    link = saved_path.with_name("latest.npz")
    link.symlink_to(saved_path)
    Regressor(m.Identity()).save(link)
    assert link.is_symlink()
    assert saved_path.stat().st_mode & 0o777 == 0o600
    assert (load(saved_path).predict(X) == X).all()


def test_directory_or_missing_parent_raises_os_error(tmp_path):
    for path, message in (tmp_path, "is a directory"), (tmp_path / "no" / "m.npz", "no directory"):
        with pytest.raises(OSError, match=message):
            Regressor(m.Identity()).save(path)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_save_does_not_replace_a_named_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(OSError, match="device or a pipe"):
        Regressor(m.Identity()).save(pipe)
    assert pipe.is_fifo()
