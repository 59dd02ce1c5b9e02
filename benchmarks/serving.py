"""Types through a file that the model has not seen, and times `serve`'s suggestions."""

import contextlib
import http.client
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

from benchmarks.bench import Bench
from benchmarks.commands import FASTWEIGHT
from benchmarks.corpora import read_texts
from benchmarks.page import Table, rounded

LINES, FIRST_TYPED_LINE, KEYS_BETWEEN_REQUESTS = 1000, 300, 8
# llama.vim's defaults.
ABOVE, BELOW, EXTRA_FILES, EXTRA_LINES, MOST_TOKENS = 256, 64, 16, 32, 128


@contextlib.contextmanager
def serving(run: Path) -> Iterator[tuple[int, psutil.Process]]:
    command = [sys.executable, *FASTWEIGHT, "serve", run, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            told = ""
            while not (address := re.search(r"127.0.0.1:(\d+)", told)):
                if not (line := process.stderr.readline()):
                    raise RuntimeError(f"The server did not start:\n{told}")
                told += line
            yield int(address[1]), psutil.Process(process.pid)
        finally:
            process.terminate()


def requests_of_a_typist(folder: Path) -> list[dict]:
    """What llama.vim sends with its default settings, in the shortest file that is long enough."""
    files = [text.splitlines(keepends=True) for text in read_texts(folder)]
    lines = min((each for each in files if len(each) >= LINES), key=len)
    others = [each for each in files if each is not lines and len(each) >= 2 * EXTRA_LINES]
    extra = [{"text": "".join(each[EXTRA_LINES:][:EXTRA_LINES])} for each in others[:EXTRA_FILES]]
    cursors = [
        (row, line[:column])
        for row, line in enumerate(lines[FIRST_TYPED_LINE:], FIRST_TYPED_LINE)
        for column in range(len(line) - len(line.lstrip()), len(line) - 1)
    ]
    return [
        {
            "input_prefix": "".join(lines[row - ABOVE : row]),
            "prompt": typed if typed.strip() else "",
            "input_suffix": "\n" + "".join(lines[row + 1 :][:BELOW]),
            "input_extra": extra,
            "n_predict": MOST_TOKENS,
            "n_indent": len(typed) - len(typed.lstrip()),
        }
        for row, typed in cursors[::KEYS_BETWEEN_REQUESTS]
    ]


def milliseconds_to_answer(port: int, request: dict) -> float:
    """Over a new connection, as llama.vim makes for each request."""
    body, start = json.dumps(request), time.perf_counter()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as link:
        link.request("POST", "/infill", body)
        response = link.getresponse()
        reply = response.read()
    if response.status != 200:
        raise RuntimeError(f"The server answered {response.status}: {reply.decode()}")
    return 1000 * (time.perf_counter() - start)


def measure(bench: Bench) -> Table:
    table = [["Model", "Requests", "Median, ms", "95%, ms", "First, ms", "Server, MiB"]]
    requests = requests_of_a_typist(bench.library.held_out)
    for name, trained, count in (
        ("Small", bench.train(bench.library), bench.scaled(1000, 10)),
        ("On a base", bench.train_on_base(), bench.scaled(20, 1)),
    ):
        with serving(trained.run) as (port, process):
            first, *times = (milliseconds_to_answer(port, x) for x in requests[: 1 + count])
            mebibytes = process.memory_info().rss >> 20
        figures = (len(times), *np.percentile(times, (50, 95)), first, mebibytes)
        table.append([name, *map(rounded, figures)])
    return table
