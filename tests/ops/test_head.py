import pytest
import torch
import torch.nn.functional as F

from fastweight._ops import head
from fastweight._ops.mlp import mlp
from support.accuracy import TOLERANCE, check, each_type
from support.forms import INSTRUCTION_SETS, assert_all_close, using_kernels


@each_type
@pytest.mark.parametrize("choice", ["off", *INSTRUCTION_SETS])
@pytest.mark.parametrize("vocab_size", [3, 9001])
def test_head_loss(dtype, choice, vocab_size):
    torch.manual_seed(0)
    targets = torch.randint(vocab_size, (2, 300))
    targets[0, ::7] = head.IGNORED
    inputs = (torch.randn(2, 300, 16).to(dtype), 0.3 * torch.randn(vocab_size, 16), targets)

    def plain(hidden, weight, targets, reduction="sum"):
        return F.cross_entropy((hidden @ weight.T).mT, targets, reduction=reduction)

    with using_kernels(choice):
        check(head.head_loss, plain, inputs, dtype)
        expected = plain(inputs[0].float(), *inputs[1:], reduction="none")
        assert_all_close([head.token_losses(*inputs)], [expected], TOLERANCE[dtype])


@each_type
def test_a_nan_reaches_the_loss(each_library, dtype):
    x = torch.randn(4, 20).to(dtype)
    x[1, 3] = torch.nan
    hidden = mlp(x, torch.randn(40, 20), torch.randn(20, 40))
    losses = head.token_losses(hidden, torch.randn(33, 20), torch.zeros(4, dtype=torch.long))
    assert losses.isnan().tolist() == [False, True, False, False]
