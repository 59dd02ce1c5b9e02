"""The specs that the kernels are compiled for. They take one by its number, and any floor."""

import ctypes
import functools
import json

from fastweight._errors import InputError
from fastweight._ops import kernel_library
from fastweight._progress import log
from fastweight._recall.spec import RecallSpec


def compiled_specs(floor: float) -> list[RecallSpec]:
    return _listed(kernel_library.library(), floor)


def is_compiled(spec: RecallSpec) -> bool:
    """If there are kernels and they lack it, a warning says so once."""
    return _find(kernel_library.library(), spec) is not None


def number_of(spec: RecallSpec) -> int:
    if (number := _find(kernel_library.library(), spec)) is None:
        raise InputError("There are no kernels for this model's recall.")
    return number


def numbered_spec(number: int, floor: float = 0.0) -> RecallSpec:
    if number not in range(len(specs := compiled_specs(floor))):
        raise InputError(f"The kernels have no spec of recall with the number {number}.")
    return specs[number]


@functools.cache
def _listed(library: ctypes.CDLL | None, floor: float) -> list[RecallSpec]:
    if library is None:
        return []
    library.recall_specs.restype = ctypes.c_char_p
    return [RecallSpec.from_json(x | {"floor": floor}) for x in json.loads(library.recall_specs())]


@functools.cache
def _find(library: ctypes.CDLL | None, spec: RecallSpec) -> int | None:
    if spec in (specs := _listed(library, spec.floor)):
        return specs.index(spec)
    if library is not None:
        log.warning("The kernels are not compiled for this model's recall, so it is much slower.")
    return None
