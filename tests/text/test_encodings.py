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
    with pytest.raises(InputError, match="not valid utf-8"):
        read_file("a.txt", TEXT.encode("cp1252"), encoding="utf-8")
    with pytest.raises(InputError, match="Unknown --encoding"):
        ReadOptions(encoding="hex")


@pytest.mark.parametrize(
    ("stored", "named"),
    [
        ("utf-8-sig", "cp1252"),
        ("utf-16", "cp1252"),
        ("utf-16-le", "utf-16"),
        ("utf-16-be", "utf16"),
    ],
)
def test_a_byte_order_mark_beats_the_encoding_but_is_not_needed(read_file, stored, named):
    assert read_file("a.txt", TEXT.encode(stored), encoding=named) == ([TEXT], [])


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("edge", ["é", "\r\n"])
def test_the_first_accent_or_a_line_end_at_the_edge_of_a_chunk(read_file, encoding, edge):
    text = "x" * (3 * compression.CHUNK_BYTES - 1) + edge + TEXT
    assert read_file("a.txt", text.encode(encoding)) == ([text.replace("\r", "")], [])


def test_a_stray_byte_does_not_turn_utf8_into_another_encoding(read_file):
    texts, [skip] = read_file("a.log", TEXT.encode() + b"\xff")
    assert texts == [TEXT + "\ufffd"]
    assert skip.reason.startswith("line 9: undecodable")
    texts, [skip] = read_file("a.log", b"\xa9 2020\n" + TEXT.encode())
    assert texts == ["\ufffd 2020\n" + TEXT]
    chinese = "昨天晚上我们去河边看日落。\n" * 9
    texts, [skip] = read_file("tail.log", chinese.encode()[2:])  # As `tail -c` cuts it.
    assert texts == ["\ufffd" + chinese[1:]]


@pytest.mark.parametrize("stored", ["utf-16-le", "utf-16-be", "utf-32-be"])
def test_a_wide_encoding_that_is_named_needs_few_zeros(read_file, stored):
    text = "Достопримечательности\n" * 9
    assert read_file("a.txt", text.encode(stored), encoding=stored[:6]) == ([text], [])
    assert read_file("a.txt", (text := "Это обычный русский текст.\n" * 9).encode(stored))[0] == [
        text
    ]


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), min_size=1))
def test_valid_utf8_is_always_utf8(text):
    for start in (
        "",
        "GIF89a",
        "+AGEAYgBj- ",
        "# coding: latin-1\n",
        "\x1b[1m" * 9,
        "ok\0" + "x" * 20,
    ):
        chunks = (bytes([byte]) for byte in (start + text).encode())
        for pieces in (chunks, iter([(start + text).encode()])):
            assert "".join(decode(pieces, ReadOptions(), Findings())) == start + text


@pytest.mark.parametrize(
    ("encoding", "line"),
    [
        ("cp1250", "Příliš mnoho lidí čeká před nádražím, protože vlak ještě nepřijel."),
        ("iso8859-2", "Wczoraj wieczorem poszliśmy nad rzekę, żeby zobaczyć zachód słońca."),
        ("cp1251", "Вчера вечером мы пошли к реке, чтобы посмотреть на закат."),
        ("cp1254", "Dün akşam güneşin batışını görmek için ırmağa gittik."),
        ("gbk", "昨天晚上我们去河边看日落。"),
        ("euc-kr", "어제 저녁에 우리는 노을을 보러 강가에 갔습니다."),
    ],
)
def test_other_code_pages(read_file, encoding, line):
    text = f"1\n{line}\n" * 5
    assert read_file("a.srt", text.encode(encoding)) == ([text], [])


def test_a_picture_is_not_text_in_the_encoding_that_was_given(tmp_path):
    write_files(
        tmp_path, {"a.txt": TEXT.encode("cp1252"), "b.png": b"\x89PNG\r\n\x1a\n\0" + BINARY}
    )
    texts, [skip] = read(tmp_path, encoding="cp1252")
    assert (texts, skip.reason) == ([TEXT], "binary file")


@pytest.mark.parametrize("text", ["a\0b", "\x1b[31mred\x1b[0m\n", TEXT + "\0漢字👩‍🔬"])
def test_odd_text_is_not_binary(read_file, text):
    assert read_file("a.bin", text) == ([text], [])
