"""The update rule, forward and backward, against transformers' chunked form."""

import json
import statistics
import time

import torch
import torch.nn.functional as F
from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

from fastweight.nn import gated_delta_rule


def measure(batch: int = 16, length: int = 128, heads: int = 4, size: int = 32) -> dict:
    torch.manual_seed(0)
    q, k, v, above = F.normalize(torch.randn(4, batch, length, heads, size), dim=-1)
    rate, log_forget = torch.rand(batch, length, heads), -0.1 * torch.rand(batch, length, heads)
    inputs = [x.clone().requires_grad_() for x in (q, k, v, rate, log_forget)]
    q, k, v, rate, log_forget = inputs
    forms = {
        "transformers": lambda: torch_chunk_gated_delta_rule(q, k, v, log_forget, rate),
        "portable": lambda: gated_delta_rule(*inputs, backend="portable"),
        "native": lambda: gated_delta_rule(*inputs, backend="native"),
    }
    times = {name: [] for name in forms}
    for _ in range(40):  # Taking turns shares the machine's moods among the forms.
        for name, form in forms.items():
            start = time.perf_counter()
            torch.autograd.grad(form()[0], inputs, above)
            times[name].append(1000 * (time.perf_counter() - start))
    medians = {name: statistics.median(each) for name, each in times.items()}
    return {"milliseconds": medians, "speed_up": medians["transformers"] / medians["native"]}


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
