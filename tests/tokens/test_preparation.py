import contextlib
import gzip
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers

from fastweight._errors import InputError
from fastweight._tokens import cache_builder, shards, split
from fastweight._tokens import preparation as prepare_module
from fastweight._tokens.token_cache import TokenCache
from fastweight._tokens.tokenizer import Tokenizer, train_tokenizer
from support.caches import prepare
from support.corpora import prose, snapshot, stream_texts, write_files

DOCUMENTS = [prose(seed) for seed in range(200)]


@pytest.fixture
def corpus(tmp_path):
    return write_files(tmp_path / "corpus", {f"{n:03}.txt": t for n, t in enumerate(DOCUMENTS)})


@pytest.fixture
def data(tmp_path):
    return tmp_path / "run" / "data"


@pytest.fixture
def prepare_texts(tmp_path, data):
    def run(texts, **settings):
        write_files(tmp_path, {"texts.json": json.dumps(texts)})
        cache = prepare([tmp_path / "texts.json"], data, vocab_size=300, **settings)
        return cache, stream_texts(cache, cache.train), stream_texts(cache, cache.val)

    return run


def forbid(monkeypatch, name):
    monkeypatch.setattr(prepare_module, name, lambda *args: pytest.fail(f"{name} was called"))


def test_every_document_comes_back_exactly(prepare_texts):
    texts = [*DOCUMENTS, "\0 漢字 👩‍🔬 <|endoftext|> and so on"]
    cache, train, val = prepare_texts(texts)
    assert sorted(train + val) == sorted(texts)
    assert 3 <= len(val) <= 20
    assert (cache.documents, cache.bytes) == (len(texts), len("".join(texts).encode()))
    assert (cache.val.documents, cache.val.bytes) == (len(val), len("".join(val).encode()))
    start, encode = cache.tokenizer.start_token, cache.tokenizer.encode
    expected = [id for text in train for id in [start, *encode(text)]]
    assert cache.train.read(0, len(cache.train)).tolist() == expected


def test_duplicates_stay_together_and_new_documents_move_no_other(prepare_texts):
    _, _, before = prepare_texts(DOCUMENTS)
    _, train, val = prepare_texts([prose(-n) for n in range(500, 600)] + DOCUMENTS * 2)
    assert not set(train) & set(val)
    assert set(val) & set(DOCUMENTS) == set(before)


def test_at_the_cap_documents_only_ever_leave_validation(prepare_texts, monkeypatch):
    monkeypatch.setattr(split, "VAL_CAP_BYTES", 1500)
    _, _, before = prepare_texts(DOCUMENTS)
    cache, train, val = prepare_texts(DOCUMENTS + [prose(n) for n in range(500, 900)])
    assert 1000 < cache.val.bytes <= 1500
    assert set(val) & set(DOCUMENTS) <= set(before)
    assert len(train) + len(val) == 600


@pytest.mark.parametrize("text", [prose(0, 4), prose(0, 800), "漢" * 20_000], ids=range(3))
def test_one_short_document_gives_its_end(prepare_texts, text):
    cache, [train], [val] = prepare_texts([text])
    assert train + val == text
    assert 0.05 <= cache.val.bytes / cache.bytes < 0.12


@pytest.mark.parametrize("text", [prose(0, 8000), "漢" * 200_000], ids=range(2))
def test_one_long_document_gives_excerpts_from_all_along_it(prepare_texts, text):
    cache, train, val = prepare_texts([text])
    assert "".join(map("".join, zip(train, [*val, ""], strict=True))) == text
    assert 0.045 < cache.val.bytes / cache.bytes < 0.055
    assert max(map(len, train)) < len(text) / 3


def test_copies_of_a_long_document_give_the_same_excerpts(prepare_texts):
    text = prose(0, 8000)
    _, train, val = prepare_texts([text])
    _, both_train, both_val = prepare_texts([text, DOCUMENTS[0], text])
    assert (both_train, both_val) == ([*train, DOCUMENTS[0], *train], val * 2)


@pytest.mark.parametrize("count", [2, 5, 12, 30])
def test_a_handful_of_documents_gives_both_sides_text(prepare_texts, count):
    cache, _, _ = prepare_texts(DOCUMENTS[:count])
    assert 0.005 < cache.val.bytes / cache.bytes <= 0.25


def test_given_validation_text_is_never_trained_on(corpus, data):
    cache = prepare([corpus], data, val=[corpus / "007.txt"])
    assert stream_texts(cache, cache.val) == [DOCUMENTS[7]]
    assert stream_texts(cache, cache.train) == DOCUMENTS[:7] + DOCUMENTS[8:]
    with pytest.raises(InputError, match="Nothing is left to train on"):
        prepare([corpus], data, val=[corpus])


