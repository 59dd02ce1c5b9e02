"""Whether the Triton kernels may be used, and what all their forms share. It imports no Triton."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastweight._ops import kernel_library, kernels
from fastweight._progress import log

ACTIVATION_TYPES = (torch.float32, torch.bfloat16, torch.float16)
# A dozen steps may each round to bfloat16, which has 8 bits. A fault is far larger.
TOLERANCE = 0.05

Form = Callable[..., Any]
Example = Callable[[Callable[..., Tensor]], list[Any]]
"""Makes a form's inputs, given a function from sizes to normal random numbers."""
_CHECKS: dict[str, Callable[[torch.device], bool]] = {}


@kernels.constant_when_compiled
def has_triton(device: torch.device) -> bool:
    return _has_triton(device)


@functools.cache
def _has_triton(device: torch.device) -> bool:
    if os.environ.get(kernel_library.CHOICE_VARIABLE) == "off":
        return False
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        problem = "they need an NVIDIA card of the Ampere generation or later"
    else:
        try:
            from triton.runtime import driver

            driver.active.get_current_target()  # This needs a C compiler, and Python's headers.
            return True
        except Exception as failure:  # Triton has no type of its own for these.
            problem = f"Triton does not start: {failure}"
    log.warning(
        "fastweight uses its slower PyTorch path in place of its GPU kernels (%s).", problem
    )
    return False


def on_device_of(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current device. Autograd sets that itself for a backward pass."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext()


def agrees(
    name: str,
    fast: Form,
    portable: Form,
    example: Example,
    device: torch.device,
    with_gradients: bool,
) -> bool:
    """Whether a kernel on this card gives what the portable form gives on the CPU.

    Some releases of Triton have compiled kernels with matrix products wrongly for some cards.
    """
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(with_gradients),
        torch.autocast("cpu", enabled=False),
        torch.autocast(device.type, enabled=False),
        # Activation checkpointing would take the check's tensors for the caller's.
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x),
    ):
        generator = torch.Generator().manual_seed(0)
        inputs = example(
            functools.partial(torch.randn, generator=generator, dtype=torch.float32, device="cpu")
        )
        expected = _results(portable, [_if_floating(x, Tensor.float) for x in inputs])
        try:
            found = _results(fast, [x.to(device) if hasattr(x, "to") else x for x in inputs])
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # Triton and its compilers raise types of their own.
            problem = f"failed ({type(failure).__name__}: {failure})"
        else:
            errors = [(x - y).norm() / y.norm() for x, y in zip(found, expected, strict=True)]
            if (error := float(torch.stack(errors).max())) <= TOLERANCE:
                return True
            problem = f"is off by {error:.1%}"
    log.warning("%s's GPU kernel %s, so a slower path is used.", name, problem)
    return False


def checked_on_first_use(name: str, fast: Form, portable: Form, example: Example) -> Form:
    """`fast` on each card where it agrees with `portable`, and `portable` on any other.

    The card is that of the second input, since the first may be None.
    """
    _CHECKS[name] = functools.cache(
        lambda device: agrees(name, fast, portable, example, device, True)
    )
    return with_check_of(name, fast, portable)


def with_check_of(name: str, fast: Form, portable: Form) -> Form:
    """The same for another use of a kernel that `checked_on_first_use` has been given."""
    return lambda *inputs: (fast if _is_sound(name, inputs[1].device) else portable)(*inputs)


@kernels.constant_when_compiled
def _is_sound(name: str, device: torch.device) -> bool:
    return _CHECKS[name](device)


def _results(form: Form, inputs: list[Any]) -> list[Tensor]:
    """The outputs and, if they are enabled, the gradients of a fixed random mix of them."""
    inputs = [_if_floating(x, lambda y: y.detach().requires_grad_()) for x in inputs]
    outputs = form(*inputs)
    results = outputs if isinstance(outputs, tuple) else (outputs,)
    if torch.is_grad_enabled():
        generator = torch.Generator().manual_seed(1)
        grads = [torch.randn(y.shape, generator=generator, device="cpu").to(y) for y in results]
        results += torch.autograd.grad(
            results, [x for x in inputs if getattr(x, "requires_grad", False)], grads
        )
    return [x.detach().float().cpu() for x in results]


def _if_floating(x: Any, change: Callable[[Tensor], Tensor]) -> Any:
    return change(x) if isinstance(x, Tensor) and x.is_floating_point() else x
