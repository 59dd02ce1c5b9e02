"""Wherever a prompt ends, the model goes on as it would with the whole text."""

import functools
import itertools
import random

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fastweight._inference.generation.memory import continue_reading
from fastweight._inference.generation.token_healing import _NEGLIGIBLE, TokenHealer, Ways
from fastweight._inference.scoring.scorer import Scorer
from fastweight._recall.spelling import spelling_of
from fastweight._tokens.tokenizer import train_tokenizer
from support.models import plain_losses, trained_model
from support.networks import random_network
from support.tolerances import TOKEN_ROUNDING

PIECES = (
    *("sys", "stem", "sy", "return", "it'll", "x_1", "42", "é", "漢", "字", "漢字", "🍐", "。"),
    *(" ", " ", "\n", "\n\n", "\n    ", "\n        ", "\n\t\t", "()", "):", ".", "----"),
)
TEXTS = st.lists(st.sampled_from(PIECES), min_size=1, max_size=7).map("".join)


@functools.cache
def tokenizer():
    return train_tokenizer(["".join(random.Random(0).choices(PIECES, k=6000))], 420)


def cuts_of(text):
    """For each byte: the prompt that ends there, and the whole text's tokens that cover it."""
    ids = tokenizer().encode(text)
    ends = list(itertools.accumulate(len(tokenizer().token_bytes(id)) for id in ids))
    for size in range(1, ends[-1] + 1):
        yield tokenizer().encode_beginning(text, size), ids[: np.searchsorted(ends, size) + 1]


@settings(max_examples=300)
@given(TEXTS)
@example("sys\n    return")
@example("sy\n\t\treturn\n\nsystem")
def test_the_whole_texts_tokens_are_among_the_ways_at_every_byte(text):
    healer = TokenHealer(tokenizer())
    for prompt, covering in cuts_of(text):
        sure, cuts = healer.split(prompt)
        ways = [[*sure, *cut.before, token] for cut in cuts for token in cut.covering] or [sure]
        assert ways.count(covering) == 1


@pytest.mark.parametrize("recall", ["off", "document"])
@settings(max_examples=6)
@given(text=TEXTS)
@example(text="sys sys\n    return 漢字")
def test_at_every_byte_they_are_as_likely_as_in_the_whole_text(recall, text):
    words, healer = tokenizer(), TokenHealer(tokenizer())
    network = random_network(words.vocab_size, 16, 1, words.start_token, recall=recall).eval()
    network.learn_spelling(spelling_of(words.vocabulary))
    losses = plain_losses(network, [words.start_token, *words.encode(text)], spelled_by=words)
    for prompt, covering in cuts_of(text):
        sure, cuts = healer.split(prompt)
        if not cuts:
            continue
        continue_reading(scorer := Scorer(network), sure)
        ways = Ways(scorer, cuts, words.token_bytes)
        found = [x for way, x in enumerate(ways.logits) if sure + ways.ids(way) == covering]
        expected = -losses[len(sure) : len(covering)].sum()
        if found:
            assert found == [pytest.approx(expected, abs=len(covering) * TOKEN_ROUNDING)]
        else:
            assert expected < ways.logits.max() + _NEGLIGIBLE


def test_greedy_text_is_the_same_from_every_cut_of_it():
    model, line = trained_model(), "the lamp was lit at dusk window\n    the tide went out again"
    for size in range(line.index("\n") + 2, len(line)):
        assert model.generate(line[:size], temperature=0, max_tokens=9).startswith(line[size:])
