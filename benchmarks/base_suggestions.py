"""`eval --typing` on bases, beside the small model and llama.cpp's server, which has no recall."""

import contextlib
import dataclasses
import json
import re
import socket
import subprocess
import urllib.request
from pathlib import Path

from benchmarks.bench import BASE, Bench
from benchmarks.commands import command
from benchmarks.corpora import read_texts
from benchmarks.page import Table
from fastweight._api.typing_trial import Cursor, draw_cursors, judge
from tests.support.editor import eventually

LARGER_BASE, CURSORS = "HuggingFaceTB/SmolLM2-360M", 600
_LAST_WORD = re.compile(r"(?:(?<=\S)\s+|\n *)\Z| ?(?:\w+|[^\w\s]+)\Z")


def _ask(url: str, body: dict | None = None) -> dict | None:
    data = body and json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with (
        contextlib.suppress(OSError),
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply,
    ):
        return json.load(reply)


def _greedy_line(url: str, prefix: str) -> str:
    """A grammar has it write the last word again, or a half-typed one would throw it off."""
    typed = found[0] if (found := _LAST_WORD.search(prefix[-200:])) else ""
    body = {
        "prompt": prefix.removesuffix(typed) or "\n",
        "grammar": f'root ::= {json.dumps(typed, ensure_ascii=False)} [^\\n]* ("\\n" " "{{0,40}})?',
        "n_predict": 40,
        "temperature": 0,
        "cache_prompt": True,
    }
    return _ask(f"{url}/completion", body)["content"].removeprefix(typed)


def llama_server(model: Path, cursors: list[Cursor]) -> dict[str, float]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ("-m", model, "--host", "127.0.0.1", "--port", str(port), "-c", "8192", "-np", "1")
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(["llama-server", *flags], stderr=subprocess.DEVNULL) as server:
        try:
            eventually(lambda: _ask(f"{url}/health"))
            return dataclasses.asdict(
                judge(cursors, [_greedy_line(url, x.prefix) for x in cursors])
            )
        finally:
            server.terminate()


def measure(bench: Bench) -> Table:
    count, held_out, rows = bench.scaled(CURSORS, 3), bench.cyclopts.held_out, {}
    for name, trained in (
        ("Small, no base", bench.train(bench.cyclopts)),
        ("SmolLM2-135M", bench.train_on_base(BASE)),
        ("SmolLM2-360M", bench.train_on_base(LARGER_BASE)),
    ):
        rows[name] = command("eval", trained.run, held_out, "--typing", "--cursors", count)["model"]
    if bench.gguf:
        cursors = draw_cursors(read_texts(held_out), count)
        rows["llama.cpp's server, 135M"] = llama_server(bench.gguf, cursors)
    figures = ([name, *(f"{x:.1%}" for x in row.values())] for name, row in rows.items())
    return [["Model", "Shown", "Right", "Saved", "Exact"], *figures]