def test_the_tokenizer_does_not_see_validation_text(corpus, data, tmp_path):
    write_files(tmp_path, {"val.txt": "zq" * 5000})
    assert len(prepare([corpus], data, val=[tmp_path / "val.txt"]).tokenizer.encode("zq")) == 2


def test_max_tokens_caps_training_text_only_and_samples_widely(prepare_texts):
    texts = [f"{n} {prose(n)}" for n in range(1000)]
    whole, _, val = prepare_texts(texts)
    capped, train, capped_val = prepare_texts(texts, max_tokens=3000)
    assert (len(capped.train), capped_val) == (3000, val)
    assert {int(text.split()[0]) // 250 for text in train[:-1]} == {0, 1, 2, 3}
    assert capped.train.bytes == capped.tokenizer.byte_lengths[capped.train.read(0, 3000)].sum()
    assert capped.fingerprint == whole.fingerprint
    assert prepare_texts(texts, max_tokens=10**9)[0].digest == whole.digest


def test_ids_above_65535(corpus, data):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocab = {token: id for id, token in enumerate([*map("u{}".format, range(70_000)), *alphabet])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.add_special_tokens(["</s>"])
    cache = prepare([corpus], data, tokenizer=Tokenizer(backend))
    assert cache.train.read(0, 999).min() >= 70_000
    assert set(stream_texts(cache, cache.train)) < set(DOCUMENTS)


def test_without_a_start_token_documents_are_joined(corpus, data):
    cache = prepare([corpus], data, tokenizer=train_tokenizer(DOCUMENTS, 256, ()))
    assert cache.tokens == cache.bytes


def test_the_fingerprint_is_of_the_text_alone(corpus, data, tmp_path):
    twins = {
        f"{999 - n}.md.gz": gzip.compress(text.replace("\n", "\r\n").encode("utf-16"))
        for n, text in enumerate(DOCUMENTS)
    }
    twin = prepare([write_files(tmp_path / "twin", twins)], tmp_path / "other")
    assert twin.fingerprint == prepare([corpus], data).fingerprint


def test_an_unchanged_corpus_is_not_tokenized_or_even_read_again(corpus, data, monkeypatch):
    digest = prepare([corpus], data, vocab_size=300).digest
    forbid(monkeypatch, "build")
    moved = shutil.copytree(corpus, corpus.with_name("moved"), copy_function=shutil.copy)
    assert prepare([moved], data, vocab_size=None, max_tokens=10**9).digest == digest
    monkeypatch.delattr(prepare_module.CorpusInput, "read")
    before = snapshot(data)
    assert prepare([moved], data, vocab_size=300, frozen=True).digest == digest
    assert snapshot(data) == before


def test_a_change_that_keeps_size_and_time_is_noticed(corpus, data):
    old = prepare([corpus], data)
    status = (corpus / "000.txt").stat()
    write_files(corpus, {"000.txt": DOCUMENTS[0].replace(".", "!")})
    os.utime(corpus / "000.txt", ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(InputError, match="text of the corpus"):
        prepare([corpus], data, frozen=True)
    new = prepare([corpus], data)
    assert new.fingerprint != old.fingerprint
    assert new.digest != old.digest
    assert len(list(data.glob("tokens-*"))) == 1


@pytest.mark.skipif(os.name == "nt", reason="needs links")
def test_the_list_of_what_was_skipped_stays_current(corpus, data):
    assert prepare([corpus], data).skipped == []
    (corpus / "dead").symlink_to("nowhere")
    assert [skip.path for skip in prepare([corpus], data).skipped] == [str(corpus / "dead")]
    (corpus / "dead").unlink()
    assert prepare([corpus], data).skipped == []


def test_a_frozen_cache_names_the_difference(corpus, data):
    prepare([corpus], data)
    before = snapshot(data)
    for name, settings in {
        "validation text": {"val": [corpus / "000.txt"]},
        "the tokenizer": {"tokenizer": train_tokenizer(DOCUMENTS, 280)},
        r"vocabulary size \(1024, now 300\)": {"vocab_size": 300},
        r"--max-tokens \(no limit, now 50\)": {"max_tokens": 50},
    }.items():
        with pytest.raises(InputError, match=name):
            prepare([corpus], data, frozen=True, **settings)
    assert snapshot(data) == before


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("", {}, "is empty"),
        ("tiny", {}, "too small"),
        (bytes(999), {}, "binary file"),
        (prose(0), {"vocab_size": 9}, "--vocab-size"),
        (prose(0), {"max_tokens": 0}, "--max-tokens"),
    ],
    ids=range(5),
)
def test_bad_input_changes_nothing(corpus, data, tmp_path, content, settings, message):
    bad = write_files(tmp_path / "bad", {"a.txt": content})
    with pytest.raises(InputError, match=message):
        prepare([bad], data, **settings)
    assert not data.parent.exists()
    prepare([corpus], data)
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match=message):
        prepare([bad], data, **settings)
    assert snapshot(tmp_path) == before


