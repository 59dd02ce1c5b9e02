import json
import random
import shlex
import shutil

import numpy as np
import pytest

from fastweight._tokens import token_cache
from fastweight._tokens.token_cache import DamagedCacheError, TokenCache
from support.commands import fastweight, fastweight_json, refusal
from support.damage_sweep import Case, Sweep
from support.runs import TINY, assert_same_run, snapshot, write_corpus


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    return Sweep(tmp_path_factory.mktemp("sweep"))


def copy_of(sweep, subject, tmp_path):
    return shutil.copytree(sweep.whole / subject, tmp_path / subject)


def test_a_seeded_part_of_the_sweep(sweep):
    cases = [case for case in sweep.cases(flips=4) if case.command != "report"]
    verdicts = {sweep.judge(case) for case in random.Random(0).sample(cases, 60)}
    assert verdicts == {"same", "warned", "advice worked"}


@pytest.mark.parametrize(
    ("subject", "file", "damage", "command", "verdict"),
    [
        ("fine-tuned", "data/cache.json", "truncate", "resume", "advice worked"),
        ("fine-tuned", "data/cache.json", "flip version", "same command", "warned"),
        ("fine-tuned", "data/cache.json", "delete", "same command", "same"),
        ("paused", "data/cache.json", "delete", "eval", "advice worked"),
        ("paused", "fastweight-run.json", "delete", "resume", "advice worked"),
        ("paused", "fastweight-run.json", "flip version", "resume", "advice worked"),
        ("paused", "best/config.json", "delete", "eval", "advice worked"),
        ("paused", "metrics.jsonl", "flip 0", "resume", "warned"),
        ("finished", "metrics.jsonl", "flip 1", "resume", "warned"),
        ("hf", "model.safetensors", "flip 1", "eval", "advice worked"),
        ("memory", "m", "flip version", "remember", "advice worked"),
    ],
)
def test_the_advice_works(sweep, subject, file, damage, command, verdict):
    assert sweep.judge(Case(subject, file, damage, command)) == verdict


@pytest.mark.parametrize("filling", [bytes(4096), b"\xff\xff"], ids=["zeros", "no such token"])
def test_a_rotten_shard_is_never_trained_on(sweep, tmp_path, filling):
    run = copy_of(sweep, "paused", tmp_path)
    with next(run.glob("data/*/train-00000.bin")).open("rb+") as file:
        file.seek(4096)
        file.write(filling)
    assert "train-00000.bin does not match its checksum" in refusal("train", "--out", run)
    assert "has to be rebuilt" in fastweight("train", sweep.corpus, "--out", run).stderr
    assert_same_run(run, sweep.whole / "finished")


def test_only_the_blocks_that_are_read_are_checked_and_each_time(sweep, tmp_path, monkeypatch):
    run = copy_of(sweep, "paused", tmp_path)
    stream = TokenCache.open(run / "data").train
    path = next(run.glob("data/*/train-00000.bin"))
    expected = np.fromfile(path, "<u2")
    with monkeypatch.context() as patch:
        patch.delattr(token_cache, "hashlib")
        assert (stream.read(2000, 4200) == expected[2000:4200]).all()
    with path.open("rb+") as file:
        file.seek(2 * 4199)
        file.write(b"\xff")
    assert (stream.read(0, 4096) == expected[:4096]).all()
    with pytest.raises(DamagedCacheError):
        stream.read(2000, 4200)


def test_prepare_writes_the_block_checksums_that_a_cache_lacks(sweep, tmp_path):
    run = copy_of(sweep, "paused", tmp_path)
    table = next(run.glob("data/*/train-00000.crc"))
    expected = table.read_bytes()
    table.unlink()
    stream = TokenCache.open(run / "data").train
    fastweight_json("prepare", "--out", run)
    assert table.read_bytes() == expected
    table.unlink()
    table.with_suffix(".bin").write_bytes(b"")
    with pytest.raises(DamagedCacheError):
        stream.read(0, 9)


