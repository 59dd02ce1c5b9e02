import dataclasses
import pickle
import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastweight
from fastweight._api.typing_trial import Cursor, LineLookup, draw_cursors, judge
from fastweight._inference.generation.memory import continue_reading
from fastweight._inference.suggesting.beam_search import BeamSearch, Budget, Forecast
from fastweight._inference.suggesting.choice import choose
from fastweight._inference.suggesting.gap import Gap
from support import axiom
from support.corpora import write_files
from support.forms import using_kernels
from support.models import plain_losses, prose, random_model, stored, tokenizer, trained_model
from support.networks import random_network
from support.tolerances import TOKEN_ROUNDING

ABOVE = prose(2)


def chosen(lines, typed="x = ", suffix="", min_confidence=None, count=1):
    """What is shown if the model gives these texts these probabilities."""
    gap, forecast = Gap(typed, suffix), Forecast()
    for text, probability in lines.items():
        forecast.note(text.encode(), 0, probability, gap.end_of(text.encode()))
    return [each.text for each in choose(forecast, gap, min_confidence, count)]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ({"self.count + 1\n": 0.9}, "self.count + 1"),
        ({"self.total\n": 0.25, "self.count\n": 0.25, "self.size\n": 0.25}, "self."),
        ({"count_all\n": 0.25, "count_any\n": 0.25, "count_one\n": 0.25}, ""),
        ({"await one\n": 0.25, "await two\n": 0.25, "await six\n": 0.25}, "await"),
        ({"True\n": 0.35, "None\n": 0.3}, ""),
        ({"a_long_name.and_its_method()\n": 0.35, "None\n": 0.3}, "a_long_name.and_its_method()"),
        ({"漢字一\n": 0.25, "漢字二\n": 0.25, "漢字三\n": 0.25}, "漢字"),
        ({"one\n    two\nsix\n": 0.6, "one\n    two\nten\n": 0.35}, "one\n    two"),
        ({"one\ntwo\n": 0.6, "one\nsix\n": 0.35}, "one"),
        ({"one\ntwo\ntwo\n": 1.0}, "one\ntwo"),
        ({"a be be be be be be be\n": 1.0}, "a be be be"),
        ({'"db://shop:***@host"\n': 1.0}, '"db://shop:'),
        ({"1 /**** a ** b\n": 1.0}, "1 /**** a ** b"),
    ],
)
def test_a_suggestion_ends_with_the_last_word_that_is_sure(lines, expected):
    assert chosen(lines) == [expected]


@pytest.mark.parametrize(
    ("typed", "line", "suffix", "expected"),
    [
        ("blend(", "red, blue)", ")", "red, blue"),
        ("if f(", "g(a)[0], b):", ")\n", "g(a)[0], b"),
        ('greet("', 'good morning", 1)', '")', "good morning"),
        ("f(a[", "i + 1], b)", "])", "i + 1"),
        ("f(", "a)", ")", "a"),
        ("f(a", ")", ")", ""),
        ("f(", "g(", ")", "g"),
        ("f(", "self, value)", "value)", "self, "),
        ("f(", "self)", "value)", ""),
        ("x = ", "self.size", "compute(a)", ""),
        ("self.", "count(a, b)", "(x)", "count"),
        ("val", "ue = 1", "ue = 1", ""),
        ("y = ", "size + 1", " + 1", "size"),
        ("f(", "a,\n  b)", ")", "a,"),
        ("f(", "a, b)", ")  # why", "a, b"),
        ("x = f", "oo(a)", "  # why", "oo(a)"),
        ('x = "do', "n't do that\"", '"', "n't do that"),
        ("c = '\\", "\\';", "'", "\\"),
        ('s = "a\\', '"b";', '"', '"b'),
        ("do {", " f(); \\", "}", " f();"),
        ("fn f(", "x: &'a str)", ")", "x: &'a str"),
        ("Vec<", "Option<u8>> = f();", "> = f();", "Option<u8>"),
        ("c = g(x, ", "y))", "\n", "y)"),
        ("c = f(\n  g(x, ", "y))", "\n\n)", "y))"),
        ("x = f(al", "pha)", "\n)\n", "pha"),
        ("x = f(", "a)", ")\nx = f(a)", ""),
        pytest.param("be " * 99, "be be be", "", "", id="a line that loops already"),
        ("n = 1", "000000", "", "000000"),
        ("a = [0, 0, 0, 0, 0]\nb = [", "0, 0, 0, 0, 0]", "", "0, 0, 0, 0, 0]"),
        ("    ", "count += 1\nreturn count", "\n\n  return count", "count += 1"),
    ],
)
def test_it_fits_the_text_after_the_cursor(typed, line, suffix, expected):
    assert chosen({line + "\n": 1.0}, typed, suffix) == [expected]


def is_balanced(text):
    while (shorter := re.sub(r'\(\)|\[\]|""', "", text)) != text:
        text = shorter
    return not text


