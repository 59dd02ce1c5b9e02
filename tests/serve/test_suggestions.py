"""Suggestions, as editors ask a real server for them and as `eval --typing` counts them."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import fastweight
from fastweight._serve.infill import take_apart
from support.commands import fastweight as command
from support.commands import fastweight_json, refusal
from support.corpora import write_files
from support.server import serving

BLOCKS = (
    "if tide:\n    ferry.wait(rope)\n    lamp.dim()\nlog(tide)\n",
    "mix = blend(red, blue)\n",
    "paint = north\n",
    "paint = south\n",
    "paint = east\n",
    "paint = west\n",
)
ABOVE = "".join(BLOCKS)


def code(blocks, seed):
    return "".join(random.Random(seed).choices(BLOCKS, k=blocks))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("suggesting")
    text = write_files(folder / "text", {f"{n}.py": code(40, n) for n in range(40)})
    shape = {"d_model": 32, "layers": 1, "vocab_size": 300, "window": 64, "precision": "fp32"}
    return fastweight.train(text, folder / "run", steps=150, **shape).run


def infill(server, prompt, **fields):
    reply = server.request("/infill", {"input_prefix": ABOVE, "prompt": prompt, **fields})
    assert reply.status == 200, reply
    return reply.json


def complete(server, prompt, **fields):
    reply = server.request("/v1/completions", {"prompt": prompt, **fields})
    assert reply.status == 200, reply
    return [each["text"] for each in reply.json["choices"]]


@pytest.mark.parametrize(
    ("typed", "suffix", "expected"),
    [
        ("mix = blend(", ")\n", "red, blue"),
        ("mix = ble", "\n", "nd(red, blue)"),
        ("paint = ", "", ""),
        ("if tide:\n    ", "\n    lamp.dim()\n", "ferry.wait(rope)"),
        ("if ti", "\n", "de:\n    ferry.wait(rope)\n    lamp.dim()\nlog(tide)"),
    ],
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_both_routes_give_what_suggest_gives(server, run, typed, suffix, expected, line_end):
    prefix, suffix, expected = (
        x.replace("\n", line_end) for x in (ABOVE + typed, suffix, expected)
    )
    suggestion = fastweight.load(run).suggest(prefix, suffix)
    reply = infill(server, prefix, input_prefix="", input_suffix=suffix)
    assert reply["content"] == suggestion.text == expected
    assert reply["confidence"] == pytest.approx(suggestion.confidence, abs=1e-3)
    assert complete(server, prefix, suffix=suffix) == [expected]
    template = f"<fim_prefix>{prefix}<fim_suffix>{suffix}<fim_middle>"
    with server.client() as client:
        chunks = client.completions.create(model="any", prompt=template, stream=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == expected


def test_the_editors_ways_to_end_a_suggestion(server):
    assert infill(server, "if ti", n_indent=4)["content"].endswith("\n    lamp.dim()")
    assert infill(server, "if ti", stop=["\r\n"])["content"] == "de:"
    assert infill(server, "mix = blend(", input_suffix=")", stop=",")["content"] == "red"
    assert 0 < len(infill(server, "mix = blend(", n_predict=4)["content"]) < len("red, blue)")
    assert infill(server, "", input_extra=[{"text": "a"}], n_predict=0)["content"] == ""


def test_further_completions_are_other_lines(server):
    first, *others = (each["content"] for each in infill(server, "pai", n_cmpl=3))
    assert first == infill(server, "pai")["content"] == "nt ="
    assert len({x for x in others if re.fullmatch("nt = (north|south|east|west)", x)}) == 2
    assert complete(server, ABOVE + "pai", suffix="\n", n=3) == [first, *others]


def test_llama_vim_is_made_to_drop_only_an_empty_suggestion(server):
    """Its own test of a reply. With an empty one shown, the Tab key would do nothing."""
    for typed, is_kept in (("mix = ble", True), ("paint = ", False)):
        body = {"input_prefix": ABOVE, "prompt": typed, "response_fields": ["content"]}
        reply = server.request("/infill", body)
        assert bool(re.search(rb'"content"\s*:"', reply.raw)) == bool(reply.json["content"])
        assert bool(reply.json["content"]) == is_kept


def test_half_a_character_and_a_buffer_that_is_too_long(server):
    halves = [{"text": "a pear \ud83c"}, {"text": "\udf50 and \\ud83c and 🍐"}]
    assert infill(server, "mix = ble", input_extra=halves)["content"] == "nd(red, blue)"
    ids = server.request("/tokenize", {"prompt": halves[1]["text"]}).json["tokens"]
    assert server.request("/detokenize", {"tokens": ids}).json["prompt"] == "� and \\ud83c and 🍐"
    long = code(40_000, 0)
    reply = infill(server, "mix = ble", input_prefix=long, input_suffix="\n\npaint\n" + long)
    assert (reply["content"], reply["truncated"]) == ("nd(red, blue)", True)
    assert complete(server, long + "mix = ble", suffix="\n") == ["nd(red, blue)"]


@pytest.mark.parametrize(
    ("template", "extra"),
    [
        ("<fim_prefix>{0}<fim_suffix>{1}<fim_middle>\n", ""),
        ("<fim_prefix><fim_suffix>{1}<fim_middle>{0}", ""),
        ("<filename>a.py\n<fim_suffix>{1}<fim_prefix>{0}<fim_middle>", "a.py"),
        ("<|repo_name|>r\n<|file_sep|>a\n<|fim_prefix|>{0}<|fim_suffix|>{1}<|fim_middle|>", "r a"),
        ("a<|file_separator|><|fim_prefix|>{0}<|fim_suffix|>{1}<|fim_middle|>", "a"),
        ("<\uff5cfim▁begin\uff5c>{0}<\uff5cfim▁hole\uff5c>{1}<\uff5cfim▁end\uff5c>", ""),
        ("<PRE> {0} <SUF>{1} <MID>", ""),
        ("<s>[SUFFIX]{1}[PREFIX]{0}", ""),
        ("<[fim-suffix]>{1}<[fim-prefix]>{0}<[fim-middle]>", ""),
        ("#a\n<|code_suffix|>{1}<|code_prefix|>{0}<|code_middle|><|assistant|>\n", "#a"),
    ],
)
def test_the_templates_of_the_common_models(template, extra):
    prefix, suffix, found = take_apart(template.format("  f( ", " )\n"))
    assert (prefix, suffix, found.split()) == ("  f( ", " )\n", extra.split())


@pytest.mark.parametrize(
    "text",
    ["", "<PRE> a </PRE>", "<mask>", "x = '<fim_prefix>a<fim_middle>'\n", "a[SUFFIX][PREFIX]b"],
)
def test_text_that_only_mentions_a_marker_is_no_template(text):
    assert take_apart(text) is None


def test_sixteen_clients_get_the_suggestions_that_each_would_get_alone(run, server):
    text = code(300, 99)
    ends = random.Random(0).choices(range(len(text) - 40, len(text)), k=48)

    def ask(of, end):
        reply = infill(of, text[:end], input_suffix="\n" + code(3, end), t_max_predict_ms=1e-3)
        return reply["content"], reply["confidence"]

    with ThreadPoolExecutor(16) as pool:
        together = list(pool.map(lambda end: ask(server, end), ends))
    with serving(run) as fresh:
        assert [ask(fresh, end) for end in reversed(ends)] == together[::-1]


def test_a_least_confidence_of_zero_always_gives_one_whole_line(run):
    assert "from 0 to 1" in refusal("serve", run, "--port", 0, "--min-confidence", 70)
    with serving(run, "--min-confidence", 0) as server:
        assert infill(server, "paint = ")["content"] in ("north", "south", "east", "west")
        assert complete(server, ABOVE + "if ti", suffix="\n") == ["de:"]


def test_eval_replays_typing_for_the_model_and_the_line_lookup(run, tmp_path):
    files = write_files(tmp_path / "new", {"a.py": code(30, 100)})
    asked = ("eval", run, files, "--typing", "--cursors", 45)
    sure, whole = fastweight_json(*asked), fastweight_json(*asked, "--min-confidence", 0)
    assert (sure["cursors"], sure["documents"]) == (45, 1)
    assert sure["line_lookup"] == whole["line_lookup"]
    assert sure["model"]["shown"] < whole["model"]["shown"] == 1
    assert sure["model"]["right"] > max(0.9, sure["line_lookup"]["right"])
    heading, model, lookup, _ = command(*asked).stdout.splitlines()
    assert heading.split() == list(sure["model"]) == ["shown", "right", "saved", "exact"]
    assert model.split()[1:] == [f"{share:.1%}" for share in sure["model"].values()]
    assert lookup.startswith("line lookup")

    (files / "a.py").write_bytes(code(30, 100).replace("\n", "\r\n").encode("utf-8-sig"))
    assert fastweight_json(*asked) == sure
    assert "--adapt" in refusal(*asked, "--adapt")
    assert "--typing" in refusal("eval", run, files, "--cursors", 5)
    assert "1 or more" in refusal("eval", run, files, "--typing", "--cursors", 0)
    (files / "a.py").write_text("a\n")
    assert "no line" in refusal(*asked)


def test_a_training_file_is_not_looked_up_in_its_own_copy(tmp_path):
    rng = random.Random(0)
    lines = ["".join(rng.choices("abcdefgh", k=12)) + "\n" for _ in range(1200)]
    twins = {f"{n}.txt": "".join(lines[n // 2 * 30 :][:30]) + f"{n}\n" for n in range(60)}
    text = write_files(tmp_path / "text", twins | {"alone.txt": "".join(lines[-30:])})
    shape = {"d_model": 32, "layers": 1, "vocab_size": 260, "window": 64}
    run = fastweight.train(text, tmp_path / "run", val=text / "0.txt", steps=100, **shape).run

    def saved(name):
        outcome = command("eval", run, text / name, "--typing", "--cursors", 20, "--json")
        assert "was trained on 1 document" in outcome.stderr
        return [json.loads(outcome.stdout)[each]["saved"] for each in ("model", "line_lookup")]

    assert max(saved("alone.txt")) < 0.1 < 0.5 < min(saved("9.txt"))
