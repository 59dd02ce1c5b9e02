"""What can be checked about the Triton kernels on any machine."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fastweight import _ops
from fastweight._ops import delta_mixer, triton_support, window_attention
from support.triton_forms import DEVICE

pytest.importorskip("triton")

COMPILER = Path(__file__).parents[1] / "support" / "compile_kernels.py"
LEAST_SHARED_MEMORY = 99 << 10  # For a block on the GeForce cards since Ampere.


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_for_ampere_and_hopper(tmp_path, capability):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, COMPILER, str(capability), "bfloat16"]
    shared_memory = json.loads(subprocess.check_output(command, env=environment))
    source = "".join(path.read_text() for path in Path(_ops.__path__[0]).rglob("*/*.py"))
    assert set(shared_memory) == set(re.findall(r"@triton\.jit.*\ndef ([a-z]\w+)", source))
    assert max(shared_memory.values()) <= LEAST_SHARED_MEMORY


def test_the_kernels_pass_the_checks_that_precede_their_first_use(caplog):
    with torch.inference_mode():
        assert delta_mixer._check_kernels(DEVICE, torch.float16, 1, True)
    assert window_attention._is_sound(DEVICE, torch.float16, 1, 32)
    assert not caplog.text


def wrong_gradient(x):
    return 1.2 * x.square() - 0.2 * x.square().detach()


def crashes(x):
    raise RuntimeError("unsupported Triton")


@pytest.mark.parametrize(
    ("form", "complaint"),
    [
        (lambda x: 1.1 * x.square(), "is off by 10.0%"),
        (wrong_gradient, "is off by 20.0%"),
        (lambda x: x.square() * torch.nan, "is off by nan%"),
        (crashes, "unsupported Triton"),
    ],
)
def test_a_kernel_that_disagrees_or_fails_is_dropped_with_a_warning(caplog, form, complaint):
    def example(generator):
        return [torch.randn(9, generator=generator)]

    assert not triton_support.agrees("Squaring", form, torch.square, example, DEVICE, True)
    assert complaint in caplog.text


@pytest.mark.parametrize(
    ("capability", "complaint"), [((7, 5), "Ampere"), ((8, 0), "Triton does not start")]
)
def test_an_old_card_or_a_missing_triton_is_named(monkeypatch, caplog, capability, complaint):
    monkeypatch.delenv("FASTWEIGHT_KERNELS", raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setitem(sys.modules, "triton.runtime", None)
    assert not triton_support._has_triton.__wrapped__(torch.device("cuda"))
    assert complaint in caplog.text
