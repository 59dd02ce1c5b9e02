"""The tensors of a micro-batch, which for a GPU are made while it works on the one before."""

import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from fastweight._ops.head import IGNORED
from fastweight._ops.transfers import pinned, upload
from fastweight._order.windows import Windows
from fastweight._recall.lookup import Evidence
from fastweight._recall.windows import WindowRecall

Sample = tuple[int, int]
"""An epoch, and the index of a window in it."""


class MicroBatch(NamedTuple):
    inputs: Tensor
    targets: Tensor
    evidence: Evidence | None


class BatchFeed:
    def __init__(self, windows: Windows, recall: WindowRecall | None, device: torch.device) -> None:
        self._windows, self._recall, self._device = windows, recall, device
        self._worker: ThreadPoolExecutor | None = None
        self._coming: tuple[Sequence[Sample], Future[list[Tensor]]] | None = None

    @contextlib.contextmanager
    def prefetching(self) -> Iterator[None]:
        # Pinning memory starts CUDA on the thread's device, which in a new thread is the first.
        gpu = self._device.index if self._device.type == "cuda" else None
        start = None if gpu is None else lambda: torch.cuda.set_device(gpu)
        with ThreadPoolExecutor(1, "fastweight-prefetch", start) as self._worker:
            yield
        self._worker = self._coming = None

    @property
    def is_prefetching(self) -> bool:
        return self._worker is not None

    def take(self, samples: Sequence[Sample], then: Sequence[Sample]) -> MicroBatch:
        """With no samples, it is one window without targets. `then` will probably be taken next."""
        if self._worker is None:
            tensors = self._load(samples)
        else:
            if self._coming is None or self._coming[0] != samples:
                self._coming = samples, self._worker.submit(self._load, samples)
            loading = self._coming[1]
            self._coming = then, self._worker.submit(self._load, then)
            tensors = loading.result()
        inputs, targets, *found = (upload(each, self._device) for each in tensors)
        return MicroBatch(inputs, targets, Evidence(*found) if found else None)

    def _load(self, samples: Sequence[Sample]) -> list[Tensor]:
        windows = samples or [(0, 0)]
        inputs, targets = map(torch.from_numpy, self._windows.batch(windows))
        if not samples:
            targets.fill_(IGNORED)
        evidence = () if self._recall is None else self._recall.evidence(windows)
        return [pinned(each, self._device) for each in (inputs, targets, *evidence)]
