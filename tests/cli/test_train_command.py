import contextlib
import json
import os
import re
import subprocess
import sys

import pytest

import fastweight as api
from fastweight._files import RUN_FILE
from fastweight._train import planning
from support.commands import COMMAND, fastweight, fastweight_json, fastweight_process, refusal
from support.faults import in_each_pass
from support.runs import TINY, metrics, snapshot, write_corpus


@pytest.fixture
def notes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_corpus(tmp_path / "notes")


def test_help_does_not_import_torch():
    script = """
import sys
from fastweight._cli.app import COMMANDS, run
assert all(run([*command, "--help"]) == 0 for command in [[], *([name] for name in COMMANDS)])
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--memory-budget" in done.stdout


def test_one_command_from_a_folder_to_a_model(notes, tmp_path):
    outcome = fastweight_process("train", "notes", "--out", "run", "--json")
    assert outcome.status == 0, outcome.stderr
    result = json.loads(outcome.stdout)
    assert result["stop_reason"] in ("steps", "overfit")  # Rounding decides, on so little text.
    assert result["tokens_per_second"] > 0
    for expected in ("Model:", "Plan:", "bits/byte", "Sample:", "Next: fastweight generate run"):
        assert expected in outcome.stderr
    assert "\x1b" not in outcome.stderr
    assert [line["step"] for line in metrics(tmp_path / "run")] == [*range(1, result["step"] + 1)]

    facts = fastweight_json("info", "run")
    assert all(
        facts[key] == result[key] for key in ("step", "parameters", "best_step", "best_loss")
    )
    assert f"{result['parameters']:,}" in fastweight("info", "run").stdout
    os.rename("run/best", "model")
    text = fastweight_json("generate", "model", "--prompt", "my aunt", "--temperature", 0)["text"]
    assert re.match(" (sees|likes|paints) (fish|naïve art)", text)


def test_a_terminal_gets_a_live_bar(notes):
    pty = pytest.importorskip("pty")
    ours, theirs = pty.openpty()
    command = [*COMMAND, "train", "notes", "--out", "run", "--steps", "20", *map(str, TINY)]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(command, stdin=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        screen = b""
        with contextlib.suppress(OSError):  # Linux ends a terminal's output with an error.
            while data := os.read(ours, 4096):
                screen += data
    os.close(ours)
    assert process.returncode == 0
    assert re.search(
        r"━.*step 20  loss [\d.]+ nats/tok  val [\d.]+ bits/byte .* tok/s .* left", screen.decode()
    )


def test_the_text_is_read_before_torch_loads_and_gives_the_same_run(notes):
    script = """
import sys
from fastweight._cli.app import run
sys.addaudithook(lambda event, given: event == "open" and "notes/" in str(given[0])
                 and "torch" in sys.modules and print("torch came before", given[0]))
