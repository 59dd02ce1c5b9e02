"""Taking the paths that a GPU would take, on a machine without one."""

import contextlib
from unittest import mock

from triton.backends.compiler import GPUTarget

from fastweight._axiom import rule as axiom
from fastweight._model import ttt_network  # noqa: F401 (it brings in every operation)
from fastweight._model.mixers import attention
from fastweight._ops import delta_mixer, forms, triton_support


class AbsentCard:
    """A driver for Triton with which it can compile, but not launch."""

    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: capability  # Triton keeps what it compiles by device.
        self.get_current_stream = lambda device: 0


@contextlib.contextmanager
def using_triton_forms():
    """For tensors on any device, and as if each kernel had passed its check."""
    with contextlib.ExitStack() as stack:
        for module, name, answer in (
            (forms, "runs_natively", False),
            (forms, "runs_on_triton", True),
            (attention, "_trains_on_a_gpu", True),
            (axiom, "_check_on_card", True),
            (delta_mixer, "_first_sound_form", "The delta mixer"),
        ):
            stack.enter_context(mock.patch.object(module, name, always(answer)))
        checks = dict.fromkeys(triton_support._CHECKS, always(True))
        stack.enter_context(mock.patch.dict(triton_support._CHECKS, checks))
        yield


def always(answer):
    return lambda *arguments: answer
