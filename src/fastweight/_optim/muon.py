"""Muon for a model's hidden matrices and AdamW for the rest, as one optimizer."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from fastweight._errors import InputError
from fastweight._ops.newton_schulz.portable import orthogonalise
from fastweight._optim.adamw import (
    ADAMW_SLOTS,
    adamw_defaults,
    adamw_update,
    check_adamw,
    decay_groups,
)
from fastweight._optim.checks import check_number
from fastweight._optim.clipping import gradients_of
from fastweight._optim.named import Group, NamedOptimizer, NamedParameters, plain_name, trainable
from fastweight._optim.sharding import gather_like, local, part_like

# Bounds the working memory of a step, which under FSDP2 holds whole matrices.
BUCKET_ELEMENTS = 2**23


class Muon(NamedOptimizer):
    """Orthogonalised Nesterov momentum for the parameters named in `matrices`; AdamW for the rest.

    Name the hidden layers' weights, and leave embeddings and the output head to AdamW. A group is
    Muon's if its "muon" entry is true.
    """

    def __init__(
        self,
        parameters: NamedParameters,
        matrices: Iterable[str],
        lr: float = 0.02,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        *,
        adamw_lr: float = 1e-3,
        adamw_betas: tuple[float, float] = (0.9, 0.95),
        adamw_eps: float = 1e-8,
        adamw_weight_decay: float = 0.0,
        decay_all: bool = False,
    ) -> None:
        pairs = trainable(parameters)
        names = {plain_name(name) for name in matrices}
        if unknown := names - {name for name, _ in pairs}:
            raise InputError(
                f"matrices names {', '.join(sorted(unknown))}, but no trainable parameter is "
                "called so. Give a list of names from model.named_parameters()."
            )
        if not names:
            raise InputError("matrices is empty. Name the hidden layers' weights, or use AdamW.")
        muon = {
            "params": [pair for pair in pairs if pair[0] in names],
            "muon": True,
            "lr": lr,
            "weight_decay": weight_decay,
        }
        rest = decay_groups([pair for pair in pairs if pair[0] not in names], decay_all)
        defaults = adamw_defaults(adamw_lr, adamw_betas, adamw_eps, adamw_weight_decay)
        super().__init__([muon, *rest], {**defaults, "muon": False, "momentum": momentum})

    def _check_group(self, group: Group) -> None:
        if not group["muon"]:
            check_adamw(group)
            return
        check_number("Muon's learning rate", group["lr"], at_least=0)
        check_number("Muon's momentum", group["momentum"], at_least=0, below=1)
        check_number("Muon's weight decay", group["weight_decay"], at_least=0)
        for name, parameter in group["params"]:
            if parameter.ndim != 2:
                raise InputError(
                    f"Muon updates matrices, but {name} has shape {list(parameter.shape)}. "
                    "Leave it out of matrices, and AdamW will update it."
                )

    def _slots(self, group: Group) -> tuple[str, ...]:
        return ("momentum",) if group["muon"] else ADAMW_SLOTS

    def _update(self, parameters: list[Tensor], group: Group) -> None:
        if group["muon"]:
            for bucket in _buckets(parameters):
                self._update_matrices(bucket, group)
        else:
            adamw_update(parameters, [self._state_of(each, group) for each in parameters], group)

    def _update_matrices(self, parameters: list[Tensor], group: Group) -> None:
        gradients = [local(gradient) for gradient in gradients_of(parameters)]
        averages = [local(self._state_of(each, group)["momentum"]) for each in parameters]
        torch._foreach_lerp_(averages, gradients, 1 - group["momentum"])
        nesterov = torch._foreach_lerp(gradients, averages, group["momentum"])
        updates = self._orthogonalise(list(map(gather_like, nesterov, parameters)))
        weights = [local(parameter) for parameter in parameters]
        if group["weight_decay"]:
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        for parameter, weight, update in zip(parameters, weights, updates, strict=True):
            rows, columns = parameter.shape
            rate = group["lr"] * max(1, rows / columns) ** 0.5
            weight.add_(part_like(update, parameter), alpha=-rate)

    def _orthogonalise(self, matrices: list[Tensor]) -> list[Tensor]:
        return orthogonalise(matrices)


def _buckets(matrices: list[Tensor]) -> Iterator[list[Tensor]]:
    """Like shapes side by side, so that they are multiplied in one batch."""
    bucket: list[Tensor] = []
    elements = 0
    for matrix in sorted(matrices, key=lambda matrix: sorted(matrix.shape)):
        if bucket and elements + matrix.numel() > BUCKET_ELEMENTS:
            yield bucket
            bucket, elements = [], 0
        bucket.append(matrix)
        elements += matrix.numel()
    yield bucket
