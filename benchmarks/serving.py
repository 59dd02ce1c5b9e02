"""Types through a file that the model has not seen, and times `serve`'s suggestions.

python -m benchmarks.serving RUN
"""

import contextlib
import http.client
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from benchmarks.commands import FASTWEIGHT
from benchmarks.corpora import read_texts, temporary_split

LINES, REQUESTS, CLIENTS = 1000, 3000, 16
PLUG_INS = ("llama.vim", "llama.vscode", "Continue")
LINES_WITH_A_BASE = range(500, 510)
"""A base is too slow for the whole file."""
# llama.vim's defaults.
ABOVE, BELOW, EXTRA_FILES, EXTRA_LINES, MOST_TOKENS = 256, 64, 16, 32, 128


@contextlib.contextmanager
def serving(run: Path) -> Iterator[tuple[int, psutil.Process]]:
    command = [sys.executable, *FASTWEIGHT, "serve", run, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            ports = filter(None, (re.search(r"127.0.0.1:(\d+)", line) for line in process.stderr))
            yield int(next(ports)[1]), psutil.Process(process.pid)
        finally:
            process.terminate()


def complete(port: int, body: dict) -> tuple[str, float]:
    """The text and the seconds, over a new connection, as llama.vim makes for each request."""
    data, start = json.dumps(body), time.perf_counter()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as link:
        link.request("POST", "/infill" if "input_prefix" in body else "/v1/completions", data)
        reply = link.getresponse().read().decode()
    return re.search(r'"(?:content|text)": ?(".*?"),"', reply)[1], time.perf_counter() - start


class Typist:
    def __init__(self, has_base: bool) -> None:
        with temporary_split() as (_, held_out):
            texts = [text.splitlines(keepends=True) for text in read_texts(held_out)]
        chosen = min((each for each in texts if len(each) >= LINES), key=len)
        others = [each for each in texts if each is not chosen and len(each) >= 2 * EXTRA_LINES]
        self.lines = chosen[:LINES]
        self.extra = [
            {"text": "".join(x[EXTRA_LINES:][:EXTRA_LINES])} for x in others[:EXTRA_FILES]
        ]
        cursors = [
            (row, column)
            for row, line in enumerate(self.lines)
            for column in range(len(line) - len(line.lstrip()), len(line) - 1)
        ]
        kept = np.linspace(0, len(cursors) - 1, REQUESTS).astype(int)
        self.cursors = [cursors[at] for at in kept]
        if has_base:
            self.cursors = [each for each in self.cursors if each[0] in LINES_WITH_A_BASE]

    def body(self, row: int, column: int, plug_in: str = PLUG_INS[0]) -> dict:
        """What it sends with its default settings."""
        above, typed = "".join(self.lines[max(0, row - ABOVE) : row]), self.lines[row][:column]
        below = "\n" + "".join(self.lines[row + 1 :][:BELOW])
        if plug_in == "Continue":
            prompt = f"<fim_prefix>{above}{typed}<fim_suffix>{below}<fim_middle>"
            return {"prompt": prompt, "max_tokens": 4096, "temperature": 0.01, "stream": True}
        return {
            "input_prefix": above,
            "prompt": typed if typed.strip() else "",
            "input_suffix": below,
            "input_extra": self.extra,
            "n_predict": MOST_TOKENS,
            "n_indent": len(typed) - len(typed.lstrip()),
            "n_cmpl": 3 if plug_in == "llama.vscode" else 1,
        }


def type_through(run: Path, typist: Typist, plug_in: str) -> dict:
    seconds, mebibytes = [], []
    with serving(run) as (port, process):
        for count, (row, column) in enumerate(typist.cursors, 1):
            seconds.append(complete(port, typist.body(row, column, plug_in))[1])
            if count % (len(typist.cursors) // 10) == 0:
                mebibytes.append(process.memory_info().rss >> 20)
    shares = (50, 95, 99, 100)
    return {
        "requests": len(seconds),
        "milliseconds": dict(zip(shares, 1000 * np.percentile(seconds, shares), strict=True)),
        "within_50_ms": float(np.mean(np.array(seconds) <= 0.05)),
        "mebibytes_by_tenth": mebibytes,
    }


def compare_with_alone(run: Path, typist: Typist, each: int) -> dict:
    """Each client types in a part of the file of its own."""
    parts = np.array_split(np.array(typist.cursors), CLIENTS)
    scripts = [[typist.body(*cursor) for cursor in part[:each]] for part in parts]
    answers = []
    for clients in (1, CLIENTS):
        with serving(run) as (port, _), ThreadPoolExecutor(clients) as pool:
            answers.append([*pool.map(lambda x: [complete(port, body)[0] for body in x], scripts)])
    same = np.array(answers[0]) == np.array(answers[1])
    return {"requests": same.size, "same": int(same.sum())}


def measure(run: Path) -> dict:
    has_base = "base" in json.loads((run / "best" / "config.json").read_text())["shape"]
    typist = Typist(has_base)
    return {
        **{plug_in: type_through(run, typist, plug_in) for plug_in in PLUG_INS},
        "sixteen_clients": compare_with_alone(run, typist, 1 if has_base else 50),
    }


if __name__ == "__main__":
    print(json.dumps(measure(Path(sys.argv[1])), indent=2))
