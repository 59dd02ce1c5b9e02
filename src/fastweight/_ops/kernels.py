"""Calls the compiled kernels on tensors."""

import ctypes
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fastweight._errors import InputError
from fastweight._ops.kernel_library import (
    CHOICE_VARIABLE,
    HOW_TO_BUILD,
    instruction_set_of,
    library,
)

ACTIVATION_TYPES = (torch.float32, torch.bfloat16)
ROWS_IN_A_BLOCK = 64  # kBlock in csrc/common/rows.h

Argument = Tensor | int | float | None
Function = TypeVar("Function", bound=Callable[..., object])

_C_TYPES: dict[type, Any] = {
    bool: ctypes.c_int64,
    int: ctypes.c_int64,
    float: ctypes.c_double,
    type(None): ctypes.c_void_p,
}


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the seconds that importing dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiled
def is_loaded(instruction_set: str | None = None) -> bool:
    """Whether there are kernels, or whether they are those of one instruction set."""
    loaded = library()
    if loaded is None or instruction_set is None:
        return loaded is not None
    return instruction_set_of(loaded) == instruction_set


def address(tensor: Tensor) -> int:
    """Where the values of a tensor lie, after checking that they do lie there, one by one."""
    if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.is_neg():
        raise InputError("The kernels need dense, contiguous tensors on the CPU.")
    pointer, size = tensor.data_ptr(), tensor.nbytes
    # A zero tensor has no memory, and FSDP frees that of the parameters that it is not using.
    storage = tensor.untyped_storage()
    if size and not (pointer and pointer + size <= storage.data_ptr() + storage.nbytes()):
        raise InputError("The kernels cannot read a tensor whose storage is missing or too small.")
    return pointer


def bind(name: str, *arguments: Argument, keep: object = None) -> Callable[[], None]:
    """Prepare `call(name, *arguments)` to be made many times.

    The result keeps the arguments alive, and `keep`, which is for whatever they point at.
    """
    function, values = _prepare(name, arguments)
    return lambda alive=(arguments, keep): function(torch.get_num_threads(), *values)  # type: ignore[misc]


def call(
    name: str, *arguments: Argument, out: Sequence[Tensor | None] = (), threads: int | None = None
) -> None:
    """Run a kernel, which takes `threads` or torch's count, `arguments` and then `out`.

    Tensors arrive as pointers, None as null, integers as int64 and floats as double. The kernel
    checks nothing, so the caller answers for shapes and types. `out` is only for tensors that the
    caller has just allocated, contiguous and beside an argument, whose storage needs no check.
    """
    function, values = _prepare(name, arguments, out)
    usual = torch.get_num_threads()
    if threads is None or threads == usual:
        function(usual, *values)
        return
    torch.set_num_threads(threads)  # The kernels run on torch's threads.
    try:
        function(threads, *values)
    finally:
        torch.set_num_threads(usual)


def _lend_threads(loaded: ctypes.CDLL) -> None:
    """Until then, its kernels run on the calling thread alone."""
    # Windows finds a loaded library by its name, and the others search a module's dependencies.
    name = "torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__
    loaded.use_thread_pool(ctypes.CDLL(name).torch_parallel_for)


def _prepare(
    name: str, arguments: tuple[Any, ...], out: Sequence[Tensor | None] = ()
) -> tuple[Any, list[Any]]:
    loaded = library()
    if loaded is None:
        cure = f"Unset {CHOICE_VARIABLE}." if os.getenv(CHOICE_VARIABLE) else HOW_TO_BUILD
        raise InputError(f"{name} needs fastweight's compiled kernels. {cure}")
    function = getattr(loaded, name)
    if function.argtypes is None:
        _lend_threads(loaded)
        types = [_C_TYPES.get(type(x), ctypes.c_void_p) for x in (*arguments, *out)]
        function.restype, function.argtypes = None, [ctypes.c_int64, *types]
    # Asking whether something is a Tensor is slow when it is not one.
    values = [x if type(x) in _C_TYPES else address(x) for x in arguments]
    return function, values + [x if x is None else x.data_ptr() for x in out]
