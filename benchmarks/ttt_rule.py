"""TTT-Linear and TTT-MLP at width 256, forward and backward: native against the eager dual form.

The eager form keeps all its activations, which is faster than the recomputing that training uses.
"""

import functools
import json
import statistics
import time
from collections.abc import Callable
from unittest import mock

import torch

from fastweight._allocator import keep_freed_memory
from fastweight._ops.ttt_rule import cpu, portable
from fastweight.nn import TTTMLP, TTTLinear

WIDTH = 256
ROUNDS = 15


def compare(steps: dict[str, Callable[[], object]]) -> dict:
    times = {name: [] for name in steps}
    for _ in range(ROUNDS):  # Taking turns shares the machine's moods among the forms.
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            times[name].append(1000 * (time.perf_counter() - start))
    medians = {name: round(statistics.median(each), 1) for name, each in times.items()}
    return medians | {"speed_up": round(medians["eager"] / medians["native"], 2)}


def time_rule(layer: torch.nn.Module, batch: int, length: int) -> dict:
    q, k, v, above = 0.3 * torch.randn(4, batch, length, layer.heads, layer.head_size)
    rate = torch.rand(batch, length, layer.heads) * layer.base_lr / layer.head_size
    learned = layer._rule_weights(torch.float32)
    inputs = [x.detach().clone().requires_grad_() for x in (q, k, v, rate, *learned)]
    rest = (torch.zeros(batch, length, dtype=torch.bool), None, None, None)

    def step(rule: Callable) -> Callable[[], object]:
        return lambda: torch.autograd.grad(rule(*inputs, *rest)[0], inputs, above)

    return compare({"eager": step(portable.dual_form), "native": step(cpu.ttt_rule)})


def time_layer(layer: torch.nn.Module, batch: int, length: int) -> dict:
    x, above = torch.randn(2, batch, length, WIDTH)
    inputs = [x.requires_grad_(), *layer.parameters()]

    def step(backend: str) -> None:
        layer.backend = backend
        torch.autograd.grad(layer(x)[0], inputs, above)

    return compare({"eager": lambda: step("portable"), "native": lambda: step("native")})


def measure(batch: int = 16, length: int = 128) -> dict:
    """Milliseconds. Eight heads are the default at this width, and four have the paper's size."""
    torch.manual_seed(0)
    keep_freed_memory()
    results = {}
    with mock.patch.object(
        portable, "dual_form", functools.partial(portable.dual_form, recomputes=False)
    ):
        for kind in (TTTLinear, TTTMLP):
            for heads in (8, 4):
                layer = kind(WIDTH, heads, use_gate=True, share_qk=True)
                results[f"{kind.__name__}, {heads} heads"] = {
                    "rule": time_rule(layer, batch, length),
                    "whole_layer": time_layer(layer, batch, length),
                }
    return results


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
