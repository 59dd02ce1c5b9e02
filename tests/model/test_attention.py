"""The attention mixer against its definition, written out one query at a time."""

import itertools
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from fastweight._model.mixers import attention
from fastweight._model.mixers.attention import ROTARY_BASE, Attention
from support.forms import assert_all_close, results_and_gradients


def random_attention(d_model, heads, window):
    torch.manual_seed(0)
    layer = Attention(d_model, heads, window)
    torch.nn.init.normal_(layer.out, std=0.1)
    torch.nn.init.uniform_(layer.query_gain, 0.5, 2)
    return layer


def by_definition(layer, x, resets):
    """Each key is turned back by its distance from the query, which is not turned at all."""
    size = layer.head_size
    q, k, v, gate = (x @ layer.project.T).unflatten(-1, (4, layer.heads, size)).unbind(2)
    q, k = (each / (each.square().mean(-1, keepdim=True) + 1e-6).sqrt() for each in (q, k))
    q = q * layer.query_gain.view(layer.heads, size)
    frequencies = ROTARY_BASE ** -(torch.arange(0, size, 2, dtype=x.dtype) / size)
    outputs = []
    for row, t in itertools.product(range(len(x)), range(x.shape[1])):
        first = max([0, t - layer.window + 1, *resets[row, : t + 1].nonzero()[:, 0].tolist()])
        angles = (torch.arange(first, t + 1) - t)[:, None, None] * frequencies
        even, odd = k[row, first : t + 1, :, 0::2], k[row, first : t + 1, :, 1::2]
        scores = (even * angles.cos() - odd * angles.sin()) * q[row, t, :, 0::2]
        scores = scores + (even * angles.sin() + odd * angles.cos()) * q[row, t, :, 1::2]
        weights = (scores.sum(-1) / math.sqrt(size)).softmax(0)
        outputs.append((weights[..., None] * v[row, first : t + 1]).sum(0))
    return (torch.stack(outputs).view_as(gate) * F.silu(gate)).flatten(2) @ layer.out.T


@settings(max_examples=20)
@given(
    heads=st.sampled_from([None, 1, 3]),
    window=st.sampled_from([1, 2, 17, 64, 100, 600]),
    length=st.integers(1, 140),
    cuts=st.sets(st.integers(1, 139), max_size=3),
    starts=st.sets(st.integers(0, 139), max_size=4),
)
def test_outputs_and_gradients_in_any_pieces(heads, window, length, cuts, starts):
    layer, x = random_attention(20, heads, window).double(), torch.randn(2, length, 20).double()
    resets = torch.zeros(2, length, dtype=torch.bool)
    resets[0, [start for start in starts if start < length]] = True

    def in_pieces(x):
        state, pieces = None, []
        for a, b in itertools.pairwise([0, *sorted(cut for cut in cuts if cut < length), length]):
            y, state = layer(x[:, a:b], state, resets[:, a:b])
            pieces.append(y)
        return torch.cat(pieces, 1)

    expected = results_and_gradients(lambda x: by_definition(layer, x, resets), [x])
    # Both sides are float64, whose rounding is a thousand times smaller than this.
    for is_on_a_gpu in (False, True):
        with mock.patch.object(attention, "_trains_on_a_gpu", return_value=is_on_a_gpu):
            assert_all_close(results_and_gradients(in_pieces, [x]), expected, 1e-12)


def test_precision_does_not_fade_along_a_long_input():
    layer, x = random_attention(32, None, 8), torch.randn(1, 20_000, 32)
    with torch.no_grad():
        # Angles counted from the input's start would be off by 1e-3 here, in float32.
        assert_all_close([layer(x)[0][:, -20:]], [layer(x[:, -40:])[0][:, -20:]], 2e-5)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_the_state_has_one_size_and_type_however_much_was_read(dtype):
    layer, state = random_attention(64, None, 10), None
    for length in (1, 5, 200, 1):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            _, state = layer(torch.randn(3, length, 64), state)
        assert [each.shape for each in state] == [(3, 10, 2, 32), (3, 10, 2, 32), (3,)]
        assert state.keys.dtype == state.values.dtype == torch.float32
