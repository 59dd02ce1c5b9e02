"""Registers the CPU forms as operators under `torch.ops.fastweight`.

The dispatcher shows them to tracers, keeps sparse, fake and meta tensors from the kernels, and
makes ordinary tensors of zero tensors and negative views. `torch.library.custom_op` would do the
registering too, but its first call imports dynamo, which takes seconds, and it cannot be skipped.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from fastweight._errors import InputError

Operator = Callable[..., Any]

_LIBRARY = torch.library.Library("fastweight", "DEF")
_NOT_TENSORS = frozenset({bool, int, float, type(None)})
_raw = torch._C.DispatchKeySet.raw_repr


def _keys(*names: str) -> int:
    mask = 0
    for name in names:
        mask |= _raw(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)))
    return mask


# Any other dispatch key, on a tensor or on the thread, gives the dispatcher something to do.
_SPECIAL_KEYS = ~_keys("CPU", "AutogradCPU", "AutocastCPU", "ADInplaceOrView", "BackendSelect")


def _is_plain(arguments: tuple[Any, ...]) -> bool:
    """Whether the dispatcher would do nothing but call the kernel, and so can be skipped.

    The detour through it costs a small model about a tenth of its speed in scoring and generating.
    Torch has no public way to ask this.
    """
    if is_dynamo_compiling() or has_torch_function(arguments):
        return False
    keys = _raw(torch._C._dispatch_tls_local_include_set())
    for argument in arguments:
        if isinstance(argument, list):
            if not _is_plain(tuple(argument)):
                return False
        elif type(argument) not in _NOT_TENSORS:
            keys |= _raw(torch._C._dispatch_keys(argument))
    return not keys & _SPECIAL_KEYS


def _wants_derivative(arguments: tuple[Any, ...]) -> bool:
    # Under forward-mode AD a rule raises, where a kernel would drop the tangent silently.
    if forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled():
        return True
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)


def _hidden_from_dynamo(function: Operator) -> Operator:
    """Dynamo enters a kernel whose caller it has left uncompiled, and cannot follow ctypes."""

    def hidden(*arguments: Any) -> Any:
        chosen = torch.compiler.disable(function) if is_dynamo_compiling() else function
        return chosen(*arguments)

    return hidden


def _register(schema: str, kernel: Operator, fake: Operator) -> Any:
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))

    def on_meta(*arguments: Any) -> Any:
        # One meta tensor among real ones comes here too, and would get uninitialised results.
        flat = [x for each in arguments for x in (each if isinstance(each, list) else [each])]
        if len({x.device for x in flat if isinstance(x, Tensor)}) > 1:
            raise InputError(f"The tensors of {name} must all be on the same device.")
        return fake(*arguments)

    _LIBRARY.impl(name, _hidden_from_dynamo(kernel), "CPU")
    # Fake tensors use this too. `register_fake` would add a millisecond to the import each time.
    _LIBRARY.impl(name, on_meta, "Meta")
    return getattr(torch.ops.fastweight, name).default


def define(schema: str, kernel: Operator, fake: Operator) -> Operator:
    """An operator without a gradient. `fake` checks the arguments and gives empty results."""
    operator = _register(schema, kernel, fake)

    def call(*arguments: Any) -> Any:
        return (kernel if _is_plain(arguments) else operator)(*arguments)

    return call


def define_differentiable(
    signature: str,
    kernel: Operator,
    fake: Operator,
    rule: type[torch.autograd.Function],
    *,
    outputs: int,
    saved: int = 0,
    inference: Operator | None = None,
) -> Operator:
    """The operator NAME, in whose place `rule` runs whenever a derivative is wanted.

    `kernel` and `fake` give the outputs and then the `saved` tensors that the backward pass needs.
    A second operator, NAME_forward, returns them all, and `rule` gets it as its last argument.
    `inference` is a cheaper kernel that gives only the outputs.
    """
    wanted = slice(outputs) if outputs > 1 else 0

    def only_outputs(function: Operator) -> Operator:
        return (lambda *arguments: function(*arguments)[wanted]) if saved else function

    def results(count: int) -> str:
        return f" -> ({', '.join(['Tensor'] * count)})"

    without_saving = inference or only_outputs(kernel)
    operator = forward = _register(signature + results(outputs), without_saving, only_outputs(fake))
    if saved:
        schema = signature.replace("(", "_forward(", 1) + results(outputs + saved)
        forward = _register(schema, kernel, fake)

    def on_autograd(keys: Any, *arguments: Any) -> Any:
        if _wants_derivative(arguments):
            return rule.apply(*arguments, forward)
        with torch._C._AutoDispatchBelowAutograd():
            return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    # `torch.library.register_autograd` cannot call a second operator, nor see forward-mode AD.
    _LIBRARY.impl(operator, _hidden_from_dynamo(on_autograd), "Autograd", with_keyset=True)
    # All that `Function.apply` adds to its base is for torch.func, whose tensors are not plain.
    apply_plain = super(torch.autograd.Function, rule).apply  # type: ignore[misc]

    def call(*arguments: Any) -> Any:
        if not _is_plain(arguments):
            return operator(*arguments)
        if _wants_derivative(arguments):
            return apply_plain(*arguments, kernel)
        return without_saving(*arguments)

    return call
