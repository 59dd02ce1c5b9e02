"""From bytes to text: encodings, line ends, and what is not text at all."""

import logging

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastweight._errors import InputError
from fastweight._text import compression
from fastweight._text.decoding import Findings, decode
from fastweight._text.documents import ReadOptions
from support.corpora import read, write_files
from support.stored_text import BINARY, TEXT, TEXTS, table


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_encodings_and_line_ends(read_file, encoding, newline):
    stored = TEXT.replace("\n", newline)
    assert read_file("a.TXT", stored.encode(encoding)) == ([TEXT], [])
    assert read_file("a.TXT", stored.encode(encoding), raw=True) == ([stored], [])
    if (encoding, newline) == ("cp1252", "\r"):
        encoding = "mac-roman"  # As Excel saves "CSV (Macintosh)".
    stored = table().replace("\r\n", "\n").replace("\n", newline)
    assert read_file("a.csv", stored.encode(encoding)) == (TEXTS, [])


def test_a_guess_is_reported_and_can_be_overridden(read_file, caplog):
    with caplog.at_level(logging.INFO):
        read_file("a.txt", TEXT.encode("cp1252"))
    assert "as cp1252" in caplog.text
    assert read_file("a.txt", "żółć".encode("cp1250"), encoding="cp1250") == (["żółć"], [])
    japanese = "今日は天気がとても良いので、公園へ散歩に行きました。\n" * 9
    assert read_file("a.txt", japanese.encode("shift-jis")) == ([japanese], [])
    with pytest.raises(InputError, match=r"not valid utf-16.*BOM"):
        read_file("a.txt", TEXT.encode("utf-16-le"), encoding="utf-16")
    with pytest.raises(InputError, match="Unknown --encoding"):
        ReadOptions(encoding="hex")


@pytest.mark.parametrize("stored", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_beats_the_encoding(read_file, stored):
    assert read_file("a.txt", TEXT.encode(stored), encoding="cp1252") == ([TEXT], [])


@pytest.mark.parametrize("chunks", [1, 3])
@pytest.mark.parametrize("edge", ["é", "😀", "\r\n"])
def test_the_first_accent_or_a_line_end_at_the_edge_of_a_chunk(read_file, edge, chunks):
    text = "x" * (chunks * compression.CHUNK_BYTES - 1) + edge + TEXT
    assert read_file("a.txt", text.encode()) == ([text.replace("\r", "")], [])


def test_bytes_that_do_not_fit_are_replaced_and_listed(read_file):
    texts, [skip] = read_file("a.log", TEXT.encode() + b"\xff", encoding="utf-8")
    assert texts == [TEXT + "\ufffd"]
    assert skip.reason.startswith("line 9: undecodable")
    start = "x" * compression.CHUNK_BYTES
    texts, [skip] = read_file("a.txt", (start + "\ncafé\n").encode("cp1252"))
    assert texts == [start + "\ncaf\ufffd\n"]
    assert skip.reason.startswith("line 2: undecodable")


def test_a_stray_byte_in_utf8_is_never_passed_over_in_silence(read_file, caplog):
    with caplog.at_level(logging.INFO):
        read_file("a.log", b"\xa9 2020\n" + TEXT.encode())
    assert "give --encoding" in caplog.text


@pytest.mark.parametrize("stored", ["utf-16-le", "utf-16-be", "utf-32-be"])
def test_a_wide_encoding_needs_no_mark_and_few_zeros(read_file, stored):
    text = "Это обычный русский текст.\n" * 9
    assert read_file("a.txt", text.encode(stored))[0] == [text]


@given(st.text(st.characters(codec="utf-8", exclude_categories=["Cc", "Cf"])), st.integers(0, 40))
def test_utf8_is_read_as_utf8_wherever_the_first_chunk_ends(text, cut):
    for start in ("> ", "+AGEAYgBj- ", "é # coding: latin-1\n", "\x1b[1m" * 9):
        findings = Findings()
        data = (start + text).encode()
        end = len(start.encode()) + cut
        pieces = iter([data[:end], *(bytes([byte]) for byte in data[end:])])
        assert "".join(decode(pieces, ReadOptions(), findings)) == start + text
        assert findings == Findings()


@pytest.mark.parametrize(
    ("encoding", "line"),
    [
        ("cp1250", "Příliš mnoho lidí čeká před nádražím, protože vlak ještě nepřijel."),
        ("iso8859-2", "Wczoraj wieczorem poszliśmy nad rzekę, żeby zobaczyć zachód słońca."),
        ("cp1251", "Вчера вечером мы пошли к реке, чтобы посмотреть на закат."),
        ("cp1254", "Dün akşam güneşin batışını görmek için ırmağa gittik."),
        ("iso2022_jp", "今日は天気がとても良いので、公園へ散歩に行きました。"),
        ("gbk", "昨天晚上我们去河边看日落。"),
        ("euc-kr", "어제 저녁에 우리는 노을을 보러 강가에 갔습니다."),
    ],
)
def test_other_code_pages(read_file, encoding, line):
    text = f"1\n{line}\n" * 5
    assert read_file("a.srt", text.encode(encoding)) == ([text], [])


def test_a_small_picture_is_known_by_its_signature(read_file):
    with pytest.raises(InputError, match="binary file"):
        read_file("a.png", b"\x89PNG\r\n\x1a\n\0" + "é".encode("cp1252") * 200)


def test_a_picture_is_not_text_in_the_encoding_that_was_given(tmp_path):
    write_files(
        tmp_path, {"a.txt": TEXT.encode("cp1252"), "b.png": b"\x89PNG\r\n\x1a\n\0" + BINARY}
    )
    texts, [skip] = read(tmp_path, encoding="cp1252")
    assert (texts, skip.reason) == ([TEXT], "binary file")


@pytest.mark.parametrize(
    "text",
    [
        "a\ufffdb",
        "\x1b[31mred\x1b(B\x1b[m\n",
        "\x1b]0;a title\a$ make\n",
        "10%\b\b\b20%\n",
        "8=FIX.4.2\x019=65\x01\n",
        "The end\n\x1a",
        TEXT + "\0漢字👩‍🔬",
    ],
)
def test_odd_text_is_not_binary(read_file, text):
    assert read_file("a.bin", text) == ([text], [])
