"""A Python that has imported torch already, which saves each new process two to four seconds.

`warm_python()` stands in for `sys.executable`, before `-m`, `-c` or a script. That program is a
relay. A server forks the real process, with the relay's arguments, streams, variables and working
folder. The relay passes signals on, and ends as the process did.

Use `sys.executable` where a test depends on any of these:
- what is imported, when, or under which variables, such as LC_ALL
- Triton under torch.compile
- the process's id, parent, terminal, limits or seed for hashes
- SIGSTOP or SIGKILL from outside. The first stops only the relay, and the second arrives late
"""

import atexit
import functools
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

SERVER, RELAY = (Path(__file__).with_name(f"warm_{name}.py") for name in ("server", "relay"))


@functools.cache
def warm_python():
    # Neither the system libraries of macOS nor CUDA survive a fork.
    if sys.platform != "linux" or torch.cuda.is_available():
        return sys.executable
    folder = Path(tempfile.mkdtemp(prefix="warm-"))
    address, program = str(folder / "socket"), folder / "python"
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen()
        server = subprocess.Popen(
            [sys.executable, "-P", SERVER, str(listener.fileno())],
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
    atexit.register(shutil.rmtree, folder)
    atexit.register(server.communicate)
    relay = shlex.join([sys.executable, "-I", "-S", str(RELAY), address])
    program.write_text(f'#!/bin/sh\nexec {relay} "$@"\n')
    program.chmod(0o700)
    return str(program)
