import math
import os
import sys

import psutil
import pytest

from bprop._common import cgroups, memory, threads


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    """Return a function that replaces this process's cgroups with a membership list and files."""
    monkeypatch.setattr(cgroups, "MOUNT_DIRECTORY", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(memory, "get_memory_limit", memory.get_memory_limit.__wrapped__)
    monkeypatch.setattr(threads, "_read_cpu_limit", cgroups.read_cpu_limit)

    def write_files(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write_files


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"memory.max": 500}, 500),
        ("0::/a/b", {"a/b/memory.max": 500, "a/memory.max": "max"}, 500),
        ("0::/a/b", {"a/b/memory.max": 500, "a/memory.max": 300}, 300),
        ("0::/a/b", {"a/b/memory.max": "max", "a/c/memory.max": 300}, math.inf),
        ("4:memory:/a\n1:cpu:/b\n0::/", {"memory/a/memory.limit_in_bytes": 500}, 500),
        ("4:memory:/docker/id", {"memory/memory.limit_in_bytes": 500}, 500),
    ],
)
def test_memory_limit_is_the_minimum_over_the_cgroup_and_its_ancestors(
    write_cgroups, membership, files, expected
):
    write_cgroups(membership, files)
    assert cgroups.read_memory_limit() == expected


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/a", {"a/cpu.max": "max 100000"}, 64),
        ("1:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": 200, "cpu/a/cpu.cfs_period_us": 100}, 2),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, 64),
    ],
)
def test_cpu_count_respects_the_cgroup_quota(
    write_cgroups, monkeypatch, membership, files, expected
):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    write_cgroups(membership, files)
    assert threads.get_cpu_count() == expected
    assert threads.get_thread_limit() <= expected


@pytest.mark.usefixtures("write_cgroups")
def test_system_without_cgroups_has_no_cgroup_limits():
    assert cgroups.read_memory_limit() == cgroups.read_cpu_limit() == math.inf


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no cgroups")
def test_allocation_over_a_nested_cgroup_limit_raises(write_cgroups):
    write_cgroups("0::/a/b", {"a/b/memory.max": 10**8})
    memory.require_memory(10**8, "the table", "use fewer rows")
    with pytest.raises(MemoryError, match=r"the table .* 0\.3 GB .* 0\.1 GB; use fewer rows"):
        memory.require_memory(3 * 10**8, "the table", "use fewer rows")


def test_memory_limit_on_windows_is_the_physical_memory(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.delattr(os, "sysconf", raising=False)
        limit = memory.get_memory_limit.__wrapped__()
    assert limit == psutil.virtual_memory().total


def test_thread_limit_uses_environment_variables_when_no_blas_is_detected(monkeypatch):
    empty_controller = threads._get_blas_controller().select(user_api="none")
    monkeypatch.setattr(threads, "_get_blas_controller", lambda: empty_controller)
    monkeypatch.setattr(threads, "get_cpu_count", lambda: 8)
    for name in threads.THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    assert threads.get_thread_limit() == 4
    with threads.one_thread:  # each run of a sweep has this thread limit
        assert threads.get_thread_limit() == 1
    monkeypatch.setenv("VECLIB_MAXIMUM_THREADS", "2")
    assert threads.get_thread_limit() == 2
