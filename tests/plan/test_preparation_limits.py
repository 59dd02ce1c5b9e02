import random
import re
import shutil
import string
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastweight import _allocator
from fastweight._model.recipe import Recipe
from fastweight._plan import preparation_limits
from fastweight._plan.hardware import Hardware
from fastweight._plan.run_file import RunFile
from fastweight._recall.spec import DEFAULT_SPEC
from fastweight._tokens import cache_builder
from fastweight._tokens.token_cache import TokenCache
from fastweight._tokens.token_limit import Allowance
from fastweight._train.validation import blocks, sample_spans
from support.commands import fastweight, fastweight_json
from support.runs import TINY, write_corpus


@pytest.fixture(scope="module")
def random_words(tmp_path_factory):
    rng, path = random.Random(0), tmp_path_factory.mktemp("words") / "words.txt"
    path.write_text("".join(rng.choices(string.ascii_lowercase + " " * 4 + "\n", k=700_000)))
    return path


def test_a_budget_limits_the_tokenizers_sample_and_a_rebuild_repeats_that(
    random_words, tmp_path, monkeypatch
):
    # So costly that the budget, which training is far within, has room for 200 kB of words.
    monkeypatch.setattr(preparation_limits, "_MEMORY_PER_WORD_BYTE", (100 << 30) / 200_000)
    command = ("train", random_words, "--out", tmp_path, *TINY, "--steps", 2, "--recall", "off")
    told = fastweight(*command, "--memory-budget", "100GiB", "--stop-after", 1).stderr
    assert 190_000 < int(re.search(r"only ([\d,]+) bytes", told)[1].replace(",", "")) < 260_000
    digest = TokenCache.open(tmp_path / "data").digest
    for path in list(tmp_path.rglob("tokenizer.json")):
        path.unlink()
    assert fastweight_json(*command)["step"] == 2
    assert TokenCache.open(tmp_path / "data").digest == digest


def test_a_budget_keeps_the_allocator_from_hoarding_until_training(corpus, tmp_path, monkeypatch):
    thresholds = []
    monkeypatch.setattr(_allocator, "_set_thresholds", lambda *sizes: thresholds.append(sizes[0]))
    fastweight_json("train", corpus, "--out", tmp_path, "--steps", 1, "--memory-budget", "99GiB")
    assert thresholds == [128 << 10, 32 << 20]


def test_a_budget_that_is_spent_already_is_named_before_the_text_is_read(corpus, tmp_path):
    told = fastweight("train", corpus, "--out", tmp_path, "--memory-budget", "1MB").stderr
    assert told.index("cannot be kept") < told.index("Text:") < told.index("Nothing fits")


