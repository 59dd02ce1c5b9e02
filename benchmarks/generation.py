"""Tokens per second after a long prompt, beside a cached transformers GPT-2 of equal size."""

import statistics
import time
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import fastweight
from benchmarks.corpora import print_figures, read_texts, temporary_split

CONTEXT, NEW_TOKENS, REPEATS = 1000, 256, 5


def count_parameters(network):
    return sum(parameter.numel() for parameter in network.parameters())


def equal_gpt2(network):
    """The same vocabulary, width and depth, with the MLP sized to match the parameters."""
    shape = network.shape

    def build(inner):
        config = GPT2Config(
            vocab_size=shape.vocab_size,
            n_positions=CONTEXT + NEW_TOKENS + 1,
            n_embd=shape.d_model,
            n_layer=shape.layers,
            n_head=max(1, shape.d_model // 64),
            n_inner=inner,
            bos_token_id=None,
            eos_token_id=None,
        )
        return GPT2LMHeadModel(config).eval()

    missing = count_parameters(network) - count_parameters(build(1))
    return build(1 + max(0, round(missing / (shape.layers * (2 * shape.d_model + 1)))))


def rate(run_once):
    """`run_once` gives the time of each token, so that reading the prompt is left out."""
    runs = [run_once() for _ in range(REPEATS + 1)][1:]
    return statistics.median((len(times) - 1) / (times[-1] - times[0]) for times in runs)


def ours(model, prompt):
    """Through the public `stream`, with sampling and decoding. A piece is at least one token."""
    times = []
    for seed in range(100):  # The model may end its document early.
        pieces = model.stream(prompt, max_tokens=NEW_TOKENS, temperature=1.0, seed=seed)
        times = [time.perf_counter() for _ in pieces]
        if len(times) > 0.9 * NEW_TOKENS:
            break
    return times


class Stopwatch:
    def __init__(self):
        self.times = []

    def put(self, tokens):
        self.times.append(time.perf_counter())

    def end(self):
        del self.times[0]  # That was the prompt.


def gpt2_generate(gpt2, ids):
    watch = Stopwatch()
    settings = {"do_sample": True, "top_k": 0, "use_cache": True, "max_new_tokens": NEW_TOKENS}
    gpt2.generate(ids, attention_mask=torch.ones_like(ids), streamer=watch, **settings)
    return watch.times


@torch.inference_mode()
def gpt2_bare_loop(gpt2, ids):
    """Greedy, without any of what `generate` adds."""
    cache, times = None, []
    for _ in range(NEW_TOKENS):
        output = gpt2(ids, cache=cache, use_cache=True)
        cache, ids = output.cache, output.logits[:, -1:].argmax(-1)
        times.append(time.perf_counter())
    return times


def measure(run: Path) -> dict:
    with temporary_split() as (_, held_out):
        text = "".join(read_texts(held_out))
    model = fastweight.load(run, device="cpu")
    ids, gpt2 = model._tokenizer.encode(text[:200_000]), equal_gpt2(model._network)
    prompts = {length: model._tokenizer.decode(ids[:length]) for length in (10, CONTEXT, 30_000)}
    speeds = {length: rate(lambda p=prompt: ours(model, p)) for length, prompt in prompts.items()}
    context = torch.tensor([ids[:CONTEXT]])
    theirs = {
        "generate": rate(lambda: gpt2_generate(gpt2, context)),
        "bare_loop": rate(lambda: gpt2_bare_loop(gpt2, context)),
    }
    return {
        "parameters": count_parameters(model._network),
        "gpt2_parameters": count_parameters(gpt2),
        "tokens_per_second_by_context": speeds,
        "gpt2_tokens_per_second": theirs,
        "speedup": {name: speeds[CONTEXT] / speed for name, speed in theirs.items()},
    }


if __name__ == "__main__":
    print_figures(measure)
