import gzip
import hashlib
import sys
from pathlib import Path

import pooch
import pytest

from bprop import datasets
from bprop.datasets import catalogue
from bprop.datasets.catalogue import DataFile, DatasetManifest
from bprop.datasets.locate import locate_files

BODIES = {"a.txt": b"first file\n" * 100, "b.txt": b"second file\n" * 100}
FILES = tuple(
    DataFile((name,), 1, hashlib.sha256(body).hexdigest()) for name, body in BODIES.items()
)
MANIFEST = DatasetManifest("toy", FILES, "", "owner/toy")


@pytest.fixture(autouse=True)
def cache_directory(mirror, tmp_path):
    mirror.files = {f"/owner/toy/{name}": body for name, body in BODIES.items()}
    return tmp_path / "cache/bprop/data/toy"


@pytest.fixture(autouse=True)
def sleep_durations(monkeypatch):
    """Record the delays between retries instead of sleeping."""
    durations = []
    monkeypatch.setattr("time.sleep", durations.append)
    return durations


def read_files(data=None):
    return {path.name: path.read_bytes() for path in locate_files(MANIFEST, data)[0]}


def test_each_file_is_downloaded_once(mirror):
    assert read_files() == read_files() == BODIES
    assert mirror.requests == ["/owner/toy/a.txt", "/owner/toy/b.txt"]


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ("truncate", "truncated"),
        ("corrupt", "wrong SHA-256"),
        ("disconnect", "no connection"),
        (503, "503 Service Unavailable"),
    ],
)
def test_failed_download_leaves_no_file_and_reports_the_urls(
    mirror, cache_directory, failure, cause
):
    mirror.failures = [failure] * 3
    with pytest.raises(OSError, match=cause) as caught:
        read_files()
    message = str(caught.value)
    urls = f"{mirror.url}/owner/toy/a.txt and {mirror.url}/owner/toy/b.txt"
    assert f"{urls} into {cache_directory}" in message
    assert "\n" not in message
    assert not list(cache_directory.iterdir())
    assert read_files() == BODIES


@pytest.mark.parametrize("failure", ["truncate", "corrupt", "disconnect", 408, 429, 503])
def test_transient_failure_is_retried_twice(mirror, failure):
    mirror.failures = [failure] * 2
    assert read_files() == BODIES
    assert mirror.requests.count("/owner/toy/a.txt") == 3


@pytest.mark.parametrize(
    ("retry_after", "delay"), [("30", 30), ("Thu, 01 Jan 1970 00:00:00 GMT", 0), ("soon", 0)]
)
def test_retry_delay_respects_the_retry_after_header(mirror, sleep_durations, retry_after, delay):
    mirror.failures, mirror.retry_after = [429], retry_after
    assert read_files() == BODIES
    assert delay <= sum(sleep_durations) < delay + 5


def test_long_retry_after_fails_without_waiting(mirror, sleep_durations):
    mirror.failures, mirror.retry_after = [503], "3600"
    with pytest.raises(OSError, match="503 Service Unavailable with Retry-After: 3600"):
        read_files()
    assert (len(mirror.requests), sum(sleep_durations)) == (1, 0)


def test_status_404_is_not_retried(mirror):
    mirror.files = {}
    with pytest.raises(OSError, match="404"):
        read_files()
    assert len(mirror.requests) == 1


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_bar_is_written_to_stderr_only_on_a_terminal(capsys, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    read_files()
    output = capsys.readouterr()
    assert ("1.10k/1.10k" in output.err) == is_terminal
    assert not output.out


@pytest.fixture
def home_directory(monkeypatch, tmp_path):
    """Simulate a platform whose cache directory is not ~/.cache, such as macOS."""
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "Library/Caches" / name)
    return tmp_path


def test_download_is_stored_in_the_platform_cache_directory(home_directory):
    paths, _ = locate_files(MANIFEST, None)
    assert {path.parent for path in paths} == {home_directory / "Library/Caches/bprop/data/toy"}


def test_files_cached_by_version_0_2_are_found(mirror, home_directory):
    directory = home_directory / ".cache/bprop/data/toy"
    directory.mkdir(parents=True)
    for name, body in BODIES.items():
        (directory / name).write_bytes(body)
    assert read_files() == BODIES
    assert not mirror.requests


@pytest.mark.parametrize("has_data_directory", [False, True])
def test_manual_download_instructions_in_the_error_message_are_valid(
    mirror, tmp_path, cache_directory, has_data_directory
):
    data = tmp_path if has_data_directory else None
    destination = tmp_path / "toy" if has_data_directory else cache_directory
    del mirror.files["/owner/toy/b.txt"]
    with pytest.raises(OSError, match="404") as caught:
        read_files(data)
    assert f"into {destination}" in str(caught.value)
    destination.mkdir(exist_ok=True)
    for name, body in BODIES.items():
        if f"{mirror.url}/owner/toy/{name}" in str(caught.value):
            (destination / name).write_bytes(body)
    assert read_files(data) == BODIES


def test_corrupt_cached_file_is_downloaded_again(mirror, cache_directory):
    read_files()
    (cache_directory / "a.txt").write_bytes(b"corrupt")
    mirror.failures = ["disconnect"] * 3
    with pytest.raises(OSError, match="cached copy fails"):
        read_files()
    assert read_files() == BODIES


def test_incomplete_data_directory_raises_without_downloading(mirror, tmp_path):
    (tmp_path / "a.txt").write_bytes(b"the user's file")
    with pytest.raises(FileNotFoundError, match=f"has no b.txt; fetch {mirror.url}/owner/toy/b"):
        read_files(tmp_path)
    assert not mirror.requests


@pytest.mark.parametrize("name", ["occupancy", "isolet", "digits"])
def test_upstream_files_match_the_catalogue_hashes(mirror, real_data_directory, name):
    manifest, load = getattr(catalogue, name.upper()), getattr(datasets, f"load_{name}")
    for file, path in zip(
        manifest.files, locate_files(manifest, real_data_directory)[0], strict=True
    ):
        body = path.read_bytes()
        body = gzip.decompress(body) if path.suffix == ".gz" else body
        mirror.files[f"/{manifest.remote_path}/{file.names[0]}"] = body
    dataset = load()
    assert "download" in dataset.source
    assert (dataset.test.x == load(real_data_directory).test.x).all()
