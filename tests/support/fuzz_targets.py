"""A way into each of our own parsers, with inputs to start from. tools/fuzz.py mutates those.

A target takes a variant, which picks its options, and the bytes to parse. It may raise InputError
and nothing else. Where there is an independent reference, it also has to agree with that.
"""

import bz2
import contextlib
import gzip
import itertools
import json
import lzma
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from backports import zstd

from fastweight._config import Settings
from fastweight._errors import InputError
from fastweight._text.compression import decompressed
from fastweight._text.documents import read_source
from fastweight._text.formats.json_files import DECODER, read_json_values
from fastweight._text.gitignore import Globs
from fastweight._text.read_options import ReadOptions
from fastweight._text.skip_log import SkipLog, UnreadableError
from fastweight._text.source import Source
from fastweight._tokens.segments import GPT2_BOUNDARY, cut_at
from support import formats

FIXTURES = Path(__file__).parents[1] / "fixtures"
PROSE = "The naïve cat sees a fish, and then it sleeps.\r\n<eos>\nIt wakes at 06:30.\n" * 3
OPTIONS = (
    ReadOptions(),
    ReadOptions(text_field="text"),
    ReadOptions(text_field=("data.a", "data.b.0"), raw=True),
    ReadOptions(splits=("train", "validation"), exclude=("*.log",)),
)


class Target(NamedTuple):
    parse: Callable[[int, bytes], None]
    variants: int
    seeds: list[bytes]

    def __call__(self, data):
        """Whether it was accepted. The first byte is the variant."""
        with contextlib.suppress(InputError):
            self.parse(data[0] % self.variants if data else 0, data[1:])
            return True
        return False

    def starting_inputs(self):
        return [bytes([n]) + seed for n in range(self.variants) for seed in self.seeds]


def in_chunks(data, size):
    return (data[start : start + size] for start in range(0, len(data), size))


def read(name, data, options, is_named=True):
    def chunks():
        return in_chunks(data, 64)

    source = Source(name, len(data), (0, 0), is_named, stored_chunks=chunks)
    skip_log = SkipLog([], strict=False)
    texts = ["".join(each.pieces()) for each in read_source(source, options, skip_log)]
    assert all(text.encode() for text in texts)
    skip_log.close()
    return texts


def reader(names, seeds, options=OPTIONS, also=lambda data: None):
    variants = list(itertools.product(names, options, (True, False)))

    def parse(variant, data):
        name, chosen, is_named = variants[variant]
        also(data)
        read(name, data, chosen, is_named)

    return Target(parse, len(variants), list(map(formats.as_bytes, seeds)))


def fixtures(*patterns):
    paths = (path for pattern in patterns for path in sorted(FIXTURES.glob(pattern)))
    return [path.read_bytes()[:3000] for path in paths]


def scanner_agrees_with_json(data):
    try:
        expected = DECODER.decode(text := data.decode())
    except (ValueError, RecursionError):
        return
    found = [record.value for record in read_json_values(in_chunks(text, 3), "")]
    assert repr(found) == repr(expected if isinstance(expected, list) else [expected])


def parse_archive(variant, data):
    """Checksums turn most mutations away, so half the variants pack the names that they get."""
    is_list, is_zip, options = variant & 1, variant & 2, OPTIONS[3 * (variant >> 2)]
    if is_list:
        names = data.decode(errors="ignore").replace("\0", "").split("\n")[:20]
        files = dict.fromkeys(filter(None, names), PROSE)
        data = formats.zipped(files) if is_zip else formats.tarred(files)
    read("a.zip" if is_zip else "a.tar", data, options)


def parse_compressed(variant, data):
    """Of the first variant's damaged streams nothing is known. The second packs its own."""
    if variant:
        pack = (gzip.compress, bz2.compress, zstd.compress)[len(data) % 3]
        packed = b"".join(map(pack, data.split(b"\n")[:5]))
        unpacked = b"".join(decompressed(in_chunks(packed, 7), ""))
        assert unpacked == b"".join(data.split(b"\n")[:5])
    else:
        with contextlib.suppress(UnreadableError):
            for _ in decompressed(in_chunks(data, 7), ""):
                pass


