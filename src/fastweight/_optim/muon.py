"""Muon for a model's hidden matrices and AdamW for the rest, as one optimizer."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from fastweight._errors import InputError
from fastweight._ops.newton_schulz.portable import orthogonalise
from fastweight._optim.adamw import (
    Group,
    NamedOptimizer,
    NamedParameters,
    adamw_defaults,
    decay_groups,
    plain_name,
    trainable,
)
from fastweight._optim.checks import check_number
from fastweight._optim.clipping import gradients_of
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
        chosen = [pair for pair in pairs if pair[0] in names]
        muon = {"params": chosen, "muon": True, "lr": lr, "weight_decay": weight_decay}
        rest = decay_groups([pair for pair in pairs if pair[0] not in names], decay_all)
        defaults = adamw_defaults(adamw_lr, adamw_betas, adamw_eps, adamw_weight_decay)
        super().__init__([muon, *rest], {**defaults, "muon": False, "momentum": momentum})

    def _check_group(self, group: Group) -> None:
        if not group["muon"]:
            super()._check_group(group)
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
        return ("momentum",) if group["muon"] else super()._slots(group)

    def _update(self, parameters: list[Tensor], group: Group) -> None:
        if group["muon"]:
            for bucket in self._buckets(parameters):
                self._update_matrices(bucket, group)
        else:
            super()._update(parameters, group)

    def _update_matrices(self, parameters: list[Tensor], group: Group) -> None:
        gradients = [local(gradient) for gradient in gradients_of(parameters)]
        averages = [local(self._state_of(each, group)["momentum"]) for each in parameters]
        if (is_skipped := self._is_skipped) is not None:  # An average then moves towards itself.
            for gradient, average in zip(gradients, averages, strict=True):
                torch.where(is_skipped, average, gradient, out=gradient)
        torch._foreach_lerp_(averages, gradients, 1 - group["momentum"])
        nesterov = torch._foreach_lerp(gradients, averages, group["momentum"])
        updates = self._orthogonalise(list(nesterov), parameters)
        weights = [local(parameter) for parameter in parameters]
        kept = 1 - group["lr"] * group["weight_decay"]
        if kept != 1:
            factor = kept if is_skipped is None else torch.where(is_skipped, 1.0, kept)
            torch._foreach_mul_(weights, factor)
        for parameter, weight, update in zip(parameters, weights, updates, strict=True):
            rows, columns = parameter.shape
            if is_skipped is not None:
                update = update.masked_fill(is_skipped, 0)
            weight.add_(update, alpha=-group["lr"] * max(1, rows / columns) ** 0.5)

    def _buckets(self, matrices: list[Tensor]) -> Iterable[list[Tensor]]:
        """Like shapes side by side, so that they are multiplied in one batch."""
        return in_buckets(sorted(matrices, key=lambda matrix: sorted(matrix.shape)))

    def _orthogonalise(self, parts: list[Tensor], parameters: list[Tensor]) -> list[Tensor]:
        """From this rank's part of a matrix for each parameter, its part of the result."""
        results = orthogonalise(list(map(gather_like, parts, parameters)))
        return list(map(part_like, results, parameters))


def in_buckets(matrices: list[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    elements = 0
    for matrix in matrices:
        if bucket and elements + matrix.numel() > BUCKET_ELEMENTS:
            yield bucket
            bucket, elements = [], 0
        bucket.append(matrix)
        elements += matrix.numel()
    yield bucket
