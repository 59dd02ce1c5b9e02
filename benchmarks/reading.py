"""How each format's reader scales, how soon it refuses too much, and how encodings are guessed.

It needs the `dev` extra and the checkout's `tests` folder, whose helpers write the formats.
"""

import argparse
import gettext
import gzip
import importlib
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.commands import with_peak_memory
from benchmarks.prepare import standard_library
from fastweight._text.decoding import Findings, decode
from fastweight._text.read_options import ReadOptions
from fastweight._text.skip_log import UnreadableError

sys.path.append(str(Path(__file__).parents[1] / "tests"))
formats = importlib.import_module("support.formats")

PIECE_CHARS = 1000
MEMORY_CAP_BYTES = 1 << 30
CODE_PAGES = {
    "cp1252": "de fr es it pt sv da nl fi", "cp1250": "pl cs hu hr sk sl", "iso8859-2": "pl cs",
    "cp1251": "ru uk bg", "koi8-r": "ru", "cp1253": "el", "cp1254": "tr", "cp1257": "lt",
    "cp932": "ja", "euc-jp": "ja", "gbk": "zh_CN", "big5": "zh_TW", "cp949": "ko",
    "cp1255": "he", "cp1256": "ar", "cp874": "th",
}  # fmt: skip

_READ = f"""
import json, resource, sys, time
from fastweight._errors import InputError
from fastweight._text.documents import ReadOptions, read_documents
resource.setrlimit(resource.RLIMIT_DATA, ({MEMORY_CAP_BYTES}, {MEMORY_CAP_BYTES}))
start, result = time.perf_counter(), {{}}
try:
    documents = read_documents(sys.argv[1:], ReadOptions(), [])
    result["characters"] = sum(len(piece) for each in documents for piece in each.pieces())
except InputError as error:
    result["refusal"] = str(error)
print(json.dumps(result | {{"seconds": time.perf_counter() - start}}))
"""


def _rows(texts: list[str]) -> list[dict]:
    return [{"id": number, "text": text} for number, text in enumerate(texts)]


def _chats(texts: list[str]) -> list[dict]:
    return [{"messages": [{"role": "user", "content": text}]} for text in texts]


def _files(texts: list[str]) -> dict[str, str]:
    return {f"{number}.txt": text for number, text in enumerate(texts)}


WRITERS: dict[str, Callable[[list[str]], str | bytes]] = {
    "plain.txt": "\n".join,
    "text.jsonl": lambda texts: formats.jsonl(_rows(texts)),
    "chat.jsonl": lambda texts: formats.jsonl(_chats(texts)),
    "wrapped.json": lambda texts: json.dumps({"data": _rows(texts)}),
    "rows.tsv": lambda texts: formats.table(_rows(texts), "\t"),
    "rows.arrow": lambda texts: formats.arrow(_rows(texts), batch_rows=1000),
    "files.zip": lambda texts: formats.zipped(_files(texts)),
    "files.tar.gz": lambda texts: gzip.compress(formats.tarred(_files(texts)), 1),
    "mail.mbox": lambda texts: formats.mbox(map(formats.message, texts)),
    "cells.ipynb": lambda texts: formats.notebook(*texts),
    "page.html": lambda texts: "".join(f"<p>{text}</p>" for text in texts),
    "book.epub": formats.epub,
    "book.docx": formats.word,
    "book.pdf": formats.pdf,
}


def _read(path: Path) -> dict:
    result = with_peak_memory("-c", _READ, path)
    return {key: result[key] for key in result.keys() - {"stderr", "wall_seconds"}}


