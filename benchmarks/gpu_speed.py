"""How fast a GPU trains and generates, and where a training step's time goes."""

import collections
import itertools
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.profiler import ProfilerActivity, profile

import fastweight

# Dense bfloat16 TFLOP/s, by NVIDIA's data sheets.
RATED_TFLOPS = {"NVIDIA H100 80GB HBM3": 989, "NVIDIA H200": 989}
WARM_UP_STEPS, PROFILED_STEPS = 5, 2
MATMUL_NAMES = ("nvjet", "gemm", "cutlass", "splitK")


def describe_card() -> dict:
    import triton

    a, b = torch.randn(2, 8192, 8192, dtype=torch.bfloat16, device="cuda")
    milliseconds = triton.testing.do_bench(lambda: a @ b, return_mode="median")
    return {
        "card": torch.cuda.get_device_name(),
        "rated_tflops": RATED_TFLOPS.get(torch.cuda.get_device_name()),
        "matmul_tflops": 2e-9 * len(a) ** 3 / milliseconds,
        "torch": str(torch.__version__),
        "triton": triton.__version__,
    }


def milliseconds_by_kernel(profiler: profile) -> dict[str, float]:
    spent = collections.Counter()
    for event in profiler.key_averages():
        is_matmul = any(name in event.key for name in MATMUL_NAMES)
        name = "matrix products" if is_matmul else event.key[:140]
        spent[name] += event.device_time_total / 1e3 / PROFILED_STEPS
    return {"all": spent.total(), **dict(spent.most_common(24))}


def measure_training(corpus: Path, settings: dict, steps: int, kernels: str = "") -> dict:
    """The median of `steps` steps of a real run, from one line of its metrics to the next."""
    os.environ["FASTWEIGHT_KERNELS"] = kernels
    ends, profiler = [], profile(activities=[ProfilerActivity.CUDA])
    timed = WARM_UP_STEPS + steps

    def observe(record: dict) -> None:
        ends.append((time.perf_counter(), record))
        if record["step"] in (timed, timed + PROFILED_STEPS):
            torch.cuda.synchronize()
            profiler.start() if record["step"] == timed else profiler.stop()

    with tempfile.TemporaryDirectory() as run:
        start, length = time.perf_counter(), {"steps": timed + PROFILED_STEPS + 1}
        result = fastweight.train(
            corpus, out=run, callbacks=[observe], eval_every=10**6, **length, **settings
        )
        weights = load_file(Path(run, "best", "model.safetensors"))
    pairs = itertools.pairwise(moment for moment, _ in ends[WARM_UP_STEPS - 1 : timed])
    seconds = statistics.median(after - before for before, after in pairs)
    speed = ends[0][1]["tokens"] / seconds
    matrices = sum(w.numel() for name, w in weights.items() if w.ndim == 2 and "taps" not in name)
    return {
        "parameters": result.parameters,
        "seconds_to_first_step": ends[0][0] - start,
        "step_milliseconds": 1e3 * seconds,
        "tokens_per_second": speed,
        "tflops": 6e-12 * matrices * speed,
        "peak_gib": torch.cuda.max_memory_reserved() / 2**30,
        "first_and_last_loss": [ends[0][1]["loss"], ends[-1][1]["loss"]],
        "profile": milliseconds_by_kernel(profiler),
    }


def measure_use(run: Path, text: Path) -> dict:
    """Tokens per second on each device, in the second of two rounds."""
    results = {}
    for device, _ in itertools.product(("cuda", "cpu"), range(2)):
        model, start = fastweight.load(run, device=device), time.perf_counter()
        tokens = model.evaluate(text).tokens
        middle = time.perf_counter()
        sample = model.generate("The", max_tokens=500, seed=0)
        seconds = time.perf_counter() - middle
        results[device] = {
            "scoring": tokens / (middle - start),
            "generation": len(model._tokenizer.encode(sample)) / seconds,
        }
    return results
