"""Every stored form of a record against its clean twin, and what happens to the unreadable."""

import csv
import gzip
import io
import json
import logging
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastweight._errors import InputError
from fastweight._text import compression, records
from fastweight._text.documents import ReadOptions, read_documents
from fastweight._text.formats.json_files import read_json_values
from support.corpora import prose, read, write_files, zstd
from support.stored_text import BINARY, COMPRESSORS, JSONL, RECORDS, TEXT, TEXTS, table


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSONL),
        ("a.ndjson", "\n" + JSONL.replace("\n", "\r\n\r\n")),
        ("lines.json", JSONL),
        ("array.json", json.dumps(RECORDS, indent=2)),
        ("array.jsonl", json.dumps(RECORDS, indent=2)),
        ("strings.json", json.dumps(TEXTS)),
        ("nested.jsonl", "\n".join(json.dumps({"n": 1, "post": {"say": t}}) for t in TEXTS)),
        ("a.csv", table()),
        ("a.tsv", table("\t")),
        ("semicolons.csv", table(";")),
        ("excel.csv", "sep=;\n" + table(";")),
        ("case.CSV", table(header=("ID", " Text ", "Lang"))),
        ("title.csv", table(above=[["Survey, 2024"], []])),
        ("padded-title.csv", table(";", above=[["Survey", "", ""], ["", "", ""]])),
        ("column.csv", table(header=["text"])),
        ("titled-column.csv", table(header=["text"], above=[["Survey"]])),
        ("two-cell-title.csv", table(header=["id", "text"], above=[["Survey", "2024"]])),
        ("titled-pair.csv", table(header=["id", "text"], above=[["Survey", ""]])),
    ],
)
def test_records(read_file, name, content):
    assert read_file(name, content) == (TEXTS, [])


def test_tables_that_are_not_quoted(read_file):
    texts = ['"Yes" she said, twice', "No, never, ever"]
    assert read_file("a.tsv", f"id\ttext\n1\t{texts[0]}\n2\t{texts[1]}\n") == (texts, [])
    assert read_file("a.csv", "text\nNo, never\nYes, once\n") == (["No, never", "Yes, once"], [])
    assert read_file("a.csv", 'id, text\n1, "No, never"\n2, Yes\n') == (["No, never", "Yes"], [])


@pytest.mark.parametrize(
    ("header", "row"),
    [(",review", "{n},{text}"), ("id,review", "{n},{text},"), ("kind,review", "{label},{text}")],
    ids=["unnamed index", "trailing delimiter", "label like a field name"],
)
def test_a_row_of_data_is_not_taken_for_the_header(read_file, header, row):
    texts = [f"Some words, number {n}" for n in range(4)]
    labels = ["bug", "code", "idea", "bug"]
    rows = [row.format(n=n, label=labels[n], text=f'"{text}"') for n, text in enumerate(texts)]
    assert read_file("a.csv", "\n".join([header, *rows])) == (texts, [])


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (table(above=[["Survey"], ["2024"]]), "2 rows above a table's header"),
        ("There is no header\nSo this is the first row\n", "field 'There is no header'"),
        ("id,text\n", "1 empty"),
        (table() + '8,"open\n9,Yes\n', "runs on to line 9"),
    ],
    ids=range(4),
)
def test_no_row_is_passed_over_in_silence(read_file, caplog, content, said):
    with caplog.at_level(logging.INFO):
        read_file("a.csv", content)
    assert said in caplog.text


def test_a_text_field_finds_json_lines_under_any_name(read_file, tmp_path, caplog):
    assert read_file("dump.zst", zstd.compress(JSONL.encode()), text_field="text")[0] == TEXTS
    with pytest.raises(InputError, match="no field 'body'"):
        read(tmp_path / "dump.zst", text_field="body")
    others = {"other.log": '{"a": "b"}\n', "plain.log": "{ words"}
    logs = write_files(tmp_path / "logs", {"app.log.1": JSONL, **others})
    assert read(logs, text_field="text") == ([*TEXTS, *others.values()], [])
    with caplog.at_level(logging.INFO):
        assert read(logs / "plain.log", text_field="text") == (["{ words"], [])
    assert "plain.log as plain text" in caplog.text