@given(st.text('ab ,()[]"', max_size=9), st.text("([", min_size=1, max_size=2), st.booleans())
def test_no_suggestion_unbalances_a_line_whose_brackets_are_closed(line, opened, is_whole):
    closers = opened[::-1].translate(str.maketrans("([", ")]"))
    (text,) = chosen({line + "\n": 1.0}, opened, closers, 0 if is_whole else None)
    assert line.startswith(text)
    assert is_balanced(re.sub("[ab ,]", "", opened + text + closers))


def test_other_whole_lines_follow_only_a_suggestion_that_is_shown():
    lines = {"self.total\n": 0.2, "self.count\n": 0.28, "self.size\n": 0.25}
    assert chosen(lines, count=5) == ["self.", "self.count", "self.size", "self.total", ""]
    assert chosen(lines, min_confidence=0, count=2) == ["self.count", "self.size"]
    assert chosen(lines, min_confidence=0.9, count=2) == ["", ""]
    assert chosen(lines, min_confidence=0.5, count=2) == ["self.", ""]


def test_a_line_that_is_surely_finished_is_whole_as_it_is():
    assert chosen({"\n": 0.95, " + 1\n": 0.05}, "x = y", min_confidence=0) == [""]
    assert chosen({"\n": 0.7, " + 1\n": 0.3}, "x = y", min_confidence=0) == [" + 1"]


@pytest.mark.parametrize("kernels", ["", "off"])
@pytest.mark.parametrize(
    "options",
    [{}, {"recall": "document"}, {"mixer": "attention,ttt-linear", "attention_window": 8}],
    ids=str,
)
def test_each_branch_has_the_probability_of_an_ordinary_forward_pass(kernels, options, monkeypatch):
    model, words, grown = random_model(**options), tokenizer(), {}
    prompt, grow = words.encode("the lamp was lit at the lamp"), BeamSearch._grow

    def recording(search, parent, row, ids, added, probability):
        branch = grow(search, parent, row, ids, added, probability)
        grown[probability] = [*grown.get(parent.probability, []), *ids]
        return branch

    monkeypatch.setattr(BeamSearch, "_grow", recording)
    search = BeamSearch(Forecast(), words, Gap("", ""), Budget(4, 2, 0, 0, False))
    with using_kernels(kernels):
        continue_reading(scorer := model._scorer(False), prompt)
        list(search.run(scorer, []))
    # A branch's n-grams are not looked up in itself, which shows only where it repeats a token.
    deepest = [(p, ids) for p, ids in grown.items() if len(ids) == 2 and ids[0] != prompt[-1]]
    assert len({ids[0] for _, ids in deepest}) > 1
    for probability, ids in deepest[:12]:
        losses = plain_losses(model._network, [words.start_token, *prompt, *ids])
        assert np.log(probability) == pytest.approx(-losses[-2:].sum(), abs=2 * TOKEN_ROUNDING)


def test_a_model_suggests_what_it_knows_and_stops_where_it_cannot_know():
    model = trained_model()
    suggestion = model.suggest(ABOVE + "a fer")
    assert (suggestion.text, suggestion.confidence > 0.8) == ("ry crossed the sound", True)
    assert model.suggest(ABOVE + "a ferry crossed the sound ") == fastweight.Suggestion("", 0.0)
    assert model.suggest(ABOVE + "    ").text == "the tide went out again"
    assert model.suggest(ABOVE + "   ").text == " the tide went out again"
    assert model.suggest(ABOVE + "a fer", " the sound").text == "ry crossed"


def test_with_no_least_confidence_it_gives_a_whole_line_but_never_the_one_below():
    model = trained_model()
    first = model.suggest(ABOVE + "a fer", min_confidence=0)
    assert re.fullmatch(r"ry crossed the sound \w+", first.text)
    assert 0.1 < first.confidence < 0.35  # It is one of six words.
    second = model.suggest(ABOVE + "a fer", f"\n\n  a fer{first.text}\n", 0).text
    assert re.fullmatch(r"ry crossed the sound \w+", second)
    assert second != first.text


def test_a_line_between_the_same_neighbours_is_offered_again_though_the_model_cannot_spell_it():
    model, first, last = trained_model(), "BEGIN QUOTED SECTION 7\n", "\nEND OF THE SECTION\n"
    above = f"{first}  Zq = #7%{last}{ABOVE}{first}"
    assert model.suggest(above + "  ", last).text == "Zq = #7%"
    assert model.suggest(above, last).text == "  Zq = #7%"
    assert model.suggest(above + "\tZq", last).text == " = #7%"
    assert "Zq" not in model.suggest(above + " ", last, 0).text
    assert "Zq" not in model.suggest(above + "  ", "\n  Zq = #7%" + last, 0).text


