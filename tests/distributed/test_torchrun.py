"""Real processes under torchrun, on the loopback interface."""

import json
import shutil

import pytest

from support.bases import make_base
from support.commands import fastweight_json
from support.runs import assert_same_run, checkpoints, metrics
from support.torchrun import (
    STRATEGIES,
    assert_close_run,
    finish,
    free_port,
    on_ranks,
    start_torchrun,
)

SHAPE = ("--d-model", 32, "--layers", 1, "--window", 16, "--vocab-size", 280, "--precision", "fp32")
# Processes sum in another order than one does. At the default rate, 30 steps can amplify that
# rounding a millionfold. At this one they do not, so whole runs can be compared.
SHAPE += ("--lr", 1e-4)
# Seven windows divide by neither two nor three, and 30 steps cross an epoch.
PLAIN = (*SHAPE, "--batch-size", 7, "--steps", 30, "--dropout", 0, "--eval-every", 10)


@pytest.fixture(scope="module")
def alone(corpus, tmp_path_factory):
    run = tmp_path_factory.mktemp("alone")
    fastweight_json("train", corpus, "--out", run, *PLAIN)
    return run


def test_two_then_three_then_one(corpus, alone, tmp_path):
    for size, step in ((2, 8), (3, 19)):
        command = ("train", corpus, "--out", tmp_path, *PLAIN, "--stop-after", step, "--json")
        process = start_torchrun("--nproc-per-node", size, "-m", "fastweight", *command)
        stdout, stderr = finish(process)
        assert "Warning:" not in stderr
        assert json.loads(stdout)["step"] == step
    fastweight_json("train", "--out", tmp_path)
    assert_close_run(tmp_path, alone)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_one_then_fsdp_then_ddp_then_fsdp_then_one(corpus, tmp_path, optimizer):
    start = (corpus, *PLAIN, "--optimizer", optimizer, "--out")
    fastweight_json("train", *start, tmp_path / "alone")
    run = tmp_path / "mixed"
    fastweight_json("train", *start, run, "--stop-after", 2)
    legs = (("fsdp", 11), ("ddp", 17), ("fsdp", 25))
    on_ranks(2, [(None, 0, ("--out", run, "--parallel", p, "--stop-after", n)) for p, n in legs])
    assert len(list(checkpoints(run)[-1].glob("optimizer*.safetensors"))) == 2
    fastweight_json("train", "--out", run)
    assert_close_run(run, tmp_path / "alone")


def test_a_run_on_a_base_goes_on_under_either_strategy(corpus, tmp_path):
    start = (corpus, "--base", make_base(tmp_path / "base"), "--window", 16, "--batch-size", 3)
    start += ("--steps", 6, "--lr", 1e-4, "--precision", "fp32", "--out")
    fastweight_json("train", *start, tmp_path / "alone")
    run, legs = tmp_path / "mixed", (("fsdp", 2), ("ddp", 4))
    on_ranks(2, [(None, 0, (*start, run, "--parallel", p, "--stop-after", n)) for p, n in legs])
    fastweight_json("train", "--out", run)
    assert_close_run(run, tmp_path / "alone")


@pytest.fixture(scope="module")
def rank_runs(corpus, tmp_path_factory):
    """Many runs on three processes, which are started only once."""
    folder, jobs = tmp_path_factory.mktemp("ranks"), []
    for parallel in STRATEGIES:

        def add(name, *flags, fault=None, status=0, parallel=parallel):
            out = ("--out", folder / f"{name}-{parallel}", "--parallel", parallel)
            jobs.append((fault, status, (corpus, *out, *flags)))

        dropping = (*SHAPE, "--batch-size", 7, "--steps", 9, "--dropout", 0.2)
        add("straight", *dropping)
        add("paused", *dropping, fault="terminated", status=143)
        add("paused", "--stop-after", 7)
        add("paused")
        add("paused", "--d-model", 64, status=2)
        hybrid = (*dropping[:3], 4, *dropping[4:], "--mixer", "attention,mixed,ttt-linear,ttt-mlp")
        add("hybrid-straight", *hybrid)
        add("hybrid-paused", *hybrid, "--stop-after", 5)
        add("hybrid-paused")
        add("cached", *SHAPE, "--steps", 4, "--eval-every", 2, "--mixer", "cached")
        add("idle", *SHAPE, "--batch-size", 2, "--steps", 5, "--dropout", 0)
        add("infinite", *PLAIN, "--stop-after", 5, fault="infinite_gradient")
        add("short", *PLAIN, fault="out_of_memory")
        halved = (*("fp16" if x == "fp32" else x for x in dropping), "--loss-scale", 2**24)
        add("fp16-straight", *halved)
        add("fp16-paused", *halved, "--stop-after", 3)
        add("fp16-paused")
        add("rotten", *dropping, fault="rotten_shard_once")
        add("timed", *SHAPE, "--time", "0.1s", fault="own_clock")
        impatient = ("--patience", 1, "--min-improvement", 9, "--schedule", "constant")
        add("impatient", *PLAIN, *impatient)
    jobs.append((None, 0, (corpus, "--out", folder / "axiom", *PLAIN, "--arch", "axiom")))
    return folder, on_ranks(3, jobs, has_cold_ranks=True)


