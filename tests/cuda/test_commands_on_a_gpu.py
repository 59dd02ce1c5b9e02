import json
import signal
import subprocess
import warnings

import pytest
import torch

import fastweight as api
from support.commands import COMMAND, fastweight, fastweight_json
from support.models import prose, save, stored, tokenizer
from support.networks import random_network
from support.runs import assert_same_run, metrics
from support.triton_forms import needs_gpu

pytestmark = needs_gpu

# One width for all tests, since Triton compiles its kernels anew for each.
SMALL = ("--d-model", 64, "--layers", 2, "--window", 48, "--batch-size", 6, "--vocab-size", 280)
HYBRID = (*SMALL, "--mixer", "delta,attention")
# Ten steps at a low rate do not amplify float32's rounding by more than ten times.
GENTLE, GENTLE_ROUNDING = ("--steps", 10, "--optimizer", "adamw", "--lr", 1e-3), 2e-4


def train(corpus, run, *flags):
    outcome = fastweight("train", corpus, "--out", run, *flags, "--json")
    assert outcome.status == 0, outcome.stderr
    assert "slower" not in outcome.stderr
    assert "without compiling" not in outcome.stderr
    return run


def losses(run):
    return [line[name] for line in metrics(run) for name in ("loss", "val_loss") if name in line]


@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [
        (("--precision", "fp32"), GENTLE_ROUNDING),
        (("--precision", "fp32", "--micro-batch", 4), GENTLE_ROUNDING),
        (("--precision", "bf16"), 0.02),  # Logits near 4 are rounded by 2**-6.
        (("--precision", "fp16", "--loss-scale", 256), 0.003),
    ],
)
def test_training_follows_the_cpu(corpus, tmp_path, flags, tolerance):
    cpu = train(
        corpus, tmp_path / "cpu", *HYBRID, *GENTLE, "--device", "cpu", "--precision", "fp32"
    )
    gpu = train(corpus, tmp_path / "gpu", *HYBRID, *GENTLE, *flags)
    assert '"device": "cuda:0"' in (gpu / "events.jsonl").read_text()
    assert losses(gpu) == pytest.approx(losses(cpu), abs=tolerance)


@pytest.mark.parametrize(
    "flags", [(), ("--micro-batch", 4), ("--precision", "fp16"), ("--compile", "on")]
)
def test_a_killed_run_ends_with_the_same_bytes(corpus, tmp_path, flags):
    flags = (*HYBRID, *flags, "--steps", 300, "--dropout", 0.1, "--checkpoint-every", 7)
    whole, run = train(corpus, tmp_path / "whole", *flags), tmp_path / "killed"
    log = run / "metrics.jsonl"
    with subprocess.Popen(
        [*COMMAND, *map(str, ("train", corpus, "--out", run, *flags))]
    ) as process:
        while process.poll() is None and not (log.exists() and log.read_text().count("\n") > 30):
            pass
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert_same_run(train(corpus, run, *flags), whole)


def test_a_run_moves_between_the_gpu_and_the_cpu(corpus, tmp_path):
    flags = (*HYBRID, *GENTLE, "--precision", "fp32")
    whole, run = train(corpus, tmp_path / "whole", *flags), tmp_path / "moved"
    for device, step in (("cuda", 3), ("cpu", 6), ("cuda", 10)):
        train(corpus, run, *flags, "--device", device, "--stop-after", step)
    steps = [[line["loss"] for line in metrics(each)] for each in (run, whole)]
    assert steps[0] == pytest.approx(steps[1], abs=GENTLE_ROUNDING)


@pytest.mark.parametrize("micro_batch", [6, 2])
def test_an_ordinary_step_never_waits_for_the_device(corpus, tmp_path, micro_batch):
    waits = []
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")

        def count(record):
            torch.cuda.set_sync_debug_mode("warn" if record["step"] < 5 else "default")
            waits.append(sum("synchronizing CUDA" in str(each.message) for each in seen))
            seen.clear()

        shape = {"d_model": 64, "layers": 2, "mixer": "delta,attention", "window": 48}
        batch = {"batch_size": 6, "micro_batch": micro_batch, "checkpoint_every": 8}
        api.train(corpus, out=tmp_path / "run", steps=8, callbacks=[count], **shape, **batch)
    assert waits[1:5] == [0] * 4