def test_a_run_that_patience_ends_at_a_pause_has_not_diverged(corpus, tmp_path):
    flags = ("--steps", 99, "--eval-every", 10, "--min-improvement", 9, "--schedule", "constant")
    fastweight_json(
        "train", corpus, "--out", tmp_path, *TINY, *flags, "--patience", 9, "--stop-after", 35
    )
    told = fastweight("train", "--out", tmp_path, "--patience", 1).stderr
    assert "stopped by patience" in told
    assert "warning" not in told


@pytest.mark.parametrize("lost", ["checkpoints/*/model.safetensors", "checkpoints"])
def test_a_run_without_a_whole_checkpoint_goes_on_from_its_best_model(sweep, tmp_path, lost):
    run = copy_of(sweep, "paused", tmp_path)
    for number, path in enumerate(list(run.glob(lost))):
        path.rename(tmp_path / f"lost-{number}")
    advice = refusal("train", "--out", run).partition("best model: fastweight ")[2]
    names = {"CORPUS": sweep.corpus, "NEW": tmp_path / "new"}
    command = [names.get(word, word) for word in shlex.split(advice)]
    assert fastweight_json(*command, "--stop-after", 1)["step"] == 1
    assert fastweight_json("info", names["NEW"])["settings"]["init_from"] == str(run)


def test_tokens_that_a_run_needs_are_never_replaced(sweep, tmp_path):
    run = copy_of(sweep, "fine-tuned", tmp_path)
    (run / "data" / "cache.json").unlink()
    before = {path: data for path, (data, _) in snapshot(run).items()}
    message = refusal("train", write_corpus(tmp_path / "other", seed=5), "--out", run)
    assert "not replaced" in message
    assert {path: data for path, (data, _) in snapshot(run).items()} == before


def test_a_given_tokenizer_is_remembered_without_the_manifest(sweep, tmp_path):
    tokenizer, run = sweep.whole / "fine-tuned" / "best" / "tokenizer.json", tmp_path / "run"
    fastweight_json("prepare", sweep.corpus, "--out", run, "--tokenizer", tokenizer)
    digest = TokenCache.open(run / "data").digest
    (run / "data" / "cache.json").write_text("{")
    fastweight_json("prepare", sweep.corpus, "--out", run)
    assert TokenCache.open(run / "data").digest == digest
    next(run.glob("data/*/tokenizer.json")).unlink()
    assert "--tokenizer" in refusal("prepare", sweep.corpus, "--out", run)
    fastweight_json("prepare", sweep.corpus, "--out", run, "--tokenizer", tokenizer)
    assert TokenCache.open(run / "data").digest == digest


def test_a_changed_start_token_is_not_believed(sweep, tmp_path):
    config = copy_of(sweep, "model", tmp_path) / "config.json"
    content = json.loads(config.read_text())
    content["shape"]["start_token"] += 1
    config.write_text(json.dumps(content))
    assert "does not match its checksum" in refusal("eval", config.parent, sweep.text)


@pytest.mark.parametrize(
    "file",
    ["fastweight-run.json", "best/config.json", "data/cache.json", "data/*/recall/index.json"],
)
def test_a_file_that_has_lost_its_checksum_is_not_believed(sweep, tmp_path, file):
    path = next((run := copy_of(sweep, "paused", tmp_path)).glob(file))
    path.write_text(path.read_text().replace('"checksum"', '"checksun"'))
    command = ("info", run) if path.parent == run else ("generate", run)
    assert "does not match its checksum" in refusal(*command)


def test_weights_that_have_lost_their_checksum_are_not_believed(sweep, tmp_path):
    path = (run := copy_of(sweep, "paused", tmp_path)) / "best" / "model.safetensors"
    path.write_bytes(path.read_bytes().replace(b"checksum", b"checksun", 1))
    assert "does not match its checksum" in refusal("generate", run)
