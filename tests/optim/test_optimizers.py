import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fastweight._errors import InputError
from fastweight._ops.newton_schulz.portable import orthogonalise
from fastweight._optim import muon
from fastweight.optim import AdamW, Muon, optimizer_tensors, scale_rates
from support.optim import MATRICES, OPTIMIZERS, assert_identical, backward, make_model, take_steps


def orthogonalise_by_svd(matrix):
    """The iteration acts on each singular value alone."""
    left, values, right = np.linalg.svd(np.asarray(matrix, dtype=np.float64), full_matrices=False)
    values /= np.linalg.norm(values)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


@given(st.lists(st.tuples(st.sampled_from([1, 5, 6, 24]), st.sampled_from([1, 5, 6, 24]))))
def test_newton_schulz_matches_the_svd_in_any_mix_of_shapes(shapes):
    torch.manual_seed(0)
    matrices = [torch.randn(shape) * 10.0 ** -(index % 8) for index, shape in enumerate(shapes)]
    originals = copy.deepcopy(matrices)
    with torch.autocast("cpu", torch.bfloat16):
        results = orthogonalise(matrices)
    assert_identical(matrices, originals)
    for matrix, result in zip(matrices, results, strict=True):
        # Each of the five steps can multiply a float32 rounding by 3.4. Errors reach 2e-6.
        np.testing.assert_allclose(result, orthogonalise_by_svd(matrix), atol=1e-4)


@pytest.mark.parametrize("rank", [1, 8, 64])
def test_the_gram_iteration_keeps_small_singular_values(rank):
    torch.manual_seed(0)
    matrix = torch.randn(64, rank) * torch.logspace(0, -6, rank) @ torch.randn(rank, 256)
    error = orthogonalise([matrix])[0].numpy() - orthogonalise_by_svd(matrix)
    assert np.linalg.norm(error, 2) < 2e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_singular_values_end_near_one(dtype):
    torch.manual_seed(0)
    (result,) = orthogonalise([torch.randn(96, 32) * torch.logspace(0, -2, 32)], dtype)
    values = torch.linalg.svdvals(result.float())
    assert result.dtype == dtype
    assert 0.65 < values.min() < values.max() < 1.25


def test_a_zero_gradient_gives_a_zero_update():
    assert_identical(orthogonalise([torch.zeros(3, 8)]), [torch.zeros(3, 8)])


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_updates_match_the_formulas_in_float64(kind):
    model = make_model()
    optimizer = OPTIMIZERS[kind](model)
    beta2, adamw_decay = (0.999, 0.1) if kind == "adamw" else (0.95, 0)
    expected = {name: value.double().numpy() for name, value in model.state_dict().items()}
    mean, square = dict.fromkeys(expected, 0), dict.fromkeys(expected, 0)
    for step in range(1, 21):
        scale_rates(optimizer, 1 / step)
        for name, parameter in model.named_parameters():
            parameter.grad = torch.randn_like(parameter)
            gradient, weight = parameter.grad.double().numpy(), expected[name]
            if kind == "muon" and name in MATRICES:
                mean[name] = 0.95 * mean[name] + gradient
                update = orthogonalise_by_svd(gradient + 0.95 * mean[name])
                update *= max(1, weight.shape[0] / weight.shape[1]) ** 0.5
                weight -= 0.02 / step * (update + 0.1 * weight)
            else:
                mean[name] = 0.9 * mean[name] + 0.1 * gradient
                square[name] = beta2 * square[name] + (1 - beta2) * gradient**2
                update = mean[name] / (1 - 0.9**step)
                update /= np.sqrt(square[name] / (1 - beta2**step)) + 1e-8
                weight -= 0.01 / step * (update + adamw_decay * (weight.ndim == 2) * weight)
        optimizer.step()
    for name, value in model.state_dict().items():
        # Each step rounds the float32 weights once, and the reference does not. Errors reach 2e-7.
        np.testing.assert_allclose(value, expected[name], atol=2e-6)


def test_adamw_equals_torchs_under_its_scheduler_and_grad_scaler():
    def train(make_optimizer):
        model = make_model()
        optimizer = make_optimizer(model)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        scaler = torch.amp.GradScaler("cpu")
        for step in range(10):
            scaler.scale(model(torch.randn(8, 4)).square().mean()).backward()
            if step == 3:
                model[0].bias.grad = None
            if step == 5:
                model[0].bias.grad[0] = torch.inf
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            optimizer.zero_grad()
        return model.state_dict()

    torch.testing.assert_close(
        train(lambda model: AdamW(model, 0.01, weight_decay=0.3, decay_all=True)),
        train(lambda model: torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.3)),
    )


def test_a_gradient_in_another_memory_layout_reaches_the_right_entries():
    weight, gradient = nn.Parameter(torch.zeros(3, 5)), torch.randn(5, 3).T
    weight.grad = gradient
    AdamW([("weight", weight)], lr=1, eps=1e-20).step()
    torch.testing.assert_close(weight.detach(), -gradient.sign())


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_torchs_own_state_dict_and_closures_work(kind):
    model = make_model()
    optimizer = OPTIMIZERS[kind](model)
    take_steps(model, optimizer, range(2))
    twin = copy.deepcopy(model)
    resumed = OPTIMIZERS[kind](twin)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    take_steps(model, optimizer, [2])
    assert resumed.step(lambda: backward(twin, 2)) > 0
    assert_identical(twin.state_dict(), model.state_dict())


def test_muon_works_through_its_matrices_in_bounded_buckets(monkeypatch):
    plain, bucketed, sizes = make_model(), make_model(), []
    take_steps(plain, Muon(plain, MATRICES), [0])

    def recording(matrices):
        sizes.append([matrix.numel() for matrix in matrices])
        return orthogonalise(matrices)

    monkeypatch.setattr(muon, "BUCKET_ELEMENTS", 44)
    monkeypatch.setattr(muon, "orthogonalise", recording)
    take_steps(bucketed, Muon(bucketed, MATRICES), [0])
    assert sizes == [[5, 36], [45]]
    assert_identical(bucketed.state_dict(), plain.state_dict())


def test_tied_parameters_count_once_and_frozen_ones_can_join_later():
    shared, frozen = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2), requires_grad=False)
    optimizer = AdamW([("first", shared), ("second", shared), ("frozen", frozen)])
    assert set(optimizer_tensors(optimizer)) == {"first.exp_avg", "first.exp_avg_sq", "first.step"}
    optimizer.add_param_group({"params": [("frozen", frozen.requires_grad_())], "lr": 0.5})
    scale_rates(optimizer, 0.5)
    assert [group["lr"] for group in optimizer.param_groups] == [5e-4, 0.25]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda model: AdamW(model.parameters()), "named_parameters"),
        (lambda model: AdamW(model.requires_grad_(False)), "No parameter"),
        (lambda model: AdamW(model, lr=-1), "learning rate"),
        (lambda model: AdamW(model, betas=(0.9, 1)), "betas"),
        (lambda model: AdamW(model, betas=0.9), "two numbers"),
        (lambda model: AdamW([("b", model[0].bias), ("b", model[2].bias)]), "both named b"),
        (lambda model: Muon(model, ["9.weight"]), "9.weight"),
        (lambda model: Muon(model, ["0.bias"]), r"0.bias has shape \[9\]"),
        (lambda model: Muon(model, []), "empty"),
        (lambda model: Muon(model, MATRICES, momentum=1), "momentum"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(InputError, match=message):
        make(make_model())
