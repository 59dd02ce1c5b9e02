"""`fastweight.train` leaves the process as it found it."""

import json
import platform
import subprocess
import sys

import pytest

SCRIPT = """
import gc, json, os, signal, sys, threading
import psutil, torch, fastweight

def settings():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    random = torch.get_rng_state().tolist()
    return handlers, random, torch.get_num_threads(), threading.active_count(), gc.isenabled()

def kept_mib():
    before = psutil.Process().memory_info().rss
    blocks = [b"x" * (1 << 20) for _ in range(300)]
    del blocks
    return (psutil.Process().memory_info().rss - before) >> 20

before, kept = settings(), []
for name, flags in json.loads(sys.argv[3]).items():
    fastweight.train(sys.argv[1], os.path.join(sys.argv[2], name), steps=9, d_model=32, **flags)
    kept.append(kept_mib())
print(json.dumps({"kept": kept, "is_same": settings() == before}))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_what_the_caller_frees_afterwards_is_given_back(corpus, tmp_path):
    runs = {"usual": {}, "unfused": {"mixer": "attention"}, "budget": {"memory_budget": "4GiB"}}
    command = [sys.executable, "-c", SCRIPT, corpus, tmp_path, json.dumps(runs)]
    found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert found["is_same"]
    assert max(found["kept"]) < 100, found


FREEING = """
import gc, pathlib, runpy
from fastweight._cli import train

def summarise(result):
    gc.collect()
    print("Still mapped:", pathlib.Path("/proc/self/maps").read_text().count("keys.npy"))

train._summarise = summarise
runpy.run_module("fastweight", run_name="__main__")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_command_that_imports_torch_can_free_its_trainer(corpus, tmp_path):
    """Or a second attempt, or the closing sample, would hold the network and the index twice."""
    flags = ("--out", tmp_path, "--steps", "9", "--d-model", "32", "--memory-budget", "4GiB")
    command = [sys.executable, "-c", FREEING, "train", corpus, *flags]
    assert b"Still mapped: 0" in subprocess.run(command, capture_output=True, check=True).stdout
