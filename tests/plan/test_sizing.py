import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastweight._config import Settings
from fastweight._plan import footprint as memory
from fastweight._plan import sizing
from fastweight._plan.hardware import Hardware
from fastweight._plan.recipe import Recipe
from support.commands import fastweight, fastweight_json, refusal

amounts = st.floats(2, 11).map(lambda exponent: 10**exponent)


@given(amounts, amounts, st.floats(1, 100), st.sampled_from(["cpu", "cuda"]))
def test_more_text_or_time_never_gives_a_much_smaller_model(text, work, factor, device):
    def weights(text, work):
        recipe = Recipe(Settings(time=1), device, work * 1e8)
        return recipe.weights(recipe.sizes(text)[0][0])

    assert weights(text, work * factor) >= weights(text, work)
    # More text also brings a larger vocabulary, whose cost may take the model down one rung.
    assert weights(text * factor, work) >= weights(text, work) / 3


@pytest.mark.parametrize("length", [("--steps", 500), ("--epochs", 3), ()])
def test_only_timed_runs_depend_on_the_machines_speed(corpus, tmp_path, monkeypatch, length):
    monkeypatch.delattr(Hardware, "work_within")
    outcome = fastweight("train", corpus, "--out", tmp_path, *length, "--stop-after", 1)
    assert outcome.status == 0
    assert re.search(r"Model: .* parameters \(a larger one would", outcome.stderr)


def test_a_budget_is_met_or_refused_with_the_least_that_would_do(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_resident", lambda: 300 * memory.MIB)
    command = ("train", corpus, "--out", tmp_path, "--steps", 1, "--d-model", 256, "--layers", 4)
    command += ("--batch-size", 32)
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
    assert memory.container_headroom(tmp_path, tmp_path / "cgroup") == 700


def test_all_file_cache_is_free_and_the_throttling_limit_counts(tmp_path):
    files = {"memory.max": 9000, "memory.high": 8000, "memory.current": 7500, "cgroup": "0::/"}
    files["memory.stat"] = "anon 400\nshmem 100\nactive_file 6000\ninactive_file 1000"
    for name, content in files.items():
        (tmp_path / name).write_text(f"{content}\n")
    assert memory.container_headroom(tmp_path, tmp_path / "cgroup") == 7500
