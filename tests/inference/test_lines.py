import dataclasses
import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastweight
from fastweight._api.model import Model
from fastweight._inference.scoring.lines import KEPT_BYTES, Line, Ranking, split_lines
from fastweight._inference.scoring.spans import encode_documents, score_spans
from fastweight._text.documents import Document
from fastweight._tokens.tokenizer import Tokenizer
from support import axiom
from support.models import plain_losses, prose, tokenizer, trained_model
from support.tolerances import SUM_ROUNDING

texts = st.lists(
    st.sampled_from(["the", " lamp", "\n", "\n", "    ", "漢", "\r", "👩"]), min_size=1
)


def live_lines(model, pieces, adapt=False):
    batches = encode_documents([Document("text 1", lambda: pieces)], tokenizer(), live=True)
    results = split_lines(score_spans(batches, model._line_scorer(adapt)), tokenizer())
    return (result for result in results if isinstance(result, Line))


@given(texts)
def test_lines_hold_all_the_text_and_all_the_loss(pieces):
    model, text = trained_model(), "".join(pieces) + "."
    lines, total = list(model.score(text=text)), model.evaluate(text=text)
    assert [(line.number, line.text) for line in lines] == list(enumerate(text.split("\n"), 1))
    shaded = live_lines(model, [text])
    assert ["".join(part for part, _ in line.runs()) for line in shaded] == text.split("\n")
    assert sum(line.bytes for line in lines) == total.bytes
    assert sum(line.bits for line in lines) == pytest.approx(
        total.nats / math.log(2), rel=SUM_ROUNDING
    )


@given(texts)
def test_a_slow_stream_gives_the_figures_of_a_file(pieces):
    whole = list(trained_model().score(text="".join(pieces)))
    live = list(live_lines(trained_model(), pieces))
    assert [(x.text, x.bytes) for x in live] == [(x.text, x.bytes) for x in whole]
    # A line adds up the rounding of all its tokens, which comes to 4e-5 bits.
    assert [x.bits for x in live] == pytest.approx([x.bits for x in whole], abs=1e-3)


@pytest.mark.parametrize("adapt", [False, 0.001])
def test_a_line_is_given_before_the_next_is_asked_for(adapt):
    written = prose(20).splitlines(keepends=True)
    source = iter(written)
    for line in live_lines(trained_model(), source, adapt):
        assert source.__length_hint__() == len(written) - line.number


def test_a_line_pays_for_its_own_end_and_not_for_the_next_ones_indent():
    model, first = trained_model(), "the lamp was lit"
    ids = [tokenizer().start_token, *tokenizer().encode(first)]
    with torch.no_grad():
        hidden, _ = model._network(torch.tensor([ids]))
        probabilities = (hidden[0, -1] @ model._network.head.T).softmax(0).tolist()
    ends = sum(p for id, p in enumerate(probabilities) if tokenizer().decode([id]).startswith("\n"))
    expected = (plain_losses(model._network, ids).sum() - math.log(ends)) / math.log(2)
    for second in ("a ferry", "    the tide"):
        assert next(model.score(text=f"{first}\n{second}")).bits == pytest.approx(
            expected, SUM_ROUNDING
        )


@pytest.mark.parametrize("odd", ["GET /index.html 404", "dusk the lit lamp at was import"])
def test_the_odd_line_is_the_most_surprising(odd):
    lines = trained_model().score(text=f"{prose(5)}{odd}\n{prose(5, seed=1)}")
    assert max(lines, key=lambda line: line.bits_per_byte).text == odd


def test_a_very_long_line_is_scored_whole_but_not_kept():
    (line,) = trained_model().score(text="漢字" * 9000)
    assert line.bytes == 54_000
    assert line.text == ("漢字" * 9000)[: KEPT_BYTES // 3]


def test_axiom_lines_count_only_what_was_scored():
    model, text = fastweight.load(axiom.GOLDEN / "plain.bin"), prose(60) + "end"
    lines, total = list(model.score(text=text)), model.evaluate(text=text)
    assert total.tokens > 1024
    assert [line.text for line in lines] == text.split("\n")
    assert sum(line.bytes for line in lines) == total.bytes < len(text.encode())
    assert sum(line.bits for line in lines) == pytest.approx(
        total.nats / math.log(2), rel=SUM_ROUNDING
    )


def test_a_line_is_plain_data():
    (line,) = trained_model().score(text="the lamp was lit")
    stored = json.loads(json.dumps(dataclasses.asdict(line)))
    assert stored.keys() == {"path", "number", "text", "bytes", "bits"}
    assert fastweight.Line(**stored) == line


@pytest.fixture(scope="module")
def lossy_model(tmp_path_factory):
    """Like SmolLM2's, its tokenizer lacks a few bytes. Like Pythia's, it composes accents."""
    spec, path = json.loads(tokenizer().to_json()), tmp_path_factory.mktemp("lossy") / "a.json"
    for byte in ("ñ", "\u0104"):  # 0xF1 and 0x04
        spec["model"]["vocab"][f"unused {byte}"] = spec["model"]["vocab"].pop(byte)
    path.write_text(json.dumps(spec | {"normalizer": {"type": "NFC"}}))
    return Model(dataclasses.replace(trained_model()._stored, tokenizer=Tokenizer.load(path)))


@pytest.mark.parametrize("odd", ["\U00046131" * 9, "\x04" * 20, "\U00046131" * 2000], ids=range(3))
def test_a_line_that_cannot_be_spelled_is_shown_ranked_and_gated(lossy_model, odd):
    text = f"{prose(2)}{odd}\ncafe\u0301\n{prose(1)}{odd}"
    lines = list(lossy_model.score(text=text))
    written = [line.encode()[:KEPT_BYTES].decode() for line in text.split("\n")]
    assert [line.text for line in lines] == written
    assert lines[2].bytes == len(odd.encode()) + 1
    assert lines[3].bytes == len("café\n".encode())
    assert [line.number for line in lines if Ranking(None, 4.0).is_above(line)] == [3, 6]
    assert next(lossy_model.score(text=odd, log=True)).bits_per_byte >= 8
