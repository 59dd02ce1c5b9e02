"""A small model with tall, wide and one-row matrices, and repeatable steps on it."""

import torch
from torch import nn

from fastweight.optim import AdamW, LossScaler, Muon, accumulate_gradients, guarded_step

MATRICES = ["0.weight", "2.weight", "3.weight"]
OPTIMIZERS = {
    "adamw": lambda parameters: AdamW(parameters, lr=0.01, weight_decay=0.1),
    "muon": lambda parameters: Muon(parameters, MATRICES, weight_decay=0.1, adamw_lr=0.01),
}


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 5), nn.Linear(5, 1))


def backward(model, step, scaler=None):
    inputs = torch.randn(8, 4, generator=torch.Generator().manual_seed(step))
    return accumulate_gradients(
        lambda rows: (model(rows)[:, 0] - 3 * rows[:, 0]).square().sum(), [inputs], 8, scaler
    )


def take_steps(model, optimizer, steps, scaler=None, **clipping):
    scaler = scaler or LossScaler("none")
    return [
        guarded_step(optimizer, scaler, loss=backward(model, step, scaler), **clipping)
        for step in steps
    ]


def snapshot(tensors):
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
