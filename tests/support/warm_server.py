"""Imports torch, and then forks a process for each `warm_relay.py` that calls."""

import contextlib
import gc
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
import types

import psutil

gc.disable()
sys.modules["triton"] = None  # Once frozen, it would report leaks at every exit.
import numpy.random  # noqa: E402
import torch._dynamo  # noqa: E402 (DDP, FSDP and transformers all import it)

del sys.modules["triton"]
gc.freeze()
gc.set_threshold(50_000)  # As in conftest.py.
gc.enable()


def reap(*_):
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def accept_in_a_fork(listener):
    """Returns once in each fork. The server itself ends when its standard input is closed."""
    signal.signal(signal.SIGCHLD, reap)
    with listener:
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            relay = listener.accept()[0]
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return relay
            relay.close()
    os._exit(0)


def watch(child, relay):
    """Passes signals to the child and its status to the relay, which it must not outlive."""

    def report():
        # This does not reap the child, so its id cannot pass to another process.
        end = os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
        status = end.si_status if end.si_code == os.CLD_EXITED else -end.si_status
        with contextlib.suppress(ConnectionError):
            relay.send(str(status).encode())

    (reporter := threading.Thread(target=report)).start()
    with contextlib.suppress(ConnectionError):
        while number := relay.recv(1):
            os.kill(child, number[0])
    process = psutil.Process(child)
    for each in (*process.children(), process):  # An agent of torchrun has ranks.
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()
    reporter.join()
    os.waitpid(child, 0)
    os._exit(0)


def run_as_python(arguments):
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    match arguments[arguments[0] == "-u" :]:  # torchrun adds that.
        case ["-m", module, *rest]:
            sys.argv[:] = [module, *rest]
            sys.path.insert(0, os.getcwd())
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *rest]:
            sys.argv[:] = ["-c", *rest]
            sys.path.insert(0, "")
            main = sys.modules["__main__"] = types.ModuleType("__main__")
            exec(code, vars(main))
        case [script, *rest]:
            sys.argv[:] = [script, *rest]
            sys.path.insert(0, os.path.dirname(script))
            runpy.run_path(script, run_name="__main__")


def main():
    with accept_in_a_fork(socket.socket(fileno=int(sys.argv[1]))) as relay:
        request, streams, *_ = socket.recv_fds(relay, 1 << 20, 3)
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        if child := os.fork():
            watch(child, relay)
    arguments, variables, folder = json.loads(request)
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    if threads := variables.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))
    # Or ranks would agree on random numbers that nobody had seeded.
    torch.default_generator.seed()
    numpy.random.seed()
    run_as_python(arguments)


main()
