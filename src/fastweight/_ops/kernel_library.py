"""Finds the compiled kernels for this processor. It needs no torch, which is slow to import."""

import ctypes
import functools
import os
import sys
import sysconfig
from pathlib import Path

from fastweight._errors import InputError
from fastweight._progress import log

INSTRUCTION_SETS = ("generic", "avx2", "avx512")
CHOICE_VARIABLE = "FASTWEIGHT_KERNELS"
_COMPILERS = {
    "win32": "Put MinGW-w64's g++ or LLVM's clang++ on the PATH, since MSVC cannot build them",
    "darwin": "Run `xcode-select --install`",
}
# Without the flag, pip would install the wheel that it built before.
HOW_TO_BUILD = (
    f"{_COMPILERS.get(sys.platform, 'Install g++ or clang++')}. Then install fastweight again, "
    "with pip's --force-reinstall --no-deps --no-cache-dir."
)

_distrusted: set[str] = set()


def _open(instruction_set: str) -> ctypes.CDLL:
    # An editable install keeps the libraries in site-packages, away from the source.
    for folder in (Path(__file__).parents[1], Path(sysconfig.get_path("platlib"), "fastweight")):
        path = folder / f"kernels-{instruction_set}.so"
        if path.is_file():
            return ctypes.CDLL(str(path))
    raise FileNotFoundError("it was installed without GCC or Clang")


def supported_instruction_sets() -> tuple[str, ...]:
    return INSTRUCTION_SETS[: _open("generic").best_instruction_set() + 1]


def instruction_set_of(loaded: ctypes.CDLL) -> str:
    return loaded._name.rpartition("-")[2].removesuffix(".so")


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
        allowed = supported[: supported.index(choice) + 1] if choice else supported
        trusted = [name for name in allowed if name not in _distrusted]
        return _open(trusted[-1]) if trusted else None
    except OSError as error:
        log.warning(
            "fastweight has no native CPU kernels (%s), so it uses its slower PyTorch path. %s",
            error,
            HOW_TO_BUILD,
        )
        return None


def distrust(fault: str) -> None:
    """From here on, this process takes the next best kernels."""
    faulty = library()
    assert faulty is not None
    _distrusted.add(name := instruction_set_of(faulty))
    library.cache_clear()
    choice = instruction_set_of(loaded) if (loaded := library()) else "off"
    log.warning(
        f"The {name} kernels give wrong results here, in {fault}, so this run takes a slower path. "
        f"Set {CHOICE_VARIABLE}={choice} for other commands too, and please report it."
    )
