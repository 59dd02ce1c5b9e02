"""What each process holds and does under DDP and FSDP."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import support.mixers
from fastweight._distributed.sharded import _save_without_casts
from fastweight._distributed.shared_muon import _multiplications, deal
from support.commands import fastweight_json
from support.runs import assert_same_run, metrics
from support.torchrun import STRATEGIES, assert_close_run, on_ranks

FIXTURES = Path(__file__).parents[1] / "fixtures"
GENTLE = ("--window", 16, "--vocab-size", 280, "--precision", "fp32", "--lr", 1e-4, "--dropout", 0)
DEEP = (*GENTLE, "--d-model", 48, "--layers", 6, "--batch-size", 3, "--eval-every", 2)
WIDE = (*GENTLE, "--d-model", 160, "--layers", 3, "--batch-size", 6, "--micro-batch", 1)
SMALL = (*GENTLE, "--d-model", 32, "--layers", 2, "--batch-size", 5, "--eval-every", 3)
ALONE = {
    "wide": (*WIDE, "--steps", 2),
    "deep": (*DEEP, "--steps", 4, "--recall", "off"),
    "routed": (*SMALL, "--steps", 4, "--mixer", "routed", "--optimizer", "adamw"),
    "tied": (*SMALL, "--steps", 3, "--mixer", "tied"),
    "small": (*SMALL, "--steps", 7, "--checkpoint-every", 2),
}


@pytest.fixture(scope="module")
def runs(corpus, tmp_path_factory):
    """Runs on one process, and many on two, which are started only once."""
    folder, jobs = tmp_path_factory.mktemp("sharing"), []
    tuned = ("--init-from", folder / "deep", "--steps", 2, *GENTLE[:2], *GENTLE[4:])
    support.mixers.SHARED.clear()
    for name, flags in (ALONE | {"tuned": tuned}).items():
        fastweight_json("train", corpus, "--out", folder / name, *flags)

    def add(name, parallel, *flags, probe=None, status=0):
        out = ("--out", folder / f"{name}-{parallel}", "--parallel", parallel)
        jobs.append((probe, status, (*[corpus] * (name != "old"), *out, *flags)))

    for parallel in STRATEGIES:
        add("wide", parallel, *ALONE["wide"], probe="exchange_once_during_the_backward_pass")
        add("routed", parallel, *ALONE["routed"])
        add("tied", parallel, *ALONE["tied"], probe="new_shared_weights")
        add("small", parallel, *ALONE["small"])
        add("ahead", parallel, *ALONE["small"], "--stop-after", 4, probe="running_ahead")
        add("ahead", parallel, probe="running_ahead")
        greedy = (*ALONE["small"], "--micro-batch", 3)
        add("forward", parallel, *greedy, "--stop-after", 5, probe="out_of_memory_in_a_block")
        add("forward", parallel, *greedy)
        add("hopeless", parallel, *ALONE["small"], probe="never_enough_memory", status=1)
        shutil.copytree(FIXTURES / "run-v1" / "ttt", folder / f"old-{parallel}")
        add("old", parallel)
    add("unlike", "ddp", *ALONE["small"], probe="another_seed_on_each_rank")
    add("deep", "fsdp", *ALONE["deep"], "--stop-after", 3, probe="few_whole_blocks")
    add("deep", "fsdp", probe="few_whole_blocks")
    add("tuned", "fsdp", *tuned, probe="few_whole_blocks")
    add(
        "half",
        "fsdp",
        *("bf16" if x == "fp32" else x for x in ALONE["deep"]),
        probe="few_whole_blocks",
    )
    add("scalars", "fsdp", "--arch", "axiom", "--steps", 1, status=2)
    return folder, on_ranks(2, jobs, has_cold_ranks=True)


@pytest.mark.parametrize("name", ["wide", "routed", "tied", "small"])
@pytest.mark.parametrize("parallel", STRATEGIES)
def test_two_processes_follow_one(runs, name, parallel):
    assert_close_run(runs[0] / f"{name}-{parallel}", runs[0] / name)


@pytest.mark.parametrize("name", ["deep", "tuned"])
def test_a_model_that_is_never_whole_trains_and_is_stored_alike(runs, corpus, name):
    assert_close_run(runs[0] / f"{name}-fsdp", runs[0] / name)
    found, expected = (fastweight_json("eval", runs[0] / x, corpus) for x in (f"{name}-fsdp", name))
    assert found["loss"] == pytest.approx(expected["loss"], abs=1e-4)


def test_all_start_from_the_weights_of_the_first(runs):
    assert_same_run(runs[0] / "unlike-ddp", runs[0] / "small-ddp")


def test_half_precision_keeps_no_copy_of_the_weights(runs):
    half, full = (metrics(runs[0] / name) for name in ("half-fsdp", "deep"))
    for key in ("loss", "grad_norm"):
        assert [x[key] for x in half] == pytest.approx([x[key] for x in full], rel=0.02)
    weight = torch.nn.Parameter(torch.ones(3, 2))
    load = _save_without_casts(weight.bfloat16().T)
    weight.data = torch.arange(6.0).view(3, 2)
    assert load().equal(weight.bfloat16().T)


@pytest.mark.parametrize("parallel", STRATEGIES)
def test_running_ahead_with_saves_in_the_background_changes_no_byte(runs, parallel):
    assert_same_run(runs[0] / f"ahead-{parallel}", runs[0] / f"small-{parallel}")


def test_out_of_memory_in_a_forward_pass(runs):
    folder, stderr = runs
    assert stderr.count("Repeating the batch with a micro-batch of 1") == 2
    assert "Going on from the last checkpoint with a micro-batch of 1" in stderr
    assert stderr.count("error: Out of memory even with one window") >= 2
    for parallel in STRATEGIES:
        assert_close_run(folder / f"forward-{parallel}", folder / "small")
    plan = fastweight_json("info", folder / "forward-fsdp")["settings"]
    assert (plan["micro_batch"], plan["keeps_whole_gradient"]) == (1, False)


@pytest.mark.parametrize("parallel", STRATEGIES)
def test_a_checkpoint_of_the_first_release_goes_on(runs, parallel):
    expected = json.loads((FIXTURES / "run-v1" / "expected.json").read_text())["ttt"]["losses"]
    found = [line["loss"] for line in metrics(runs[0] / f"old-{parallel}")]
    assert found == pytest.approx(expected, abs=1e-3)


@given(st.lists(st.tuples(st.integers(1, 999), st.integers(1, 999)), min_size=1), st.integers(1, 9))
def test_no_rank_has_a_matrix_more_than_it_must(shapes, ranks):
    matrices = [torch.empty(shape, device="meta") for shape in shapes]
    hands = deal(matrices, ranks)
    assert sorted(id(each) for hand in hands for each in hand) == sorted(map(id, matrices))
    costs = [[_multiplications(each) for each in hand] for hand in hands]
    assert all(sum(hand) - min(hand) <= min(map(sum, costs)) for hand in costs if hand)
