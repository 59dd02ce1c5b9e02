"""Each Triton kernel against its definition in float64."""

import functools

import pytest
import torch
import torch.nn.functional as F

from support.forms import assert_all_close
from support.recall import some_evidence
from support.triton_forms import DEVICE, TOLERANCE, check, each_type

pytest.importorskip("triton")

from fastweight._axiom.rule import Inner
from fastweight._axiom.rule import cuda as axiom_cuda
from fastweight._axiom.rule import reference as axiom
from fastweight._ops.add_norm import cpu as add_norm_cpu
from fastweight._ops.add_norm import cuda as add_norm_cuda
from fastweight._ops.add_norm import portable as add_norm
from fastweight._ops.delta_mixer import cuda as mixer_cuda
from fastweight._ops.delta_mixer import portable as mixer
from fastweight._ops.delta_rule import reference
from fastweight._ops.head import cuda as head_cuda
from fastweight._ops.head import portable as head
from fastweight._ops.mlp import cuda as mlp_cuda
from fastweight._ops.mlp import portable as mlp
from fastweight._recall.gate import portable as gate
from fastweight._recall.gate.cuda import SparseStep
from fastweight._recall.spec import DEFAULT_SPEC as SPEC

mix_token_by_token = functools.partial(mixer.mix, rule=reference.delta_rule)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mixer_inputs(length, dtype, reset_share=0.0, batch=2):
    projected, taps = torch.randn(batch, length, 4 * 64 + 4), torch.randn(4, 3 * 64)
    if dtype != torch.float32:
        # Where q·k is near 0 after a reset, the output's norm magnifies their rounding 300 times.
        projected[..., 64:128] = projected[..., :64] + 0.5 * projected[..., 64:128]
        taps[:, 64:128] = taps[:, :64]
    return [
        projected.to(dtype),
        taps,
        torch.randn(4) + 2,
        torch.rand(batch, length) < reset_share,
        torch.randn(batch, 3, 3 * 64),
        torch.randn(batch, 2, 32, 32),
    ]


@each_type
@pytest.mark.parametrize(
    ("length", "reset_share"), [(1, 0), (2, 0.5), (3, 0), (32, 0.3), (65, 0), (70, 0.1)]
)
def test_delta_mixer(dtype, length, reset_share):
    # The terms of the bias's gradient mostly cancel, and their rounding errors do not.
    inputs = mixer_inputs(length, dtype, reset_share)
    check(mixer_cuda.mix, mix_token_by_token, inputs, dtype, slack=2)


@each_type
def test_one_token_repeated_at_the_full_rate_stays_accurate(dtype):
    projected, taps, _, *rest = mixer_inputs(64, dtype, batch=1)
    repeated = projected[:, :1].repeat(1, 64, 1)
    inputs = [repeated, taps, torch.full((4,), 12.0), *rest]
    found = mixer_cuda.mix(*(x.to(DEVICE) for x in inputs))
    exact = mix_token_by_token(*(x.double() if x.is_floating_point() else x for x in inputs))
    assert_all_close([x.cpu() for x in found], exact, TOLERANCE[dtype])


def test_a_gate_that_is_shut_costs_later_tokens_no_precision():
    inputs = mixer_inputs(40, torch.float32, batch=1)
    inputs[0][0, 5, -2:] = -1e4
    check(mixer_cuda.mix, mix_token_by_token, inputs, torch.float32)


def test_the_delta_mixer_has_second_derivatives():
    def penalty(form):
        def function(projected, *rest):
            out = form(projected, *rest)[0]
            return torch.autograd.grad(out.sum(), projected, create_graph=True)[0]

        return function

    inputs = mixer_inputs(5, torch.float32)
    check(penalty(mixer_cuda.mix), penalty(mix_token_by_token), inputs, torch.float32)


@each_type
@pytest.mark.parametrize(("rows", "size"), [(45, 3), (300, 70), (9, 2100)])
def test_add_norm(dtype, rows, size):
    inputs = (torch.randn(2, rows, size), torch.randn(2, rows, size).to(dtype), torch.randn(size))
    forms = [functools.partial(form.add_norm, dropout=0.0) for form in (add_norm_cuda, add_norm)]
    check(*forms, inputs, dtype)
    check(*[lambda *xs, form=form: form(None, *xs)[1] for form in forms], inputs[1:], dtype)
    check(*[lambda *xs, form=form: form(None, *xs)[0] for form in forms], inputs[1:], dtype)


def test_dropout_has_the_mask_of_the_cpu_kernel_in_both_directions():
    branch, weight, seed = torch.ones(40, 250), torch.ones(250), torch.tensor(2**32 - 5)
    expected, _ = add_norm_cpu._add_norm(None, branch, weight, 0.25, seed)
    branch, weight, seed = branch.to(DEVICE).requires_grad_(), weight.to(DEVICE), seed.to(DEVICE)
    total, _ = add_norm_cuda._AddNorm.apply(None, branch, weight, 0.25, seed)
    total.sum().backward()
    torch.testing.assert_close(total.cpu(), expected)
    assert torch.equal(branch.grad, total)