def test_a_cache_inside_the_corpus_is_not_part_of_it(corpus):
    assert prepare([corpus], corpus / "data").digest == prepare([corpus], corpus / "data").digest


@pytest.mark.parametrize("name", ["train-00000.bin", "val-00000.bin", "tokenizer.json"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 10)])
def test_damage_is_detected_and_repaired(corpus, data, name, damage):
    digest = prepare([corpus], data, vocab_size=300).digest
    damage(next(data.glob(f"*/{name}")))
    with pytest.raises(InputError, match=f"damaged.*{name}"):
        TokenCache.open(data)
    assert prepare([corpus], data, vocab_size=None, frozen=True).digest == digest


KILLED_AFTER_TWO_SHARDS = """
import os, pathlib, signal, sys
from fastweight._tokens import cache_builder, preparation, shards
shards.SHARD_TOKENS = shards.BATCH_CHARS = 2000
write = shards.write_versioned
def write_or_die(path, *args):
    if path.stem == "train-00002":
        os.kill(os.getpid(), signal.SIGKILL)
    write(path, *args)
shards.write_versioned = write_or_die
request = cache_builder.TokenSettings(None, 1024, ["<|endoftext|>"], None)
preparation.Preparation([sys.argv[1]], pathlib.Path(sys.argv[2]), request).build(1024)
"""


@pytest.mark.skipif(os.name == "nt", reason="needs SIGKILL")
def test_a_killed_prepare_goes_on_from_its_shards(corpus, data, tmp_path, monkeypatch):
    expected = prepare([corpus], tmp_path / "one-shard").train.read(0, 10**9)
    killed = subprocess.run([sys.executable, "-c", KILLED_AFTER_TWO_SHARDS, corpus, data])
    assert killed.returncode == -signal.SIGKILL
    with pytest.raises(InputError, match="no finished token cache"):
        TokenCache.open(data)
    finished = {path: state for path, state in snapshot(data).items() if "00001" in path.name}
    assert len(finished) == 3

    monkeypatch.setattr(shards, "SHARD_TOKENS", 2000)
    monkeypatch.setattr(shards, "BATCH_CHARS", 2000)
    cache = prepare([corpus], data)
    assert finished.items() <= snapshot(data).items()
    assert cache.digest == prepare([corpus], tmp_path / "unbroken").digest
    for start in range(0, len(expected), 701):
        assert (cache.train.read(start, start + 4500) == expected[start : start + 4500]).all()


class Killed(BaseException):
    pass


def test_lives_shorter_than_a_shard_still_finish_the_same(corpus, data, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_TOKENS", 6000)
    monkeypatch.setattr(shards, "BATCH_CHARS", 4000)
    expected = prepare([corpus], tmp_path / "unbroken").digest
    write = shards._write_shard

    def write_and_die(folder, name, parts):
        shard = write(folder, name, parts)
        if name.startswith("train") and len(parts) > 1:
            raise Killed
        return shard

    monkeypatch.setattr(shards.SaveSchedule, "is_due", lambda self: True)
    monkeypatch.setattr(shards, "_write_shard", write_and_die)
    for lives in range(1, 99):  # noqa: B007
        with contextlib.suppress(Killed):
            cache = prepare([corpus], data)
            break
        monkeypatch.delattr(cache_builder, "train_tokenizer", raising=False)
    assert len(list(data.glob("*/train-0*.bin"))) < lives < 98
    assert cache.digest == expected
    assert not (data / cache_builder.TRAINED_FILE).exists()


def test_a_version_1_cache_opens_anywhere_and_a_later_one_is_refused(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "cache-v1", tmp_path / "c")
    cache = TokenCache.open(folder)
    assert stream_texts(cache, cache.train) == ["Fast weights learn as they read. " * 4]
    assert stream_texts(cache, cache.val) == ["They read a café menu.\n"]
    assert cache.digest.startswith("de140effa778d8e7")
    manifest = folder / "cache.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "version": 99}))
    with pytest.raises(InputError, match="Upgrade"):
        TokenCache.open(folder)
