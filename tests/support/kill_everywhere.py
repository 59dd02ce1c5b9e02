"""Runs a command until it succeeds, with SIGKILL one file operation later each time.

Each attempt is a fork, which saves importing torch again. Prints how many were killed.
"""

import itertools
import os
import shutil
import signal
import sys

import fastweight._api.training  # noqa: F401
from fastweight._cli.app import run


def die_at(operation):
    done = itertools.count(1)

    def counted(function):
        def wrapper(*arguments, **options):
            if next(done) == operation:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return wrapper

    for module, name in ((os, "fsync"), (os, "rename"), (os, "replace"), (shutil, "rmtree")):
        setattr(module, name, counted(getattr(module, name)))


for attempt in itertools.count(1):
    if (child := os.fork()) == 0:
        die_at(attempt)
        os._exit(run(sys.argv[1:]))
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status != -signal.SIGKILL:
        print(attempt - 1)
        sys.exit(status)