@each_type
def test_mlp(dtype):
    inputs = [torch.randn(shape).to(dtype) / 2 for shape in ((2, 50, 17), (51, 17), (17, 51))]
    check(mlp_cuda.mlp, mlp.mlp, inputs, dtype)


@each_type
@pytest.mark.parametrize("vocab_size", [3, 9001])
def test_head_loss(dtype, vocab_size):
    targets = torch.randint(vocab_size, (2, 20))
    targets[0, ::7] = head.IGNORED
    inputs = (torch.randn(2, 20, 16).to(dtype), 0.3 * torch.randn(vocab_size, 16), targets)

    def plain(hidden, weight, targets, reduction="sum"):
        return F.cross_entropy((hidden @ weight.T).mT, targets, reduction=reduction)

    check(functools.partial(head.head_loss, form=head_cuda.LOSS), plain, inputs, dtype)
    found = head.token_losses(*(x.to(DEVICE) for x in inputs), head_cuda.LOSS).cpu()
    assert_all_close([found], [plain(inputs[0].float(), *inputs[1:], "none")], TOLERANCE[dtype])


@each_type
@pytest.mark.parametrize(("vocab_size", "rows"), [(5, 30), (300, 90), (9001, 20)])
def test_recalls_gate(dtype, vocab_size, rows):
    evidence = some_evidence(vocab_size, rows)
    targets = torch.randint(vocab_size, (rows,))
    targets[::3], targets[1::3] = evidence.candidates[::3, 0], evidence.recent[1::3, 2]
    targets[targets < 0] = head.IGNORED
    weights = gate.new_gate_weights(SPEC, vocab_size)
    weights += 0.2 * torch.randn_like(weights)
    hidden, matrix = (
        torch.randn(rows, 16).round().to(dtype),  # Exact products, so that no ReLU can flip.
        (3 * torch.randn(vocab_size + SPEC.gate_rows, 16)).round() / 8,
    )
    inputs, rest = (hidden, matrix, weights), (SPEC, evidence.to(DEVICE), targets.to(DEVICE))

    def plain(*inputs, reduction="sum"):
        return F.nll_loss(gate.log_probs(*inputs, SPEC, evidence), targets, reduction=reduction)

    check(
        lambda *inputs: gate.gated_loss(*inputs, *rest, SparseStep), plain, inputs, dtype, slack=2
    )
    found = gate.gated_token_losses(*(x.to(DEVICE) for x in inputs), *rest, SparseStep).cpu()
    expected = plain(hidden.float(), matrix, weights, reduction="none")
    assert_all_close([found], [expected], TOLERANCE[dtype])


def check_axiom(length, d, is_gated, stabilize, is_cut, spread=0.1):
    def with_inner(form):
        def rule(qkv, rate, keep, state, resets, gain, bias, surprise):
            inner = Inner(gain, bias, *surprise, 1e-4, stabilize, is_cut)
            return form(qkv, rate, keep if is_gated else None, state, resets, inner)

        return rule

    resets = torch.rand(2, length) < 0.05
    resets[0, 32:33] = resets[1, 31:32] = True  # On either side of a chunk's edge.
    inputs = [
        torch.randn(2, length, 3 * d),
        0.03 * (torch.rand(2, length) - 0.2),
        1 - 0.3 * torch.rand(2, length) ** 3,
        torch.eye(d) + spread * torch.randn(2, d, d),
        resets,
        *(1 + 0.2 * torch.randn(d), 0.3 * torch.randn(d)),
        torch.tensor([0.4, 1.5 * d**0.5]),
    ]
    # Layer norms enlarge the roundings of the tokens before them.
    check(*map(with_inner, (axiom_cuda.axiom_rule, axiom.axiom_rule)), inputs, torch.float32, 4)


@pytest.mark.parametrize("is_cut", [False, True], ids=["window", "token"])
@pytest.mark.parametrize(
    ("length", "d", "is_gated", "stabilize"),
    [(1, 8, True, False), (5, 19, False, True), (37, 19, True, True), (66, 16, False, False)],
)
def test_axiom(length, d, is_gated, stabilize, is_cut):
    check_axiom(length, d, is_gated, stabilize, is_cut)


def test_axiom_clamps_its_state_on_a_slower_path_and_says_so(caplog):
    axiom_cuda._warn_of_clamping.cache_clear()
    check_axiom(4, 19, is_gated=True, stabilize=True, is_cut=False, spread=6.0)
    assert "near their limit" in caplog.text


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's NumPy sees the NaN.
def test_a_nan_or_a_target_past_the_vocabulary_reaches_the_loss():
    x, up, down, weight = (
        torch.randn(shape, device=DEVICE) for shape in ((4, 20), (40, 20), (20, 40), (33, 20))
    )
    x[1, 3] = torch.nan
    targets = torch.tensor([0, 0, 32, 33], device=DEVICE)
    losses = head.token_losses(mlp_cuda.mlp(x, up, down), weight, targets, head_cuda.LOSS)
    assert losses.isnan().tolist() == [False, True, False, True]
