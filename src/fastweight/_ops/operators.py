"""Registers the CPU forms as operators under `torch.ops.fastweight`.

The dispatcher then keeps sparse, fake and meta tensors from the kernels, and makes ordinary tensors
of zero tensors and negative views. `torch.library.custom_op` would do this too, but it imports
dynamo on its first call and takes several times as long over each one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from fastweight._errors import InputError

Operator = Callable[..., Any]

_LIBRARY = torch.library.Library("fastweight", "DEF")
_CPU = torch._C.DispatchKey.CPU


def check(name: str, tensor: Tensor, shape: Sequence[int], *dtypes: torch.dtype) -> None:
    """Refuse a tensor that a kernel would misread. The only type allowed is float32 by default."""
    dtypes = dtypes or (torch.float32,)
    if tensor.shape != shape or tensor.dtype not in dtypes:
        raise InputError(
            f"{name} must be {' or '.join(map(str, dtypes))} {tuple(shape)}, "
            f"not {tensor.dtype} {tuple(tensor.shape)}."
        )


def sizes(name: str, tensor: Tensor, dimensions: int) -> torch.Size:
    """The shape of a tensor from which an operator learns its sizes."""
    if tensor.ndim != dimensions:
        raise InputError(f"{name} must have {dimensions} dimensions, not {tuple(tensor.shape)}.")
    return tensor.shape


def empty_like(tensor: Tensor) -> Tensor:
    """Room for a kernel's result, which is contiguous whatever the layout of `tensor`."""
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def define(schema: str, kernel: Operator, fake: Operator) -> Operator:
    """An operator without a gradient. `fake` checks the arguments and gives empty results."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))

    def on_cpu(*arguments: Any) -> Any:
        # Dynamo enters a kernel whose caller it has left uncompiled, and cannot follow ctypes.
        if is_dynamo_compiling():
            return torch.compiler.disable(kernel)(*arguments)
        return kernel(*arguments)

    def on_meta(*arguments: Any) -> Any:
        # One meta tensor among real ones comes here too, and would get uninitialised results.
        flat = [x for each in arguments for x in (each if isinstance(each, list) else [each])]
        if len({x.device for x in flat if isinstance(x, Tensor)}) > 1:
            raise InputError(f"The tensors of {name} must all be on the same device.")
        return fake(*arguments)

    _LIBRARY.impl(name, on_cpu, "CPU")
    # Fake tensors use this too. `register_fake` would add a millisecond to the import each time.
    _LIBRARY.impl(name, on_meta, "Meta")
    return getattr(torch.ops.fastweight, name).default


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
    name, arguments = signature.split("(", 1)
    wanted = slice(outputs) if outputs > 1 else 0

    def only_outputs(function: Operator) -> Operator:
        return (lambda *given: function(*given)[wanted]) if saved else function

    def results(count: int) -> str:
        return f" -> ({', '.join(['Tensor'] * count)})"

    inference = inference or only_outputs(kernel)
    operator: Any = define(signature + results(outputs), inference, only_outputs(fake))
    forward = operator
    if saved:
        forward = define(f"{name}_forward({arguments}{results(outputs + saved)}", kernel, fake)

    def on_autograd(keys: Any, *given: Any) -> Any:
        if is_dynamo_compiling():
            return torch.compiler.disable(on_autograd)(keys, *given)
        keys = keys & torch._C._after_autograd_keyset
        # With no tracer, mode or special tensor about, the dispatcher would come straight back.
        is_plain = keys.highestPriorityTypeId() == _CPU
        # Under forward-mode AD the rule raises, where the kernel would drop the tangent silently.
        is_dual = forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled()
        if is_dual or (torch.is_grad_enabled() and torch._C._any_requires_grad(*given)):
            return rule.apply(*given, kernel if is_plain else forward)
        if is_plain:
            return inference(*given)
        with torch._C._AutoDispatchBelowAutograd():
            return operator.redispatch(keys, *given)

    # `torch.library.register_autograd` does the same, but rereads the schema on every call.
    _LIBRARY.impl(name, on_autograd, "Autograd", with_keyset=True)
    return operator
