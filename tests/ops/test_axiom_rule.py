import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastweight._axiom.rule import axiom_rule
from fastweight._axiom.rule.reference import STATE_LIMIT, Inner
from fastweight._errors import InputError
from support.axiom import FAST_FORMS, each_mode, use_form

each_gradient = pytest.mark.parametrize("cut", [True, False], ids=["token", "window"])


def problem(batch=3, length=37, d=19, gate=True, rate=0.03, resets=0.05, spread=0.1, seed=0):
    torch.manual_seed(seed)
    return {
        "qkv": torch.randn(batch, length, 3 * d),
        "rate": rate * (torch.rand(batch, length) - 0.2),
        "keep": 1 - 0.3 * torch.rand(batch, length) ** 3 if gate else None,
        "state": torch.eye(d) + spread * torch.randn(batch, d, d),
        "resets": torch.rand(batch, length) < resets,
        "gain": 1 + 0.2 * torch.randn(d),
        "bias": 0.3 * torch.randn(d),
        "sharpness": torch.tensor(0.4),
        "threshold": torch.tensor(1.5 * d**0.5),
    }


def solve(inputs, backend, stabilize=True, cut=False, dtype=torch.float32):
    """The output, the last state, and every gradient of a random projection of the two."""
    leaves = {
        name: x.to(dtype).clone().requires_grad_()
        for name, x in inputs.items()
        if x is not None and x.is_floating_point()
    }
    values = list((inputs | leaves).values())
    output, state = axiom_rule(*values[:5], Inner(*values[5:], 1e-4, stabilize, cut), backend)
    generator = torch.Generator().manual_seed(1)
    sum((x * torch.randn(x.shape, generator=generator)).sum() for x in (output, state)).backward()
    return {"output": output, "final": state} | {name: x.grad for name, x in leaves.items()}


def assert_matches_reference(inputs, backend, stabilize, cut, tolerance=2e-4):
    """Each token adds a few roundings of 2**-24, and layer norms enlarge those before it."""
    expected = solve(inputs, "reference", stabilize, cut, torch.float64)
    for name, actual in solve(inputs, backend, stabilize, cut).items():
        if expected[name] is None:
            assert actual is None, name
        else:
            # A scalar's gradient is a sum that may cancel, and is then no measure of its terms.
            scale = max(expected[name].abs().max(), 0.1)
            assert (actual - expected[name]).abs().max() <= tolerance * scale, name


@each_gradient
@each_mode
@pytest.mark.parametrize("form", FAST_FORMS)
def test_values_and_gradients_match_the_reference(form, stabilize, gate, cut):
    with use_form(form) as backend:
        assert_matches_reference(problem(gate=gate), backend, stabilize, cut)


@each_gradient
@pytest.mark.parametrize("gate", [False, True])
@pytest.mark.parametrize("form", FAST_FORMS)
def test_gradients_stop_at_clamped_entries(form, gate, cut):
    inputs = problem(length=12, gate=gate, rate=8.0, spread=6.0)
    with use_form(form) as backend:
        assert_matches_reference(inputs, backend, True, cut)
        first = solve(problem(length=1, gate=gate, spread=6.0), backend)["final"]
    assert (first.min(), first.max()) == (-STATE_LIMIT, STATE_LIMIT)


@pytest.mark.parametrize("form", FAST_FORMS)
def test_gate_gradient_stays_accurate_over_a_long_window(form):
    with use_form(form) as backend:
        assert_matches_reference(problem(1, 300, 8, resets=0), backend, True, False)


@settings(max_examples=25)
@given(
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 9), st.sampled_from([4, 7, 16, 33, 64])),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    resets=st.sampled_from([0, 0.3, 1]),
    form=st.sampled_from(FAST_FORMS),
)
def test_any_size_and_any_resets(sizes, flags, resets, form):
    with use_form(form) as backend:
        inputs = problem(*sizes, gate=flags[0], resets=resets)
        # Four values may by chance have a tiny spread, by which their layer norm then divides.
        assert_matches_reference(inputs, backend, *flags[1:], tolerance=1e-3)


@pytest.mark.parametrize("form", FAST_FORMS)
def test_zero_keys_and_errors_give_finite_gradients(form):
    inputs = problem(length=4)
    inputs["qkv"].zero_()
    inputs["bias"].zero_()
    with use_form(form) as backend:
        assert all(x.isfinite().all() for x in solve(inputs, backend).values())


@each_gradient
def test_only_the_window_gradient_reaches_earlier_tokens(cut):
    qkv, *values = problem(length=3, resets=0).values()
    qkv.requires_grad_()
    output, _ = axiom_rule(qkv, *values[:4], Inner(*values[4:], 1e-6, False, cut), "reference")
    output[:, -1, 0].sum().backward()
    assert qkv.grad[:, -1].any()
    assert qkv.grad[:, :-1].any() == (not cut)


def test_native_bits_do_not_depend_on_the_thread_count():
    inputs, before, results = problem(batch=5), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            with use_form("generic") as backend:
                results.append(solve(inputs, backend))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_without_kernels_the_default_is_portable_and_native_is_refused():
    inputs = problem(length=3)
    with use_form("off"):
        torch.testing.assert_close(solve(inputs, None), solve(inputs, "portable"), rtol=0, atol=0)
        with pytest.raises(InputError, match="compiled kernels"):
            solve(inputs, "native")


def test_a_wrong_shape_never_reaches_the_kernel():
    with pytest.raises(InputError, match=r"state has shape \(2, 19, 19\)"):
        solve(problem() | {"state": torch.zeros(2, 19, 19)}, None)
