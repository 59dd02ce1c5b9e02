"""Multi-query associative recall: read 32 pairs, then give each key's value in another order."""

import json

import torch

from fastweight._model.network import Role
from fastweight._model.shape import TTTShape
from fastweight._model.ttt import TTTNetwork
from fastweight.optim import Muon, choose_precision, scale_rates, warmup_hold_decay

PAIRS, KEYS, VALUES = 32, 256, 256
VOCABULARY = 1 + KEYS + VALUES


def problems(count: int, size: int = PAIRS) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows of `key value` × `size` and then the keys alone; and the answers to those."""
    keys = 1 + torch.rand(count, KEYS).argsort()[:, :size]
    values = 1 + KEYS + torch.randint(VALUES, (count, size))
    order = torch.rand(count, size).argsort()
    pairs = torch.stack([keys, values], dim=2).flatten(1)
    return torch.cat([pairs, keys.gather(1, order)], dim=1), values.gather(1, order)


def accuracy_after_training(
    steps: int,
    seed: int,
    mixer: str = "delta",
    d_model: int = 128,
    lr: float = 0.01,
    batch_pairs: int = 1024,
) -> float:
    torch.manual_seed(seed)
    sizes = {"vocab_size": VOCABULARY, "d_model": d_model, "layers": 2, "start_token": 0}
    network = TTTNetwork(TTTShape(mixer=mixer, attention_window=3 * PAIRS, **sizes))
    matrices = network.parameters_in(Role.MATRIX)
    optimizer = Muon(network, matrices, lr, adamw_lr=lr)
    schedule = warmup_hold_decay(1.0, steps, 20, steps / 2)
    for step in range(steps):
        # With all the pairs from the start there is a long plateau, so their number grows.
        size = min(PAIRS, 2 ** (1 + 6 * step // steps))
        tokens, answers = problems(batch_pairs // size, size)
        with choose_precision("auto", "cpu").autocast("cpu"):
            loss = network.summed_loss(network(tokens)[0][:, -size:], answers)
        (loss / answers.numel()).backward()
        scale_rates(optimizer, schedule(step))
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        tokens, answers = problems(500)
        guesses = network.logits(network(tokens)[0][:, -PAIRS:]).argmax(-1)
    return (guesses == answers).float().mean().item()


def measure(seeds: int = 3, steps: int = 900) -> dict:
    return {"steps": steps, "accuracy": [accuracy_after_training(steps, n) for n in range(seeds)]}


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
