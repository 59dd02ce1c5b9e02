import functools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from fastweight import InputError
from fastweight.nn import gated_delta_rule
from support.forms import (
    INSTRUCTION_SETS,
    assert_all_close,
    results_and_gradients,
    using_kernels,
    using_threads,
)

FORMS = [("reference", "off"), ("portable", "off"), *[("native", x) for x in INSTRUCTION_SETS]]


def problem(length, keys=32, values=32, forget="open", seed=0):
    torch.manual_seed(seed)
    q, k = F.normalize(torch.randn(2, 2, length, 3, keys), dim=-1)
    log_forget = F.logsigmoid(torch.randn(2, length, 3) + 3)
    if forget != "open":
        shut = torch.rand(2, length, 3) < (1.0 if forget == "shut" else 0.2)
        log_forget[shut] = math.log(1e-12)
    v, rate = torch.randn(2, length, 3, values), torch.rand(2, length, 3)
    return q, k, v, rate, log_forget, torch.randn(2, 3, keys, values)


def check_against_float64(backend, inputs, resets):
    rule = functools.partial(gated_delta_rule, resets=resets)
    exact = results_and_gradients(
        functools.partial(rule, backend="reference"), inputs, torch.double
    )
    found = results_and_gradients(functools.partial(rule, backend=backend), inputs)
    # Unit keys never enlarge an error, so at worst 67 tokens add a few roundings of 2**-24 each.
    assert_all_close(found, exact, 2e-5)


@pytest.mark.parametrize(("backend", "instruction_set"), FORMS)
@pytest.mark.parametrize("forget", ["open", "mixed", "shut"])
@pytest.mark.parametrize("length", [1, 17, 67])
@pytest.mark.parametrize("with_resets", [False, True])
def test_forms_agree_with_float64(backend, instruction_set, forget, length, with_resets):
    inputs = problem(length, forget=forget)
    with using_kernels(instruction_set):
        check_against_float64(backend, inputs, torch.rand(2, length) < 0.1 * with_resets)


@settings(max_examples=25)
@given(
    st.sampled_from(FORMS[1:]),
    st.integers(1, 40),
    st.sampled_from([2, 7, 32, 64, 100]),
    st.sampled_from([5, 32, 64, 128]),
    st.integers(0, 1000),
)
def test_any_head_size(form, length, keys, values, seed):
    inputs = problem(length, keys, values, seed=seed)
    with using_kernels(form[1]):
        check_against_float64(form[0], inputs, torch.rand(2, length) < 0.1)


def test_reference_agrees_with_transformers():
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

    def theirs(q, k, v, rate, log_forget, state):
        # Theirs divides the queries by the root of the head size.
        return torch_recurrent_gated_delta_rule(
            q * 32**0.5, k, v, log_forget, rate, initial_state=state, output_final_state=True
        )

    inputs = problem(37, forget="mixed")
    ours = results_and_gradients(functools.partial(gated_delta_rule, backend="reference"), inputs)
    # Both are float32 loops over 37 tokens, with a few roundings of 2**-24 to a token.
    assert_all_close(ours, results_and_gradients(theirs, inputs), 1e-5)


def test_native_is_the_default_and_gives_the_same_bits_on_any_thread_count(with_kernels):
    inputs = problem(50)
    native = results_and_gradients(functools.partial(gated_delta_rule, backend="native"), inputs)
    for threads in (1, 2, 5):
        with using_threads(threads):
            assert all(map(torch.equal, results_and_gradients(gated_delta_rule, inputs), native))


def test_wrong_shapes_are_refused_before_they_reach_the_kernel():
    q, k, v, rate, log_forget, state = problem(5)
    with pytest.raises(InputError, match="state must have shape"):
        gated_delta_rule(q, k, v, rate, log_forget, state[:1])
    with pytest.raises(InputError, match="rate must have shape"):
        gated_delta_rule(q, k, v, rate[:, :4], log_forget)
    with using_kernels("off"), pytest.raises(InputError, match="compiled kernels"):
        gated_delta_rule(q, k, v, rate, log_forget, backend="native")
