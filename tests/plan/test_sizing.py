import dataclasses
import json
import re
import types
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastweight._config import Settings
from fastweight._model.architectures import find_architecture
from fastweight._model.recipe import Recipe
from fastweight._optim.precision import Precision
from fastweight._plan import footprint as memory
from fastweight._plan import hardware, sizing
from fastweight._plan.control_groups import container_headroom
from fastweight._plan.hardware import Hardware
from fastweight._plan.run_file import RunFile
from fastweight._storage.run_folder import RunFolder
from support.commands import fastweight, fastweight_json, refusal
from support.runs import TINY

amounts = st.floats(2, 11).map(lambda exponent: 10**exponent)


@given(amounts, amounts, st.floats(1, 100), st.sampled_from(["cpu", "cuda"]))
def test_more_text_or_time_never_gives_a_much_smaller_model(text, work, factor, device):
    def weights(text, work):
        recipe = Recipe(find_architecture(None), Settings(time=1), {}, device, work=work * 1e8)
        return recipe.weights(recipe.sizes(text)[0][0])

    assert weights(text, work * factor) >= weights(text, work)
    # More text also brings a larger vocabulary, whose cost may take the model down one rung.
    assert weights(text * factor, work) >= weights(text, work) / 3


def test_the_embedding_forgets_in_about_an_epoch_unless_it_is_fine_tuned(corpus, tmp_path):
    def decay(name, *flags):
        fastweight_json("train", corpus, "--out", tmp_path / name, "--stop-after", 1, *flags)
        return RunFile.read(RunFolder(tmp_path / name)).plan.adamw_weight_decay

    small = ("--d-model", 32, "--layers", 1, "--window", 16, "--batch-size", 2)
    found = decay("new", *small, "--epochs", 2)
    plan = RunFile.read(RunFolder(tmp_path / "new")).plan
    assert 1 / (plan.adamw_lr * found) == pytest.approx(1.4 * plan.steps / 2, rel=0.05)
    assert decay("slow", *small, "--epochs", 2, "--lr", 1e-3) == found
    assert decay("given", *small, "--weight-decay", 0.02) == 0.02
    fastweight_json("train", "--out", tmp_path / "new")
    assert decay("tuned", "--init-from", tmp_path / "new") <= 0.1


def default_recipe(monkeypatch, cards):
    h100 = types.SimpleNamespace(major=9, minor=0, multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: h100)
    work = Hardware(torch.device("cuda"), Precision.BF16, cards).default_work()
    return Recipe(find_architecture(None), Settings(), {}, "cuda", cards, work)


def test_the_default_grows_with_the_text_and_the_cards(monkeypatch):
    def size(cards, text):
        recipe = default_recipe(monkeypatch, cards)
        chosen = recipe.sizes(text)[0][0]
        assert recipe.tokens(chosen, 32768, text) / recipe.weights(chosen) >= 15
        return chosen

    assert size(1, 1e7) < size(1, 1e8) < size(1, 1e10) < size(8, 1e10) < size(512, 1e12)
    assert size(1, 1e10) == (768, 12)


def test_a_large_run_has_the_published_batch_and_rates(monkeypatch):
    recipe = default_recipe(monkeypatch, 1)
    # The Step Law's own example is a billion weights and 100 billion tokens.
    assert recipe.batch_size(1e11, 1024, 1e11) == 1024
    assert recipe.rates((2048, 18), "adamw", 10**5, 10**6)[0] == pytest.approx(1.65e-3, rel=0.02)
    assert recipe.rates((768, 12), "muon", 5000, 2**19) == pytest.approx((0.02, 0.004))


def test_sharding_lowers_the_estimate_and_a_tight_budget_exchanges_each_pass(corpus, tmp_path):
    fastweight_json("train", corpus, "--out", tmp_path, "--steps", 1, "--recall", "off")
    plan = RunFile.read(RunFolder(tmp_path)).plan
    shape = dataclasses.replace(plan.shape, d_model=2048, layers=24)
    plan = dataclasses.replace(plan, shape=shape, parameters=13 * 10**8, batch_size=512)

    def fitted(parallel, processes, budget=1e12):
        hardware = Hardware(torch.device("cpu"), Precision.FP32, processes)
        wanted = dataclasses.replace(plan, parallel=parallel, memory_budget=budget)
        return sizing.fit_to_memory(wanted, hardware, 1)

    needs = [fitted("fsdp", processes)[1] for processes in (1, 2, 8, 64)]
    assert needs == sorted(needs, reverse=True)
    assert fitted("ddp", 8, needs[2])[0] is None
    assert fitted("fsdp", 8)[0].keeps_whole_gradient
    tight, needed = fitted("fsdp", 8, needs[2])
    assert (tight.keeps_whole_gradient, tight.shards) == (False, 8)
    assert needed < needs[0] / 3


