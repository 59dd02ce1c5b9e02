import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastweight._errors import InputError
from fastweight.optim import LossScaler, accumulate_gradients, guarded_step, optimizer_tensors
from support.optim import OPTIMIZERS, assert_identical, backward, make_model, snapshot, take_steps


@pytest.mark.parametrize("micro_batch", [1, 5, 32])
def test_any_cut_of_a_batch_gives_the_gradient_of_the_mean(micro_batch):
    model, reference = make_model(), make_model().double()
    rows = torch.randn(32, 4)
    expected = reference(rows.double()).square().mean()
    expected.backward()
    loss = accumulate_gradients(
        lambda part: model(part).square().sum(), rows.split(micro_batch), 32
    )
    assert not loss.requires_grad
    assert loss.item() == pytest.approx(expected.item())
    torch.testing.assert_close(
        [each.grad for each in model.parameters()],
        [each.grad.float() for each in reference.parameters()],
    )


def test_a_rank_may_have_no_samples_but_a_batch_must_have_tokens():
    assert accumulate_gradients(torch.sum, [], 8) == 0
    with pytest.raises(InputError, match="tokens"):
        accumulate_gradients(torch.sum, [], 0)


@pytest.mark.parametrize("mode", ["none", "static", "dynamic"])
def test_gradients_are_unscaled_then_clipped_by_norm_then_by_value(mode):
    weight, scaler = torch.zeros(2, requires_grad=True), LossScaler(mode)
    scaler.scale(weight @ torch.tensor([30.0, 40.0])).backward()
    optimizer = torch.optim.SGD([weight], lr=1)
    outcome = guarded_step(optimizer, scaler, loss=0.0, clip_norm=5, clip_value=3.5)
    assert (outcome.applied, outcome.grad_norm, outcome.clipped) == (True, 50, 1)
    assert weight.tolist() == pytest.approx([-3, -3.5])
    assert weight.grad is None


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize(("mode", "factor"), [("none", 1), ("static", 2**15), ("dynamic", 2**14)])
@pytest.mark.parametrize(("loss", "entry"), [(math.nan, 0), (1, math.inf), (1, math.nan)])
def test_a_non_finite_step_touches_nothing(kind, mode, factor, loss, entry):
    model, scaler = make_model(), LossScaler(mode)
    optimizer = OPTIMIZERS[kind](model)
    take_steps(model, optimizer, range(3), scaler)
    before = snapshot(model.state_dict() | optimizer_tensors(optimizer))
    backward(model, 3, scaler)
    model[2].weight.grad[0, 0] = entry
    assert not guarded_step(optimizer, scaler, loss=loss, clip_norm=1, clip_value=0.1).applied
    assert_identical(model.state_dict() | optimizer_tensors(optimizer), before)
    assert all(each.grad is None for each in model.parameters())
    assert (scaler.attempted, scaler.overflow_rate, scaler.success_rate) == (4, 0.25, 0.75)
    assert (scaler.factor, scaler.overflowed_in_a_row) == (factor, 1)
    assert take_steps(model, optimizer, [4], scaler)[0].applied
    assert scaler.overflowed_in_a_row == 0


@given(st.lists(st.booleans(), max_size=20), st.integers(1, 4))
def test_the_scale_follows_grad_scaler_even_when_resumed_at_every_step(overflows, interval):
    weight = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    reference = torch.amp.GradScaler("cpu", init_scale=2**15, growth_interval=interval)
    state = LossScaler().state_dict()
    for overflow in overflows:
        scaler = LossScaler(interval=interval, minimum=2**-20, maximum=2**40)
        scaler.load_state_dict(state)
        scaler.record(overflow)
        state = json.loads(json.dumps(scaler.state_dict()))
        optimizer.zero_grad()
        reference.scale(weight * (math.inf if overflow else 1)).backward()
        reference.step(optimizer)
        reference.update()
        assert scaler.factor == reference.get_scale()
    assert (state["overflowed"], state["successful"]) == (sum(overflows), overflows.count(False))


def test_the_scale_stays_within_its_bounds():
    scaler, factors = LossScaler(initial=4, interval=1, minimum=2, maximum=8), []
    for overflow in (True, True, False, False, False):
        scaler.record(overflow)
        factors.append(scaler.factor)
    assert factors == [2, 2, 4, 8, 8]


@pytest.mark.parametrize(
    "settings",
    [{"mode": "auto"}, {"initial": 0.5}, {"growth": 1}, {"backoff": 1}, {"interval": 0}],
)
def test_impossible_scaling_is_refused(settings):
    with pytest.raises(InputError, match=r"loss scal(e|ing)"):
        LossScaler(**settings)


def test_the_state_of_another_mode_is_refused():
    with pytest.raises(InputError, match="'dynamic', not 'none'"):
        LossScaler("none").load_state_dict(LossScaler("dynamic").state_dict())
