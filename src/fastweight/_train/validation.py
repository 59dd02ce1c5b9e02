"""The loss on the held-out tokens, measured as `eval` measures it, shared among the processes."""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F

from fastweight._distributed.process_group import ProcessGroup
from fastweight._errors import InputError
from fastweight._inference.scoring.token_rows import ENGINE_BLOCK
from fastweight._model.network import Network
from fastweight._ops.head import IGNORED, token_losses
from fastweight._order.windows import Ids, Stream

Span = tuple[int, int]
"""Tokens that are read from a fresh state. All but the first are targets."""

# Short documents are joined up to the first length. One past the second is cut, so that a single
# huge document is still shared out. Neither depends on the number of processes.
_SHORTEST_SPAN, _LONGEST_SPAN = 1 << 12, 1 << 17
_LENGTH_STEP = 256


def blocks(start: int, stop: int, size: int) -> Iterator[Span]:
    """Spans of `size` that overlap by one token, so that each target is in exactly one."""
    return ((first, min(first + size, stop)) for first in range(start, stop - 1, size - 1))


def _document_edges(stream: Stream, start_token: int) -> list[int]:
    starts = (
        first + np.flatnonzero(stream.read(first, first + _LONGEST_SPAN) == start_token)
        for first in range(0, len(stream), _LONGEST_SPAN)
    )
    return [*np.concatenate(list(starts)).tolist(), len(stream)]


def document_spans(stream: Stream, start_token: int, arch: str) -> list[Span]:
    edges = _document_edges(stream, start_token)
    if arch == "axiom":  # The engine has no start token, and reads a limited length.
        documents = itertools.pairwise(edges)
        return [span for a, b in documents for span in blocks(a + 1, b, ENGINE_BLOCK)]
    cuts = [0]
    for edge in edges:
        if edge - cuts[-1] >= _SHORTEST_SPAN or edge == edges[-1]:
            cuts.append(edge)
    return [span for a, b in itertools.pairwise(cuts) for span in blocks(a, b, _LONGEST_SPAN)]


@dataclasses.dataclass(frozen=True)
class Validation:
    stream: Stream
    spans: list[Span]
    byte_lengths: Ids

    def __post_init__(self) -> None:
        if not self.spans:
            raise InputError("The validation text is too short to score. Give more text.")

    @torch.no_grad()
    def measure(self, network: Network, group: ProcessGroup, at_once: int) -> tuple[float, float]:
        """Nats per token and nats per byte."""
        device = network.head.device
        nats, tokens, size = torch.zeros(()), 0, 0
        network.eval()
        for span in self.spans[group.rank :: group.world_size]:
            state = None
            for start, stop in blocks(*span, at_once + 1):
                ids = self.stream.read(start, stop)
                scored = ids[1:] != network.shape.start_token
                # Only a span's last block is short. oneDNN keeps memory for every length it meets.
                padding = (0, min(at_once - len(scored), -len(scored) % _LENGTH_STEP))
                inputs, targets = (
                    F.pad(torch.from_numpy(row)[None], padding, value=filler).to(device)
                    for row, filler in (
                        (ids[:-1], 0),
                        (np.where(scored, ids[1:], IGNORED), IGNORED),
                    )
                )
                hidden, state = network(inputs, state)
                nats = nats + token_losses(hidden, network.head, targets).sum()
                tokens += int(scored.sum())
                size += int(self.byte_lengths[ids[1:]].sum())
        network.train()
        total, all_tokens, all_bytes = group.all_sum(nats.item(), tokens, size)
        return total / all_tokens, total / max(1, all_bytes)
