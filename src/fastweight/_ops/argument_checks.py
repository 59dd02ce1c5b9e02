"""What every operator does with its arguments before a kernel may see them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastweight._errors import InputError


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


def dense(*tensors: Tensor | None) -> list[Tensor | None]:
    return [x if x is None else x.contiguous() for x in tensors]