@pytest.mark.parametrize("length", [("--steps", 500), ("--epochs", 3), ()])
def test_only_timed_runs_depend_on_the_machines_speed(corpus, tmp_path, monkeypatch, length):
    monkeypatch.setattr(Hardware, "work_within", None)
    outcome = fastweight("train", corpus, "--out", tmp_path, *length, "--stop-after", 1)
    assert outcome.status == 0
    assert re.search(r"Model: .* parameters \(a larger one would", outcome.stderr)


def test_a_budget_is_met_or_refused_with_the_least_that_would_do(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_resident", lambda: 300 * memory.MIB)
    command = ("train", corpus, "--out", tmp_path, "--steps", 1, "--d-model", 256, "--layers", 4)
    command += ("--batch-size", 32, "--window", 512)  # Too long for the fused pass.
    least = re.search(
        r"would do is --memory-budget (\w+)", refusal(*command, "--memory-budget", "1MB")
    )
    fastweight_json(*command, "--memory-budget", least[1])
    plan = fastweight_json("info", tmp_path)["settings"]
    assert plan["micro_batch"] < 8
    assert plan["batch_size"] == 32
    assert "Nothing fits" in refusal("train", "--out", tmp_path, "--memory-budget", "1MB")
    assert "Nothing fits" in refusal("train", "--out", tmp_path, "--micro-batch", 32)


def test_another_precision_lowers_the_micro_batch_to_stay_in_budget(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(sizing, "estimate_footprint", footprint_by_precision)
    options = ("--steps", 1, "--batch-size", 8, "--memory-budget", 18, "--precision", "bf16")
    fastweight_json("train", corpus, "--out", tmp_path, "--d-model", 32, *options)
    assert fastweight_json("info", tmp_path)["settings"]["micro_batch"] == 8
    fastweight_json("train", "--out", tmp_path, "--precision", "fp32")
    assert fastweight_json("info", tmp_path)["settings"]["micro_batch"] == 4


def footprint_by_precision(plan, hardware):
    return memory.Footprint(0, hardware.precision.bytes_per_element)


@pytest.mark.parametrize("arch", ["ttt", "axiom"])
def test_a_model_too_wide_to_build_is_refused(corpus, tmp_path, arch):
    options = ("--arch", arch, "--d-model", 10**6)
    assert "lower --d-model" in refusal("train", corpus, "--out", tmp_path, *options)


@pytest.mark.parametrize(
    ("membership", "top", "names", "unlimited"),
    [
        ("0::/job/step", "", "memory.max memory.current inactive_file", "max"),
        (
            "3:cpu:/\n4:memory:/job/step",
            "memory",
            "memory.limit_in_bytes memory.usage_in_bytes total_inactive_file",
            2**63 - 4096,
        ),
    ],
)
def test_the_tightest_container_limit_counts(tmp_path, membership, top, names, unlimited):
    limit, usage, reclaimable = names.split()
    for group, value in (("job", 1000), ("job/step", unlimited)):
        folder = tmp_path / top / group
        folder.mkdir(parents=True)
        (folder / limit).write_text(f"{value}\n")
        (folder / usage).write_text("400\n")
        (folder / "memory.stat").write_text(f"anon 300\n{reclaimable} 100\n")
    (tmp_path / "cgroup").write_text(membership)
    assert container_headroom(tmp_path, tmp_path / "cgroup") == 700


def test_all_file_cache_is_free_and_the_throttling_limit_counts(tmp_path):
    files = {"memory.max": 9000, "memory.high": 8000, "memory.current": 7500, "cgroup": "0::/"}
    files["memory.stat"] = "anon 400\nshmem 100\nactive_file 6000\ninactive_file 1000"
    for name, content in files.items():
        (tmp_path / name).write_text(f"{content}\n")
    assert container_headroom(tmp_path, tmp_path / "cgroup") == 7500


@pytest.mark.parametrize(
    ("processor", "library", "flags", "expected"),
    [
        ("AMD EPYC", "avx512", (), "bf16"),
        ("AMD EPYC", "avx2", (), "fp32"),
        ("Intel Xeon", "avx512", (), "fp32"),
        ("Intel Xeon", "avx512", ("--mixer", "attention"), "bf16"),
        ("Intel Xeon", "avx512", ("--last-token-only",), "bf16"),
        ("Intel Xeon", "avx512", ("--precision", "bf16"), "bf16"),
    ],
)
def test_bfloat16_is_chosen_by_what_will_compute(
    corpus, tmp_path, monkeypatch, processor, library, flags, expected
):
    abilities = {**torch.cpu.get_capabilities(), "avx512_bf16": True, "cpu_name": processor}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: abilities)
    monkeypatch.setattr(hardware, "kernels", mock.Mock(is_loaded=lambda x=library: x == library))
    for step in (1, 2):
        fastweight_json("train", corpus, "--out", tmp_path, *TINY, *flags, "--stop-after", step)
    events = map(json.loads, (tmp_path / "events.jsonl").read_text().splitlines())
    assert [each["precision"] for each in events if "precision" in each] == [expected] * 2
