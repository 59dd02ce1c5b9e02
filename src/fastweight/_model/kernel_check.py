"""Holds the CPU kernels against the plain form, before a run first trusts them.

They are compiled on the user's machine, by a compiler and for a processor that no test has met.
"""

import copy
import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastweight._model.building import build_network
from fastweight._model.shape import TTTShape
from fastweight._ops import newton_schulz
from fastweight._ops.kernel_library import distrust, instruction_set_of, library
from fastweight._ops.newton_schulz.portable import orthogonalise
from fastweight._recall import lookup
from fastweight._recall.indexing.portable import build_index
from fastweight._recall.lookup import Evidence, Query, portable
from fastweight._recall.ngram_index import as_ring
from fastweight._recall.spec import DEFAULT_SPEC
from fastweight._recall.spelling import spelling_of

_TEXT = b"\0if (a):\n  b(a)\nif (b):\n  b(a, b)\n"
_WINDOW, _VOCABULARY = 20, 128  # More than a chunk of the mixer, and less than two.
# Sound kernels come within a tenth of these. In bfloat16 a factor has 8 bits.
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.05}


def drop_faulty_kernels() -> None:
    while (loaded := library()) is not None and (fault := _fault_of(instruction_set_of(loaded))):
        distrust(fault)


@functools.cache
def _fault_of(instruction_set: str) -> str | None:
    """The name is that of the kernels in use, and only serves the cache."""
    query = _query()
    evidence = portable.look_up(query)
    if not all(map(_agree, lookup.look_up(query), evidence)):
        return "recall's lookup"
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        matrix = torch.randn(40, 24, dtype=torch.float32, device="cpu")
        [found] = newton_schulz.orthogonalise([matrix], fit_in_cache=True)
        if not _agree(found, orthogonalise([matrix])[0]):
            return "Muon's step"
        return _fault_in_a_pass(evidence)


def _query() -> Query:
    spelling = spelling_of(bytes([token]) for token in range(_VOCABULARY))
    ring = as_ring(np.frombuffer(_TEXT, np.uint8), 0)
    index = build_index(ring, DEFAULT_SPEC, spelling)
    positions = np.arange(_WINDOW)
    bounds = np.dstack(np.broadcast_arrays(positions, 0, positions, 0, _WINDOW))
    return Query(ring[None, :_WINDOW], bounds, [index], index, DEFAULT_SPEC, spelling)


def _fault_in_a_pass(evidence: Evidence) -> str | None:
    sizes: dict[str, Any] = {"vocab_size": _VOCABULARY, "d_model": 32, "layers": 1}
    shape = TTTShape(**sizes, start_token=0, recall="corpus", recall_spec=DEFAULT_SPEC)
    network = build_network(shape)
    for weight in network.parameters():  # Some begin at zero, and would hide a fault.
        weight.data += 0.05 * torch.randn_like(weight)
    text = torch.tensor([list(_TEXT[: _WINDOW + 1])], device="cpu")
    tokens, targets = text[:, :-1], text[:, 1:]
    plain = copy.deepcopy(network).double()  # The kernels take no float64.
    plain(tokens, targets=targets, evidence=evidence)[0].backward()
    for dtype, tolerance in _TOLERANCES.items():
        network.zero_grad()
        if (fused := network.fused_pass(_WINDOW, dtype)) is not None:
            fused(tokens, targets, evidence, 1.0)
            if not _agree(_gradient_of(network), _gradient_of(plain), tolerance):
                return f"a training pass in {str(dtype).removeprefix('torch.')}"
    return None


def _gradient_of(network: torch.nn.Module) -> Tensor:
    return torch.cat(
        [each.grad.flatten() for each in network.parameters() if each.grad is not None]
    )


def _agree(found: Tensor, expected: Tensor, tolerance: float = 1e-3) -> bool:
    error, scale = (found.double() - expected).norm(), expected.double().norm()
    return bool(error <= (tolerance * scale if expected.is_floating_point() else 0))
