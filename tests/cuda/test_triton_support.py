"""What can be checked about the Triton kernels on any machine."""

import functools
import json
import os
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

import fastweight
from fastweight._axiom import rule as axiom
from fastweight._axiom.architecture import AxiomArchitecture
from fastweight._model import ttt_network  # noqa: F401 (it brings in every operation)
from fastweight._ops import delta_mixer, triton_support
from fastweight._ops.delta_rule import reference
from support.triton_forms import DEVICE, HAS_GPU

pytest.importorskip("triton")

from fastweight._ops import triton_math

LEAST_SHARED_MEMORY = 99 << 10  # For a block on the GeForce cards since Ampere.


def without_the_interpreter(cache, module, *arguments):
    paths = filter(None, (str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")))
    variables = {"TRITON_CACHE_DIR": str(cache), "PYTHONPATH": os.pathsep.join(paths)}
    environment = os.environ | variables | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", f"support.{module}", *arguments]
    return json.loads(subprocess.check_output(command, env=environment))


@pytest.mark.skipif(HAS_GPU, reason="the blocks are compiled for the card itself")
def test_each_block_is_one_graph_that_keeps_its_kernels(tmp_path):
    found = without_the_interpreter(tmp_path, "compile_blocks")
    # Two norms, the MLP and delta's two kernels, each forward and backward. Attention has none.
    assert [each["launches"] for each in found.values()] == [[10, 6, 10], [2]]
    assert all(each["error"] < 1e-6 for each in found.values())


def test_every_kernel_compiles_for_ampere_and_hopper(tmp_path):
    ampere, hopper = without_the_interpreter(tmp_path, "compile_kernels", "bfloat16", "80", "90")
    source = "".join(path.read_text() for path in Path(fastweight.__path__[0]).rglob("*.py"))
    launched = set(re.findall(r"@triton\.jit.*\ndef ([a-z]\w+)", source)) - set(vars(triton_math))
    for shared_memory in (ampere, hopper):
        assert set(shared_memory) == launched
        assert max(shared_memory.values()) <= LEAST_SHARED_MEMORY


def test_the_kernels_pass_the_checks_that_precede_their_first_use(caplog):
    with torch.inference_mode():
        assert delta_mixer._first_sound_form(DEVICE, torch.float16, 1, True) == "The delta mixer"
    assert axiom._is_sound(DEVICE, 24, True, True)
    assert {name: check(DEVICE) for name, check in triton_support._CHECKS.items()} == dict.fromkeys(
        ("The norm", "The MLP", "The loss", "Recall's gate"), True
    )
    assert not caplog.text


@pytest.mark.parametrize("is_sound", [True, False])
def test_axiom_takes_a_gpu_only_if_its_kernel_passes_there(monkeypatch, caplog, is_sound):
    check = axiom._check_on_card.__wrapped__
    monkeypatch.setattr(axiom, "has_triton", lambda device: True)
    monkeypatch.setattr(axiom, "_check_on_card", lambda _, *sizes: check(DEVICE, *sizes))
    if not is_sound:
        monkeypatch.setattr(axiom, "_with_triton", crashes)
    with caplog.at_level("INFO", "fastweight"):
        chosen = AxiomArchitecture().automatic_device(torch.device("cuda", 0))
    assert chosen.type == ("cuda" if is_sound else "cpu")
    assert ("has not passed its check" in caplog.text) != is_sound


def test_fla_is_tried_if_our_kernel_fails(monkeypatch, caplog):
    # The leading parameters and defaults are those of fla-core 0.6.2.
    def chunk_gated_delta_rule(
        q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False
    ):
        assert g.isfinite().all()
        q = q.float() * (k.shape[-1] ** -0.5 if scale is None else scale)
        out, state = reference.delta_rule(q, k.float(), v.float(), beta, g, initial_state)
        return out.to(v.dtype), state if output_final_state else None

    choose = functools.partial(
        delta_mixer._first_sound_form.__wrapped__, DEVICE, torch.bfloat16, 2, True
    )
    monkeypatch.setitem(delta_mixer._ON_CUDA, "The delta mixer", crashes)
    monkeypatch.setitem(sys.modules, "fla", None)
    assert choose() == "portable"
    module = types.SimpleNamespace(chunk_gated_delta_rule=chunk_gated_delta_rule, __spec__=object())
    for name in ("fla", "fla.ops.gated_delta_rule"):
        monkeypatch.setitem(sys.modules, name, module)
    assert choose() == "fla"
    assert "unsupported Triton" in caplog.text


def wrong_gradient(x):
    return 1.2 * x.square() - 0.2 * x.square().detach()


def crashes(*inputs):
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
    def example(random):
        return [random(9)]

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
