"""One text and one set of records, which the tests of reading store in every form."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random

from support.corpora import prose, zstd

TEXT = "Größe “matters” – at the café, for €5.\n\nA second line\n" + prose(0)
TEXTS = ['She said "no"; then, yes', "Two lines\nin one café", "Plain words here", " padded text "]
RECORDS = [{"id": str(n), "text": text, "lang": "en"} for n, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)
BINARY = random.Random(0).randbytes(300)
COMPRESSORS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": zstd.compress,
}


def table(delimiter=",", header=("id", "text", "lang"), above=()):
    rows = [[record[name.strip().lower()] for name in header] for record in RECORDS]
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([*above, header, *rows[:2], [], *rows[2:]])
    return file.getvalue()
