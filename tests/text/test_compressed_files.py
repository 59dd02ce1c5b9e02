"""Compressed files of several streams, with padding, and with damage."""

import gzip

import pytest

from fastweight._errors import InputError
from fastweight._text.documents import ReadOptions, read_documents
from support.corpora import prose, write_files
from support.formats import tarred
from support.stored_text import COMPRESSORS, JSONL, TEXT, TEXTS


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compression(read_file, tmp_path, suffix):
    compress = COMPRESSORS[suffix]
    two_members = compress(TEXT[:9].encode()) + compress(TEXT[9:].encode())
    assert read_file("a.txt" + suffix, two_members) == ([TEXT], [])
    assert read_file("a.JSONL" + suffix.upper(), compress(JSONL.encode())) == (TEXTS, [])
    with pytest.raises(InputError, match=r"Most of the input.*damaged"):
        read_file("cut" + suffix, compress(TEXT.encode())[:-9])


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("padding", [4, 512, 1 << 17])
def test_streams_after_padding_are_read(read_file, suffix, padding):
    stream = COMPRESSORS[suffix](TEXT.encode()) + bytes(padding)
    assert read_file("a" + suffix, stream * 3, strict=True) == ([TEXT * 3], [])


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("damage", [lambda x: b"?" + x[1:], lambda x: x[:-5], lambda x: x[:3]])
def test_a_damaged_later_stream_is_never_passed_over(read_file, suffix, damage):
    stream = COMPRESSORS[suffix](TEXT.encode())
    with pytest.raises(InputError, match=r"damaged \w+ data"):
        read_file("a" + suffix, stream + damage(stream), strict=True)


@pytest.mark.parametrize("is_in_archive", [False, True])
def test_a_model_reads_nothing_of_a_file_that_expands_too_much(
    tmp_path, monkeypatch, is_in_archive
):
    monkeypatch.setattr("fastweight._text.compression.EXPANSION_ALLOWED_BYTES", 5 << 20)
    files = {"b.txt.gz": gzip.compress(b"a" * (16 << 20))}
    files = {"b.tar": tarred(files)} if is_in_archive else {"a.txt": TEXT, **files}
    paths = sorted(write_files(tmp_path, files).iterdir())
    with pytest.raises(InputError, match="expands more than"):
        next(read_documents(paths, ReadOptions(), []))


def test_damage_late_in_a_large_file_is_listed(read_file):
    text = prose(0, 100) * 1000
    [kept], [skip] = read_file("a.gz", gzip.compress(text.encode(), 1)[:-9])
    assert text.startswith(kept)
    assert "only the text before that was read" in skip.reason
