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

    def work_within(self, seconds: float) -> float:
        """A rough count of the training FLOPs that fit into the time. Only `--time` runs use it."""
        # A busy moment must not pick too small a model, so a longer run looks for longer.
        probe_seconds = min(max(0.04, 0.005 * seconds), 2.0)
        return seconds * _EFFICIENCY[self.device.type] * self.processes * self._peak(probe_seconds)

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
