import dataclasses
import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from fastweight._recall import blend as recall_blend
from fastweight._recall import gate as recall_gate
from fastweight._recall.compiled import compiled_specs
from fastweight._recall.contexts import Ngram, Word
from fastweight._recall.document_memory import DocumentMemory
from fastweight._recall.gate import portable
from fastweight._recall.gate.portable import named_weights, new_gate_weights
from fastweight._recall.lookup import look_up, no_evidence
from fastweight._recall.spec import FIRST_SPEC
from support import lookup_reference as reference
from support.accuracy import TOLERANCE, check, each_type
from support.forms import (
    INSTRUCTION_SETS,
    assert_all_close,
    results_and_gradients,
    using_kernels,
    using_threads,
)
from support.recall import (
    SPELLING,
    VOCABULARY,
    assert_same_evidence,
    defined_evidence,
    index_of,
    some_evidence,
)

each_form = pytest.mark.parametrize("choice", ["off", *INSTRUCTION_SETS])

FLOOR = -4.0
"""High enough that many of the candidates here are below it."""
NO_WORDS = [b" "] * 10
SPEC = dataclasses.replace(FIRST_SPEC, floor=FLOOR)
ODD_SPEC = dataclasses.replace(
    SPEC,
    contexts=(Ngram(2), Ngram(15), Ngram(3), Word(2), Ngram(1)),
    places=(1, 3, 3, 6, 7),
    features=("distance", "count"),
    from_document=3,
    from_corpus=5,
    recent=6,
    history=70,
    blended=2,
    gate_units=7,
    key_bytes=4,
    nearest=2,
    recent_samples=True,
)
"""It differs in everything, and runs only in the portable form."""
each_compiled_spec = pytest.mark.parametrize("spec", compiled_specs(FLOOR))
each_form_and_spec = pytest.mark.parametrize(
    ("choice", "spec"),
    [
        ("off", ODD_SPEC),
        *((choice, x) for choice in ("off", *INSTRUCTION_SETS) for x in compiled_specs(FLOOR)),
    ],
)


@st.composite
def texts(draw, longest):
    """Marked tokens with many repeats, and now and then a new document."""
    rng, alphabet = (
        np.random.default_rng(draw(st.integers(0, 99))),
        draw(st.sampled_from([1, 3, 40])),
    )
    tokens = rng.zipf(1.2, draw(st.integers(2, longest))) % alphabet + 1
    if draw(st.booleans()):  # Every kind of token, and passages that come again with a change.
        tokens = np.resize(rng.integers(1, 32, draw(st.sampled_from([20, 70]))), len(tokens))
        tokens[rng.random(len(tokens)) < 0.02] = 9
    tokens[rng.random(len(tokens)) < draw(st.sampled_from([0, 0.05]))] = -1
    return [-1, *tokens.tolist()]


@each_form_and_spec
@settings(max_examples=20)
@given(
    texts(90),
    texts(150),
    st.lists(st.integers(1, 70), min_size=1),
    st.integers(0, 99),
    st.integers(0, 60),
)
def test_the_lookup_is_its_definition_however_the_text_arrives(
    choice, spec, text, corpus, sizes, first, count
):
    hidden = range(len(corpus) - 1)[first : first + count] or range(0)
    expected, memory, start = (
        defined_evidence(text, None, corpus, hidden, spec=spec),
        DocumentMemory(spec, SPELLING),
        0,
    )
    with using_kernels(choice):
        for size in (*sizes, len(text)):
            block = np.array(text[start : start + size + 1], np.int32)
            if count := len(block) - 1:
                span = (hidden.start, hidden.stop)
                found, memory = memory.read(block, count, index_of(corpus, spec), span)
                own = np.s_[:, start : start + count]
                assert_same_evidence(found, expected.map(lambda each, own=own: each[own]))
                start += count


@each_form_and_spec
@pytest.mark.parametrize("alphabet", [30, 3000])
@pytest.mark.parametrize("unwritten", [0, 5, 2100])
def test_far_into_a_text_and_past_what_was_written(choice, spec, alphabet, unwritten):
    rng = np.random.default_rng(0)
    text = np.append(-1, rng.zipf(1.1, 2500 + unwritten) % alphabet).astype(np.int32)
    written, count = len(text) - unwritten, min(3, unwritten + 1)
    with using_kernels(choice):
        memory = DocumentMemory(spec, SPELLING).write(text[:written])
        found = look_up(memory.ahead(text[written - 1 :], count, None))
    for back in range(count):
        document = text[: len(text) - back].tolist()
        expected = reference.look_up(spec, VOCABULARY, document, written, [])
        assert_same_evidence(found.map(lambda each, back=back: each[0, -1 - back]), expected)


@each_form
def test_a_long_ngram_whose_end_occurs_nowhere_is_a_clash_of_hashes(choice):
    text, other = [-1, *range(10, 25)], [-1, *range(30, 45)]
    corpus, memory = index_of(other, SPEC), DocumentMemory(SPEC, SPELLING)
    own = index_of(text, SPEC)
    corpus.keys[0], corpus.directory[0] = own.keys[0], own.directory[0]
    with using_kernels(choice):
        found, _ = memory.read(np.array(text, np.int32), len(text) - 1, corpus)
    assert_same_evidence(found, defined_evidence(text[:-1], None, other, spec=SPEC))