def test_running_out_of_memory_halves_the_micro_batch(corpus, tmp_path):
    flags = ("--d-model", 64, "--layers", 2, "--window", 512, "--batch-size", 512, "--steps", 3)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + (600 << 20)  # The whole batch needs twice that.
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        outcome = fastweight("train", corpus, "--out", tmp_path / "run", *flags)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert outcome.status == 0, outcome.stderr
    assert "Out of memory. Repeating the batch" in outcome.stderr


def test_axiom_takes_the_gpu_and_follows_the_cpu(corpus, tmp_path):
    flags = ("--arch", "axiom", *SMALL, *GENTLE, "--precision", "fp32")
    gpu = train(corpus, tmp_path / "gpu", *flags)
    assert '"device": "cuda:0"' in (gpu / "events.jsonl").read_text()
    cpu = train(corpus, tmp_path / "cpu", *flags, "--device", "cpu")
    assert losses(gpu) == pytest.approx(losses(cpu), abs=GENTLE_ROUNDING)


@pytest.fixture(params=[("delta", "off"), ("delta,attention", "document")], ids=str)
def folder(request, tmp_path):
    vocabulary = tokenizer().vocab_size, 64, 2, tokenizer().start_token
    mixer, recall = request.param
    network = random_network(*vocabulary, mixer=mixer, recall=recall, attention_window=24)
    return save(api.Model(stored(network)), tmp_path / "model")


@pytest.mark.parametrize("adapt", [False, 1e-3])
def test_a_model_scores_and_generates_as_on_the_cpu(folder, adapt):
    cpu, gpu = api.load(folder, device="cpu"), api.load(folder, device="cuda", precision="fp32")
    assert "cuda" in repr(gpu)
    found, expected = (list(model.score(text=prose(20), adapt=adapt)) for model in (gpu, cpu))
    assert [x.bits for x in found] == pytest.approx([x.bits for x in expected], abs=0.01)
    prompts, settings = ["the lamp", prose(12)], {"max_tokens": 40, "seed": 1, "adapt": adapt}
    assert gpu.generate(prompts, **settings) == cpu.generate(prompts, **settings)


def test_a_model_reads_in_bfloat16_by_default(folder):
    half, full = (
        api.load(folder, device="cuda", precision=x).evaluate(text=prose(20))
        for x in ("auto", "fp32")
    )
    assert 0 < abs(half.loss / full.loss - 1) < 0.01


def test_streams_that_take_turns_do_not_mix(folder):
    model, prompts = api.load(folder, device="cuda"), ("the lamp", "a ferry")
    streams = [model.stream(prompt, max_tokens=30, seed=1) for prompt in prompts]
    texts = ["", ""]
    for _ in range(32):
        texts = [text + next(stream, "") for text, stream in zip(texts, streams, strict=True)]
    assert texts == [model.generate(prompt, max_tokens=30, seed=1) for prompt in prompts]


@pytest.mark.parametrize("adapt", [False, 1e-3])
@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_memory_moves_between_devices(folder, tmp_path, devices, adapt):
    first, second = (api.load(folder, device=device, precision="fp32") for device in devices)
    memory = first.read(text=prose(20), adapt=adapt)
    memory.save(tmp_path / "memory")
    moved = second.load_memory(tmp_path / "memory")
    expected = first.generate("the", memory=memory, max_tokens=20, seed=1)
    assert second.generate("the", memory=moved, max_tokens=20, seed=1) == expected


def test_eval_on_the_command_line_agrees_with_validation(corpus, tmp_path):
    run = train(corpus, tmp_path / "run", *HYBRID, "--steps", 30, "--val", corpus / "00.txt")
    best = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["val_loss"]
    # Both run in bfloat16, in passes of other shapes.
    assert fastweight_json("eval", run, corpus / "00.txt")["loss"] == pytest.approx(best, abs=0.02)
