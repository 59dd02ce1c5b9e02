"""AdamW on torch's fused kernel."""

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from fastweight._errors import InputError
from fastweight._optim.checks import check_number
from fastweight._optim.clipping import gradients_of
from fastweight._optim.named import Group, NamedOptimizer, NamedParameters, trainable
from fastweight._optim.sharding import local

ADAMW_SLOTS = ("exp_avg", "exp_avg_sq", "step")


class AdamW(NamedOptimizer):
    """Adam with bias correction and decoupled weight decay, keeping its state by parameter name.

    Parameters with fewer than two dimensions (norms and biases) are not decayed unless `decay_all`.
    """

    def __init__(
        self,
        parameters: NamedParameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        decay_all: bool = False,
    ) -> None:
        super().__init__(
            decay_groups(trainable(parameters), decay_all),
            adamw_defaults(lr, betas, eps, weight_decay),
        )

    def _check_group(self, group: Group) -> None:
        check_adamw(group)

    def _slots(self, group: Group) -> tuple[str, ...]:
        return ADAMW_SLOTS

    def _update(self, parameters: list[Tensor], group: Group) -> None:
        states = [self._state_of(each, group) for each in parameters]
        adamw_update(parameters, states, group, self._is_skipped)


def adamw_defaults(lr: float, betas: tuple[float, float], eps: float, weight_decay: float) -> Group:
    # "fused" tells torch's load_state_dict to put the step counts on the parameters' device.
    defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "fused": True}
    check_adamw(defaults)
    return defaults


def decay_groups(pairs: list[tuple[str, Tensor]], decay_all: bool) -> list[Group]:
    decayed = [pair for pair in pairs if decay_all or pair[1].ndim >= 2]
    spared = [pair for pair in pairs if not decay_all and pair[1].ndim < 2]
    groups: list[Group] = [{"params": decayed}, {"params": spared, "weight_decay": 0.0}]
    return [group for group in groups if group["params"]]


def check_adamw(group: Group) -> None:
    check_number("AdamW's learning rate", group["lr"], at_least=0)
    check_number("AdamW's eps", group["eps"], above=0)
    check_number("AdamW's weight decay", group["weight_decay"], at_least=0)
    if not isinstance(group["betas"], tuple | list) or len(group["betas"]) != 2:
        raise InputError(f"AdamW's betas must be two numbers, not {group['betas']!r}.")
    for beta in group["betas"]:
        check_number("Each of AdamW's betas", beta, at_least=0, below=1)


def adamw_update(
    parameters: list[Tensor],
    states: list[dict[str, Tensor]],
    group: Group,
    is_skipped: Tensor | None,
) -> None:
    weights = [local(parameter) for parameter in parameters]
    gradients = list(map(_laid_out_as, weights, gradients_of(parameters)))
    means, squares, steps = ([local(state[slot]) for state in states] for slot in ADAMW_SLOTS)
    adamw(
        weights,
        gradients,
        means,
        squares,
        [],
        steps,
        fused=True,
        found_inf=None if is_skipped is None else is_skipped.float(),
        lr=group["lr"],
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=False,
        maximize=False,
    )


def _laid_out_as(weight: Tensor, gradient: Tensor) -> Tensor:
    """The kernel pairs entries by their position in memory."""
    if (gradient := local(gradient)).is_sparse:
        raise InputError("AdamW takes dense gradients. Make the embedding with sparse=False.")
    is_alike = gradient.stride() == weight.stride()
    return gradient if is_alike else torch.empty_like(weight).copy_(gradient)
