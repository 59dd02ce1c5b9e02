"""Picks the form in which an operation runs."""

import dataclasses
from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastweight._errors import InputError
from fastweight._ops import kernels, triton_support

Form = TypeVar("Form")

_TRACING_MODES = (torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY)


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode AD is at work. The kernels have rules for neither."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def runs_natively(activations: Tensor, *float32: Tensor | None) -> bool:
    """Whether the CPU kernels take these activations, and tensors that they read as float32."""
    # Meta tensors go to the fake rules, which take one call and never look at a value.
    if not (activations.is_meta or (activations.is_cpu and kernels.is_loaded())):
        return False
    for tensor in float32:
        if tensor is not None and tensor.dtype != torch.float32:
            return False
    if torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.float16:
        return False
    return activations.dtype in kernels.ACTIVATION_TYPES and not is_transformed()


def runs_on_triton(activations: Tensor, *float32: Tensor | None) -> bool:
    """Whether the Triton kernels take these activations, and tensors that they read as float32."""
    if not activations.is_cuda or activations.dtype not in triton_support.ACTIVATION_TYPES:
        return False
    if any(tensor is not None and tensor.dtype != torch.float32 for tensor in float32):
        return False
    # Only `torch.compile` can see into a launch. Other tracers would record its empty results.
    is_traced = torch.compiler.is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined]
    if not torch.compiler.is_dynamo_compiling():
        is_traced = is_traced or any(map(torch._C._get_dispatch_mode, _TRACING_MODES))
    return not (is_traced or is_transformed()) and triton_support.has_triton(activations.device)


@dataclasses.dataclass(frozen=True)
class Forms(Generic[Form]):
    """The implementations of one operation, which all have the same signature."""

    portable: Form
    cpu: Form
    cuda: Form | None = None
    reference: Form | None = None
    cpu_limits: str = ""
    """What the `fits` of `pick` stands for, as the end of an error message."""

    def pick(
        self, activations: Tensor, *float32: Tensor | None, fits: bool = True, backend: str = "auto"
    ) -> Form:
        """The form that `backend` names, or the fastest. The tensors are as for `runs_natively`."""
        if backend == "portable":
            return self.portable
        if backend == "reference" and self.reference is not None:
            return self.reference
        if backend not in ("auto", "native"):
            raise InputError(
                f"Unknown backend {backend!r}. Use auto, native, portable or reference."
            )
        if fits and runs_natively(activations, *float32):
            return self.cpu
        if backend == "native":
            raise InputError(
                "The native backend needs its compiled kernels and CPU tensors of at most float32"
                f"{self.cpu_limits}. It supports neither torch.func nor forward-mode AD. "
                "Use backend='portable'."
            )
        if self.cuda is not None and runs_on_triton(activations, *float32):
            return self.cuda
        return self.portable