def parse_text(variant, data):
    from fastweight._logs.fields import split_fields
    from fastweight._logs.log_lines import Contents

    encoding, separator = (None, "utf-16", "shift-jis", "utf-7")[variant & 3], (None, "<eos>")
    for text in read(
        "a.txt", data, ReadOptions(encoding=encoding, separator=separator[variant >> 2])
    ):
        assert "\r" not in text
        assert all(split_fields(Contents(False).of(text)[1]).shape.words[1:-1])
        assert "".join(cut_at(GPT2_BOUNDARY, in_chunks(text, 5))) == text


def parse_settings(variant, data):
    if variant:
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(data)
            settings = Settings.parse({}, file.name)
    else:  # As a command line has them: without NULs, and with undecodable bytes escaped.
        lines = data.replace(b"\0", b"").decode(errors="surrogateescape").split("\n")
        settings = Settings.parse(dict(line.partition("=")[::2] for line in lines))
    ReadOptions(encoding=settings.encoding, separator=settings.separator)
    Globs(settings.include or (), "--include").match("a/b.txt")


def parse_logs(variant, data):
    """One file's lines serve as both logs. Drawing is slow, so few inputs get that far."""
    from fastweight._report import charts, page
    from fastweight._report.history import RunFacts, read_history
    from fastweight._storage.run_folder import RunFolder

    with tempfile.TemporaryDirectory() as folder:
        run = RunFolder(Path(folder))
        run.metrics.write_bytes(data)
        run.events.write_bytes(data)
        runs = [RunFacts("run", None, {}, read_history(run), 3.0)] * (1 + variant)
    charts.choose_charts(runs)
    page._overview(runs)
    list(page._history(runs[0], True))
    if zlib.crc32(data) % 128 == 0:
        page.render(runs)


def parse_stored_json(variant, data):
    """The files that have, or once had, no checksum to turn a mutation away."""
    from fastweight._axiom.files import named_tokenizers, read_sidecar
    from fastweight._order.sampler import SamplerState
    from fastweight._storage.checkpoint_store import DamageError, open_checked
    from fastweight._tokens.token_cache import TokenCache

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        path = folder / ("a.meta.json", "cache.json", "checksums.sha256", "state")[variant]
        path.write_bytes(data)
        if variant == 0:
            named_tokenizers(folder / "a.bin", read_sidecar(folder / "a.bin"))
        elif variant == 1:
            for files in FIXTURES.glob("run-v8/recall/data/tokens-*"):
                (folder / files.name).symlink_to(files)
            cache = TokenCache.open(folder)
            cache.warn_of_overlap()
            cache.train.read(0, 500)
        elif variant == 2:
            with contextlib.suppress(DamageError):
                open_checked(folder, 4)
        else:
            try:
                content = json.loads(data)
            except (ValueError, RecursionError):
                return
            state = SamplerState.from_json(content)
            assert SamplerState.from_json(state.to_json()) == state


