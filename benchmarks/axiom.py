"""Scoring and training speed against the real Axiom engine (Linux x86-64), both in float32.

The engine's start-up is left out of its figures: each is the difference between two runs.
"""

import json
import sysconfig
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from fastweight._axiom.architecture import AxiomShape
from fastweight._axiom.files import export_axiom
from fastweight._axiom.network import AxiomNetwork
from fastweight._ops.head import head_loss, token_losses
from fastweight._tokens.tokenizer import train_tokenizer
from fastweight.optim import AdamW
from tests.support.axiom_engine import engine_scores, run_engine

SCORED_TOKENS = 512  # The engine reads no more of a text.
BATCH, WINDOW = 8, 32  # The defaults of the engine's `--mode train`.
LARGE_BATCH = 64  # Only we run this: the engine goes through a batch one window at a time.


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure_scoring(count: int) -> dict:
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    corpus = [path.read_text(encoding="utf-8") for path in sources]
    tokenizer = train_tokenizer(corpus, 8000, ["<unk>", "<pad>", "<eos>"])
    texts = [text[:3000] for text in corpus if len(tokenizer.encode(text[:3000])) >= SCORED_TOKENS]
    texts = texts[:count]
    network = AxiomNetwork(AxiomShape(vocab_size=8000, d_model=256, layers=4, start_token=-1))
    network.ln_f.weight.data.fill_(1)  # At its initial zero, any two programs agree on the loss.

    @torch.no_grad()
    def score(batch: list[str]) -> list[float]:
        tokens = torch.tensor([tokenizer.encode(text)[:SCORED_TOKENS] for text in batch])
        hidden, _ = network(tokens[:, :-1])
        return (
            token_losses(hidden, network.head, tokens[:, 1:]).view(len(batch), -1).mean(1).tolist()
        )

    with tempfile.TemporaryDirectory() as scratch:
        export_axiom(network, tokenizer.to_json(), Path(scratch), val_ce=0.0)
        files = Path(scratch, "model.bin"), Path(scratch, "tokenizer.json")
        start_up = min(seconds(lambda: engine_scores(*files, ["a b"])) for _ in range(2))
        theirs = []
        engine = seconds(lambda: theirs.extend(engine_scores(*files, texts))) - start_up
    gap = max(abs(ours - loss) for ours, (loss, _) in zip(score(texts), theirs, strict=True))
    singly = min(seconds(lambda: [score([text]) for text in texts]) for _ in range(3))
    batched = min(seconds(lambda: score(texts)) for _ in range(3))
    tokens = sum(scored for _, scored in theirs)
    return {
        "engine_tokens_per_second": tokens / engine,
        "one_text_tokens_per_second": tokens / singly,
        "batched_tokens_per_second": tokens / batched,
        "one_text_speedup": engine / singly,
        "batched_speedup": engine / batched,
        "largest_loss_difference": gap,
    }


def engine_training_seconds(steps: int) -> float:
    arguments = f"--mode train --epochs 1 --steps-per-epoch {steps} --batch-size {BATCH} "
    arguments += f"--seq-len {WINDOW} --checkpoint model.bin --device cpu"
    return seconds(lambda: run_engine(arguments.split()))


def training_rate(gradient: str, batch: int, steps: int) -> float:
    shape = AxiomShape(vocab_size=256, d_model=64, layers=2, start_token=-1, gradient=gradient)
    network = AxiomNetwork(shape)
    optimizer = AdamW(network, lr=1e-4, decay_all=True)

    def train(count: int) -> None:
        for tokens in torch.randint(256, (count, batch, WINDOW + 1)):
            optimizer.zero_grad()
            hidden, _ = network(tokens[:, :-1])
            (head_loss(hidden, network.head, tokens[:, 1:]) / (batch * WINDOW)).backward()
            optimizer.step()

    train(3)
    return steps * batch * WINDOW / seconds(lambda: train(steps))


def measure_training(steps: int) -> dict:
    engine = (
        steps * BATCH * WINDOW / (engine_training_seconds(steps + 1) - engine_training_seconds(1))
    )
    figures = {"engine_tokens_per_second": engine}
    for gradient in ("token", "window"):
        for batch in (BATCH, LARGE_BATCH):
            ours = training_rate(gradient, batch, 5 * steps)
            figures[f"{gradient}_gradient_batch_{batch}"] = {
                "tokens_per_second": ours,
                "speedup": ours / engine,
            }
    return figures


def measure(texts: int = 2, steps: int = 20) -> dict:
    torch.manual_seed(0)
    return {"scoring": measure_scoring(texts), "training": measure_training(steps)}


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