assert run(["train", "notes", "--out", "run", "--steps", "2", "--device", "cpu"]) == 0
print([name for name in ("torch._dynamo", "sympy", "matplotlib") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
    api.train("notes", out="plain", steps=2, device="cpu")
    for name in ("best/model.safetensors", "best/tokenizer.json", RUN_FILE):
        assert (notes.parent / "run" / name).read_bytes() == (
            notes.parent / "plain" / name
        ).read_bytes()


def test_the_run_stays_locked_from_the_preparation_to_the_training(notes, monkeypatch):
    refusals, plan_trainer = [], planning.plan_trainer

    def intruding(*arguments, **keywords):
        refusals.append(refusal("prepare", "notes", "--out", "run"))
        return plan_trainer(*arguments, **keywords)

    monkeypatch.setattr(planning, "plan_trainer", intruding)
    fastweight_json("train", "notes", "--out", "run", "--steps", 1, "--device", "cpu")
    assert "Another fastweight process" in refusals[0]


def test_prepare_passes_its_config_file_on_to_the_next_command(notes):
    (notes.parent / "a.toml").write_text("vocab-size = 270\nsteps = 2")
    told = fastweight("prepare", "notes", "--out", "run", "--config", "a.toml").stderr
    assert fastweight_json(*told.partition("Next: fastweight ")[2].split())["step"] == 2


def test_prepare_then_train_then_use_from_python(notes):
    (notes / "picture.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(200))
    prepared = fastweight_json("prepare", "notes", "--out", "run", "--vocab-size", 270)
    assert (prepared["documents"], prepared["vocab_size"]) == (30, 270)
    assert [each["path"] for each in prepared["skipped"]] == [os.path.join("notes", "picture.png")]
    assert fastweight_json("info", "run")["step"] == 0
    result = api.train(out="run", steps=3)
    assert (result.step, result.stop_reason) == (3, "steps")
    assert api.load(result.run).evaluate(text="the cat sees fish.").tokens > 0


def test_prepare_does_not_import_torch(notes):
    script = """
import sys
from fastweight._cli.app import run
assert run(["prepare", "notes", "--out", "run"]) == 0
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_standard_input_is_a_corpus(notes):
    text = "".join(path.read_text("utf-8") for path in notes.iterdir())
    outcome = fastweight_process("prepare", "-", "--out", "run", "--json", input=text)
    assert json.loads(outcome.stdout)["bytes"] == len(text.encode())


def test_standard_input_is_validation_text(notes):
    outcome = fastweight_process("prepare", "notes", "--out", "run", "--val", "-", input="A cat.\n")
    assert "Prepared 31 documents" in outcome.stderr


def test_a_run_remembers_its_tokenizer_but_not_strict(notes, tmp_path):
    fastweight_json("prepare", "notes", "--out", "first", "--vocab-size", 270)
    tokenizer = next(tmp_path.glob("first/data/*/tokenizer.json"))
    fastweight_json("prepare", "notes", "--out", "run", "--tokenizer", tokenizer, "--strict")
    (notes / "new.txt").write_text("Other words.")
    (notes / "picture.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 4)
    facts = fastweight_json("prepare", "notes", "--out", "run")
    assert (facts["documents"], facts["vocab_size"], len(facts["skipped"])) == (31, 270, 1)


def test_a_remembered_pattern_says_what_it_leaves_out(notes, tmp_path):
    fastweight_json("prepare", "notes", "--out", "run", "--include", "*.txt")
    (tmp_path / "more").mkdir()
    (tmp_path / "more" / "a.md").write_text("Other words.")
    told = fastweight("prepare", "notes", "more", "--out", "run").stderr
    assert "--include '*.txt', as before" in told
    assert "Left out: 1 " in told


def test_python_and_config_files_know_the_home_folder(notes, tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.chdir(notes)
    (tmp_path / "held.txt").write_text("the cat sees fish.")
    (tmp_path / "a.toml").write_text('val = "~/held.txt"')
    assert api.train("~/notes", "~/run", config="~/a.toml", steps=1).run == tmp_path / "run"
    model = api.load("~/run")
    model.read("~/held.txt").save("~/memory")
    model.load_memory("~/memory")
    assert (tmp_path / "memory").is_file()
    assert not (notes / "~").exists()


def test_flags_beat_the_config_file(notes, tmp_path):
    config = 'time = "1h"\nd-model = 48\nlayers = 1\nlr = 0.005\nexclude = ["0*"]\n'
    (tmp_path / "a.toml").write_text(config, encoding="utf-8-sig")
    fastweight_json(
        "train", "notes", "--out", "run", "--config", "a.toml", "--steps", 2, "--layers", 2
    )
    plan = fastweight_json("info", "run")["settings"]
    assert (plan["shape"]["d_model"], plan["shape"]["layers"]) == (48, 2)
    assert (plan["steps"], plan["time"], plan["lr"]) == (2, None, 0.005)
    assert fastweight_json("prepare", "notes", "--out", "run")["documents"] == 20


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("absent", "absent"),
        ("empty", "is empty"),
        ("tiny.txt", "small"),
        ("", "no text yet"),
        ("notes --val absent", "absent"),
        ("notes --tokenizer tiny.txt", "not a usable tokenizer"),
        ("notes --init-from notes", "not a model"),
        ("notes --steps many", "--steps cannot be 'many'"),
        ("notes --steps 0", "at least 1"),
        ("notes --lr nan", "--lr cannot be"),
        ("notes --lr 1e300", "at most 1e+30"),
        ("notes --epochs 1e308", "at most 1e+30"),
        ("notes --d-model 10000000000", "at most 1048576"),
        ("notes --dropout 1", "below 1"),
        ("notes --time soon", "such as 90s"),
        ("notes --steps 5 --time 9s", "cannot be combined"),
        ("notes --stpes 5", "--stpes. Did you mean --steps?"),
        ("notes --optimizer sgd", "muon or adamw"),
        ("notes --device tpu", "no device 'tpu'"),
        ("notes --stabilize", "--arch axiom"),
        ("notes --config absent.toml", "Cannot read absent.toml"),
        ("notes --config tiny.txt", "not valid TOML"),
        ("notes --config typo.toml", "Did you mean steps?"),
        ("notes --config wrong.toml", "steps in wrong.toml cannot be True"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(notes, tmp_path, arguments, cause):
    (tmp_path / "empty").mkdir()
    for name, text in (
        ("tiny.txt", "Hi."),
        ("typo.toml", "step = 5"),
        ("wrong.toml", "steps=true"),
    ):
        (tmp_path / name).write_text(text)
    assert cause in refusal("train", *arguments.split(), "--out", "runs/new")
    assert not (tmp_path / "runs").exists()


def test_other_things_are_not_taken_for_a_run(notes):
    before = snapshot(notes)
    assert "holds other things" in refusal("train", "notes", "--out", "notes")
    assert "Cannot use" in refusal("train", "notes", "--out", notes / "00.txt")
    assert "not a run folder" in refusal("info", "notes")
    assert "--out" in refusal("train", "notes")
    assert snapshot(notes) == before
    assert not (notes / ".lock").exists()


def test_python_saves_and_then_lets_ctrl_c_through(notes):
    with in_each_pass(lambda *_: os.kill(os.getpid(), 2)), pytest.raises(KeyboardInterrupt):
        api.train(notes, "run", steps=50)
    facts = fastweight_json("info", "run")
    assert (facts["step"], facts["stop_reason"]) == (1, "SIGINT")


def test_an_impossible_name_for_the_run(notes):
    assert "as a run folder" in refusal("train", "notes", "--out", "x" * 300)
