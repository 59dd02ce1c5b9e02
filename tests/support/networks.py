import dataclasses
import math

import torch

from fastweight._model.architectures import architecture_of
from fastweight._model.shape import TTTShape
from fastweight._recall.spec import DEFAULT_SPEC

START = 0


def random_network(
    vocab_size=50, d_model=64, layers=2, start_token=START, seed=0, spec=DEFAULT_SPEC, **options
):
    """A TTT network in which, unlike a new one, every parameter affects the output."""
    torch.manual_seed(seed)
    if options.setdefault("recall", "off") != "off":
        floor = -math.log(vocab_size)  # Tokens lie on both sides of it.
        options["recall_spec"] = dataclasses.replace(spec, floor=floor)
    shape = TTTShape(
        vocab_size=vocab_size, d_model=d_model, layers=layers, start_token=start_token, **options
    )
    network = architecture_of(shape).build(shape, 0.0)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return network.eval()
