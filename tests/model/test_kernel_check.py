import ctypes

import pytest
import torch

import fastweight
from fastweight._model import kernel_check
from fastweight._ops import kernel_library
from support.forms import INSTRUCTION_SETS, using_kernels
from support.runs import assert_same_run

SETTINGS = {"d_model": 32, "layers": 1, "window": 16, "vocab_size": 280, "precision": "fp32"}
# A kernel, the place of an argument, and a change to it that makes the results a little wrong.
FAULTS = {
    "a training pass in float32": ("stack_loss", 10, lambda scale: 1.01 * scale),
    "recall's lookup": ("recall_look_up", 3, lambda width: width + 1),
    "recall's hashes": ("recall_hashes", 5, lambda width: ctypes.c_int64(width.value + 1)),
    "Muon's step": ("orthogonalise_all", 1, lambda count: 0),
}


class Spoiled:
    argtypes = ()

    def __init__(self, kernel, place, change):
        self.kernel, self.place, self.change = kernel, place, change

    def __call__(self, *arguments):
        arguments = list(arguments)
        arguments[self.place] = self.change(arguments[self.place])
        self.kernel(*arguments)


@pytest.fixture
def spoil(monkeypatch):
    """Spoils a kernel of the best library, after it has been found sound."""
    monkeypatch.setattr(kernel_library, "_distrusted", set())

    def spoil(fault):
        kernel_check._fault_of.cache_clear()  # The check also prepares each kernel for its calls.
        kernel_check.drop_faulty_kernels()
        loaded, (name, *how) = kernel_library.library(), FAULTS[fault]
        monkeypatch.setattr(loaded, name, Spoiled(getattr(loaded, name), *how))
        kernel_check._fault_of.cache_clear()

    with using_kernels(INSTRUCTION_SETS[-1]):
        yield spoil
    kernel_check._fault_of.cache_clear()


@pytest.mark.parametrize("choice", INSTRUCTION_SETS)
def test_sound_kernels_are_kept_and_no_random_number_is_used_up(choice, caplog):
    before = torch.get_rng_state()
    with using_kernels(choice):
        kernel_check.drop_faulty_kernels()
        assert kernel_library.instruction_set_of(kernel_library.library()) == choice
    assert not caplog.records
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_run_names_a_fault_and_trains_as_the_next_best_kernels_do(
    fault, spoil, corpus, tmp_path, caplog
):
    next_best = ("off", *INSTRUCTION_SETS)[-2]
    with using_kernels(next_best):
        fastweight.train(corpus, tmp_path / "expected", steps=3, **SETTINGS)
    spoil(fault)
    fastweight.train(corpus, tmp_path / "found", steps=3, **SETTINGS)
    assert f"The {INSTRUCTION_SETS[-1]} kernels give wrong results here, in {fault}," in caplog.text
    assert f"FASTWEIGHT_KERNELS={next_best} " in caplog.text
    assert_same_run(tmp_path / "found", tmp_path / "expected")
