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

from fastweight._errors import InputError

Operator = Callable[..., Any]

_LIBRARY = torch.library.Library("fastweight", "DEF")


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


def define(schema: str, kernel: Operator, fake: Operator) -> Operator:
    """An operator without a gradient. `fake` checks the arguments and gives empty results."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))

    def on_cpu(*arguments: Any) -> Any:
        # Dynamo gets here from a caller that it has left uncompiled, and cannot follow ctypes.
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(kernel)(*arguments)
        return kernel(*arguments)

    def on_meta(*arguments: Any) -> Any:
        # One meta tensor among real ones comes here too, and would get uninitialised results.
        flat = [x for each in arguments for x in (each if isinstance(each, list) else [each])]
        if len({x.device for x in flat if isinstance(x, Tensor)}) > 1:
            raise InputError(f"The tensors of {name} must all be on the same device.")
        return fake(*arguments)

    _LIBRARY.impl(name, on_cpu, "CPU")
    torch.library.register_fake(f"fastweight::{name}", on_meta, lib=_LIBRARY)
    return getattr(torch.ops.fastweight, name).default


def define_autograd(operator: Any, rule: type[torch.autograd.Function]) -> None:
    """Run `rule` in place of `operator` whenever a derivative is wanted."""

    def on_autograd(keys: Any, *arguments: Any) -> Any:
        # Under forward-mode AD the rule raises, where the kernel would drop the tangent silently.
        is_dual = forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled()
        if is_dual or (torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)):
            return rule.apply(*arguments)
        with torch._C._AutoDispatchBelowAutograd():
            return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    _LIBRARY.impl(operator, on_autograd, "Autograd", with_keyset=True)


def define_differentiable(
    signature: str,
    kernel: Operator,
    fake: Operator,
    rule: type[torch.autograd.Function],
    *,
    outputs: int,
    saved: int,
    inference: Operator | None = None,
) -> tuple[Operator, Operator]:
    """The operator NAME, and NAME_forward for its `rule` to call.

    `kernel` and `fake` give the outputs and then the tensors that the backward pass needs, which
    only NAME_forward returns. `inference` is a cheaper kernel that gives just the outputs.
    """
    name, arguments = signature.split("(", 1)
    wanted = slice(outputs) if outputs > 1 else 0
    operator = define(
        f"{signature} -> ({', '.join(['Tensor'] * outputs)})",
        inference or (lambda *given: kernel(*given)[wanted]),
        lambda *given: fake(*given)[wanted],
    )
    define_autograd(operator, rule)
    results = ", ".join(["Tensor"] * (outputs + saved))
    return operator, define(f"{name}_forward({arguments} -> ({results})", kernel, fake)
