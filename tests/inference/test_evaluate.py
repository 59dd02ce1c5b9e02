import json
import math
import random
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastweight
from fastweight._inference.dynamic_evaluation import BLOCK
from fastweight._inference.scoring.scorer import Scorer
from fastweight._inference.scoring.token_rows import ResetMarker
from fastweight._storage.model_folder import weights_digest
from support import axiom
from support.models import plain_losses, prose, random_model, stored, tokenizer, trained_model
from support.networks import random_network
from support.tolerances import SUM_ROUNDING, TOKEN_ROUNDING

CASES = json.loads((axiom.GOLDEN / "expected.json").read_text(encoding="utf-8"))["cases"]


def test_each_document_is_scored_from_a_fresh_state_and_each_token_once():
    model = random_model()
    texts = ["a", prose(300), "<|endoftext|> stays text \0 👩‍🔬", *(prose(1, n) for n in range(30))]
    rows = [[tokenizer().start_token, *tokenizer().encode(text)] for text in texts]
    expected = np.concatenate([plain_losses(model._network, row) for row in rows])
    size = sum(len(text.encode()) for text in texts)

    total = model.evaluate(text=texts)
    assert (total.documents, total.tokens, total.bytes) == (len(texts), len(expected), size)
    assert total.loss == pytest.approx(expected.mean(), rel=SUM_ROUNDING)
    assert total.bits_per_byte == pytest.approx(
        expected.sum() / size / math.log(2), rel=SUM_ROUNDING
    )


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_axiom_models_score_as_the_engine_does_and_then_go_on(case):
    model = fastweight.load(axiom.GOLDEN / case["checkpoint"])
    for prompt in case["prompts"]:
        ids, total = prompt["token_ids"], model.evaluate(text=prompt["text"])
        rest = [ids[start : start + 512] for start in range(511, len(ids) - 1, 511)]
        expected = prompt["cross_entropy_f32"] * (prompt["tokens_scored"] - 1)
        expected += sum(plain_losses(model._network, block).sum() for block in rest)
        assert total.tokens == len(ids) - 1
        assert total.bytes == len(prompt["text"].encode()) - model._tokenizer.byte_lengths[ids[0]]
        # The engine's own float32 result, summed in its own order. Errors reach 2e-6.
        assert total.loss == pytest.approx(expected / total.tokens, abs=1e-4)


def test_an_axiom_run_is_scored_without_the_start_token_that_it_trained_with():
    shape = {"vocab_size": tokenizer().vocab_size, "start_token": tokenizer().start_token}
    network, text = axiom.random_network(**shape), prose(2)
    total = fastweight.Model(stored(network)).evaluate(text=text)
    assert total.nats == pytest.approx(plain_losses(network, tokenizer().encode(text)).sum())


@given(st.integers(2, 1600), st.lists(st.sampled_from([0, 1, 2, 511, 512, 513, 1023])))
def test_engine_blocks_overlap_by_one_however_the_ids_arrive(length, cuts):
    ids, marker = np.arange(length), ResetMarker(axiom.random_network(layers=1).conventions)
    row = np.concatenate([marker.mark(part) for part in np.split(ids, sorted(cuts))])
    blocks = [[~start, *ids[start + 1 : start + 512]] for start in range(0, length - 1, 511)]
    assert row.tolist() == [id for block in blocks for id in block]


def random_row(length):
    row = np.random.default_rng(0).integers(1, 50, length)
    row[[0, BLOCK, 100]] = ~0
    return row


@pytest.mark.parametrize("rate", [0, 0.003])
def test_losses_do_not_depend_on_how_the_text_arrives(rate):
    network, row = random_network(d_model=32), random_row(300)
    whole = Scorer(network, rate).read(row).losses
    reader = Scorer(network, rate)
    parts = np.split(row, [0, 1, 2, 2, BLOCK, BLOCK + 1, BLOCK + 2, 250])
    pieces = np.concatenate([reader.read(part).losses for part in parts])
    np.testing.assert_allclose(pieces, whole, atol=TOKEN_ROUNDING)


def test_adapting_never_looks_ahead_and_leaves_the_model_alone():
    network, row = random_network(d_model=32), random_row(5 * BLOCK)
    digest, frozen = weights_digest(network.state_dict()), Scorer(network).read(row).losses
    adapted = Scorer(network, 0.01).read(row).losses
    np.testing.assert_allclose(adapted[: BLOCK + 1], frozen[: BLOCK + 1], atol=TOKEN_ROUNDING)
    assert not np.allclose(adapted[BLOCK + 1 :], frozen[BLOCK + 1 :], atol=100 * TOKEN_ROUNDING)
    for place in (2 * BLOCK, 2 * BLOCK + 1, 3 * BLOCK + 9):
        changed = np.concatenate([row[:place], row[place:] % 49 + 1])
        assert (Scorer(network, 0.01).read(changed).losses[:place] == adapted[:place]).all()
    assert weights_digest(network.state_dict()) == digest
    assert all(parameter.grad is None for parameter in network.parameters())


def test_adapting_learns_new_text_across_documents():
    model, texts = trained_model(), ["SELECT name FROM ships WHERE tons > 40;\n"] * 40
    with torch.inference_mode():
        adapted = model.evaluate(text=texts, adapt=0.003)
    assert adapted.loss < 0.6 * model.evaluate(text=texts).loss


def test_adapting_to_random_symbols_comes_near_their_entropy_but_not_below():
    text = "".join(random.Random(0).choices("0123456789ABCDEF", k=8000))
    assert 4 < random_model().evaluate(text=text, adapt=0.003).bits_per_byte < 4.5


def test_a_rate_that_diverges_is_reported():
    with pytest.raises(fastweight.FastweightError, match="lower --adapt-rate"):
        Scorer(random_model()._network, 1e30).read(np.array(tokenizer().encode(prose(100))))


@pytest.mark.parametrize("adapt", [1, 1e30, -0.1, "yes", None])
def test_what_cannot_be_a_rate_is_refused(adapt):
    with pytest.raises(fastweight.InputError, match="adapt=True"):
        random_model().evaluate(text="the lamp", adapt=adapt)


def test_a_numpy_truth_value_is_not_a_rate():
    model, text = trained_model(), prose(20)
    assert model.evaluate(text=text, adapt=np.True_) == model.evaluate(text=text, adapt=True)


@pytest.mark.parametrize("text", [["the lamp", None], b"the lamp"])
def test_what_is_not_text_is_refused_and_not_passed_over(text):
    with pytest.raises(fastweight.InputError, match="only strings"):
        random_model().evaluate(text=text)


def test_a_path_given_to_the_constructor_is_pointed_to_load():
    with pytest.raises(TypeError, match=r"fastweight\.load"):
        fastweight.Model("run")


def test_nothing_is_kept_of_documents_that_are_done():
    model, text = trained_model(), prose(300)

    def peak(count):
        tracemalloc.start()
        try:
            model.evaluate(text=(text + str(n) for n in range(count)))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(80) < 1.3 * peak(20)
