import functools
import sys
import types

import pytest
import torch

from fastweight._ops.delta_rule import cuda, portable, reference
from fastweight.nn import TTTLayer
from support.forms import assert_all_close

CPU = torch.device("cpu")


def test_a_back_end_that_disagrees_or_fails_is_dropped_with_a_warning(caplog):
    def forgets_nothing(q, k, v, rate, log_forget, state):
        return portable.delta_rule(q, k, v, rate, log_forget.clamp(min=-1e-3), state)

    def crashes(*inputs):
        raise RuntimeError("unsupported Triton")

    assert cuda.passes_check("Good", portable.delta_rule, CPU)
    assert not caplog.text
    assert not cuda.passes_check("Wrong", forgets_nothing, CPU)
    assert "Wrong differs from the reference" in caplog.text
    assert not cuda.passes_check("Broken", crashes, CPU)
    assert "unsupported Triton" in caplog.text


def test_the_call_to_fla_fits_its_signature(monkeypatch):
    # The leading parameters and defaults are those of fla-core 0.6.2.
    def chunk_gated_delta_rule(
        q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False
    ):
        assert g.isfinite().all()
        q = q.float() * (k.shape[-1] ** -0.5 if scale is None else scale)
        out, state = reference.delta_rule(q, k.float(), v.float(), beta, g, initial_state)
        return out.to(v.dtype), state if output_final_state else None

    module = types.SimpleNamespace(chunk_gated_delta_rule=chunk_gated_delta_rule)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", module)
    assert cuda.passes_check("fla", cuda.fla_rule, CPU)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("compiling", [False, True])
# A GPU may round float32 products to TF32, 2**-11. Under bfloat16, a dozen steps round by 2**-8.
@pytest.mark.parametrize(("half", "tolerance"), [(False, 1e-3), (True, 5e-2)])
def test_the_layer_on_cuda_matches_the_cpu(request, caplog, compiling, half, tolerance):
    request.addfinalizer(functools.partial(cuda.allow_compiling, False))
    cuda.allow_compiling(compiling)
    torch.manual_seed(0)
    layer, x = TTTLayer(128), torch.randn(2, 150, 128)
    torch.nn.init.normal_(layer.out)
    results = []
    for device in ("cpu", "cuda"):
        with torch.autocast("cuda", torch.bfloat16, enabled=half):
            out, _ = layer.to(device)(x.to(device))
        grads = torch.autograd.grad(out.float().square().sum(), list(layer.parameters()))
        results.append([y.detach().float().cpu() for y in (out, *grads)])
    assert_all_close(results[1], results[0], tolerance)
    assert not caplog.text