def test_arch_axiom_on_three_processes(rank_runs, corpus, tmp_path):
    fastweight_json("train", corpus, "--out", tmp_path, *PLAIN, "--arch", "axiom")
    assert_close_run(rank_runs[0] / "axiom", tmp_path)


@pytest.mark.parametrize("parallel", STRATEGIES)
class TestThreeProcesses:
    def test_a_signal_to_one_stops_all_and_resuming_is_exact(self, rank_runs, parallel):
        folder, stderr = rank_runs
        assert stderr.count("Paused at step 3 (SIGTERM)") == len(STRATEGIES)
        assert_same_run(folder / f"paused-{parallel}", folder / f"straight-{parallel}")

    def test_a_hybrid_with_buffers_and_frozen_weights_resumes_exactly(self, rank_runs, parallel):
        runs = (rank_runs[0] / f"hybrid-{name}-{parallel}" for name in ("paused", "straight"))
        assert_same_run(*runs)

    def test_the_loss_scale_of_float16_resumes_exactly(self, rank_runs, parallel):
        paused, straight = (rank_runs[0] / f"fp16-{x}-{parallel}" for x in ("paused", "straight"))
        assert_same_run(paused, straight)
        lines = metrics(paused)
        assert lines[3]["loss_scale"] < 2**24
        assert 0 < lines[-1]["overflowed"] < len(lines)

    def test_a_shard_that_rots_under_one_is_rebuilt_for_all(self, rank_runs, parallel):
        folder, stderr = rank_runs
        assert stderr.count("has to be rebuilt") == len(STRATEGIES)
        assert_same_run(folder / f"rotten-{parallel}", folder / f"straight-{parallel}")

    def test_each_process_keeps_a_cache_of_its_own_size(self, rank_runs, parallel):
        assert fastweight_json("info", rank_runs[0] / f"cached-{parallel}")["step"] == 4

    def test_more_processes_than_windows(self, rank_runs, parallel, corpus, tmp_path):
        flags = (*SHAPE, "--batch-size", 2, "--steps", 5, "--dropout", 0)
        fastweight_json("train", corpus, "--out", tmp_path, *flags)
        assert_close_run(rank_runs[0] / f"idle-{parallel}", tmp_path)

    def test_an_infinite_gradient_on_one_is_skipped_by_all(self, rank_runs, parallel):
        lines = metrics(rank_runs[0] / f"infinite-{parallel}")
        assert [line["skipped"] for line in lines] == [False, False, True, False, False]
        assert lines[-1]["val_loss"] is not None

    def test_out_of_memory_on_one(self, rank_runs, parallel, alone):
        folder, stderr = rank_runs
        assert stderr.count("Out of memory") == len(STRATEGIES)
        assert_close_run(folder / f"short-{parallel}", alone)

    def test_the_clock_and_patience_stop_all_together(self, rank_runs, parallel):
        for name, reason in (("timed", "time"), ("impatient", "patience")):
            facts = fastweight_json("info", rank_runs[0] / f"{name}-{parallel}")
            assert facts["stop_reason"] == reason


def test_a_killed_worker_costs_only_the_steps_since_the_checkpoint(corpus, alone, tmp_path):
    flags = (corpus, "--out", tmp_path, *PLAIN, "--checkpoint-every", 4)
    stderr = on_ranks(2, [("killed_once", 0, flags)], "--max-restarts", 1)
    assert "Resuming from step 4" in stderr
    assert_close_run(tmp_path, alone)


def test_one_program_trains_several_runs(corpus, tmp_path):
    script = tmp_path / "sweep.py"
    script.write_text(
        "import sys, fastweight\n"
        "for seed in range(6):\n"
        "    fastweight.train(sys.argv[1], f'{sys.argv[2]}/{seed}', steps=1, seed=seed)\n"
    )
    finish(start_torchrun("--nproc-per-node", 2, script, corpus, tmp_path))
    assert fastweight_json("info", tmp_path / "5")["step"] == 1


def test_two_agents_as_two_machines(corpus, alone, tmp_path):
    port, run = free_port(), tmp_path / "run"
    # Only the first machine reads the corpus.
    agents = [
        start_torchrun(
            *("--nnodes", 2, "--node-rank", rank, "--nproc-per-node", 1, "-m", "fastweight"),
            *("train", text, "--out", run, *PLAIN),
            port=port,
        )
        for rank, text in enumerate((shutil.copytree(corpus, tmp_path / "text"), tmp_path / "none"))
    ]
    assert "2 × cpu" in "".join(finish(agent)[1] for agent in agents)
    assert_close_run(run, alone)
