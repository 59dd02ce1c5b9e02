import contextlib
import html.parser
import io
import json
import os
import queue
import shutil
import subprocess
import sys
import threading

import pytest

from fastweight import InputError, load
from fastweight._cli.app import run as run_command
from support import axiom
from support.commands import (
    COMMAND,
    fastweight,
    fastweight_json,
    fastweight_process,
    refusal,
    warm_command,
)
from support.models import make_run, prose, trained_model
from support.tolerances import TOKEN_ROUNDING

HOSTILE = "</td><script>alert(1)</script> [red] \x1b]0;title\x07 \u202e &amp;"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return make_run(trained_model(), tmp_path_factory.mktemp("inference"))


@pytest.fixture
def notes(tmp_path):
    folder = tmp_path / "notes"
    folder.mkdir()
    (folder / "calm.txt").write_text(prose(10, seed=5), encoding="utf-8")
    (folder / "odd&.txt").write_text(f"{prose(2)}{HOSTILE}\n}}\n{prose(2)}", encoding="utf-8")
    return folder


class Terminal(io.TextIOWrapper):
    def isatty(self):
        return True


def on_terminal(*arguments):
    with contextlib.redirect_stdout(Terminal(io.BytesIO(), "utf-8")) as screen:
        run_command([str(argument) for argument in arguments])
    return screen.buffer.getvalue().decode()


def test_eval_takes_a_run_or_its_model_and_lists_what_it_skips(run, notes):
    (notes / "picture").write_bytes(bytes(range(256)) * 8)
    expected = trained_model().evaluate(text=prose(10, seed=5))
    for model in (run, run / "best"):
        result = fastweight_json("eval", model, notes, "--exclude", "[o]dd*")
        assert [entry["path"] for entry in result["skipped"]] == [str(notes / "picture")]
        for key in ("tokens", "bytes", "loss", "nats_per_byte", "bits_per_byte"):
            assert result[key] == pytest.approx(getattr(expected, key))
    assert (
        f"{expected.bits_per_byte:.4f} bits" in fastweight("eval", run, notes / "calm.txt").stdout
    )
    assert "picture" in refusal("eval", run, notes, "--strict")


def test_the_rate_is_chosen_on_validation_text_and_the_run_is_untouched(run, notes, tmp_path):
    def snapshot():
        return {path: path.stat().st_mtime_ns for path in (run, *run.rglob("*"))}

    before = snapshot()
    outcome = fastweight("eval", run / "best", notes, "--adapt")
    rate = float(outcome.stderr.partition("the rate ")[2].partition(", chosen")[0])
    assert fastweight("eval", run, notes, "--adapt-rate", rate).stdout == outcome.stdout
    losses = [load(run).evaluate(run.parent / "val.txt", adapt=rate * x).loss for x in (0.5, 1, 2)]
    assert losses[1] == min(losses)
    assert snapshot() == before

    bare = shutil.copytree(run / "best", tmp_path / "bare")
    assert "--adapt-rate sets another" in fastweight("eval", bare, notes, "--adapt").stderr
    assert "give the run folder" in refusal("score", bare, notes, "--fail-above", "p99")


def test_what_is_not_a_model_is_refused(run, notes, tmp_path):
    (tmp_path / "fastweight-run.json").write_text("{}")
    (notes / "junk.bin").write_text("junk")
    for model, message in (
        (tmp_path / "missing", "does not exist"),
        (notes, "is not a model"),
        (notes / "calm.txt", "is not a model"),
        (notes / "junk.bin", "Cannot read"),
        (run / "best" / "model.safetensors", "Give its folder"),
        (tmp_path, "no model yet"),
    ):
        assert message in refusal("eval", model, notes)


def test_an_axiom_file_may_be_given_its_tokenizer(notes, tmp_path):
    for name in ("plain.bin", "plain.meta.json"):
        shutil.copy(axiom.GOLDEN / name, tmp_path)
    assert "--tokenizer" in refusal("eval", tmp_path / "plain.bin", notes)
    given = ("--tokenizer", axiom.GOLDEN / "tokenizer.json")
    expected = fastweight_json("eval", axiom.GOLDEN / "plain.bin", notes)
    assert fastweight_json("eval", tmp_path / "plain.bin", notes, *given) == expected


