import math
import struct
from types import SimpleNamespace

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

from fastweight._errors import InputError
from fastweight.optim import (
    AdamW,
    LossScaler,
    Precision,
    accumulate_gradients,
    choose_precision,
    guarded_step,
)


def test_each_format_describes_itself():
    assert [(str(each), each.bytes_per_element, each.saving, each.range) for each in Precision] == [
        ("fp32", 4, 0, (2**-126, (2 - 2**-23) * 2**127)),
        ("bf16", 2, 0.5, (2**-126, (2 - 2**-7) * 2**127)),
        ("fp16", 2, 0.5, (2**-14, 65504)),
    ]


@given(st.floats(width=32, allow_nan=False))
@example(1 + 2**-8)
@example(1 + 3 * 2**-11)
@example(3 * 2**-25)
@example(65520.0)
def test_rounding_is_to_nearest_even(value):
    (bits,) = struct.unpack("I", struct.pack("f", value))
    (bf16,) = struct.unpack("f", struct.pack("I", (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000))
    fp16 = math.copysign(math.inf, value)
    if abs(value) < 65520:
        (fp16,) = struct.unpack("e", struct.pack("e", value))
    rounded = [precision.round(torch.tensor(value)) for precision in Precision]
    assert [tensor.item() for tensor in rounded] == [value, bf16, fp16]
    assert {tensor.dtype for tensor in rounded} == {torch.float32}


def learning_curve(precision):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(16, 16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
    optimizer = AdamW(model, lr=0.01)
    scaler = LossScaler("dynamic" if precision is Precision.FP16 else "none")

    def summed_loss(tokens):
        with precision.autocast("cpu"):
            logits = model(tokens)
            assert logits.dtype == precision.dtype
            return nn.functional.cross_entropy(logits, tokens * 5 % 16, reduction="sum")

    losses = []
    for _ in range(30):
        losses.append(accumulate_gradients(summed_loss, torch.randint(16, (2, 16)), 32, scaler))
        guarded_step(optimizer, scaler, loss=losses[-1], clip_norm=1)
    return torch.stack(losses)


@pytest.mark.parametrize("precision", [Precision.BF16, Precision.FP16])
def test_half_precision_losses_track_float32(precision):
    exact = learning_curve(Precision.FP32)
    assert exact[-1] < exact[0] / 10
    # This small MLP does not amplify rounding, so the runs stay within a few bfloat16 roundings.
    torch.testing.assert_close(learning_curve(precision), exact, rtol=0.02, atol=0.002)


def fast_choices(device, caplog):
    """What auto picks, and the explicit choices that draw no warning."""
    quiet = []
    for name in ("fp32", "bf16", "fp16"):
        caplog.clear()
        assert choose_precision(name, device) is Precision(name)
        if "slower than fp32" not in caplog.text:
            quiet.append(name)
    return str(choose_precision("auto", device)), " ".join(quiet)


@pytest.mark.parametrize(
    ("flags", "cap", "onednn", "expected"),
    [
        ("avx2 avx512_f", "", True, ("fp32", "fp32")),
        ("avx512_bf16", "", True, ("bf16", "fp32 bf16")),
        ("avx512_bf16", "avx2", True, ("fp32", "fp32")),
        ("avx512_bf16", "", False, ("fp32", "fp32")),
        ("avx512_bf16 avx512_fp16 amx_bf16", "", True, ("bf16", "fp32 bf16 fp16")),
        ("avx512_bf16 avx512_fp16 amx_bf16", "AVX512_CORE_BF16", True, ("bf16", "fp32 bf16")),
    ],
)
def test_a_cpus_flags_decide(monkeypatch, caplog, flags, cap, onednn, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(flags.split(), True))
    mkldnn = SimpleNamespace(is_available=lambda: True, enabled=onednn)
    monkeypatch.setattr(torch.backends, "mkldnn", mkldnn)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", cap)
    monkeypatch.delenv("DNNL_MAX_CPU_ISA", raising=False)
    assert fast_choices("cpu", caplog) == expected


@pytest.mark.parametrize(
    ("name", "major", "expected"),
    [
        ("NVIDIA A100", 8, ("bf16", "fp32 bf16 fp16")),
        ("Tesla T4", 7, ("fp16", "fp32 fp16")),
        ("NVIDIA GeForce GTX 1660", 7, ("fp32", "fp32")),
        ("NVIDIA GeForce GTX 1080", 6, ("fp32", "fp32")),
    ],
)
def test_a_cards_generation_decides(monkeypatch, caplog, name, major, expected):
    card = SimpleNamespace(name=name, major=major)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    assert fast_choices("cuda", caplog) == expected


def test_an_unknown_name_lists_the_choices():
    with pytest.raises(InputError, match="auto, fp32, bf16 or fp16"):
        choose_precision("fp8", "cpu")
