"""Near copies, and keeping them on one side of the split."""

import io
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastweight._tokens import twins
from fastweight._tokens.spool import Spool, TextsBuilder
from support.caches import prepare
from support.commands import fastweight_json
from support.corpora import stream_texts, write_files


def document(seed, lines=40):
    rng = random.Random(seed)
    words = ("".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=7)) for _ in range(6 * lines))
    return "".join(f"    {' '.join(line)}\n" for line in zip(*[words] * 6, strict=True))


def edited(text, every=15):
    lines = text.splitlines(keepends=True)
    return "# patched\n" + "".join(x for at, x in enumerate(lines, 1) if at % every)


def families(texts):
    spool = Spool(io.BytesIO())
    builder = TextsBuilder(spool)
    for text in texts:
        builder.add([text])
    found = builder.finish()
    heads = twins.find_families(spool, found.spans, found.keys).heads
    return {frozenset(np.flatnonzero(heads == head).tolist()) for head in heads}


@pytest.mark.parametrize(
    "change",
    [
        str,
        edited,
        lambda text: text.replace("    ", "\t").replace("\n", "\r\n"),
        lambda text: text[: len(text) // 3],
        lambda text: document(8, 400) + text + document(9, 400),
    ],
    ids=["copied", "edited", "reformatted", "cut short", "bundled"],
)
def test_a_near_copy_joins_its_original_and_no_other(change):
    texts = [document(0), document(1), change(document(0)), "short", "é"]
    assert families(texts) == {*map(frozenset, ([0, 2], [1], [3], [4]))}


def test_a_shared_header_makes_no_twins_though_one_file_is_nothing_else():
    header = document(99, 20)
    found = families([header, *(header + document(seed, 50) for seed in range(20))])
    assert sorted(map(len, found)) == [1] * 19 + [2]


def test_versions_that_drift_apart_are_one_family():
    lines = document(0, 400).splitlines(keepends=True)
    assert len(families(["".join(lines[10 * x : 11 * x + 100]) for x in range(25)])) == 1


@settings(max_examples=15)
@given(st.permutations(range(12)), st.sampled_from([50, 999, 1 << 17]))
def test_families_depend_neither_on_the_order_nor_on_how_much_is_read_at_once(order, chunk):
    texts = [document(seed) for seed in range(8)] + [edited(document(seed)) for seed in range(4)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(twins, "_READ_AT_ONCE", chunk)
        found = families([texts[number] for number in order])
    expected = [{x, x + 8} for x in range(4)] + [{x} for x in range(4, 8)]
    assert {frozenset(order[x] for x in each) for each in found} == {*map(frozenset, expected)}


def lines_of(cache, stream):
    return [line for text in stream_texts(cache, stream) for line in text.splitlines()]


@pytest.mark.parametrize(("files", "lines"), [(100, 20), (3, 200), (1, 7000)])
def test_validation_text_has_no_twin_in_training_and_nothing_is_lost(tmp_path, files, lines):
    texts = {f"{seed}.txt": document(seed, lines) for seed in range(files)}
    for seed, (name, text) in enumerate([*texts.items()], 1000):
        texts[f"second/{name}"] = document(seed, lines // 10) + edited(text, 100)
    cache = prepare([write_files(tmp_path / "text", texts)], tmp_path / "data", vocab_size=257)
    train, val = lines_of(cache, cache.train), lines_of(cache, cache.val)
    assert sorted(train + val) == sorted("".join(texts.values()).splitlines())
    assert 0.02 < len(val) / len(train) < 0.15
    assert len(set(val) & set(train)) < 0.03 * len(set(val))


def test_a_corpus_with_twins_gets_the_plan_of_one_without(tmp_path):
    texts = {f"{seed}.txt": document(seed) for seed in range(60)}
    both, plans = texts | {f"second/{x}": edited(text, 100) for x, text in texts.items()}, []
    for name, files in (("once", texts), ("twice", both)):
        flags = ("--out", tmp_path / f"{name}-run", "--steps", 900, "--stop-after", 1)
        fastweight_json("train", write_files(tmp_path / name, files), *flags)
        plans.append(fastweight_json("info", flags[1])["settings"])
    assert plans[0]["dropout"] == pytest.approx(plans[1]["dropout"], abs=0.011)
    assert plans[0]["dropout"] > 0.03
    assert plans[0]["shape"] == plans[1]["shape"]


def test_twins_of_given_validation_text_are_not_trained_on(tmp_path, caplog):
    caplog.set_level("INFO")
    texts = {f"{seed}.txt": document(seed) for seed in range(5)}
    val = write_files(tmp_path / "val", {"a.txt": edited(texts["0.txt"])})
    cache = prepare([write_files(tmp_path / "text", texts)], tmp_path / "data", val=[val])
    assert stream_texts(cache, cache.train) == [*texts.values()][1:]
    assert "Not training on 1 document" in caplog.text


def test_records_with_one_system_prompt_are_judged_by_the_rest(tmp_path):
    texts = [document(999, 10) + document(seed, 3) for seed in range(300)]
    assert len(families([*texts, texts[0] + "more"])) == 300
    files = write_files(tmp_path / "text", {f"{n}.txt": x for n, x in enumerate(texts[20:])})
    val = write_files(tmp_path / "val", {f"{n}.txt": x for n, x in enumerate(texts[:20])})
    assert prepare([files], tmp_path / "given", val=[val]).train.documents == 280
    assert 7 <= prepare([files], tmp_path / "held out").val.documents <= 35


def test_a_bundle_is_found_past_files_that_have_only_parts():
    whole = document(0, 90)
    parts = [whole[x * 1560 :][:1560] + document(x + 1, 80) for x in range(3)]
    assert frozenset([0, 4]) in families([whole, *parts, whole + document(9, 200)])


def test_small_files_give_up_what_their_bundle_does_and_no_more_for_given_text(tmp_path):
    texts = {f"{seed}.txt": document(seed, 15) for seed in range(200)}
    files = write_files(tmp_path / "text", texts | {"all.txt": "".join(texts.values())})
    cache = prepare([files], tmp_path / "data", vocab_size=257)
    val = set(lines_of(cache, cache.val))
    assert len(val & set(lines_of(cache, cache.train))) < 0.1 * len(val)
    given = write_files(tmp_path / "val", {"a.txt": edited(texts["0.txt"])})
    assert prepare([files], tmp_path / "given", val=[given], vocab_size=257).train.documents == 200


def test_a_corpus_that_is_all_one_template_is_still_trained_on(tmp_path):
    texts = {f"{seed}.txt": document(99) + document(seed, 3) for seed in range(9)}
    val = write_files(tmp_path / "val", {"a.txt": texts.pop("0.txt")})
    cache = prepare([write_files(tmp_path / "text", texts)], tmp_path / "data", val=[val])
    assert stream_texts(cache, cache.train) == [*texts.values()]
