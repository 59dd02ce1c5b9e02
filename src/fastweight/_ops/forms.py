"""Picks the form in which an operation runs."""

import dataclasses
from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastweight._errors import InputError
from fastweight._ops import kernels

Form = TypeVar("Form")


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
        return self.cuda if self.cuda is not None and activations.is_cuda else self.portable
