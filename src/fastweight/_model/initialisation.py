"""First values for weights."""

import torch
from torch import Tensor, nn


def random_matrix(rows: int, columns: int) -> nn.Parameter:
    """Uniform, at the scale that `nn.Linear` uses."""
    return nn.Parameter(torch.empty(rows, columns).uniform_(-(columns**-0.5), columns**-0.5))


@torch.no_grad()
def start_as_lookup(query_taps: Tensor, key_taps: Tensor) -> None:
    """Make each key the query of the token before, so that a query finds what followed it.

    Copying from the context is then there from the start, rather than after a plateau. The taps are
    [4, channels], of convolutions over one projection, and the last meets the current token.
    """
    query_taps[0], query_taps[1], query_taps[-1] = 0.0, 0.5 * query_taps[1], 0.7
    key_taps.copy_(query_taps.roll(-1, dims=0))
