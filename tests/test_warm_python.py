"""Many tests rely on `warm_python()` to behave as Python does, above all when a program fails."""

import os
import signal
import subprocess

import pytest

from support.warm import warm_python


@pytest.mark.parametrize(
    ("code", "status"),
    [("raise SystemExit(3)", 3), ("assert False", 1), ("import os; os.kill(os.getpid(), 9)", -9)],
)
def test_it_ends_as_the_program_does(code, status):
    assert subprocess.run([warm_python(), "-c", code]).returncode == status


def test_the_program_has_the_arguments_input_variables_and_folder(tmp_path):
    code = "import os, sys; print(sys.argv[1], input(), os.environ['THIRD'], *os.listdir())"
    (tmp_path / "d").touch()
    options = {"input": "b", "env": os.environ | {"THIRD": "c"}, "cwd": tmp_path, "text": True}
    assert subprocess.check_output([warm_python(), "-c", code, "a"], **options) == "a b c d\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_program(number):
    code = "import time; print(flush=True); time.sleep(600)"
    with subprocess.Popen([warm_python(), "-c", code], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
        process.communicate(timeout=120)  # Until the program has closed its output.
    assert process.returncode == -number
