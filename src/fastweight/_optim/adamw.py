"""AdamW on torch's fused kernel, and the base that it shares with Muon: parameters by name."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from fastweight._errors import InputError
from fastweight._optim.checks import check_number
from fastweight._optim.clipping import gradients_of
from fastweight._optim.sharding import local

Group = dict[str, Any]
NamedParameters = nn.Module | Iterable[tuple[str, Tensor]]

_SLOTS = ("exp_avg", "exp_avg_sq", "step")
# What torch.compile, DDP and activation checkpointing insert into the path of a parameter.
WRAPPERS = frozenset({"_orig_mod", "module", "_checkpoint_wrapped_module"})


def plain_name(name: str) -> str:
    """The name that a parameter has in the model without its wrappers."""
    *path, leaf = name.split(".")
    return ".".join([*(part for part in path if part not in WRAPPERS), leaf])


def trainable(parameters: NamedParameters) -> list[tuple[str, Tensor]]:
    """Each parameter that takes a gradient, once, under its first name."""
    pairs = parameters.named_parameters() if isinstance(parameters, nn.Module) else parameters
    names: dict[Tensor, str] = {}
    for pair in pairs:
        if not isinstance(pair, tuple):
            raise InputError(
                "The optimizer keeps its state by parameter name. "
                "Pass the model or model.named_parameters(), not model.parameters()."
            )
        if pair[1].requires_grad:
            names.setdefault(pair[1], plain_name(pair[0]))
    if not names:
        raise InputError("No parameter takes a gradient. Pass a model that has something to train.")
    return [(name, parameter) for parameter, name in names.items()]


class NamedOptimizer(Optimizer):
    """Its state for a parameter is known before the first step. Groups are AdamW's by default."""

    # torch hides these from its compiler with a decorator that imports the compiler, which takes
    # longer than many of our runs can spare. These are the same methods without the decorator.
    zero_grad = inspect.unwrap(Optimizer.zero_grad)
    state_dict = inspect.unwrap(Optimizer.state_dict)
    load_state_dict = inspect.unwrap(Optimizer.load_state_dict)
    _add_param_group = inspect.unwrap(Optimizer.add_param_group)
    _is_skipped: Tensor | None = None
    """A boolean on the device. If it is true, `step` changes nothing. The host never looks."""

    def add_param_group(self, param_group: Group) -> None:
        """Add `{"params": named parameters, ...}`, with any settings that differ for them."""
        pairs = trainable(param_group["params"])
        taken = {name for name, _, _ in self._entries()}
        for name, _ in pairs:
            if name in taken:
                raise InputError(f"Two parameters are both named {name}. Rename one of them.")
            taken.add(name)
        group = {**self.defaults, **param_group, "params": pairs}
        self._check_group(group)
        group.setdefault("initial_lr", group["lr"])
        self._add_param_group(group)

    def _entries(self) -> Iterator[tuple[str, Tensor, Group]]:
        for group in self.param_groups:
            for name, parameter in zip(group["param_names"], group["params"], strict=True):
                yield name, parameter, group

    def _state_of(self, parameter: Tensor, group: Group) -> dict[str, Tensor]:
        """Allocated on first use, so that the model may still be moved until then."""
        state: dict[str, Tensor] = self.state[parameter]
        if not state:
            state.update({slot: empty_slot(slot, parameter) for slot in self._slots(group)})
        return state

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        """Update the parameters that have a gradient. The gradients are left as they are."""
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                if active := [each for each in group["params"] if each.grad is not None]:
                    self._update(active, group)
        return loss

    def _check_group(self, group: Group) -> None:
        _check_adamw(group)

    def _slots(self, group: Group) -> tuple[str, ...]:
        """The names of the tensors that are kept for each parameter of `group`."""
        return _SLOTS

    def _update(self, parameters: list[Tensor], group: Group) -> None:
        states = [self._state_of(each, group) for each in parameters]
        weights = [local(parameter) for parameter in parameters]
        gradients = list(map(_laid_out_as, weights, gradients_of(parameters)))
        means, squares, steps = ([local(state[slot]) for state in states] for slot in _SLOTS)
        adamw(
            weights,
            gradients,
            means,
            squares,
            [],
            steps,
            fused=True,
            found_inf=None if self._is_skipped is None else self._is_skipped.float(),
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=False,
        )


def adamw_defaults(lr: float, betas: tuple[float, float], eps: float, weight_decay: float) -> Group:
    # "fused" tells torch's load_state_dict to put the step counts on the parameters' device.
    defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "fused": True}
    _check_adamw(defaults)
    return defaults


def decay_groups(pairs: list[tuple[str, Tensor]], decay_all: bool) -> list[Group]:
    decayed = [pair for pair in pairs if decay_all or pair[1].ndim >= 2]
    spared = [pair for pair in pairs if not decay_all and pair[1].ndim < 2]
    groups: list[Group] = [{"params": decayed}, {"params": spared, "weight_decay": 0.0}]
    return [group for group in groups if group["params"]]


def _check_adamw(group: Group) -> None:
    check_number("AdamW's learning rate", group["lr"], at_least=0)
    check_number("AdamW's eps", group["eps"], above=0)
    check_number("AdamW's weight decay", group["weight_decay"], at_least=0)
    if not isinstance(group["betas"], tuple | list) or len(group["betas"]) != 2:
        raise InputError(f"AdamW's betas must be two numbers, not {group['betas']!r}.")
    for beta in group["betas"]:
        check_number("Each of AdamW's betas", beta, at_least=0, below=1)


def _laid_out_as(weight: Tensor, gradient: Tensor) -> Tensor:
    """The kernel pairs entries by their position in memory."""
    if (gradient := local(gradient)).is_sparse:
        raise InputError("AdamW takes dense gradients. Make the embedding with sparse=False.")
    is_alike = gradient.stride() == weight.stride()
    return gradient if is_alike else torch.empty_like(weight).copy_(gradient)


def empty_slot(slot: str, parameter: Tensor) -> Tensor:
    if slot == "step":  # The fused kernel wants its count in float32, on the device.
        return torch.zeros((), dtype=torch.float32, device=parameter.device)
    return torch.zeros_like(parameter)


def scale_rates(optimizer: Optimizer, factor: float) -> None:
    """Set the learning rate of every group to `factor` times the one it started with."""
    for group in optimizer.param_groups:
        group["lr"] = group.setdefault("initial_lr", group["lr"]) * factor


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
        groups = decay_groups(trainable(parameters), decay_all)
        super().__init__(groups, adamw_defaults(lr, betas, eps, weight_decay))
