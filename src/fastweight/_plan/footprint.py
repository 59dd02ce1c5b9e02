"""How much memory there is, and how much a run will need at its peak."""

import dataclasses
import os

import psutil
import torch

from fastweight._model.architectures import architecture_of
from fastweight._model.costs import Execution
from fastweight._ops import kernels
from fastweight._ops.head import logit_rows
from fastweight._ops.triton_support import has_triton
from fastweight._optim.muon import BUCKET_ELEMENTS
from fastweight._optim.precision import Precision
from fastweight._plan.control_groups import container_headroom
from fastweight._plan.hardware import Hardware
from fastweight._plan.plan import Plan
from fastweight._tokens.corpus_index import BYTES_PER_TOKEN

MIB = 1 << 20
HEADROOM = 1.1
"""An estimate may be a few percent low, and a budget must hold all the same."""
_SHARE_OF_FREE_GPU = 0.7
# Code and buffers that torch's libraries load at the first step, and a GPU's context.
_FIRST_STEP_BYTES = {"cpu": 40 * MIB, "cuda": 768 * MIB, "mps": 256 * MIB}
_PORTABLE_GATE_BYTES = 36  # For each logit: nine float32 copies at its peak.


def format_bytes(count: float) -> str:
    return f"{count / MIB:.0f}MiB" if count < 10_000 * MIB else f"{count / (1024 * MIB):.1f}GiB"


def _resident() -> int:
    return psutil.Process().memory_info().rss


def ceiling(device: torch.device) -> float:
    """The most that this process may hold, when the user has set no budget."""
    if device.type == "cuda":
        return _SHARE_OF_FREE_GPU * torch.cuda.mem_get_info(device)[0]
    free = min(psutil.virtual_memory().available, container_headroom())
    if device.type == "mps":
        free = min(free, _SHARE_OF_FREE_GPU * torch.mps.recommended_max_memory())
    return _resident() + free / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@dataclasses.dataclass(frozen=True)
class Footprint:
    """Peak bytes, as a fixed part and a part for each window held at once."""

    fixed: float
    per_window: float

    def at(self, micro_batch: int) -> float:
        return self.fixed + micro_batch * self.per_window

    def windows_within(self, limit: float) -> int:
        return int((limit / HEADROOM - self.fixed) // self.per_window)


def estimate_footprint(plan: Plan, hardware: Hardware) -> Footprint:
    shape, parameters = plan.network_shape, plan.parameters
    device, element = hardware.device, hardware.precision.bytes_per_element
    # Weights, gradients, a moment and the best weights; then the half-precision copies, and the
    # buffer that processes exchange.
    per_parameter = 16 + (element if element < 4 else 0) + (4 if hardware.processes > 1 else 0)
    if plan.optimizer == "muon":  # Its working copies, and the embeddings' second moment.
        optimizer = 4 * (min(parameters, 2 * BUCKET_ELEMENTS) + shape.vocab_size * shape.d_model)
    else:
        optimizer = 4 * parameters
    logits = 2 * element * logit_rows(shape.vocab_size, device)
    if plan.recall != "off" and (device.type != "cpu" or not kernels.is_loaded()):
        logits += _PORTABLE_GATE_BYTES * logit_rows(shape.vocab_size, device)
    head = shape.vocab_size * (8 * shape.d_model + logits)
    held = _FIRST_STEP_BYTES[device.type] + (0 if device.type == "cuda" else _resident())
    held += architecture_of(shape).frozen_bytes(shape)
    if device.type == "cpu":  # Mapped pages count, for a budget is about the resident size.
        held += plan.indexed_tokens * BYTES_PER_TOKEN
    has_kernels = device.type == "cpu" and kernels.library() is not None
    is_float16 = hardware.precision is Precision.FP16
    execution = Execution(
        element, has_kernels, is_float16, device.type == "cuda" and has_triton(device)
    )
    per_token = architecture_of(shape).activation_bytes(shape, execution)
    return Footprint(held + parameters * per_parameter + optimizer + head, plan.window * per_token)