@pytest.mark.parametrize(
    ("command", "flag", "value"),
    [
        ("generate", "--temperature", "nan"),
        ("generate", "--top-p", "0"),
        ("generate", "--top-k", "-1"),
        ("generate", "--max-tokens", "-1"),
        ("generate", "--seed", "-1"),
        ("generate", "--stop", ""),
        ("generate", "--tokenizer", "tokenizer.json"),
        ("eval", "--adapt-rate", "-1"),
        ("eval", "--include", "*.none"),
        ("eval", "--adapt-rat", "1"),
        ("score", "--top", "-1"),
        ("score", "--fail-above", "p101"),
        ("score", "--fail-above", "nan"),
    ],
)
def test_bad_settings_are_named(run, notes, command, flag, value):
    paths = [] if command == "generate" else [notes]
    assert flag in refusal(command, run, *paths, flag, value)


def test_outputs_never_replace_other_files(run, notes):
    file = notes / "calm.txt"
    before = file.read_bytes()
    assert "another name" in refusal("score", run, notes, "--html", file)
    assert "another name" in refusal("generate", run, "--save-memory", file)
    assert file.read_bytes() == before


def test_the_heat_map_neither_replaces_its_input_nor_becomes_it(run, notes):
    (own := notes / "index.html").write_text("<p>the lamp was lit</p>")
    for source in (own, notes, notes / "calm.txt"):
        assert "another name" in refusal("score", run, source, "--html", own)
    assert own.read_text() == "<p>the lamp was lit</p>"
    command = ("score", run, notes, "--html", notes / "surprise")
    assert fastweight_json(*command) == fastweight_json(*command)


def test_a_memory_is_not_replaced_by_one_of_nothing(run, notes, tmp_path):
    command = ("generate", run, "--max-tokens", 0, "--save-memory", tmp_path / "memory")
    fastweight_json(*command, "--context", notes)
    before = (tmp_path / "memory").read_bytes()
    assert "--context" in refusal(*command, "--prompt", "the lamp")
    assert "no text to read" in refusal(*command, "--context", notes, "--include", "*.none")
    assert (tmp_path / "memory").read_bytes() == before


@pytest.mark.parametrize(
    "command", [("eval",), ("score", "--fail-above", "p50"), ("generate", "--context")]
)
def test_a_missing_path_is_refused_before_any_work(run, tmp_path, command):
    outcome = fastweight(command[0], run, "--adapt", *command[1:], tmp_path / "missing")
    assert outcome.status == 2
    assert outcome.stderr.startswith("error: Cannot read")


def test_an_unknown_option_is_not_taken_for_a_path(run, notes):
    message = refusal("eval", run, notes, "--adpat")
    expected = "Unknown option: --adpat. Did you mean --adapt? See `fastweight eval --help`.\n"
    assert message == expected


def test_generate_prints_only_the_continuation_unless_to_a_terminal(run):
    prompt = "--- \x1b[2J\nthe lamp"
    arguments = ("generate", run, "--prompt", prompt, "--seed", 3, "--stop", "-x")
    expected = trained_model().generate(prompt, seed=3)
    assert fastweight(*arguments).stdout == fastweight_json(*arguments)["text"] == expected
    assert on_terminal(*arguments) == f"--- \\x1b[2J\nthe lamp{expected}\n"


@pytest.mark.parametrize("adapt", [(), ("--adapt-rate", 0.01)])
def test_a_saved_memory_continues_as_its_context_would(run, notes, tmp_path, adapt):
    command, file = ("generate", run, "--seed", 1, "--temperature", 2), tmp_path / "memory"
    files = sorted(notes.iterdir())
    first = fastweight_json(*command, "--context", *files, "--save-memory", file, *adapt)
    assert fastweight_json(*command, "--memory", file) == first != fastweight_json(*command)


def test_the_context_can_be_standard_input(run, tmp_path):
    text, command = prose(10, seed=5), ("generate", run, "--seed", 1, "--temperature", 2)
    (tmp_path / "context.txt").write_text(text, encoding="utf-8")
    piped = fastweight_process(*command, "--context", "-", "--json", input=text)
    from_file = fastweight_json(*command, "--context", tmp_path / "context.txt")
    assert json.loads(piped.stdout) == from_file != fastweight_json(*command)


def test_score_ranks_files_and_lines(run, notes):
    result = fastweight_json("score", run, notes)
    assert [file["path"] for file in result["files"]] == sorted(map(str, notes.iterdir()))[::-1]
    assert (result["lines"][0]["number"], result["lines"][0]["text"]) == (3, HOSTILE)
    figures = [line["bits_per_byte"] for line in result["lines"]]
    assert len(figures) == 15
    assert figures == sorted(figures, reverse=True)
    assert result["loss"] == pytest.approx(fastweight_json("eval", run, notes)["loss"])
    assert fastweight_json("score", run, notes, "--top", 2)["lines"] == result["lines"][:2]


def test_all_gives_every_line_in_order_as_json_too(run, notes):
    file = notes / "odd&.txt"
    lines = fastweight_json("score", run, file, "--all")["lines"]
    assert [line["text"] for line in lines] == file.read_text(encoding="utf-8").splitlines()
    assert "--top" in refusal("score", run, file, "--all", "--top", 2)