def measure_scaling(megabytes: int = 1) -> dict:
    """Each format with this much text and ten times as much, in pieces of 1,000 characters."""
    words = " ".join(x for text in standard_library() for x in text.split() if x.isalpha())
    words = words.encode("ascii", "ignore").decode() * 10 * megabytes
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, write in WRITERS.items():
            path, results[name] = Path(folder, name), []
            for size in (megabytes * 10**6, megabytes * 10**7):
                texts = [words[at : at + PIECE_CHARS] for at in range(0, size, PIECE_CHARS)]
                path.write_bytes(formats.as_bytes(write(texts)))
                results[name].append(_read(path))
    return results


def measure_refusals() -> dict:
    """Small files that unpack to 300 MB, each read under the cap on memory."""
    dull = "a" * 300_000_000
    page = formats.word(["a"])
    oversized = {
        "a.zip": lambda: formats.zipped({"a.txt": dull}),
        "a.tar.gz": lambda: gzip.compress(formats.tarred({"a.txt": dull}), 6),
        "a.arrow": lambda: formats.arrow([{"text": dull}], compression="zstd"),
        "a.parquet": lambda: formats.parquet([{"text": dull}], compression="zstd"),
        "a.docx": lambda: formats.with_member(page, "word/document.xml", dull),
        "a.epub": lambda: formats.epub([dull]),
        "a.pdf": lambda: formats.pdf([dull]),
        "a.ipynb.gz": lambda: gzip.compress(formats.notebook(dull).encode()),
        "a.html.gz": lambda: gzip.compress(dull.encode()),
        "a.mbox.gz": lambda: gzip.compress(formats.mbox([f"To: a\n\n{dull}".encode()])),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, write in oversized.items():
            Path(folder, name).write_bytes(write())
        return {name: _read(Path(folder, name)) for name in oversized}


def measure_encodings(sizes: tuple[int, ...] = (200, 2000, 20_000)) -> dict:
    """How many texts come back exactly. They are drawn from this system's translated messages."""
    rng, results = random.Random(0), {size: {"right": 0, "texts": 0} for size in sizes}
    for encoding, languages in CODE_PAGES.items():
        for language in languages.split():
            messages = _messages(language, encoding)
            for size in sizes * 10 * (len(messages) >= 30):
                text = ""
                while len(text) < size or text.isascii():
                    text += rng.choice(messages) + "\n"
                results[size]["texts"] += 1
                results[size]["right"] += _comes_back(text, encoding)
    return results


def _comes_back(text: str, encoding: str) -> bool:
    try:
        chunks = iter([text.encode(encoding)])
        return "".join(decode(chunks, ReadOptions(raw=True), Findings())) == text
    except UnreadableError:
        return False


def _messages(language: str, encoding: str) -> list[str]:
    messages = []
    for path in sorted(Path("/usr/share/locale", language).glob("LC_MESSAGES/*.mo")):
        try:
            with path.open("rb") as file:
                catalog = gettext.GNUTranslations(file)._catalog
        except (ValueError, LookupError):  # Python rejects the headers of a few.
            continue
        messages += [text for key, text in catalog.items() if key and len(text) > 30]
    return [text for text in messages if text.encode(encoding, "ignore").decode(encoding) == text]


def measure_preview(megabytes: int = 1000) -> dict:
    line = json.dumps({"text": standard_library()[0][:PIECE_CHARS]}) + "\n"
    with tempfile.TemporaryDirectory() as folder:
        for number in range(10):
            Path(folder, f"{number}.jsonl").write_text(line * (megabytes * 10**5 // len(line)))
        start = time.perf_counter()
        command = [sys.executable, "-m", "fastweight", "preview", folder]
        subprocess.run(command, check=True, capture_output=True)
        return {"megabytes": megabytes, "seconds": time.perf_counter() - start}


PARTS = {
    "scaling": measure_scaling,
    "refusals": measure_refusals,
    "encodings": measure_encodings,
    "preview": measure_preview,
}


def measure(parts: tuple[str, ...] = tuple(PARTS)) -> dict:
    return {name: PARTS[name]() for name in parts}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=tuple(PARTS))
    print(json.dumps(measure(parser.parse_args().only), indent=2))
