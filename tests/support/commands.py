"""Running the command line, in this process where speed matters and in a real one where it must."""

import contextlib
import io
import json
import subprocess
import sys
from typing import NamedTuple

from fastweight._cli.app import run
from support.warm import warm_python

COMMAND = [sys.executable, "-m", "fastweight"]


class Outcome(NamedTuple):
    status: int
    stdout: str
    stderr: str


def fastweight(*arguments):
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        status = run([str(argument) for argument in arguments])
    return Outcome(status, stdout.getvalue(), stderr.getvalue())


def warm_command(*arguments):
    """For a real process that starts at once. `support.warm` says where `COMMAND` is needed."""
    return [warm_python(), *COMMAND[1:], *map(str, arguments)]


def fastweight_process(*arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300, **options)
    return Outcome(done.returncode, done.stdout, done.stderr)


def fastweight_json(*arguments):
    outcome = fastweight(*arguments, "--json")
    assert outcome.status == 0, outcome.stderr
    return json.loads(outcome.stdout)


def refusal(*arguments):
    """The message of a command that must be refused as bad input."""
    outcome = fastweight(*arguments)
    assert outcome.status == 2, outcome
    assert not outcome.stdout
    assert outcome.stderr.count("error: ") == 1
    return outcome.stderr.partition("error: ")[2]


def previewed(*arguments):
    """The text of every document that would be read."""
    outcome = fastweight("preview", *arguments, "--jsonl")
    assert outcome.status == 0, outcome.stderr
    return [json.loads(line)["text"] for line in outcome.stdout.splitlines()]
