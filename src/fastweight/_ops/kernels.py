"""Finds the compiled kernels for this processor and calls them."""

import ctypes
import functools
import os
import sysconfig
from pathlib import Path

import torch
from torch import Tensor

from fastweight._errors import InputError
from fastweight._progress import log

INSTRUCTION_SETS = ("generic", "avx2", "avx512")
CHOICE_VARIABLE = "FASTWEIGHT_KERNELS"


def _open(instruction_set: str) -> ctypes.CDLL:
    # An editable install keeps the libraries in site-packages, away from the source.
    for folder in (Path(__file__).parents[1], Path(sysconfig.get_path("platlib"), "fastweight")):
        path = folder / f"kernels-{instruction_set}.so"
        if path.is_file():
            return ctypes.CDLL(str(path))
    raise FileNotFoundError("it was installed without a C++ compiler")


def supported_instruction_sets() -> tuple[str, ...]:
    return INSTRUCTION_SETS[: _open("generic").best_instruction_set() + 1]


@functools.cache
def library() -> ctypes.CDLL | None:
    """The fastest kernels that run here, or None if there are none or they are turned off."""
    choice = os.environ.get(CHOICE_VARIABLE)
    if choice == "off":
        return None
    try:
        supported = supported_instruction_sets()
        if choice and choice not in supported:
            raise InputError(
                f"{CHOICE_VARIABLE}={choice} is not available on this processor. "
                f"Unset it, or use one of: {', '.join(supported)}, off."
            )
        return _open(choice or supported[-1])
    except OSError as error:
        log.warning(
            "fastweight has no native CPU kernels (%s), so it uses its slower PyTorch path. "
            "Install GCC or Clang, then reinstall fastweight.",
            error,
        )
        return None


def are_in_use(instruction_set: str) -> bool:
    loaded = library()
    return loaded is not None and loaded._name.endswith(f"-{instruction_set}.so")


def call(name: str, *arguments: Tensor | int | float | None) -> None:
    """Run a kernel, which takes torch's thread count and then `arguments`.

    Tensors arrive as pointers, None as null, integers as int64 and floats as double. The kernel
    checks nothing, so the caller answers for shapes and types.
    """
    converted: list[object] = [ctypes.c_int64(torch.get_num_threads())]
    for argument in arguments:
        if isinstance(argument, Tensor):
            if not (argument.is_cpu and argument.is_contiguous()):
                raise ValueError(f"{name} needs contiguous tensors on the CPU")
            converted.append(ctypes.c_void_p(argument.data_ptr()))
        elif isinstance(argument, float):
            converted.append(ctypes.c_double(argument))
        else:
            converted.append(None if argument is None else ctypes.c_int64(argument))
    getattr(library(), name)(*converted)
