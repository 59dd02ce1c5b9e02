import pytest
import torch

from fastweight import InputError
from fastweight._ops.muon_step import GroupSettings, MuonStep, Trained
from fastweight.optim import Muon
from support.forms import assert_all_close, using_threads

MATRICES, OTHERS = [(70, 33), (24, 100), (40, 40), (1, 9)], [(50, 7), (13,)]
SETTINGS = [GroupSettings(0.02, 0.1, 0.9, 0, 0), GroupSettings(0.01, 0.2, 0.8, 0.95, 1e-8)]


def start():
    torch.manual_seed(0)
    weights = [torch.randn(shape) for shape in MATRICES + OTHERS]
    return weights, [[torch.randn_like(x) for x in weights] for _ in range(4)]


def by_kernel():
    weights, steps = start()
    trained = [
        Trained(x, torch.empty_like(x), torch.zeros_like(x))
        if index < len(MATRICES)
        else Trained(x, torch.empty_like(x), *torch.zeros(2, *x.shape), torch.zeros(()))
        for index, x in enumerate(weights)
    ]
    step = MuonStep([trained[: len(MATRICES)], trained[len(MATRICES) :]])
    for gradients in steps:
        for each, gradient in zip(trained, gradients, strict=True):
            each.gradient.copy_(gradient)
        step(SETTINGS)
    return weights


def test_it_takes_the_steps_of_muon_and_of_torchs_adamw(each_library):
    first, steps = start()
    weights = [x.clone().requires_grad_() for x in first]
    matrices = {str(index): x for index, x in enumerate(weights[: len(MATRICES)])}
    optimizers = [
        Muon(matrices.items(), matrices, 0.02, 0.9, 0.1),
        torch.optim.AdamW(weights[len(MATRICES) :], 0.01, (0.8, 0.95), 1e-8, 0.2),
    ]
    for gradients in steps:
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
        for optimizer in optimizers:
            optimizer.step()
    moves = [list(map(torch.sub, each, first)) for each in (by_kernel(), weights)]
    assert_all_close(*moves, 1e-3)  # Newton–Schulz magnifies rounding a few hundred times.


def test_the_bits_are_the_same_on_any_number_of_threads(each_library):
    with using_threads(1):
        expected = by_kernel()
    with using_threads(5):
        assert all(map(torch.equal, by_kernel(), expected))


@pytest.mark.parametrize(
    "gradient", [torch.zeros(3, 3), torch.zeros(3, 4).T, torch.zeros(4, 3).half()]
)
def test_a_tensor_that_the_kernel_would_misread_is_refused(with_kernels, gradient):
    with pytest.raises(InputError):
        MuonStep([[Trained(torch.zeros(4, 3), gradient, torch.zeros(4, 3))]])