@pytest.mark.parametrize("text_field", [None, "text"])
def test_a_short_array_that_breaks_off_keeps_its_whole_records(read_file, text_field):
    texts, [skip] = read_file("a.json", json.dumps(RECORDS)[:-9], text_field=text_field)
    assert texts == TEXTS[:-1]
    assert "only the text before that was read" in skip.reason


def test_input_that_no_option_can_read_is_given_a_cure(read_file, monkeypatch):
    with pytest.raises(InputError, match="an archive; unpack it"):
        read_file("a.7z", BINARY)
    with pytest.raises(InputError, match="a spreadsheet; save it as CSV"):
        read_file("a.xlsx", b"PK\x03\x04" + BINARY)
    monkeypatch.setattr(sys, "stdin", None)
    with pytest.raises(InputError, match="Standard input is closed"):
        read("-")


def test_parquet(tmp_path, read_file, monkeypatch):
    pyarrow = pytest.importorskip("pyarrow")
    path = tmp_path / "a.parquet"
    pytest.importorskip("pyarrow.parquet").write_table(pyarrow.Table.from_pylist(RECORDS), path)
    assert read(path) == (TEXTS, [])
    assert read_file("a.parquet.gz", gzip.compress(path.read_bytes())) == (TEXTS, [])
    with pytest.raises(InputError, match="damaged Parquet"):
        read_file("cut.parquet", path.read_bytes()[:-20])
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match=r"fastweight\[parquet\]"):
        read(path)


@given(
    st.lists(st.dictionaries(st.text(), st.text() | st.none() | st.floats(0, 9))), st.integers(1, 9)
)
def test_an_array_parses_the_same_in_any_pieces(values, size):
    text = json.dumps(values, indent=1)
    pieces = (text[start : start + size] for start in range(0, len(text), size))
    assert [record.value for record in read_json_values(pieces, "a")] == values


@given(st.lists(st.text(min_size=1).map(lambda text: prose(0, 1) + text), min_size=1))
def test_any_text_survives_a_record(tmp_path_factory, texts):
    file = io.StringIO()
    csv.writer(file).writerows([("id", "text"), *enumerate(texts)])
    lines = "\n".join(json.dumps({"text": text}, ensure_ascii=False) for text in texts)
    folder = tmp_path_factory.mktemp("records")
    write_files(folder, {"a.csv": file.getvalue(), "b.jsonl": lines})
    assert read(folder, raw=True) == (texts * 2, [])


def test_an_unclear_field_is_asked_for(read_file):
    content = json.dumps({"riddle": "Why is it so?", "solution": "It just is so."})
    with pytest.raises(InputError, match=r"'riddle', 'solution'.*--text-field"):
        read_file("a.jsonl", content)
    with pytest.raises(InputError, match=r"no field 'reply'.*'riddle', 'solution'"):
        read_file("a.jsonl", content, text_field="reply")
    assert read_file("a.jsonl", content, text_field="Solution") == (["It just is so."], [])


