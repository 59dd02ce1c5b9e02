"""Compiling a network's blocks for training, when the run is long enough to repay it."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator

import torch
from torch import Tensor

from fastweight._model.building import build_network
from fastweight._model.network import Network
from fastweight._ops.triton_support import TOLERANCE
from fastweight._plan.plan import Plan
from fastweight._progress import log
from fastweight._train.train_step import TrainStep, is_out_of_memory

# Compiling takes about a minute. This is some twenty minutes of training on an H100.
_FLOPS_THAT_REPAY = 2.5e17
# Blocks differ by their mixer, by being the first, and by the size of a step's last pass.
_MOST_GRAPHS = 64


def wants_compiling(plan: Plan, device: torch.device, processes: int) -> bool:
    """It goes by the length that was first planned, so that a resumed run chooses alike."""
    if plan.compile != "auto":
        return plan.compile == "on"
    flops = 6 * plan.parameters * plan.stages[0].end * plan.batch_size * plan.window / processes
    # A compiled block keeps its weights in half precision, which would undo the sharding.
    return device.type == "cuda" and plan.shards == 1 and flops >= _FLOPS_THAT_REPAY


@contextlib.contextmanager
def compiled_blocks(step: TrainStep) -> Iterator[None]:
    """If a compiled copy of the first few blocks fails or disagrees, it warns and compiles none."""
    from torch._dynamo import config

    network, group, windows = step.state.network, step.group, step.state.counters.micro_batch
    if not (blocks := network.block_modules()):
        yield
        return
    log.info("Compiling the blocks, which can take a minute or two. --compile off skips it.")
    with config.patch(recompile_limit=_MOST_GRAPHS):
        fault = group.on_all_ranks(lambda: _try_out(step, windows), is_slow=True)
        if group.all_max(fault is not None)[0]:
            fault = fault or "failed on another process"
            log.warning("The blocks run without compiling, since a compiled one %s.", fault)
        else:
            _compile(network)
        try:
            yield
        finally:
            for block in blocks:
                vars(block).pop("forward", None)


def uncompiled() -> contextlib.AbstractContextManager[object]:
    """For validation, whose many shapes would each be compiled."""
    if "torch._dynamo" not in sys.modules:
        return contextlib.nullcontext()
    return torch.compiler.set_stance("force_eager")


def _compile(network: Network) -> None:
    # Neither timing nor the shapes seen so far may pick a kernel, or a resume would not be exact.
    for block in network.block_modules():
        block.forward = torch.compile(block.forward, dynamic=False, options={"deterministic": True})


def _try_out(step: TrainStep, windows: int) -> str | None:
    """What is wrong with compiled blocks, if anything. The run then reuses their graphs."""
    while True:
        try:
            error = _compare(step, windows)
        except Exception as failure:  # The compiler and Triton raise types of their own.
            # A shortage of memory may pass, and must not make two starts of a run choose otherwise.
            if not (is_out_of_memory(failure) and (windows := windows // 2)):
                reason = str(failure).strip().partition("\n")[0]
                return f"failed ({type(failure).__name__}: {reason})"
        else:
            return None if error <= TOLERANCE else f"is off by {error:.1%}"


def _compare(step: TrainStep, windows: int) -> float:
    """The relative error of the gradient of a copy of the network's first layers."""
    shape, generator = step.plan.shape, torch.Generator().manual_seed(0)
    shape = dataclasses.replace(shape, layers=min(shape.layers, 4))
    copy = build_network(shape, dropout=step.plan.dropout)
    with torch.no_grad():
        for each in copy.parameters():  # Each branch ends in zeros, which would hide any fault.
            if each.ndim == 2 and not each.any():
                each.normal_(std=0.1 * each.shape[1] ** -0.5, generator=generator)
    tokens = torch.randint(shape.vocab_size, (windows, step.plan.window), generator=generator)
    tokens = tokens.to(step.device)

    def gradient() -> Tensor:
        copy.zero_grad()
        with step.precision.autocast(step.device):
            loss = copy(tokens, targets=tokens.roll(-1, 1))[0] / tokens.numel()
        loss.backward()
        return torch.cat([x.grad.flatten() for x in copy.parameters() if x.grad is not None])

    # Compiled code draws other random numbers, so with dropout it is only seen to run.
    copy.to(step.device).train(not step.plan.dropout)
    expected = gradient()
    _compile(copy)
    found = gradient()
    if not copy.training:
        copy.train()
        gradient()
    return float((found - expected).norm() / expected.norm())
