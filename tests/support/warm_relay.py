"""Asks `warm_server.py` for a process, and stands in for it."""

import json
import os
import signal
import socket
import sys

PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)

with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
    server.connect(sys.argv[1])
    request = json.dumps([sys.argv[2:], dict(os.environ), os.getcwd()])
    socket.send_fds(server, [request.encode()], [0, 1, 2])
    for number in PASSED_ON:
        signal.signal(number, lambda number, _: server.send(bytes([number])))
    status = int(server.recv(16))
    for number in PASSED_ON:
        signal.signal(number, signal.SIG_IGN)

if status < 0:
    if -status != signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    signal.raise_signal(-status)
sys.exit(status)
