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


def output_of(program, **variables):
    clean = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    return subprocess.check_output(
        [sys.executable, "-c", program], env=clean | variables, text=True
    )


UNDER_A_QUOTA = """
import os, fastweight
from fastweight._plan import threads
threads.cpu_quota = lambda: 0.5
fastweight.load
import torch
print(torch.get_num_threads(), "MKL_NUM_THREADS" in os.environ)
"""


@linux_only
@pytest.mark.parametrize(("given", "count"), [({}, 1), ({"OMP_NUM_THREADS": "2"}, 2)])
def test_torch_keeps_to_the_quota_unless_the_user_has_chosen(given, count):
    assert output_of(UNDER_A_QUOTA, MKL_DYNAMIC="FALSE", **given) == f"{count} False\n"


BESIDE_A_BUSY_PROCESS = """
import os, subprocess, sys, time, torch
from fastweight._plan.threads import yielding_when_contended

def comes_true(condition, meanwhile):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        meanwhile()
    return condition()

def threads():
    return len(os.listdir("/proc/self/task"))

os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
with yielding_when_contended():
    usual = threads()
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        print(comes_true(lambda: threads() >= usual + 2, lambda: sum(range(1000))))
        busy.kill()
    print(comes_true(lambda: threads() <= usual, lambda: time.sleep(0.3)))
"""


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="waits are not counted")
def test_a_team_of_sleepers_comes_and_goes_with_a_busy_process():
    assert output_of(BESIDE_A_BUSY_PROCESS) == "True\nTrue\n"
