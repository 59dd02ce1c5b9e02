"""What a run trains on, and how fast that is."""

import dataclasses
import math
import time

import torch

from fastweight._ops.linear import matmul
from fastweight._optim.precision import Precision

# A training step reaches about this share of the speed of bare matrix products.
_EFFICIENCY = {"cpu": 0.65, "cuda": 0.1, "mps": 0.15}


@dataclasses.dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: Precision
    processes: int

    def training_flops(self) -> float:
        """A rough figure from a few hundredths of a second of work. Only `--time` runs use it."""
        size = 512 if self.device.type == "cpu" else 4096
        if self.precision is not Precision.FP32 and self.device.type == "cpu":
            size = 384  # It may be emulated, and a hundred times slower.
        matrix = torch.ones(size, size, dtype=self.precision.dtype, device=self.device)
        fastest, deadline, rounds = math.inf, time.perf_counter() + 0.04, 0
        while (start := time.perf_counter()) < deadline or rounds < 3:
            matmul(matrix, matrix)[0, 0].item()
            fastest, rounds = min(fastest, time.perf_counter() - start), rounds + 1
        return _EFFICIENCY[self.device.type] * self.processes * 2 * size**3 / fastest
