import gzip
import subprocess
import sys

import numpy as np
import pytest

from bprop import datasets
from bprop.datasets.locate import SHIPPED_DIRECTORY

CUSTOM_IRIS = "1,2,3,4,Iris-virginica\n" * 150


@pytest.mark.parametrize(
    ("name", "n_features", "class_counts"),
    [("spambase", 57, [2788, 1813]), ("mushroom", 22, [4208, 3916]), ("iris", 4, [50, 50, 50])],
)
def test_bundled_datasets_load_without_a_download(mirror, name, n_features, class_counts):
    dataset = getattr(datasets, f"load_{name}")()
    assert dataset.x.shape == (sum(class_counts), n_features)
    assert np.bincount(dataset.labels).tolist() == class_counts
    assert (len(set(dataset.columns)), len(dataset.classes)) == (n_features, len(class_counts))
    assert "CC BY 4.0" in dataset.credit
    assert not mirror.requests


@pytest.mark.parametrize("name", ["spambase", "mushroom", "iris"])
def test_bundled_datasets_equal_the_original_files(real_data_directory, name):
    load = getattr(datasets, f"load_{name}")
    shipped, real = load(), load(real_data_directory)
    assert real.source == str(real_data_directory / name) != shipped.source
    np.testing.assert_array_equal(shipped.x, real.x, strict=True)
    np.testing.assert_array_equal(shipped.labels, real.labels, strict=True)


def test_mushroom_categories_encode_to_125_one_hot_columns():
    dataset = datasets.load_mushroom()
    one_hot = np.hstack(
        [dataset.x[:, [j]] == np.array(row) for j, row in enumerate(dataset.symbols)]
    )
    assert one_hot.shape == (8124, 125)
    assert one_hot.sum() == 8124 * 22 - 2480
    assert one_hot.any(axis=0).sum() == 116


def test_occupancy_has_the_published_class_counts(real_data_directory):
    dataset = datasets.load_occupancy(real_data_directory)
    class_counts = [
        np.bincount(split.labels).tolist()
        for split in (dataset.train, dataset.validation, dataset.test)
    ]
    assert class_counts == [[6414, 1729], [1693, 972], [7703, 2049]]
    assert dataset.train.x[0, :4].tolist() == [23.18, 27.272, 426, 721.25]
    assert dataset.test.time_of_day[0] * 24 == pytest.approx(14.8)


def test_isolet_has_the_published_shapes(real_data_directory):
    dataset = datasets.load_isolet(real_data_directory)
    assert (dataset.train.x.shape, dataset.test.x.shape) == ((6238, 617), (1559, 617))
    assert dataset.classes[np.bincount(dataset.train.labels).argmin()] == "F"
    assert dataset.classes[np.bincount(dataset.test.labels).argmin()] == "M"


def test_digits_have_250_images_per_class(real_data_directory):
    dataset = datasets.load_digits(real_data_directory)
    for split, constant_pixels in ((dataset.train, 23), (dataset.test, 29)):
        assert split.labels.tolist() == np.repeat(range(10), 250).tolist()
        assert (np.ptp(split.x, axis=0) == 0).sum() == constant_pixels


def test_read_problem_parses_the_course_iris_file(real_data_directory):
    problem = datasets.read_problem(real_data_directory / "iris/heckendorn-2016/irisTest.txt")
    assert (problem.hidden, problem.x.shape, problem.test_x.shape) == (5, (150, 4), (30, 4))
    assert problem.targets.sum(axis=0).tolist() == [50, 50, 50]


@pytest.mark.parametrize("name", ["iris/iris.data", "iris.data"])
def test_data_directory_takes_precedence_over_the_bundled_copy(tmp_path, monkeypatch, name):
    (tmp_path / "iris").mkdir()
    (tmp_path / name).write_text(CUSTOM_IRIS)
    monkeypatch.setenv("BPROP_DATA", str(tmp_path))
    assert set(datasets.load_iris().labels) == {2}
    monkeypatch.setenv("BPROP_DATA", str(tmp_path / "overridden"))
    assert set(datasets.load_iris(str(tmp_path)).labels) == {2}


def test_empty_data_directory_falls_back_to_the_bundled_copy(tmp_path):
    assert "shipped" in datasets.load_iris(tmp_path).source


def test_invalid_data_directory_raises(tmp_path, monkeypatch):
    monkeypatch.setenv("BPROP_DATA", str(tmp_path / "typo"))
    with pytest.raises(FileNotFoundError, match=r"typo \(from BPROP_DATA\) does not exist"):
        datasets.load_iris()
    with pytest.raises(FileNotFoundError, match="is a file"):
        datasets.load_iris(__file__)


def test_misnamed_file_raises_instead_of_falling_back(tmp_path):
    (tmp_path / "iris").mkdir()
    (tmp_path / "iris/iris.csv").write_text(CUSTOM_IRIS)
    with pytest.raises(FileNotFoundError, match=r"has no iris\.data"):
        datasets.load_iris(tmp_path)


def test_file_truncated_between_rows_raises(tmp_path):
    content = gzip.decompress((SHIPPED_DIRECTORY / "spambase.data.gz").read_bytes())
    rows = content.splitlines(keepends=True)
    (tmp_path / "spambase.data").write_bytes(b"".join(rows[:4100]))
    with pytest.raises(ValueError, match="line 4100: expected 4601 rows"):
        datasets.load_spambase(tmp_path)


@pytest.fixture
def isolet_matrices(tmp_path):
    for split, rows in (("train", 6238), ("test", 1559)):
        datasets.write_matrix(tmp_path / f"isolet-{split}.mat", np.full((rows, 617), 0.5, "f4"))
        datasets.write_matrix(tmp_path / f"isolet-{split}-labels.mat", np.arange(rows) % 26)
    return tmp_path


def test_isolet_loads_from_lush_matrices_and_text(isolet_matrices):
    (isolet_matrices / "isolet-test.data").write_text(("1, " * 617 + "26.\n") * 1559)
    dataset = datasets.load_isolet(isolet_matrices)
    np.testing.assert_array_equal(dataset.train.x, np.full((6238, 617), 0.5), strict=True)
    assert dataset.train.labels[24:28].tolist() == [24, 25, 0, 1]
    assert set(dataset.test.labels) == {25}


@pytest.mark.parametrize(
    ("name", "shape", "value", "message"),
    [
        ("isolet-test.mat", (617, 1559), 0, r"expected shape \(1559, 617\)"),
        ("isolet-test.mat", (1559, 617), np.nan, "row 1, column 1"),
        ("isolet-test-labels.mat", 5, 0, "1559 labels"),
        ("isolet-test-labels.mat", 1559, 26, r"\(0 to 25\), found 26"),
    ],
)
def test_invalid_isolet_matrix_raises(isolet_matrices, name, shape, value, message):
    datasets.write_matrix(isolet_matrices / name, np.full(shape, value))
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        datasets.load_isolet(isolet_matrices)


def test_load_iris_imports_neither_pooch_nor_other_packages():
    code = "import sys, bprop.datasets as d; d.load_iris(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "pooch" not in loaded
    packages = {name.split(".")[1] for name in loaded if name.startswith("bprop.")}
    assert packages == {"datasets", "_common"}
