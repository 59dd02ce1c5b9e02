import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastweight
from fastweight._inference.generation.continuation import TextStream
from fastweight._inference.generation.sampling import Sampling, penalise, sample
from fastweight._model.network import TorchDecoder
from fastweight._ops.decode import TokenStep
from support import axiom
from support.forms import INSTRUCTION_SETS, using_kernels
from support.models import prose, random_model, stored, tokenizer, trained_model
from support.networks import random_network
from support.tolerances import TOKEN_ROUNDING


def greedy(network, ids, count, end):
    """By reading the whole text again for every token."""
    made = []
    while len(made) < count and end not in made:
        hidden, _ = network(torch.tensor([[*ids, *made]]))
        made.append(int((hidden[0, -1] @ network.head.T).argmax()))
    return made


def as_text(ids, tokenizer):
    return b"".join(map(tokenizer.token_bytes, ids)).decode(errors="ignore")


@pytest.mark.parametrize("prompt", ["", "the lamp was lit at dusk", "a ferry?"])
def test_greedy_text_is_that_of_the_ordinary_forward_pass(prompt):
    model, start = trained_model(), tokenizer().start_token
    ids = greedy(model._network, [start, *tokenizer().encode(prompt)], 20, start)
    assert model.generate(prompt, temperature=0, max_tokens=20) == as_text(ids, tokenizer())


def test_an_axiom_model_continues_the_plain_prompt():
    model, prompt = fastweight.load(axiom.GOLDEN / "gate.bin"), "The lamp wa"
    words = model._tokenizer
    ids = greedy(model._network, words.encode(prompt), 12, words.start_token)
    assert model.generate(prompt, temperature=0, max_tokens=12) == as_text(ids, words)


@pytest.mark.parametrize("kernels", INSTRUCTION_SETS)
@pytest.mark.parametrize(("batch", "d_model"), [(1, 64), (3, 50), (12, 128)])
@pytest.mark.parametrize("mixer", ["delta", "ttt-linear,delta,ttt-mlp"])
def test_each_way_to_step_matches_the_ordinary_forward_pass(kernels, batch, d_model, mixer):
    network = random_network(vocab_size=77, d_model=d_model, layers=3, mixer=mixer)
    tokens = torch.randint(1, 77, (batch, 20))
    with using_kernels(kernels), torch.no_grad():
        expected = network(tokens)[0] @ network.head.T
        states = [network(row[None, :5])[1] for row in tokens]
        assert isinstance(network.decoder(states), TokenStep)
        for step in (network.decoder(states), TorchDecoder(network, states)):
            for place in range(5, 20):
                logits = step(tokens[:, place].tolist())
                np.testing.assert_allclose(logits, expected[:, place], atol=TOKEN_ROUNDING)
            with pytest.raises(IndexError):
                step([77] * batch)


def test_generation_works_without_the_kernels():
    expected = trained_model().generate("the", seed=1)
    with using_kernels("off"):
        assert trained_model().generate("the", seed=1) == expected


@pytest.mark.parametrize(
    ("prompt", "rest"),
    [("the lam", "p was lit"), ("the lamp ", "was lit"), ("a ferry cros", "sed the sound")],
)
def test_a_prompt_may_end_inside_a_token(prompt, rest):
    assert trained_model().generate(prompt, temperature=0, max_tokens=8).startswith(rest)


def test_the_seed_decides_the_text_and_other_generators_are_left_alone():
    model = random_model()
    before = torch.get_rng_state()
    texts = [model.generate("a", seed=seed, max_tokens=30) for seed in (1, 1, 2, None, None)]
    assert texts[0] == texts[1] == "".join(model.stream("a", seed=1, max_tokens=30))
    assert len(set(texts)) == 4
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("adapt", [False, 0.001])
def test_a_batch_gives_what_each_prompt_gives_alone(adapt):
    model, prompts = trained_model(), ["", "the lam", prose(20), "    the tide went"]
    settings = {"temperature": 0, "max_tokens": 25, "stop": "dusk", "adapt": adapt}
    alone = [model.generate(prompt, **settings) for prompt in prompts]
    assert model.generate(prompts, **settings) == alone
    assert model.generate([], **settings) == []


