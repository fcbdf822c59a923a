"""`load` rejects files that request excessive memory, and accepts every file that `save` wrote."""

import io
import json
import tracemalloc
import zipfile

import numpy as np
import pytest

from bprop import modules as m
from bprop.machines import Regressor, load

X = np.random.default_rng(0).normal(size=(12, 3))


class Square(m.Identity):
    def __init__(self, size):
        self.table = np.zeros((size, size))


class Workspace(m.Identity):
    def __init__(self, size):
        self.weight = m.Param(np.zeros((size, size))[0, :3])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "machine.npz"


def rewrite_archive(path, edit, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    edit(entries)
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)


def replace_arguments(*arguments):
    def edit(entries):
        header = json.loads(np.load(io.BytesIO(entries["header.npy"])).tobytes())
        net = dict(header["contents"]["machine"]["attributes"]["dict"])["net"]
        net["arguments"]["tuple"][0]["tuple"] = arguments
        np.save(stream := io.BytesIO(), np.frombuffer(json.dumps(header).encode(), np.uint8))
        entries["header.npy"] = stream.getvalue()

    return edit


def enlarge_declared_shape(entries):
    entries["array0.npy"] = entries["array0.npy"].replace(
        b"(2, 3), }" + 8 * b" ", b"(20000, 30000), }"
    )


@pytest.mark.parametrize(
    ("net", "edit"),
    [
        (m.Linear(3, 2), replace_arguments(20_000, 20_000)),
        (m.NN2Layer(3, 2, 2), replace_arguments(3, 10**12, 2)),
        (m.Conv2D(2, 2, 2), replace_arguments(2, 2, 5000)),
        (m.Ensemble(1, [3, 2]), replace_arguments(1, {"list": [20_000] * 40})),
        (Square(2), replace_arguments(12_000)),
        (m.Linear(3, 2), enlarge_declared_shape),
    ],
)
def test_header_that_requests_excessive_memory_is_rejected(net, edit, path):
    Regressor(net).save(path)
    rewrite_archive(path, edit)
    with pytest.raises(ValueError, match="more memory"):
        load(path, [Square])
    assert not tracemalloc.is_tracing()


def test_compressed_file_loads_unless_its_decompressed_size_is_excessive(path):
    Regressor(net := m.Linear(3, 2)).save(path)
    rewrite_archive(path, lambda entries: None, zipfile.ZIP_DEFLATED)
    assert (load(path).outputs(X) == net(X)).all()
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("more.npy", b"0")
        archive.getinfo("more.npy").file_size = 1 << 30
    with pytest.raises(ValueError, match="more memory"):
        load(path)


@pytest.mark.parametrize(
    "net",
    [
        m.Padding(2**31 - 1),
        m.Huber(50_000_000),
        m.Sigmoid(3, gain=10**30),
        m.Select(-(10**9)),
        m.Conv2D(1, 1, 1, stride=10**9, padding=10**9),
        m.Recurrent(m.Add(), 10**9),
        m.Linear(3, 2, 2**63),
        Workspace(15_000),
    ],
    ids=lambda net: type(net).__name__,
)
def test_large_constructor_argument_without_a_persistent_allocation_loads(net, path):
    Regressor(net).save(path)
    assert repr(load(path, [Workspace]).net) == repr(net)


def test_broadcast_view_that_load_would_reject_is_not_saved(path):
    net = m.Bias(3)
    net.view = np.broadcast_to(net.bias.x, (10**9, 3))
    with pytest.raises(ValueError, match="cannot save a broadcast view"):
        Regressor(net).save(path)
