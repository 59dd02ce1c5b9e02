"""`preview`, and ordinary inputs that trainers are known to misread."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import fastweight as api
from support.commands import fastweight, fastweight_json, previewed, refusal
from support.corpora import prose, snapshot, write_files
from support.formats import LFS_POINTER, jsonl
from support.runs import TINY

INPUTS = Path(__file__).parents[1] / "fixtures" / "inputs"


def lines_of(name):
    return (INPUTS / name).read_text("utf-8").splitlines()


def records_of(name):
    lines = lines_of(name)
    return list(map(json.loads, lines)) if name.endswith("l") else json.loads("".join(lines))


def sharegpt(record):
    system = [f"system: {record['system']}"] if "system" in record else []
    return system + [f"{turn['from']}: {turn['value']}" for turn in record["conversations"]]


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("sharegpt_id.json", sharegpt),
        ("sharegpt_system.jsonl", sharegpt),
        ("chat.jsonl", lambda x: [f"{turn['role']}: {turn['content']}" for turn in x["messages"]]),
        ("alpaca.json", lambda x: filter(None, [x["instruction"], x["input"], x["output"]])),
        ("paras.jsonl", lambda x: x["text"]),
    ],
)
def test_chat_data(name, parts):
    expected = ["\n\n".join(parts(record)) for record in records_of(f"chat/{name}")]
    assert len(expected) == 40
    assert previewed(INPUTS / "chat" / name) == expected


@pytest.mark.parametrize(
    ("name", "count", "first"),
    [
        *[("merged.tsv", 12, 1), ("quote_open_late.tsv", 400, 1)],
        *[("jokes.csv", 40, 1), ("jokes_all.csv", 40, 1), ("nohead_commas.csv", 40, 0)],
    ],
)
def test_tables(name, count, first):
    expected = [line.split("\t")[-1] for line in lines_of(f"tables/{name}")[first:]]
    assert len(expected) == count
    assert previewed(INPUTS / "tables" / name, "--strict") == expected


def test_notebooks_mail_and_arrow():
    cells = [records_of(f"notebooks/n{n}.ipynb")["cells"] for n in range(3)]
    expected = ["\n\n".join("".join(cell["source"]) for cell in each) for each in cells]
    assert previewed(INPUTS / "notebooks") == expected
    bodies = previewed(INPUTS / "mail.mbox")
    assert len(bodies) == 6
    assert all(body.startswith("Schöne Grüße aus dem Café.") and len(body) < 400 for body in bodies)
    rows = previewed(INPUTS / "arrow")
    assert (len(rows), {row[:4] for row in rows}) == (200, {"The "})


def test_code_beside_junk_and_beside_data():
    sources = [path.read_text() for path in sorted(INPUTS.glob("js-project/src/*"))]
    assert previewed(INPUTS / "js-project") == sources
    [left_out] = fastweight_json("preview", INPUTS / "js-project")["left_out"]
    assert (len(sources), left_out["count"], left_out["reason"]) == (5, 2, "generated")
    texts = [record["text"] for record in records_of("script-beside-data/train.jsonl")]
    assert previewed(INPUTS / "script-beside-data")[1:] == texts


def test_encodings():
    paths = sorted((INPUTS / "encodings").iterdir())
    expected = [path.read_text(path.stem) for path in paths]
    assert previewed(INPUTS / "encodings") == expected


@pytest.mark.parametrize("suffix", ["txt", "parquet"])
def test_git_lfs_pointers(tmp_path, suffix):
    files = {"README.md": prose(0), f"train.{suffix}": LFS_POINTER, f"valid.{suffix}": LFS_POINTER}
    folder = write_files(tmp_path / "in", files)
    assert "git lfs pull" in refusal("train", folder, "--out", tmp_path / "run")
    assert "git lfs pull" in refusal("preview", folder)
    assert not (tmp_path / "run").exists()


def test_the_notice_of_a_separator_says_how_to_use_it():
    path = INPUTS / "eot.txt"
    assert previewed(path) == [path.read_text()]
    flags = shlex.split(fastweight("preview", path).stderr.partition(" give ")[2])
    assert previewed(path, *flags) == list(filter(None, path.read_text().split("<|endoftext|>\n")))


@pytest.mark.parametrize("mark", ["---", "</s>", "%"])
def test_other_separators(tmp_path, mark):
    content = f"{mark}\r\nOne {mark} line\r\n {mark} \r\n\r\n{mark}\r\nTwo"
    write_files(tmp_path, {"a.txt": content, "b.txt": "Three"})
    assert previewed(tmp_path, "--separator", mark) == [f"One {mark} line\n", "Two", "Three"]


def test_train_says_what_it_reads_even_after_prepare(tmp_path):
    run, corpus = tmp_path / "run", INPUTS / "dataset-repo"
    shown = [fastweight("prepare", corpus, "--out", run, *TINY[-2:]).stderr]
    shown.append(fastweight("train", "--out", run, *TINY, "--steps", 1).stderr)
    shown.append(fastweight("train", corpus, "--out", run).stderr)
    for said in shown:
        assert "Read: 1 file of Parquet, 7.7 kB, from 'text': 'TRAIN The" in said
        assert "Read to validate on: 1 file of Parquet, 2.8 kB, from 'text': 'VALIDATION" in said
        assert "1 beside a data set's splits" in said
        assert "1 in a data set's test split" in said
    assert {text.split()[0] for text in previewed(corpus)} == {"TRAIN", "VALIDATION"}


def test_validation_text_inside_the_training_text(tmp_path):
    folder = INPUTS / "val-inside-train"
    flags = ("--val", folder / "valid.txt", "--out", tmp_path / "run", *TINY, "--steps", 1)
    said = fastweight("train", folder / "train.txt", *flags).stderr
    assert "warning: About 100% of the validation text also occurs in the training text" in said


def test_joined_fields_reach_every_command_and_are_remembered(tmp_path):
    records = [{"q": prose(n, 1), "a": prose(-n, 2)} for n in range(30)]
    path, run = write_files(tmp_path, {"a.jsonl": jsonl(records)}) / "a.jsonl", tmp_path / "run"
    flags = ("--text-field", "q", "--text-field", "a")
    assert fastweight("train", path, "--out", run, *flags, *TINY, "--steps", 1).status == 0
    assert fastweight("train", path, "--out", run).status == 0
    assert fastweight("train", "--out", run, *flags).status == 0
    assert "another --text-field" in refusal("train", "--out", run, *flags[:2])
    size = sum(len(f"{each['q']}\n\n{each['a']}".encode()) for each in records)
    assert fastweight_json("eval", run, path, *flags)["bytes"] == size
    assert api.load(run).evaluate(path, text_field=["q", "a"]).bytes == size


def test_it_writes_nothing_loads_no_torch_and_keeps_text_harmless(tmp_path):
    write_files(tmp_path, {"\x1b[2J.txt": "Plain \x1b[31m red", "b.png": bytes(9), "c.txt": ""})
    before = snapshot(tmp_path)
    script = "from fastweight._cli.app import *; run(['preview', '.']); print(*sys.modules)"
    shown = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert "torch" not in shown.split()
    assert "\x1b" not in shown
    for expected in (
        "plain text: 1 file, 15 bytes, utf-8",
        "1 empty",
        "b.png: binary",
        "Plain \\x1b",
    ):
        assert expected in shown
    assert snapshot(tmp_path) == before


def test_a_corpus_too_large_for_its_time_is_sampled_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("fastweight._cli.preview.SURVEY_SECONDS", 0)
    files = {f"{n}.txt": prose(n) for n in range(50)}
    write_files(tmp_path, files | {"z.jsonl": jsonl([{"text": "A record"}] * 99)})
    result = fastweight_json("preview", tmp_path)
    assert {kind["format"]: kind["documents"] for kind in result["read"]} == {
        "plain text": 1,
        "JSON Lines": 2,
    }
    assert [(each["format"], each["files"]) for each in result["unopened"]] == [("plain text", 49)]
    assert "Only a sample was read" in fastweight("preview", tmp_path).stdout
    assert len(previewed(tmp_path)) == 149


def test_bad_usage(tmp_path):
    assert "Name the files" in refusal("preview")
    assert "is empty" in refusal("preview", tmp_path)
    assert "Give one of them" in refusal("preview", tmp_path, "--json", "--jsonl")
    assert "--separator" in refusal("preview", tmp_path, "--separator", " ")