def test_data_files_are_records_beside_code_too(tmp_path):
    files = {"a.csv": "id,text\n1,a b\n", "main.py": "pass\n", "package.json": '{"name": "a b"}'}
    expected = (["a b", "pass\n", files["package.json"]], [])
    assert read(write_files(tmp_path, files)) == read(tmp_path, text_field="text") == expected
    assert read(tmp_path, as_text=("*.csv",)) == (list(files.values()), [])


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.jsonl", JSONL + "{broken\n", "line 5: invalid JSON"),
        ("a.jsonl", JSONL + '{"text": null}\n', "line 5: no text in field 'text'"),
        ("a.jsonl", JSONL + '{"text": "\\ud800"}\n', "line 5: half of a surrogate"),
        ("a.jsonl", JSONL * 60 + "[" * 5000, "line 241: JSON nested"),
        ("a.jsonl", JSONL * 9 + "[" * 201 + "]" * 201, "line 37: JSON nested"),
        ("a.csv", table() + "9,too,many,cells\n", "line 8: 4 cells"),
        ("a.csv", table() + '9,"never closed\n', "line 8: malformed row"),
    ],
    ids=range(7),
)
def test_a_malformed_record_is_listed_with_its_line(read_file, name, content, reason):
    texts, [skip] = read_file(name, content)
    assert set(texts) == set(TEXTS)
    assert skip.reason.startswith(reason)
    with pytest.raises(InputError, match=reason):
        read_file(name, content, strict=True)


def test_binary_files_are_listed_until_they_are_most_of_the_input(tmp_path):
    write_files(tmp_path, {"a.txt": TEXT, "b.txt": TEXT, "c.txt": BINARY * 99})
    texts, [skip] = read(tmp_path)
    assert (texts, skip.path, skip.reason) == ([TEXT] * 2, str(tmp_path / "c.txt"), "binary file")
    write_files(tmp_path, {"d.pdf": "%PDF-1.4\n", "e.dat": bytes(99)})
    with pytest.raises(InputError, match="Most of the input"):
        read(tmp_path)


def test_mostly_malformed_records_are_an_error_with_bounded_output(read_file, caplog):
    with pytest.raises(InputError, match="Most of the input"):
        read_file("a.jsonl", JSONL + "{\n" * 2000)
    assert len(caplog.records) < 20


def test_limits(read_file, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_CHARS", 1000)
    monkeypatch.setattr(compression, "EXPANSION_ALLOWED_BYTES", 1000)
    record = json.dumps({"text": "long " * 300})
    for name, content in [("a.jsonl", record), ("a.json", f"[{record}]"), ("a.csv", "x" * 1001)]:
        with pytest.raises(InputError, match="line 1: a record is longer than 1,000"):
            read_file(name, content)
    for suffix, compress in COMPRESSORS.items():
        with pytest.raises(InputError, match="expands more than 500 times"):
            read_file("a" + suffix, compress(b"a" * (2 << 20)))


@pytest.fixture
def stdin(monkeypatch):
    """The writing end of a real pipe."""
    read_end, write_end = os.pipe()
    with open(read_end, "rb") as source, open(write_end, "wb", buffering=0) as sink:
        monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=source))
        yield sink


def test_standard_input_is_live_when_it_is_only_scored(stdin):
    stdin.write(b"one\n")
    pieces = next(read_documents(["-"], ReadOptions(keep_secrets=True), [])).pieces()
    assert next(pieces) == "one\n"
    stdin.write("twö\r\n".encode())
    assert next(pieces) == "twö\n"
    stdin.close()
    assert list(pieces) == []


def test_records_on_standard_input_are_live(stdin):
    documents = read_documents(["-"], ReadOptions(text_field="text"), [])
    for text in TEXTS:
        stdin.write(json.dumps({"text": text}).encode() + b"\n")
        assert list(next(documents).pieces()) == [text]


def test_a_compressed_table_on_standard_input(stdin):
    stdin.write(gzip.compress(table().encode()))
    stdin.close()
    assert read("-", text_field="text") == (TEXTS, [])


def test_the_locale_does_not_matter(tmp_path):
    write_files(tmp_path, {"é.txt": TEXT, "z.csv": table()})
    script = (
        "import json; from fastweight._text.documents import *; "
        "print(json.dumps([''.join(d.pieces()) for d in read_documents(['.'], ReadOptions(), [])]))"
    )
    ascii_only = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=ascii_only)
    assert json.loads(output) == read(tmp_path)[0] == [*TEXTS, TEXT]
