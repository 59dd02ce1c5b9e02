import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from fastweight._errors import FastweightError, InputError
from fastweight.optim import (
    AdamW,
    EarlyStopping,
    LossScaler,
    Muon,
    load_optimizer,
    optimizer_tensors,
    restore_optimizer,
    save_optimizer,
)
from support.optim import OPTIMIZERS, assert_identical, make_model, snapshot, take_steps

FIXTURES = Path(__file__).parents[1] / "fixtures" / "optim"


def trained(steps, kind="adamw"):
    model = make_model()
    optimizer = OPTIMIZERS[kind](model)
    take_steps(model, optimizer, range(steps))
    return model, optimizer


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("pause", [0, 3])
def test_resuming_is_exact_whatever_the_order_and_wrappers(tmp_path, kind, pause):
    model, optimizer = trained(pause, kind)
    save_optimizer(optimizer, tmp_path / "state")
    wrapped = torch.compile(nn.ModuleDict({"module": model}), backend="eager")
    resumed = OPTIMIZERS[kind](reversed(list(wrapped.named_parameters())))
    assert load_optimizer(resumed, str(tmp_path / "state")) == 6
    save_optimizer(resumed, tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == (tmp_path / "state").read_bytes()
    take_steps(model, resumed, range(pause, 6))
    assert_identical(model.state_dict(), trained(6, kind)[0].state_dict())


def test_the_tensors_stay_live_through_steps_and_restores():
    model, optimizer = trained(0)
    live = optimizer_tensors(optimizer)
    take_steps(model, optimizer, [0])
    assert live["0.bias.step"] == 1
    restore_optimizer(optimizer, optimizer_tensors(trained(4)[1]))
    assert live["0.bias.step"] == 4


def test_tolerant_loading_gives_new_parameters_zero_moments():
    saved = optimizer_tensors(trained(3)[1])
    renamed = {key.replace("3.", "gone."): tensor for key, tensor in saved.items()}
    _, optimizer = trained(1)
    with pytest.raises(InputError, match=r"lacks 3\.bias.* has gone\.bias.*strict=False"):
        restore_optimizer(optimizer, renamed)
    assert restore_optimizer(optimizer, renamed, strict=False) == 4
    expected = {key: tensor * (key in renamed) for key, tensor in saved.items()}
    assert_identical(optimizer_tensors(optimizer), expected)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (None, "lacks 3.bias.exp_avg_sq"),
        (torch.ones(2), r"shape \[2\]"),
        (torch.tensor([torch.nan]), "impossible"),
        (torch.tensor([-1.0]), "impossible"),
    ],
)
def test_a_fault_in_the_last_parameter_changes_nothing(strict, tensor, message):
    saved = optimizer_tensors(trained(3)[1])
    del saved["3.bias.exp_avg_sq"]
    if tensor is not None:
        saved["3.bias.exp_avg_sq"] = tensor
    _, optimizer = trained(1)
    before = snapshot(optimizer_tensors(optimizer))
    with pytest.raises(InputError, match=message):
        restore_optimizer(optimizer, saved, strict)
    assert_identical(optimizer_tensors(optimizer), before)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "is damaged"),
        (lambda data: data[:-4], "restore the file"),
        (lambda data: b"", "restore the file"),
        (lambda data: data.replace(b"0.bias.step", b"0.bias.stop", 1), "list of tensors"),
        (lambda data: data.replace(b'version\\": 1', b'version\\": 2'), "Upgrade"),
        (lambda data: safetensors.torch.save({"w": torch.ones(1)}), "not a fastweight-optimizer"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, damage, message):
    path = tmp_path / "state"
    save_optimizer(trained(3)[1], path)
    path.write_bytes(damage(path.read_bytes()))
    _, optimizer = trained(1)
    before = snapshot(optimizer_tensors(optimizer))
    with pytest.raises(InputError, match=f"Cannot load .*state.*{message}"):
        load_optimizer(optimizer, path, strict=False)
    assert_identical(optimizer_tensors(optimizer), before)


def test_wrong_paths_and_foreign_optimizers_get_one_message(tmp_path):
    model = make_model()
    for path in (tmp_path / "absent", tmp_path):
        with pytest.raises(InputError, match="Check the path"):
            load_optimizer(AdamW(model), path)
    with pytest.raises(FastweightError, match="Could not write"):
        save_optimizer(AdamW(model), tmp_path / "absent" / "state")
    with pytest.raises(InputError, match="Use AdamW or Muon"):
        optimizer_tensors(torch.optim.SGD(model.parameters()))


def test_version_1_of_the_optimizer_file_opens():
    """It holds one step with every gradient entry equal to 2."""
    optimizer = Muon(nn.Linear(2, 1), ["weight"])
    assert load_optimizer(optimizer, FIXTURES / "optimizer-v1.safetensors") == 2
    expected = {
        "weight.momentum": torch.tensor([[0.1, 0.1]]),
        "bias.exp_avg": torch.tensor([0.2]),
        "bias.exp_avg_sq": torch.tensor([0.2]),
        "bias.step": torch.tensor(1.0),
    }
    torch.testing.assert_close(optimizer_tensors(optimizer), expected)


@pytest.mark.parametrize(
    ("make", "file", "counter"),
    [
        (LossScaler, "loss-scaler-v1.json", "since_rescale"),
        (lambda: EarlyStopping(3), "early-stopping-v1.json", "stale"),
    ],
)
def test_version_1_of_the_json_states_opens_unless_damaged(make, file, counter):
    state, piece = json.loads((FIXTURES / file).read_text()), make()
    incomplete = {key: value for key, value in state.items() if key != counter}
    for damaged in (None, incomplete, {**state, counter: -1}, {**state, "version": 2}):
        with pytest.raises(InputError):
            piece.load_state_dict(damaged)
        assert piece.state_dict() == make().state_dict()
    piece.load_state_dict(state)
    assert piece.state_dict() == state
