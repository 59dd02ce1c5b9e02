"""Real processes under torchrun, on the loopback interface."""

import os
import socket
import subprocess
import sys
from pathlib import Path

WORKER = Path(__file__).with_name("rank_worker.py")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_python(*arguments, **variables):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    environment |= {name: str(value) for name, value in variables.items()}
    paths = [str(WORKER.parents[1]), os.environ.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, text=True, **pipes)


def start_torchrun(*arguments, port=None):
    address = ("--master-addr", "127.0.0.1", "--master-port", port or free_port())
    return start_python("-m", "torch.distributed.run", *address, *arguments)


def finish(process):
    try:
        stdout, stderr = process.communicate(timeout=300)
    finally:
        process.terminate()
    assert process.returncode == 0, stderr
    return stdout, stderr
