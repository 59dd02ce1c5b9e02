"""Axiom models and the forms of their update rule, for tests."""

import contextlib
import os
from pathlib import Path
from unittest import mock

import pytest
import torch

from fastweight._axiom.network import AxiomNetwork
from fastweight._axiom.shape import AxiomShape
from fastweight._ops import kernel_library

GOLDEN = Path(__file__).parents[1] / "fixtures" / "axiom"
FAST_FORMS = ("portable", *kernel_library.INSTRUCTION_SETS)

each_mode = pytest.mark.parametrize(
    ("stabilize", "gate"),
    [(False, False), (True, False), (False, True), (True, True)],
    ids=["plain", "stabilize", "gate", "stabilize_gate"],
)


@contextlib.contextmanager
def use_form(form):
    """Yield the `backend` for a form, which may be one build of the native kernels."""
    if form in ("reference", "portable"):
        yield form
        return
    if form != "off" and form not in kernel_library.supported_instruction_sets():
        pytest.skip(f"this processor has no {form}")
    try:
        with mock.patch.dict(os.environ, {kernel_library.CHOICE_VARIABLE: form}):
            kernel_library.library.cache_clear()
            yield "native"
    finally:
        kernel_library.library.cache_clear()


def random_network(**settings):
    """A small model in which every parameter has an effect."""
    torch.manual_seed(0)
    defaults = {"vocab_size": 320, "d_model": 12, "layers": 2, "start_token": -1, "inner_lr": 0.02}
    network = AxiomNetwork(AxiomShape(**defaults | settings))
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return network


def mean_loss(network, ids):
    """As the engine scores: from fresh states, with no start token, every token but the first."""
    tokens = torch.tensor(ids)
    hidden, _ = network(tokens[None, :-1])
    return torch.nn.functional.cross_entropy(hidden[0] @ network.head.T, tokens[1:])