def test_the_definition_on_an_example():
    evidence = reference.look_up(SPEC, NO_WORDS, [-1, 5, 6, 7, 5, 8, 5], 7, [-1, 8, 5, 9, 5, 6])
    # The corpus has 9 after "8 5". After "5", the document has 8 and, earlier, 6.
    assert evidence.candidates[:4].tolist() == [9, 8, 6, -1]
    in_document, in_corpus = evidence.hits[2, -2:].tolist()
    assert (in_document, in_corpus) == ([1, 2, 1, 3], [1, 2, 0, 0])
    assert evidence.recent[:6].tolist() == [5, 8, 7, 6, 0, -1]


def test_a_word_is_found_again_however_it_was_cut_into_tokens():
    # " a" "a" is followed by "b". Then comes "(" "aa", which shares no token with it.
    document = [-1, 2, 1, 5, 4, 3]
    assert reference.look_up(SPEC, VOCABULARY, document, 6, []).candidates[0] == 5
    assert reference.look_up(SPEC, NO_WORDS, document, 6, []).candidates[0] == -1


@each_type
@each_compiled_spec
def test_blend(each_library, dtype, spec):
    evidence = some_evidence(30, 150, spec)

    def native(*weights):
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            return recall_blend.cpu.blend(*weights, spec, evidence)

    definition = functools.partial(recall_blend.portable.blend, spec=spec, evidence=evidence)
    check(native, definition, [torch.randn(30, 21), torch.randn(spec.feature_size)], dtype)


def gate_inputs(vocab_size, rows, dtype=torch.float32, spec=SPEC):
    weights = new_gate_weights(spec, vocab_size)
    weights += 0.2 * torch.randn_like(weights)
    evidence, targets = some_evidence(vocab_size, rows, spec), torch.randint(vocab_size, (rows,))
    targets[::2], targets[::7] = evidence.candidates[::2, 1].clamp(min=0), -100
    hidden = torch.randn(rows, 16).to(dtype)
    head = 0.3 * torch.randn(vocab_size + spec.gate_rows, 16)
    return (hidden, head, weights), evidence, targets


@each_type
@each_form_and_spec
@pytest.mark.parametrize(("vocab_size", "rows"), [(3, 70), (37, 130), (9001, 300)])
def test_the_gates_loss_and_its_gradients(dtype, choice, spec, vocab_size, rows):
    torch.manual_seed(0)
    inputs, evidence, targets = gate_inputs(vocab_size, rows, dtype, spec)

    def plain(*inputs, reduction="sum"):
        return F.nll_loss(portable.log_probs(*inputs, spec, evidence), targets, reduction=reduction)

    exact = [x.double() for x in inputs]
    with using_kernels(choice), torch.no_grad():
        losses = recall_gate.gated_token_losses(*inputs, spec, evidence, targets)
        assert_all_close([losses], [plain(*exact, reduction="none")], TOLERANCE[dtype])
        if dtype == torch.float32:
            found = recall_gate.log_probs(*inputs, spec, evidence)
            assert_all_close(
                [found], [portable.log_probs(*exact, spec, evidence)], TOLERANCE[dtype]
            )
            assert found.exp().sum(-1).tolist() == pytest.approx([1] * rows, abs=1e-5)
    if dtype == torch.bfloat16:
        # Rounding may flip a ReLU and so move a gradient by a step. These products are exact.
        inputs = (inputs[0].round(), (8 * inputs[1]).round() / 8, inputs[2])
    with using_kernels(choice):
        loss = functools.partial(
            recall_gate.gated_loss, spec=spec, evidence=evidence, targets=targets
        )
        check(loss, plain, inputs, dtype)


@each_form
def test_a_candidate_that_the_network_rules_out_gets_the_floor(choice):
    evidence, head = no_evidence(SPEC, 1), torch.zeros(9 + SPEC.gate_rows, 1)
    evidence.candidates[0, 0], head[3] = 3, -50
    with using_kernels(choice), torch.no_grad():
        found = recall_gate.log_probs(
            torch.ones(1, 1), head, new_gate_weights(SPEC, 9), SPEC, evidence
        )
    share = np.exp(FLOOR) + np.exp(-4)  # A new gate adds the second.
    assert found[0, 3].exp() == pytest.approx(share / (1 + share), rel=1e-4)


@pytest.mark.parametrize("scale", [30, torch.nan])
def test_extreme_logits_give_finite_losses_and_a_nan_is_not_hidden(each_library, scale):
    (hidden, *weights), evidence, targets = gate_inputs(37, 70)
    loss = functools.partial(recall_gate.gated_loss, spec=SPEC, evidence=evidence, targets=targets)
    for result in results_and_gradients(loss, (scale * hidden, *weights)):
        assert result.isfinite().all() == (scale == 30)


def test_the_thread_count_changes_no_bit(each_library):
    inputs, evidence, targets = gate_inputs(37, 300)
    trust = torch.randn(SPEC.feature_size)

    def both(hidden, head, weights, trust):
        loss = recall_gate.gated_loss(hidden, head, weights, SPEC, evidence, targets)
        return loss, recall_blend.blend(head, trust, SPEC, evidence)

    results = []
    for threads in (1, 3):
        with using_threads(threads):
            results.append(results_and_gradients(both, (*inputs, trust)))
    # The gradients of `hidden` and `head` come from torch's products, which make no such promise.
    for index in (0, 1, 4, 5):
        assert torch.equal(results[0][index], results[1][index])


def test_the_gates_weights_lie_where_stored_models_have_them():
    parts = named_weights(torch.arange(3179), FIRST_SPEC)
    assert [int(each.min()) for each in parts] == [0, 1536, 2816, 2848, 2912, 2914, 3170]
    assert (parts.added_bias, len(parts.gains)) == (2913, 9)
