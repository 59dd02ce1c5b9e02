"""What learning while reading gains on unseen modules, beside xz primed with the training text."""

import math
import random
import string
import tempfile
import time
from pathlib import Path

import fastweight
from benchmarks.compressors import primed, xz_size
from benchmarks.corpora import print_figures, read_texts, sample_texts, temporary_split

SYMBOLS = string.ascii_lowercase


def timed(model, texts, adapt):
    start = time.perf_counter()
    total = model.evaluate(text=texts, adapt=adapt)
    seconds = time.perf_counter() - start
    return {"nats_per_byte": total.nats_per_byte, "tokens_per_second": total.tokens / seconds}


def random_symbols(count, seed):
    return "".join(random.Random(seed).choices(SYMBOLS, k=count))


def on_random_symbols(model, count):
    noise = random_symbols(count, seed=0)
    return {
        "frozen": model.evaluate(text=noise).nats_per_byte,
        "adapted": model.evaluate(text=noise, adapt=True).nats_per_byte,
    }


def with_a_model_of_random_symbols(count):
    """It has nothing left to learn, so adapting can only harm it, or cheat."""
    with tempfile.TemporaryDirectory() as folder:
        corpus, run = Path(folder, "symbols.txt"), Path(folder, "run")
        corpus.write_text(random_symbols(500_000, seed=1))
        fastweight.train(corpus, run, epochs=1, recall="off")
        return on_random_symbols(fastweight.load(run), count)


def measure(run: Path, characters=120_000, symbols=15_000) -> dict:
    with temporary_split() as (train, held_out):
        primer, texts = "".join(read_texts(train)).encode(), sample_texts(held_out, characters)
    model, data = fastweight.load(run), "".join(texts).encode()
    start = time.perf_counter()
    rate = model._chosen_rate
    choosing = time.perf_counter() - start
    frozen, adapted = timed(model, texts, False), timed(model, texts, True)
    return {
        "files": len(texts),
        "bytes": len(data),
        "rate": rate,
        "seconds_choosing_rate": choosing,
        "frozen": frozen,
        "adapted": adapted,
        "reduction": 1 - adapted["nats_per_byte"] / frozen["nats_per_byte"],
        "primed_xz_nats_per_byte": primed(xz_size, primer, data),
        "random_symbols_nats_per_byte": {
            "entropy": math.log(len(SYMBOLS)),
            "model_of_code": on_random_symbols(model, symbols),
            "model_of_symbols": with_a_model_of_random_symbols(symbols),
        },
    }


if __name__ == "__main__":
    print_figures(measure)
