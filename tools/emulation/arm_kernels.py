"""A pytest plugin that sends every call of a kernel to arm_worker.cpp.

Only the kernels are emulated, so Python, torch and the references run at full speed.
"""

import contextlib
import ctypes
import mmap
import os
import shlex
import struct
import subprocess
import threading
from typing import Any

import numpy as np

from fastweight._ops import kernel_library

CHUNK, INTEGERS, DOUBLES = 1 << 16, 48, 8


class Worker:
    def __init__(self, command: list[str]) -> None:
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._memory, self._lock = os.open("/proc/self/mem", os.O_RDONLY), threading.RLock()

    def call(self, name: str, arguments: list[Any], gives_text: bool) -> bytes:
        doubles = [x for x in arguments if isinstance(x, float)]
        integers = [x or 0 for x in arguments if not isinstance(x, float)]
        request = struct.pack(
            f"64sq{INTEGERS}q{DOUBLES}d",
            *(name.encode(), gives_text),
            *(*integers, *[0] * (INTEGERS - len(integers))),
            *(*doubles, *[0] * (DOUBLES - len(doubles))),
        )
        with self._lock:
            self._send(request)
            lent = {}
            while address := self._receive_number():
                os.pread(self._memory, 1, address)  # It fails where the kernel would crash.
                lent[address & -CHUNK] = chunk = self._chunk_at(address & -CHUNK)
                self._send(chunk)
            for start, before in lent.items():
                after = np.frombuffer(self._receive(CHUNK), np.uint8)
                own = np.frombuffer((ctypes.c_char * CHUNK).from_address(start), np.uint8)
                changed = np.flatnonzero(after != np.frombuffer(before, np.uint8))
                own[changed] = after[changed]  # The rest may have moved on meanwhile.
            return self._receive(self._receive_number())

    def _chunk_at(self, start: int) -> bytearray:
        chunk = bytearray(CHUNK)
        for at in range(0, CHUNK, mmap.PAGESIZE):
            with contextlib.suppress(OSError):  # Not all of its pages need exist.
                chunk[at : at + mmap.PAGESIZE] = os.pread(self._memory, mmap.PAGESIZE, start + at)
        return chunk

    def _send(self, data: bytes | bytearray) -> None:
        self._process.stdin.write(data)
        self._process.stdin.flush()

    def _receive(self, size: int) -> bytes:
        if len(data := self._process.stdout.read(size)) < size:
            raise RuntimeError(f"The Arm worker ended with the status {self._process.wait()}.")
        return data

    def _receive_number(self) -> int:
        return int.from_bytes(self._receive(8), "little")


class Kernel:
    """It stands for a function of ctypes."""

    argtypes = restype = None

    def __init__(self, worker: Worker, name: str) -> None:
        self._worker, self._name = worker, name

    def __call__(self, *arguments: Any) -> bytes:
        values = [getattr(x, "value", x) for x in arguments]
        return self._worker.call(self._name, values, self.restype is ctypes.c_char_p)


class ArmLibrary:
    _name = "kernels-generic.so"

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def best_instruction_set(self) -> int:
        return 0

    def use_thread_pool(self, pool: object) -> None:
        """Torch's threads are in this process, so the worker takes their parts in turn."""

    def __getattr__(self, name: str) -> Kernel:
        return vars(self).setdefault(name, Kernel(self._worker, name))


_library = ArmLibrary(Worker(shlex.split(os.environ["FASTWEIGHT_ARM_WORKER"])))
kernel_library._open = lambda instruction_set: _library
