"""The fast forms of the rule against its definition in float64."""

import functools
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastweight._ops.ttt_rule import cpu, portable, reference
from support.forms import assert_all_close, results_and_gradients, using_threads
from support.ttt_rule import rule_inputs

# The gradients pass through the inner norm three times, and through each mini-batch's update.
# Errors reach 1e-5 of a tensor's largest entry, in float32 on either form.
TOLERANCE = 1e-4
each_inner_model = pytest.mark.parametrize("is_mlp", [False, True], ids=["linear", "mlp"])


def without_state(rule):
    return lambda *inputs: rule(*inputs[:-3], None, None, None)


def exact(inputs, wrap=lambda rule: rule):
    return results_and_gradients(wrap(reference.ttt_rule), inputs, torch.float64)


@each_inner_model
@pytest.mark.parametrize(
    ("length", "size", "span", "reset_share"),
    [(1, 32, 16, 0), (70, 16, 16, 0), (67, 6, 5, 0.1), (45, 18, 40, 0.02), (5, 4, 1, 0.2)],
)
def test_the_kernels_match_the_definition(each_library, is_mlp, length, size, span, reset_share):
    inputs = rule_inputs(is_mlp, 2, length, 2, size, span, reset_share)
    assert_all_close(results_and_gradients(cpu.ttt_rule, inputs), exact(inputs), TOLERANCE)


cases = st.tuples(
    st.booleans(),
    st.integers(1, 3),
    st.integers(1, 80),
    st.integers(1, 3),
    st.sampled_from([4, 8, 10, 24]),
    st.sampled_from([1, 2, 3, 8, 16, 17, 70]),
    st.sampled_from([0, 0.03, 0.3, 1]),
)


@settings(max_examples=25)
@given(cases, st.booleans())
def test_the_forms_agree_on_any_shape_state_and_resets(case, has_state):
    torch.manual_seed(0)
    inputs, wrap = rule_inputs(*case), (lambda rule: rule) if has_state else without_state
    expected = exact(inputs, wrap)
    assert_all_close(results_and_gradients(wrap(cpu.ttt_rule), inputs), expected, TOLERANCE)
    dual = results_and_gradients(wrap(portable.ttt_rule), inputs, torch.float64)
    assert_all_close(dual, expected, 1e-10)  # The same sums in float64, in another order.


def in_pieces(rule, cuts, *inputs):
    tokens, learned, resets, state = inputs[:4], inputs[4:8], inputs[8], inputs[9:]
    outputs = []
    for piece in itertools.starmap(slice, itertools.pairwise([0, *cuts, resets.shape[1]])):
        out, *state = rule(*(x[:, piece] for x in tokens), *learned, resets[:, piece], *state)
        outputs.append(out)
    return torch.cat(outputs, dim=1), *state


@settings(max_examples=25)
@given(cases, st.sets(st.integers(1, 79), min_size=1, max_size=5))
def test_pieces_give_the_results_and_gradients_of_the_whole(case, cuts):
    torch.manual_seed(0)
    inputs, cuts = rule_inputs(*case), sorted(cut for cut in cuts if cut < case[2])
    whole = results_and_gradients(portable.ttt_rule, inputs, torch.float64)
    for rule in (cpu.ttt_rule, portable.ttt_rule):
        pieces = results_and_gradients(functools.partial(in_pieces, rule, cuts), inputs)
        assert_all_close(pieces, whole, TOLERANCE)


@each_inner_model
@pytest.mark.parametrize("used", [0, 1, 2], ids=["output", "weights", "gradient_sum"])
def test_the_loss_may_depend_on_one_result_alone(with_kernels, is_mlp, used):
    torch.manual_seed(0)
    inputs = rule_inputs(is_mlp, 3, 150, 2, 8, 16, 0.01)
    found, expected = (
        results_and_gradients(lambda *x, rule=rule: rule(*x)[used], inputs, dtype)
        for rule, dtype in ((cpu.ttt_rule, None), (portable.ttt_rule, torch.float64))
    )
    assert_all_close(found, expected, TOLERANCE)


@each_inner_model
def test_the_thread_count_changes_no_bit(each_library, is_mlp):
    inputs, results = rule_inputs(is_mlp, 3, 100, 3, 10, 12, 0.05), []
    for threads in (1, 4):
        with using_threads(threads):
            results.append(results_and_gradients(cpu.ttt_rule, inputs))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@each_inner_model
def test_a_row_that_overflows_spoils_no_other(with_kernels, is_mlp):
    inputs = rule_inputs(is_mlp, 2, 21, 1, 6, 16, 0)
    sound = results_and_gradients(cpu.ttt_rule, inputs)
    inputs[1][0] = torch.inf
    with using_threads(1):
        found = results_and_gradients(cpu.ttt_rule, inputs)
    for index in (0, 1, 2, 4, 5, 6, 7):  # The results and the tokens' gradients.
        assert torch.equal(found[index][1], sound[index][1])


def test_a_position_out_of_range_wraps_round(with_kernels):
    *inputs, _ = rule_inputs(False, 2, 9, 1, 4, 4, 0)
    for rule in (cpu.ttt_rule, portable.ttt_rule, reference.ttt_rule):
        found, expected = (rule(*inputs, torch.tensor(x)) for x in ([-1, 2**40 + 2], [3, 2]))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = {}

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        results = operation(*arguments, **keywords or {})
        for storage in (x.untyped_storage() for x in tree_leaves(results) if torch.is_tensor(x)):
            self.sizes[StorageWeakRef(storage)] = storage.nbytes()
        return results


def states_kept(rule, inputs):
    """The memory that a forward pass leaves in use, as a multiple of the fast weights'."""
    with Allocations() as allocations:
        results = rule(*(x.requires_grad_(x.is_floating_point()) for x in inputs))
    assert results[0].requires_grad
    alive = sum(size for storage, size in allocations.sizes.items() if not storage.expired())
    return alive / inputs[9].nbytes


def test_training_keeps_checkpoints_and_not_mini_batches(with_kernels, monkeypatch):
    inputs, mini_batches = rule_inputs(True, 1, 512, 1, 64, 16, 0), 512 // 16
    assert states_kept(cpu.ttt_rule, inputs) < mini_batches / 2
    assert states_kept(portable.dual_form, inputs) < mini_batches
    monkeypatch.setattr(portable, "_TOKENS_PER_CHECKPOINT", 999)  # Nothing is then computed again.
    assert states_kept(portable.dual_form, inputs) > 2 * mini_batches
