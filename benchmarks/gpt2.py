"""transformers' GPT-2 with nanoGPT's recipe for a CPU, as a whole process: `TRAIN VAL SEED`."""

import json
import math
import sys
import time
from pathlib import Path

STEPS, BATCH, CONTEXT, WARMUP = 2000, 12, 64, 100


def rate(step: int) -> float:
    if step < WARMUP:
        return 1e-3 * (step + 1) / WARMUP
    return 1e-4 + 9e-4 * (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))) / 2


def train(train_text: bytes, val_text: bytes, seed: int) -> dict:
    started = time.perf_counter()
    import torch
    import torch.nn.functional as F
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(seed)
    alphabet = {byte: index for index, byte in enumerate(sorted({*train_text, *val_text}))}
    text, val = (torch.tensor([alphabet[byte] for byte in each]) for each in (train_text, val_text))
    shape = {"n_positions": CONTEXT, "n_embd": 128, "n_layer": 4, "n_head": 4}
    plain = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "activation_function": "gelu"}
    ends = {"bos_token_id": None, "eos_token_id": None, "use_cache": False}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=len(alphabet), **shape, **plain, **ends))
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decays], "weight_decay": decay}
        for decays, decay in ((True, 0.1), (False, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))

    def loss_of(windows: torch.Tensor) -> torch.Tensor:
        logits = model(windows[:, :-1]).logits
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())

    @torch.no_grad()
    def evaluate(every: int) -> float:
        parts = val.unfold(0, CONTEXT + 1, CONTEXT)[::every].split(64)
        return sum(loss_of(part).item() * len(part) for part in parts) / sum(map(len, parts))

    curve = []
    for step in range(STEPS):
        for group in optimizer.param_groups:
            group["lr"] = rate(step)
        starts = torch.randint(len(text) - CONTEXT, (BATCH, 1))
        loss_of(text[starts + torch.arange(CONTEXT + 1)]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if (step + 1) % 250 == 0:  # Like nanoGPT, on about 240 windows; at the end, on all.
            loss = evaluate(1 if step + 1 == STEPS else 7)
            curve.append((time.perf_counter() - started, loss))
    return {"nats_per_byte": curve[-1][1], "curve": curve}


if __name__ == "__main__":
    print(json.dumps(train(*(Path(name).read_bytes() for name in sys.argv[1:3]), int(sys.argv[3]))))
