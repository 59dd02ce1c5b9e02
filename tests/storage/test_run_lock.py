"""Real processes on a file system that is made to have no `flock`."""

import subprocess
import sys

import pytest

HOLDER = """
import errno, fcntl, os, pathlib, socket, sys
folder, failure, machine = sys.argv[1:]
def flock(*arguments):
    raise OSError(getattr(errno, failure), failure)
fcntl.flock, socket.gethostname = flock, lambda: machine
from fastweight._errors import InputError
from fastweight._storage import run_folder
run_folder.LEASE_SECONDS = 1.0
try:
    with run_folder.locked(run_folder.RunFolder(pathlib.Path(folder))):
        print("held", flush=True)
        sys.stdin.read()
except InputError as error:
    print(error)
"""


def holder(*arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", HOLDER, *arguments], text=True, **pipes)


@pytest.mark.parametrize("failure", ["ENOSYS", "ENOLCK"])
def test_a_living_machine_keeps_the_run_and_a_dead_one_does_not(tmp_path, failure):
    with holder(tmp_path, failure, "one") as first:
        assert first.stdout.readline() == "held\n"
        assert "Another fastweight process" in holder(tmp_path, failure, "two").communicate()[0]
        first.kill()
    assert "one" in (tmp_path / ".lease").read_text()
    assert holder(tmp_path, failure, "two").communicate() == ("held\n", "")
    assert not (tmp_path / ".lease").exists()


def test_a_process_that_loses_its_lease_ends(tmp_path):
    with holder(tmp_path, "ENOSYS", "one") as process:
        assert process.stdout.readline() == "held\n"
        (tmp_path / ".lease").unlink()
        assert process.wait(60) == 1
        assert "lost its hold" in process.stderr.read()
