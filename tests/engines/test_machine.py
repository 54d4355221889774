"""A container offers only what it may use."""

import os

import pytest

from batchctl.engines.local.machine import usable_cpus, usable_memory

ALL = len(os.sched_getaffinity(0))


def machine(root, membership, files):
    for name, content in {
        "proc/self/cgroup": membership,
        **{f"sys/fs/cgroup/{k}": v for k, v in files.items()},
    }.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return root


@pytest.mark.parametrize(
    ("membership", "files", "cpus"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, ALL),
        ("0::/a/b", {"a/b/cpu.max": "75000 100000", "a/cpu.max": "50000 100000"}, 0.5),
        ("0::/hidden/by/the/container", {"cpu.max": "25000 100000"}, 0.25),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": 50000, "cpu,cpuacct/cpu.cfs_period_us": 100000}, 0.5),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, ALL),
    ],
)
def test_the_cpu_quota_of_any_enclosing_cgroup_counts(tmp_path, membership, files, cpus):
    assert usable_cpus(machine(tmp_path, membership, files)) == cpus


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 2**28}),
        ("4:memory:/a", {"memory/a/memory.limit_in_bytes": 2**28, "memory/memory.limit_in_bytes": 2**63 - 4096}),
    ],
)
def test_the_memory_limit_of_any_enclosing_cgroup_counts(tmp_path, membership, files):
    assert usable_memory(machine(tmp_path, membership, files)) == 2**28