def test_an_empty_diff_passes_the_gate(run, tmp_path, monkeypatch):
    (tmp_path / "empty").touch()
    with (tmp_path / "empty").open() as empty:
        monkeypatch.setattr(sys, "stdin", empty)
        outcome = fastweight("score", run, "-", "--fail-above", 4, "--json")
        assert "no text" in refusal("score", run, "-")
    assert (outcome.status, json.loads(outcome.stdout)["lines_above"]) == (0, 0)
    assert "no text" in outcome.stderr
    assert "no text" in refusal("score", run, tmp_path / "empty", "--fail-above", 4)


def test_the_gate_has_its_own_status(run, notes):
    worst = fastweight_json("score", run, notes)["lines"][0]["bits_per_byte"]
    assert fastweight("score", run, notes, "--fail-above", worst).status == 0
    assert fastweight("score", run, notes, "--fail-above", worst - 0.01, "--json").status == 3
    assert fastweight("score", run, notes, "--fail-above", "p99").status == 3
    validation = run.parent / "val.txt"
    threshold = load(run).calibrate(90)
    figures = sorted((line.bits_per_byte for line in load(run).score(validation)), reverse=True)
    assert threshold == pytest.approx(figures[14], abs=TOKEN_ROUNDING)  # A tenth of the 150 lines.


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.links, self.ids, self.text = set(), set(), set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links |= {value for name, value in attributes if name in ("href", "src")}
        self.ids |= {f"#{value}" for name, value in attributes if name == "id"}

    def handle_data(self, data):
        self.text += data


def test_markup_and_escapes_in_the_text_stay_text(run, notes, tmp_path, monkeypatch):
    spelled = r"</td><script>alert(1)</script> [red] \x1b]0;title\x07 \u202e &amp;"
    plain = fastweight("score", run, notes, "--html", tmp_path / "page.html").stdout
    assert spelled in plain
    assert "\x1b" not in plain
    page = Page((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert page.text.count(spelled) == 2
    assert "script" not in page.tags
    assert page.links
    assert page.links <= page.ids

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    coloured = on_terminal("score", run, notes, "--all")
    assert "\x1b[38;5;" in coloured
    assert not any(unsafe in coloured for unsafe in ("\x1b]", "\x07", "\u202e"))


def test_score_answers_each_line_of_a_pipe_while_it_is_open(run):
    command = warm_command("score", run, "-", "--fail-above", "3")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen(command, **pipes) as process:
        answers = queue.Queue()
        threading.Thread(
            target=lambda: [*map(answers.put, process.stdout), answers.put("")], daemon=True
        ).start()
        try:
            for odd in ("GET /index.html 404", "KERNEL PANIC 0x7f"):
                print(f"the lamp was lit at dusk window\n{odd}", file=process.stdin, flush=True)
                while odd not in (answer := answers.get(timeout=120)):
                    assert "!" in answer
        finally:
            process.stdin.close()
        assert process.wait(120) == 3


def test_commands_import_only_what_they_need(run):
    script = f"""
import sys
from fastweight._cli.app import run
for command in ("eval", "generate", "score"):
    run([command, "--help"])
assert "torch" not in sys.modules
assert run(["generate", {str(run)!r}, "--prompt", "the " * 300, "--adapt-rate", "0.001"]) == 0
assert not {{"torch._dynamo", "transformers", "matplotlib"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, timeout=300)


def test_a_prompt_without_its_flag_is_explained(run):
    assert "--prompt" in refusal("generate", run, "Dear")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_output_that_cannot_be_written_ends_without_a_traceback(run):
    def ending(stdout):
        command = [*COMMAND, "generate", run, "--json", "--max-tokens", "1"]
        done = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE)
        return done.returncode, done.stderr.decode()

    with open("/dev/full", "wb") as full:
        status, message = ending(full)
    assert (status, message.count("\n")) == (1, 1)
    assert "No space left" in message
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as unread:
        assert ending(unread) == (141, "")


def test_slips_in_python_name_what_to_give(run):
    model = load(run)
    with pytest.raises(TypeError, match=r"'max_new_tokens'.*max_tokens"):
        model.generate("a", max_new_tokens=1)
    with pytest.raises(TypeError, match=r"'includes'.*include"):
        model.evaluate(text="a", includes="*")
    with pytest.raises(InputError, match="text="):
        model.evaluate("the lamp was lit")
    with pytest.raises(InputError, match="a number"):
        model.calibrate("p99")
    with pytest.raises(InputError, match="generate"):
        model.stream(["a", "b"])
