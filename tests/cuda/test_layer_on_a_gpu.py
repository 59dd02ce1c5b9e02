import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fastweight.nn import TTTMLP, TTTLayer, TTTLinear
from support.forms import assert_all_close
from support.triton_forms import TOLERANCE, needs_gpu

pytestmark = needs_gpu


@pytest.fixture
def layer():
    torch.manual_seed(0)
    layer = TTTLayer(64)
    torch.nn.init.normal_(layer.out)
    with torch.no_grad():  # Keys like their queries keep the output's norm from magnifying errors.
        layer.taps[:, 64:128] = layer.taps[:, :64]
    return layer


def output_and_gradients(layer, device, call=None, dtype=torch.float32):
    x = torch.randn(2, 150, 64, generator=torch.Generator().manual_seed(1)).to(device)
    layer.to(device).zero_grad()
    with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
        out, _ = (call or layer)(x)
    out.float().square().mean().backward()
    return [y.detach().float().cpu() for y in (out, *(each.grad for each in layer.parameters()))]


def kernels_run_by(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    return {event.name for event in profile.events()}


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_it_matches_the_cpu_and_uses_the_kernels(layer, caplog, dtype):
    expected = output_and_gradients(layer, "cpu")
    on_gpu = functools.partial(output_and_gradients, layer, "cuda", dtype=dtype)
    assert_all_close(on_gpu(), expected, TOLERANCE[dtype])
    assert {"rule_forward", "rule_backward"} <= kernels_run_by(on_gpu)
    assert not caplog.text


def test_it_compiles_whole_and_keeps_its_kernels(layer):
    expected = output_and_gradients(layer, "cpu")
    compiled = functools.partial(
        output_and_gradients, layer, "cuda", torch.compile(layer, fullgraph=True)
    )
    assert_all_close(compiled(), expected, TOLERANCE[torch.float32])
    assert any(name.startswith("rule_backward") for name in kernels_run_by(compiled))


@pytest.mark.parametrize("kind", [TTTLinear, TTTMLP])
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_the_papers_layers_match_the_cpu(kind, dtype):
    torch.manual_seed(0)
    layer, resets = kind(64, 2, use_gate=True, share_qk=True), torch.rand(2, 150) < 0.02
    torch.nn.init.normal_(layer.W1, std=0.2)

    def call(x):
        return layer(x, None, resets.to(x.device))

    expected = output_and_gradients(layer, "cpu", call)
    assert_all_close(output_and_gradients(layer, "cuda", call, dtype), expected, TOLERANCE[dtype])


def test_its_first_use_may_be_under_activation_checkpointing(layer):
    from fastweight._ops.delta_mixer import _first_sound_form

    _first_sound_form.cache_clear()
    recomputed = functools.partial(checkpoint, layer, use_reentrant=False)
    found, expected = (output_and_gradients(layer, x, recomputed) for x in ("cuda", "cpu"))
    assert_all_close(found, expected, TOLERANCE[torch.float32])


@pytest.mark.filterwarnings("ignore")  # The tracer warns of every branch.
def test_tracers_that_cannot_see_into_a_kernel_get_the_portable_form(layer):
    class OnlyOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = layer

        def forward(self, x):
            return self.layer(x)[0]

    module, (example, x) = OnlyOutput().cuda(), torch.randn(2, 3, 20, 64, device="cuda")
    for traced in (
        torch.export.export(module, (example,)).module(),
        torch.jit.trace(module, example),
        torch.fx.experimental.proxy_tensor.make_fx(module)(example),
        lambda x: torch.func.jvp(module, (x,), (x,))[0],
    ):
        assert_all_close([traced(x)], [module(x)], TOLERANCE[torch.float32])
