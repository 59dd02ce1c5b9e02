"""Finds the compiled kernels for this processor. It needs no torch, which is slow to import."""

import ctypes
import functools
import os
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from fastweight._errors import InputError
from fastweight._progress import log

INSTRUCTION_SETS = ("generic", "avx2", "avx512")
CHOICE_VARIABLE = "FASTWEIGHT_KERNELS"


def _open(instruction_set: str) -> ctypes.CDLL:
    # The first OpenMP runtime to be loaded serves torch too, so it must be torch's own.
    if (torch := find_spec("torch")) and torch.origin:
        for runtime in Path(torch.origin).parent.glob("lib/libgomp.so.1"):
            ctypes.CDLL(str(runtime))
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