RECORDS = [{"id": n, "text": PROSE, "a": "A question?", "b": ["An answer."]} for n in range(3)]
CHAT = {"messages": [{"role": "user", "content": [{"type": "text", "text": PROSE}]}]}
JSON_SEEDS = [
    formats.jsonl(RECORDS),
    formats.jsonl([CHAT, {"prompt": "Why?", "chosen": CHAT["messages"], "rejected": "No."}]),
    json.dumps(RECORDS, indent=1),
    json.dumps({"version": 1e-5, "data": RECORDS}),
    json.dumps({"test": {"data": RECORDS[:1]}, "train": {"data": RECORDS}}),
    json.dumps({f"id{n}": record for n, record in enumerate(RECORDS)}),
    *fixtures("inputs/chat/*"),
]
TABLE_SEEDS = [
    formats.table(RECORDS),
    "sep=;\nA title\n" + formats.table(RECORDS, ";"),
    formats.table(RECORDS, "\t"),
    *fixtures("inputs/tables/*"),
]
PAGE = "<title/><p>One <b>two</b><br>&amp; <pre> three\n</pre><table><td>4<td>5</table><svg>x"
MIXED = formats.message(PROSE, cte="base64")
MIXED.add_alternative(PAGE, subtype="html", cte="quoted-printable")
MIXED.add_attachment(b"\0\1", maintype="image", subtype="png", filename="naïve.png")
MAIL = [formats.message(PROSE, charset="iso-8859-1"), MIXED]
NAMES = ["data/train-0.txt", "data/test-0.txt", "./data/valid-0.txt", "a/.git/b", "c.log"]
PACKERS = (gzip.compress, bz2.compress, lzma.compress, zstd.compress)
SETTINGS = {"time": "1h30m", "memory-budget": "1.5 GiB", "mixer": "delta,attention", "lr": "1e-3"}
SETTINGS |= {"include": "**/[a-c]*.py", "base": "a/b", "val": "~/x", "encoding": "utf-8"}
LOG = formats.jsonl(
    [
        {"event": "start", "step": 0, "time": 1.8e9, "processes": 1},
        {"step": 1, "loss": 5.5, "lr": 0.01, "grad_norm": 1.0, "tokens": 96, "skipped": True},
        {"step": 2, "loss": None, "tokens": 192, "val_loss": 5.0, "val_bits_per_byte": 3.1},
        {"event": "speed", "step": 2, "seconds": 1e30, "tokens_per_second": 1e4},
        {"event": "start", "step": 1, "time": 1.9e9},
        {"event": "stop", "step": 2, "reason": "steps"},
    ]
)

TARGETS = {
    "json": reader(["a.json", "a.jsonl"], JSON_SEEDS, also=scanner_agrees_with_json),
    "tables": reader(["a.csv", "a.tsv"], TABLE_SEEDS, OPTIONS[:3]),
    "mail": reader(["a.mbox", "a.eml"], [formats.mbox(MAIL), bytes(MIXED)], OPTIONS[:1]),
    "markup": reader(
        ["a.html", "a.ipynb", "a.epub"],
        [PAGE, formats.notebook(["a\n", "b"], "c")[:3000], formats.notebook(), formats.epub("ab")],
        OPTIONS[:1],
    ),
    "archives": Target(
        parse_archive,
        8,
        [
            "\n".join(NAMES).encode(),
            formats.zipped(dict.fromkeys(NAMES, PROSE)),
            formats.tarred({"naïve" * 30: PROSE})[:3584],
        ],
    ),
    "compression": Target(parse_compressed, 2, [pack(PROSE.encode()) * 2 for pack in PACKERS]),
    "text": Target(
        parse_text,
        8,
        [*map(PROSE.encode, ("utf-8", "utf-16", "cp1252")), *fixtures("inputs/encodings/*")],
    ),
    "settings": Target(
        parse_settings,
        2,
        [
            "\n".join(f"{name}={value}" for name, value in SETTINGS.items()).encode(),
            "\n".join(f"{name}='{value}'" for name, value in SETTINGS.items()).encode(),
            b"steps=5\nraw=true\ntext_field=['a','b']\nseparator='-'\ndropout=0.1",
        ],
    ),
    "logs": Target(parse_logs, 2, [LOG.encode()]),
    "stored-json": Target(
        parse_stored_json,
        4,
        fixtures(
            "axiom/gate.meta.json",
            "run-v8/recall/data/cache.json",
            "run-v8/recall/checkpoints/*/checksums.sha256",
            "sampler-v1/*",
        ),
    ),
}
