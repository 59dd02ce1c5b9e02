import math
import os
import subprocess
import sys

import pytest

from fastweight._plan import threads
from fastweight._plan.control_groups import cpu_quota

V1 = {"cpu/job/cpu.cfs_quota_us": "150000\n", "cpu/job/cpu.cfs_period_us": "100000\n"}
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="affinity and GNU OpenMP")


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/", {"cpu.max": "max 100000\n"}, math.inf),
        ("0::/a/b", {"a/cpu.max": "50000 100000\n", "a/b/cpu.max": "300000 100000\n"}, 0.5),
        ("0::/hidden/from/the/container", {"cpu.max": "400000 100000\n"}, 4),
        ("3:cpuset:/\n2:cpu,cpuacct:/job", V1, 1.5),
        ("3:cpuset:/job", V1, math.inf),
        ("2:cpu:/job", V1 | {"cpu/job/cpu.cfs_quota_us": "-1\n"}, math.inf),
    ],
)
def test_the_quota_is_the_tightest_of_the_group_and_those_above(tmp_path, membership, files, cores):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path, tmp_path / "membership") == cores


@linux_only
@pytest.mark.parametrize(
    ("quota", "allowed", "cores"), [(math.inf, 64, 8), (2.5, 64, 3), (6, 2, 2)]
)
def test_cores_are_limited_by_the_quota_and_the_affinity(monkeypatch, quota, allowed, cores):
    monkeypatch.setattr(threads.psutil, "cpu_count", lambda logical: 8)
    monkeypatch.setattr(threads, "cpu_quota", lambda: quota)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(allowed)))
    assert threads.usable_cores() == cores


PROGRAM = """
import os, fastweight
from fastweight._plan import threads
threads.cpu_quota = lambda: 0.5
before = dict(os.environ)
fastweight.load
import torch
added = os.environ.keys() - before
print(torch.get_num_threads(), added & {"GOMP_SPINCOUNT", "OMP_NUM_THREADS", "MKL_NUM_THREADS"})
"""


@linux_only
@pytest.mark.parametrize(
    ("given", "count", "spins"),
    [({}, 1, 1000), ({"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "PASSIVE"}, 2, 0)],
)
def test_torch_gets_the_settings_unless_the_user_has_chosen(given, count, spins):
    clean = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    environment = clean | given | {"OMP_DISPLAY_ENV": "VERBOSE", "MKL_DYNAMIC": "FALSE"}
    command = [sys.executable, "-c", PROGRAM]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert done.stdout == f"{count} set()\n"
    assert f"GOMP_SPINCOUNT = '{spins}'" in done.stderr