class TestTokensOfATimedRun:
    """Training is taken to need 1,000, so any more are kept for recall."""

    @pytest.fixture
    def train(self, corpus, tmp_path, monkeypatch):
        monkeypatch.setattr(Hardware, "work_within", lambda self, seconds: 1e10)
        monkeypatch.setattr(Recipe, "token_limit", lambda self: 1000)

        def train(*flags, steps=1):
            flags = (*TINY, "--time", "1h", "--stop-after", steps, *flags)
            outcome = fastweight("train", corpus, "--out", tmp_path, *flags)
            assert outcome.status == 0
            return outcome.stderr, TokenCache.open(tmp_path / "data")

        return train

    def test_recall_gets_all_that_there_is_time_for(self, train):
        told, cache = train()
        assert len(cache.train) > 1500
        assert cache.capped_at is None
        assert "Keeping" not in told

    @pytest.mark.parametrize("recall", ["off", "document"])
    def test_none_are_kept_that_could_not_be_recalled(self, train, recall):
        assert len(train("--recall", recall)[1].train) == 1000

    def test_with_no_time_left_it_keeps_what_training_needs(self, train, monkeypatch):
        monkeypatch.setattr(preparation_limits, "_SECONDS_TO_PLAN_AND_CLOSE", 3600)
        assert len(train()[1].train) == 1000

    def test_a_budget_caps_them_and_a_rebuild_keeps_as_many(self, train, tmp_path, monkeypatch):
        room = 4 * 1500 * DEFAULT_SPEC.index_bytes
        monkeypatch.setattr(preparation_limits, "_USUAL_MEMORY", (99 << 30) - room)
        told, cache = train("--memory-budget", "99GiB")
        assert len(cache.train) == 1500
        assert "Keeping 1,500 tokens" in told
        shutil.rmtree(tmp_path / "data")
        monkeypatch.setattr(preparation_limits, "_USUAL_MEMORY", 0)
        assert train(steps=2)[1].digest == cache.digest

    @pytest.mark.parametrize(
        ("owner", "name"), [(cache_builder, "validation_overlap"), (RunFile, "write")]
    )
    def test_a_limit_outlasts_a_kill(self, train, tmp_path, monkeypatch, owner, name):
        original = getattr(owner, name)

        def die_after_the_shards(*arguments):
            if any(tmp_path.glob("data/*/train-00000.bin")):
                raise SystemError
            return original(*arguments)

        with monkeypatch.context() as patch, pytest.raises(SystemError):  # noqa: PT012
            patch.setattr(Allowance, "raised", lambda *_: 1234)
            patch.setattr(owner, name, die_after_the_shards)
            train()
        told, cache = train()
        assert len(cache.train) == 1234
        assert "Keeping 1,234 tokens" in told
        assert not (tmp_path / "data" / cache_builder.LIMIT_FILE).exists()


def test_a_timed_run_validates_on_what_it_has_room_for(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(Hardware, "work_within", lambda self, seconds: 1e10)
    val, run = write_corpus(tmp_path / "val", 900, seed=1), tmp_path / "run"
    flags = (*TINY, "--val", val, "--time", "1h", "--stop-after", 1)
    told = fastweight("train", corpus, "--out", run, *flags).stderr
    scored = fastweight_json("info", run)["settings"]["validation_tokens"]
    assert f"Validating on {scored:,} of" in told
    assert 4096 <= scored < len(TokenCache.open(run / "data").val) / 2
    assert "warning: What is left" not in told


def test_a_model_too_slow_for_the_time_is_named_before_it_trains(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(Hardware, "work_within", lambda self, seconds: 1e6)
    told = fastweight("train", corpus, "--out", tmp_path, *TINY, "--time", "1h", "--stop-after", 1)
    assert told.stderr.index("--time will not be kept") < told.stderr.index("Training")


def test_too_much_text_for_the_time_is_named_before_it_is_read(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(preparation_limits, "_READ_BYTES_PER_SECOND", 1)
    told = fastweight("train", corpus, "--out", tmp_path, *TINY, "--time", "1m", "--stop-after", 1)
    assert told.stderr.index("unlikely to be kept") < told.stderr.index("Read")


def test_a_slow_preparation_is_named_while_it_goes_on(caplog):
    with preparation_limits.warning_if_late(3600, time.monotonic()):
        pass
    assert not caplog.records
    with preparation_limits.warning_if_late(8, time.monotonic() - 6):
        for _ in range(3000):
            time.sleep(0 if caplog.records else 0.01)
        assert "may not be kept" in caplog.text


@given(st.integers(5000, 10**6), st.sampled_from([512, 4096, 1 << 17]), st.floats(0.01, 0.9))
def test_a_sample_of_the_validation_text_is_about_the_size_asked_for(length, size, share):
    spans, wanted = list(blocks(0, length, size)), max(4096, int(share * length))
    sample = sample_spans(spans, wanted)
    assert wanted / 2 <= sum(stop - start for start, stop in sample) <= wanted
    assert all(start + 2 <= stop <= dict(spans)[start] for start, stop in sample)
    assert len(set(sample)) == len(sample)
