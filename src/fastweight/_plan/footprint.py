"""How much memory there is, and how much a run will need at its peak."""

import dataclasses

import psutil
import torch

from fastweight._model.costs import Execution
from fastweight._ops import kernels
from fastweight._ops.head import logit_rows
from fastweight._ops.triton_support import has_triton
from fastweight._optim.muon import BUCKET_ELEMENTS
from fastweight._optim.precision import Precision
from fastweight._plan.control_groups import free_memory
from fastweight._plan.hardware import Hardware
from fastweight._plan.plan import Plan

MIB = 1 << 20
HEADROOM = 1.1
"""An estimate may be a few percent low, and a budget must hold all the same."""
_SHARE_OF_FREE_GPU = 0.7
# Code and buffers that torch's libraries load at the first step, and a GPU's context.
_FIRST_STEP_BYTES = {"cpu": 40 * MIB, "cuda": 768 * MIB, "mps": 256 * MIB}
# Under FSDP: this block and the next, the gradient, and the buffers in which each travels.
_COPIES_OF_A_BLOCK, _COPIES_OF_THE_EMBEDDING = 8, 3
_FSDP_IMPORT_BYTES = 90 * MIB
_PORTABLE_GATE_BYTES = 36  # For each logit: nine float32 copies at its peak.


def format_bytes(count: float) -> str:
    return f"{count / MIB:.0f}MiB" if count < 10_000 * MIB else f"{count / (1024 * MIB):.1f}GiB"


def _resident() -> int:
    return psutil.Process().memory_info().rss


def ceiling(device: torch.device) -> float:
    """The most that this process may hold, when the user has set no budget."""
    if device.type == "cuda":
        return _SHARE_OF_FREE_GPU * torch.cuda.mem_get_info(device)[0]
    free = free_memory()
    if device.type == "mps":
        free = min(free, _SHARE_OF_FREE_GPU * torch.mps.recommended_max_memory())
    return _resident() + free


@dataclasses.dataclass(frozen=True)
class Footprint:
    """Peak bytes, as a fixed part and a part for each window held at once."""

    fixed: float
    per_window: float
    whole_gradient: float = 0.0
    """What FSDP needs besides, to add up several passes before it exchanges their gradient."""

    def at(self, micro_batch: int) -> float:
        return self.fixed + micro_batch * self.per_window

    def with_whole_gradient(self) -> "Footprint":
        return Footprint(self.fixed + self.whole_gradient, self.per_window)

    def windows_within(self, limit: float) -> int:
        return int((limit / HEADROOM - self.fixed) // self.per_window)


def estimate_footprint(plan: Plan, hardware: Hardware) -> Footprint:
    architecture, shape, parameters = plan.architecture, plan.shape, plan.parameters
    device, element = hardware.device, hardware.precision.bytes_per_element
    shards = hardware.shards(plan.parallel)
    has_kernels = device.type == "cpu" and kernels.is_loaded()
    is_on_triton = device.type == "cuda" and has_triton(device)
    is_fused = is_on_triton and architecture.has_fused_head
    per_logit = 2 * element
    if plan.recall != "off" and not (has_kernels or is_fused):
        per_logit += _PORTABLE_GATE_BYTES
    logits = per_logit * logit_rows(shape.vocab_size, device, is_fused)
    head = shape.vocab_size * (8 * shape.d_model + logits)
    held: float = _FIRST_STEP_BYTES[device.type] + (0 if device.type == "cuda" else _resident())
    held += architecture.frozen_bytes(shape)
    if device.type == "cpu":  # Mapped pages count, for a budget is about the resident size.
        held += plan.index_bytes
    if hardware.has_fused_pass(plan, shape, plan.window):
        threads = min(torch.get_num_threads(), plan.batch_size)
        working, per_token = architecture.fused_pass_bytes(shape, plan.window, threads)
        held += working
    else:
        is_float16 = hardware.precision is Precision.FP16
        is_mapped = device.type == "cpu" and shards > 1
        execution = Execution(element, has_kernels, is_float16, is_on_triton, is_mapped)
        per_token = architecture.activation_bytes(shape, execution)
    fixed = held + _state_bytes(plan, hardware) + head
    return Footprint(fixed, plan.window * per_token, 4 * parameters * (1 - 1 / shards))


def _state_bytes(plan: Plan, hardware: Hardware) -> float:
    """The weights and all that grows with them."""
    shape, parameters, shards = plan.shape, plan.parameters, hardware.shards(plan.parallel)
    embedding, element = shape.vocab_size * shape.d_model, hardware.precision.bytes_per_element
    # Weights, gradients and a moment. The best weights are on the host.
    divided = parameters * (12 if hardware.device.type == "cuda" else 16)
    divided += 4 * (embedding if plan.optimizer == "muon" else parameters)  # The second moment.
    half_copies = parameters * (element if element < 4 else 0)
    working = 0.0
    if plan.optimizer == "muon":  # Without sharding, a process gets the others' buckets too.
        working = 4 * min(parameters, (1 + hardware.processes / shards) * BUCKET_ELEMENTS)
    if shards == 1:
        return divided + half_copies + working
    block = max(0, parameters - embedding) / shape.layers
    gathered = 4 * (
        _COPIES_OF_A_BLOCK * block + _COPIES_OF_THE_EMBEDDING * min(embedding, parameters)
    )
    imports = _FSDP_IMPORT_BYTES * (hardware.device.type == "cpu")
    return divided / shards + gathered + imports + working + half_copies * (plan.compile == "on")
