import os
from pathlib import Path

import pytest

from bnrepro import machine

GIB = 2**30
VERSION_1 = "4:memory:/job\n2:cpu,cpuacct:/job\n0::/\n"


@pytest.mark.parametrize(
    ("cgroups", "files", "cores", "jobs"),
    [
        ("0::/\n", {"cpu.max": "max 100000", "memory.max": "max"}, 64, 64),
        ("0::/\n", {"cpu.max": "150000 100000"}, 2, 2),
        ("0::/\n", {"memory.max": 3 * GIB}, 64, 2),
        ("0::/\n", {"memory.max": GIB // 2}, 64, 1),
        ("0::/pod/box\n", {"pod/cpu.max": "400000 100000", "pod/box/cpu.max": "800000 100000"}, 4, 4),
        (VERSION_1, {"cpu/job/cpu.cfs_quota_us": -1, "cpu/job/cpu.cfs_period_us": 100000}, 64, 64),
        # In a container, its own cgroup is mounted at the top.
        (VERSION_1, {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000}, 2, 2),
        (VERSION_1, {"memory/job/memory.limit_in_bytes": 5 * GIB}, 64, 4),
    ],
)
def test_the_default_jobs_respect_a_containers_quotas(monkeypatch, cgroups, files, cores, jobs):
    for name, content in (files | {"own": cgroups}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(str(content))
    monkeypatch.setattr(machine, "_OWN_CGROUPS", Path("own"))
    monkeypatch.setattr(machine, "_CGROUPS", Path())
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 256, "SC_PAGE_SIZE": GIB}.get, raising=False)
    assert (machine.usable_cores(), machine.default_jobs()) == (cores, jobs)
