"""Kernels that are built without OpenMP, as Clang's are, still run on torch's own threads."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
KERNEL = """
#include <unistd.h>
#include "common/parallel.h"
extern "C" void note_threads(int* ids) {
  fastweight::parallel_for(8, 2, [&](fastweight::Index i) { ids[i] = gettid(); });
}
"""
CALLER = """
import ctypes, os, sys, torch
torch.set_num_threads(2)
torch.ones(1 << 20).exp()
known, ids = set(map(int, os.listdir("/proc/self/task"))), (ctypes.c_int * 8)()
ctypes.CDLL(sys.argv[1]).note_threads(ids)
print(len(set(ids)), set(ids) <= known)
"""
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere they start their own")


def test_no_thread_is_started(tmp_path):
    (source := tmp_path / "kernel.cpp").write_text(KERNEL)
    flags = ["-std=c++17", "-shared", "-fPIC", "-pthread", "-Wno-psabi", "-I", ROOT / "csrc"]
    subprocess.run(["c++", *flags, source, "-o", tmp_path / "kernel.so", "-ldl"], check=True)
    told = subprocess.check_output([sys.executable, "-c", CALLER, tmp_path / "kernel.so"])
    assert told.split() == [b"2", b"True"]


@pytest.mark.skipif(not all(map(shutil.which, ("clang++", "cmake"))), reason="needs Clang")
def test_clang_links_no_openmp_runtime(tmp_path):
    options = ["-DCMAKE_CXX_COMPILER=clang++", "-G", "Unix Makefiles"]
    subprocess.run(["cmake", "-S", ROOT, "-B", tmp_path, *options], check=True)
    links = [path.read_text() for path in tmp_path.glob("CMakeFiles/*.dir/link.txt")]
    assert links
    assert not any("libomp" in link or "fopenmp" in link for link in links)