def test_a_copy_of_the_first_line_leaves_the_model_as_sure_of_the_second():
    forecast = Forecast()
    forecast.note(b"one\ntwo\n", 0, 0.9, 3)
    forecast.add_line(b"one\n", 1.0, 3)
    assert choose(forecast, Gap("", ""), None, 1)[0].text == "one\ntwo"


def test_the_line_below_decides_between_lines_that_are_equally_likely(tmp_path):
    pairs = ["take the key\nopen the door\n", "take the oar\nrow the boat\n"]
    picks = np.random.default_rng(0).integers(2, size=3000)
    text = write_files(tmp_path / "text", {"a.txt": "".join(pairs[i] for i in picks)})
    shape = {"d_model": 32, "layers": 1, "vocab_size": 290, "window": 32, "recall": "off"}
    model = fastweight.load(fastweight.train(text, tmp_path / "run", steps=80, **shape).run)
    prefix = "".join(pairs) + "take the"
    assert model.suggest(prefix, "\nopen the door\n").text == " key"
    assert model.suggest(prefix, "\nrow the boat\n").text == " oar"
    assert model.suggest(prefix, "\n\nrow the boat\n", 0.7).text == ""


@settings(max_examples=25)
@given(st.text(max_size=12), st.text(max_size=5), st.sampled_from([None, 0, 0.01, 1]))
def test_any_text_gets_an_answer_that_is_sure_enough(prefix, suffix, least):
    suggestion = trained_model().suggest(prefix, suffix, least)
    assert (least or 0) <= suggestion.confidence <= 1 or not suggestion.text
    assert least != 0 or "\n" not in suggestion.text


def test_what_was_asked_before_changes_no_answer_and_stays_out_of_a_pickle():
    model, places = random_model(recall="document"), [prose(90)[:n] for n in (2000, 2003, 1500)]
    answers = [model.suggest(prefix, "\nqzxjv", 0) for prefix in places]
    assert b"qzxjv" not in (pickled := pickle.dumps(model))
    assert [pickle.loads(pickled).suggest(prefix, "\nqzxjv", 0) for prefix in places] == answers


def test_line_ends_half_characters_and_endless_buffers_make_no_difference():
    model, prefix = trained_model(), prose(60) + "a fer"
    expected = model.suggest(prefix, "\n")
    assert model.suggest(prefix.replace("\n", "\r\n"), "\r\n") == expected
    assert model.suggest("\ud83c" + "x " * 500_000 + "\n" + prefix, "\n") == expected


def test_an_axiom_model_suggests_too():
    model = fastweight.load(axiom.GOLDEN / "gate.bin")
    assert model.suggest("the lamp was", min_confidence=0).text
    assert model.suggest("", min_confidence=0).text == ""


def test_bad_arguments_and_a_broken_model_are_named():
    for least in (-0.1, 70, float("nan"), "0.5"):
        with pytest.raises(fastweight.InputError, match="from 0 to 1"):
            trained_model().suggest("a", min_confidence=least)
    with pytest.raises(fastweight.InputError, match="strings"):
        trained_model().suggest(b"a")
    network = random_network(tokenizer().vocab_size)
    network.norm.data[0] = torch.nan
    with pytest.raises(fastweight.FastweightError, match="not finite"):
        fastweight.Model(stored(network)).suggest("the la")


def test_cursors_hide_the_rest_of_a_line_and_every_third_follows_the_indentation():
    text = "a b\n\n" + prose(1000)
    cursors = draw_cursors([text], 300)
    assert len(cursors) == 300
    assert sum(not each.prefix.rpartition("\n")[2].strip() for each in cursors) == 100
    for _, prefix, hidden, suffix in cursors:
        assert text.startswith(prefix + hidden + suffix)
        assert (bool(hidden), suffix.count("\n"), 4 < len(prefix) < 24_000) == (True, 64, True)


def test_the_four_figures():
    cursors = [Cursor(0, "", hidden, "") for hidden in ("abcd", "abcd", "ab", "ab", "abcdefgh")]
    figures = judge(cursors, ["abcd\nwrong", "ab", "abc", " ", "\nabc"])
    assert dataclasses.astuple(figures) == pytest.approx((3 / 5, 2 / 3, 6 / 20, 1 / 5))


def test_the_line_lookup_takes_the_closest_kind_of_match():
    corpus = ["open\n  read a\nopen\nread b\nopen\nread b\n", "read c\n" * 5]
    lookup = LineLookup(corpus)
    assert lookup.suggest("open\nread x\nopen\nread y\nopen\n    ") == "read y"
    assert lookup.suggest("read z\nopen\nre") == "ad b"
    assert lookup.suggest("read z\nshut\nre") == "ad z"
    assert (lookup.suggest("shut\nre"), lookup.suggest("shut\n")) == ("ad c", "")
    with lookup.without(corpus[0]):
        assert lookup.suggest("open\nre") == "ad c"
    assert lookup.suggest("open\nre") == "ad b"
