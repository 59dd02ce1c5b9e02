"""What a run trains on, and how fast that is."""

import dataclasses
import math
import os
import time
from typing import Any, Self

import torch

from fastweight._config import Settings
from fastweight._errors import InputError
from fastweight._model.architecture import Architecture
from fastweight._model.architectures import architecture_of
from fastweight._model.recipe import WORK_OF_A_CPU
from fastweight._model.shape import Shape
from fastweight._ops import kernels
from fastweight._ops.device import choose_device
from fastweight._ops.linear import matmul
from fastweight._optim.precision import Precision, choose_precision
from fastweight._plan.plan import Plan

# A training step reaches about this share of the speed of bare matrix products.
_EFFICIENCY = {"cpu": 0.75, "cuda": 0.2, "mps": 0.15}  # Only the CPU's was measured.
_MOST_OTHER_FLOPS_PER_CORE_SECOND = 8e10  # As on Zen 5.
# With no length given, a run has at most several minutes on two cores, or four hours on a GPU.
_DEFAULT_WORK = {"cpu": WORK_OF_A_CPU, "mps": 4 * WORK_OF_A_CPU}
_DEFAULT_GPU_SECONDS = 4 * 3600
# Half-precision FLOPs of a multiprocessor in a cycle, by compute capability. Other cards have 512.
_FLOPS_IN_A_CYCLE = {(7, 0): 1024, (8, 0): 2048, (9, 0): 4096, (10, 0): 8192, (10, 3): 8192}
_USUAL_GPU_HERTZ = 1.6e9


def _fused_pass_gains_from_bfloat16() -> bool:
    """It uses AVX-512's dot product, which doubles AMD's rate and halves Intel's, and never AMX."""
    return kernels.is_loaded("avx512") and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


@dataclasses.dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: Precision
    processes: int

    @classmethod
    def find(cls, asked: Plan | Settings, architecture: Architecture[Any], processes: int) -> Self:
        name = asked.device or "auto"
        is_own_choice = processes == 1 and ":" in name
        device = choose_device(name, None if is_own_choice else int(os.getenv("LOCAL_RANK", 0)))
        if processes > 1 and device.type == "mps":
            raise InputError("Several processes cannot share an Apple GPU. Give --device cpu.")
        if device.type == "cuda":
            torch.cuda.set_device(device)
        device = architecture.automatic_device(device) if name == "auto" else device
        return cls(device, choose_precision(asked.precision or "auto", device), processes)

    def suited_to(self, asked: Plan | Settings, shape: Shape, window: int) -> Self:
        """With the automatic precision of this network, which depends on what computes it."""
        if self.device.type != "cpu" or asked.precision not in (None, "auto"):
            return self
        precision = choose_precision("auto", self.device)
        if self.has_fused_pass(asked, shape, window) and not _fused_pass_gains_from_bfloat16():
            precision = Precision.FP32
        return dataclasses.replace(self, precision=precision)

    def has_fused_pass(self, asked: Plan | Settings, shape: Shape, window: int) -> bool:
        return (
            self.device.type == "cpu"
            and self.precision is not Precision.FP16
            and kernels.is_loaded()
            and architecture_of(shape).has_fused_pass(shape, window)
            and not (asked.last_token_only or asked.compile == "on")
            and self.shards(asked.parallel or "ddp") == 1
        )

    def shards(self, parallel: str) -> int:
        """Among how many processes the weights are divided."""
        return self.processes if parallel == "fsdp" else 1

    def default_work(self) -> float:
        """The most FLOPs for a run with no length. It goes by the card, and times nothing."""
        if self.device.type != "cuda":
            return self.processes * _DEFAULT_WORK[self.device.type]
        card = torch.cuda.get_device_properties(self.device)
        in_a_cycle = _FLOPS_IN_A_CYCLE.get((card.major, card.minor), 512)
        if self.precision is Precision.FP32:
            in_a_cycle = 128  # Without tensor cores.
        peak = card.multi_processor_count * in_a_cycle * _USUAL_GPU_HERTZ
        return self.processes * _DEFAULT_GPU_SECONDS * _EFFICIENCY["cuda"] * peak

    def work_within(self, seconds: float) -> float:
        """A rough count of the training FLOPs that fit into the time. Only `--time` runs use it."""
        # A busy moment must not pick too small a model, so a longer run looks for longer.
        probe_seconds = min(max(0.04, 0.005 * seconds), 2.0)
        return seconds * _EFFICIENCY[self.device.type] * self.processes * self._peak(probe_seconds)

    def other_cost(self, flops_per_second: float) -> float:
        """Wider vectors and bfloat16 speed up the matrix products, and little else."""
        if self.device.type != "cpu":
            return 1.0
        most = _MOST_OTHER_FLOPS_PER_CORE_SECOND * torch.get_num_threads() * self.processes
        return max(1.0, flops_per_second / most)

    def _peak(self, probe_seconds: float) -> float:
        size = 512 if self.device.type == "cpu" else 4096
        if self.precision is not Precision.FP32 and self.device.type == "cpu":
            size = 384  # It may be emulated, and a hundred times slower.
        matrix = torch.ones(size, size, dtype=self.precision.dtype, device=self.device)
        fastest, deadline, rounds = math.inf, time.perf_counter() + probe_seconds, 0
        while (start := time.perf_counter()) < deadline or rounds < 3:
            matmul(matrix, matrix)[0, 0].item()
            fastest, rounds = min(fastest, time.perf_counter() - start), rounds + 1
        return 2 * size**3 / fastest