def test_a_prompt_repeated_in_a_batch_gives_different_samples():
    texts = random_model().generate(["a"] * 20, seed=0, max_tokens=10)
    assert len(set(texts)) > 15


def test_generation_ends_at_the_end_token_a_stop_string_or_the_limit():
    model = trained_model()
    assert len(model.generate(seed=0, max_tokens=10**9)) < 10_000
    assert model.generate("the lamp", temperature=0, stop=["never", "it a"]) == " was l"
    assert model.generate("the lamp", temperature=0, max_tokens=2) == " was lit"
    assert model.generate("the lam", max_tokens=0) == ""


@given(st.text("ab漢", max_size=12), st.lists(st.text("ab漢", min_size=1, max_size=3), max_size=2))
def test_streamed_text_is_whole_characters_up_to_the_first_stop(text, stop):
    text_stream, shown = TextStream(stop), ""
    for byte in (text + "字").encode()[:-1]:
        shown += text_stream.add(bytes([byte]))
        if text_stream.stopped:
            break
    found = [(text.find(each) + len(each), text.find(each)) for each in stop if each in text]
    assert shown + text_stream.close() == (text[: min(found)[1]] if found else text)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 1}, [1, 5, 0, 4]),
        ({"temperature": 0.5}, [1, 25, 0, 16]),
        ({"temperature": 1e-5}, [0, 1, 0, 0]),
        ({"temperature": 1, "top_k": 2}, [0, 5, 0, 4]),
        ({"temperature": 1, "top_k": 99, "top_p": 0.6}, [0, 5, 0, 4]),
        ({"temperature": 1, "top_k": 2, "top_p": 0.52}, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_the_right_chances(settings, weights):
    logits, rng = np.log(np.array([0.1, 0.5, 1e-30, 0.4], np.float32)), np.random.default_rng(0)
    sampling = Sampling(**settings)
    counts = np.bincount([sample(logits, sampling, rng) for _ in range(3000)], minlength=4)
    # Nearly three standard deviations of a share of 3,000 draws. The seed fixes the draws.
    np.testing.assert_allclose(counts / 3000, np.array(weights) / sum(weights), atol=0.025)
    assert ((counts == 0) == (np.array(weights) == 0)).all()


def test_a_broken_model_is_reported_rather_than_sampled():
    network = random_network(tokenizer().vocab_size)
    network.norm.data[0] = torch.nan
    with pytest.raises(fastweight.FastweightError, match="not finite"):
        fastweight.Model(stored(network)).generate()


@pytest.mark.filterwarnings("error")
def test_a_temperature_beyond_float32_draws_evenly():
    model = trained_model()
    hot, hotter = (model.generate(seed=0, max_tokens=9, temperature=t) for t in (1e20, 1e300))
    assert hot == hotter


@given(st.lists(st.integers(0, 19), min_size=1, max_size=9), st.floats(-30, 30), st.floats(1, 3))
def test_the_repetition_penalty_is_that_of_transformers_from_a_blind_guess(recent, shift, factor):
    from transformers import RepetitionPenaltyLogitsProcessor

    logits = np.linspace(-4, 4, 20, dtype=np.float32)
    above_a_guess = torch.from_numpy(logits).log_softmax(0)[None] + np.log(20)
    expected = RepetitionPenaltyLogitsProcessor(factor)(torch.tensor([recent]), above_a_guess)[0]
    found = penalise(logits + np.float32(shift), recent, Sampling(repetition_penalty=factor))
    torch.testing.assert_close(torch.from_numpy(found).softmax(0), expected.softmax(0))


def test_a_repetition_penalty_breaks_a_loop():
    def distinct_characters(penalty):
        settings = {"temperature": 0, "max_tokens": 40, "repetition_penalty": penalty}
        return len(set(random_model().generate("the", **settings)))

    assert distinct_characters(2.0) > distinct_characters(1.0)
    with pytest.raises(fastweight.InputError, match="--repetition-penalty"):
        distinct_characters(0)
