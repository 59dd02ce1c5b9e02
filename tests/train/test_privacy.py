"""No secret reaches a run, and the text that does is its owner's alone."""

import os
import shutil
import stat
import subprocess
from pathlib import Path

import numpy as np
import pytest

import fastweight as api
from fastweight._tokens.token_cache import TokenCache
from support.commands import fastweight, fastweight_json, fastweight_process
from support.corpora import stream_texts, write_files
from support.made_up_secrets import BLANKED, LINES, TEXT, UNMARKED, leaks, private_key
from support.runs import TINY, write_corpus
from support.semantic import Project

FIXTURES = Path(__file__).parents[1] / "fixtures"
SECRETS = {
    ".env": f"SHOP_TOKEN={UNMARKED}\n",
    ".deploy": private_key(),
    "0.cfg": f"{TEXT}key: |\n{private_key()}",
}
posix_only = pytest.mark.skipif(os.name == "nt", reason="needs modes")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return write_files(write_corpus(tmp_path_factory.mktemp("project")), SECRETS)


@pytest.fixture(scope="module")
def trained(project, tmp_path_factory):
    run, val = tmp_path_factory.mktemp("trained") / "run", tmp_path_factory.mktemp("val")
    part = TEXT[: len(TEXT) // 3]  # With all of it, 0.cfg would not be trained on.
    write_files(write_corpus(val, 9, seed=1), {"a.txt": part, ".env": SECRETS[".env"]})
    outcome = fastweight("train", project, "--val", val, "--out", run, *TINY, "--steps", 60)
    assert outcome.status == 0, outcome.stderr
    return run, outcome


def all_that_it_holds(run):
    cache = TokenCache.open(run / "data")
    files = (path.read_bytes().decode("latin-1") for path in run.rglob("*") if path.is_file())
    return "".join([*stream_texts(cache, cache.train), *stream_texts(cache, cache.val), *files])


def test_no_secret_is_printed_stored_or_completed(trained):
    run, outcome = trained
    assert "Left out: 2 holding secrets" in outcome.stderr
    assert f"Blanked: {len(LINES) + 1} secrets in 1 file" in outcome.stderr
    assert fastweight("report", run).status == 0
    held = all_that_it_holds(run)
    assert BLANKED in held
    prompts = ["SHOP_TOKEN=", *(line.partition("{}")[0] for line in LINES)]
    completions = api.load(run).generate(prompts, temperature=0, max_tokens=40)
    assert not leaks("".join([outcome.stdout, outcome.stderr, held, *completions]))


def test_keep_secrets_keeps_them_and_is_remembered(project, tmp_path):
    fastweight_json("prepare", project, "--out", tmp_path, "--keep-secrets")
    fastweight_json("prepare", project, "--out", tmp_path)
    assert all(text in all_that_it_holds(tmp_path) for text in (TEXT, UNMARKED))


def test_standard_input_is_blanked(tmp_path):
    text = private_key() + TEXT * 3
    outcome = fastweight_process("prepare", "-", "--out", tmp_path, input=text)
    assert "Blanked" in outcome.stderr
    assert not leaks(outcome.stderr + all_that_it_holds(tmp_path))


def test_a_context_is_read_as_a_corpus_is(trained, project, tmp_path):
    model, path = api.load(trained[0]), tmp_path / "memory"

    def held(memory):
        ids = np.concatenate([memory._scorer.document.text()[0], memory._scorer.pending[1:]])
        return model._tokenizer.decode(ids[ids >= 0]) + memory._tail

    command = ("generate", trained[0], "--context", project, "--save-memory", path)
    for flags in ((), ("--keep-secrets",)):
        assert fastweight(*command, "--max-tokens", 0, *flags).status == 0
        assert bool(leaks(held(model.load_memory(path)))) == bool(flags)
    assert held(model.read(text=TEXT)) == BLANKED
    assert held(model.read(text=TEXT, keep_secrets=True)) == TEXT


def test_scored_text_stays_as_it_is_and_does_not_recall_its_blanked_copy(trained, project):
    model, path = api.load(trained[0]), project / "0.cfg"
    assert [line.text for line in model.score(path)] == SECRETS["0.cfg"].splitlines()
    assert model.evaluate(project / ".env").bytes == len(SECRETS[".env"])
    # With one more line it is another document, to which the corpus gives its first line away.
    own, other = (next(model.score(text=SECRETS["0.cfg"] + end)) for end in ("", "more"))
    assert other.bits < own.bits


@pytest.mark.parametrize("flags", [(), ("--keep-secrets",)])
def test_train_semantic_blanks_too(tmp_path, monkeypatch, flags):
    project = Project(tmp_path, bpe=tmp_path / "bpe.json", step_cap=1)
    write_files(project.corpus, {"c.txt": TEXT * 5})
    for name, value in project.environment().items():
        monkeypatch.setenv(name, value)
    outcome = fastweight("train-semantic", *flags)
    assert outcome.stderr.count("Blanking the secrets in") == (not flags)
    assert bool(leaks((tmp_path / "bpe.json").read_text())) == bool(flags)


def test_an_earlier_caches_excerpt_is_not_printed(tmp_path):
    run = shutil.copytree(FIXTURES / "run-v8" / "recall", tmp_path / "run")
    assert ": '" in (run / "data/cache.json").read_text()
    (line,) = TokenCache.open(run / "data").summary
    assert line.startswith("Read: 1 file")
    assert "'" not in line


def is_private(path):
    return not stat.S_IMODE(path.stat().st_mode) & 0o077


@posix_only
def test_all_that_holds_text_is_its_owners_alone(trained, project, tmp_path):
    run, before = trained[0], os.umask(0)
    commands = {
        "new/run": ("prepare", project, "--out"),
        "report.html": ("report", run, "--out"),
        "heat.html": ("score", run, project, "--html"),
        "memory": ("generate", run, "--context", project, "--max-tokens", 0, "--save-memory"),
        "whole": ("export", run, "--format", "fastweight", "--with-corpus", "--out"),
        "whole-hf": ("export", run, "--format", "hf", "--with-corpus", "--out"),
        "to-share": ("export", run, "--format", "fastweight", "--out"),
    }
    try:
        for name, command in commands.items():
            assert fastweight(*command, tmp_path / name).status == 0
    finally:
        os.umask(before)
    assert [name for name in commands if not is_private(tmp_path / name)] == ["to-share"]


@posix_only
def test_an_earlier_run_is_closed_once_and_a_shared_folder_never(corpus, tmp_path):
    run = shutil.copytree(FIXTURES / "run-v8" / "recall", tmp_path / "run")
    (run / ".gitignore").write_text("checkpoints/")
    for is_closed in (True, False):
        run.chmod(0o755)
        fastweight_json("train", "--out", run)
        assert is_private(run) == is_closed
    (shared := tmp_path / "tmp").mkdir()
    shared.chmod(0o1777)
    fastweight_json("prepare", corpus, "--out", shared)
    assert (is_private(shared), is_private(shared / "data")) == (False, True)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_git_adds_nothing_of_a_run(trained, tmp_path):
    shutil.copytree(trained[0], write_files(tmp_path, {"a.txt": "a"}) / "run")
    for command in (["init", "--quiet"], ["add", "."], ["ls-files"]):
        done = subprocess.run(["git", *command], cwd=tmp_path, check=True, capture_output=True)
    assert done.stdout == b"a.txt\n"
