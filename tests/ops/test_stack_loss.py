import copy
import sys

import psutil
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fastweight import InputError
from fastweight._ops.head import IGNORED
from fastweight._recall.compiled import compiled_specs
from support.forms import INSTRUCTION_SETS, assert_all_close, using_kernels, using_threads
from support.networks import START, random_network
from support.recall import some_evidence

VOCABULARY = 50


def random_batch(network, windows, length):
    tokens, targets = torch.randint(network.shape.vocab_size, (2, windows, length))
    tokens[-1, length // 2], targets[0, 1::3] = START, IGNORED
    if network.recall is None:
        return tokens, targets, None
    found = some_evidence(network.shape.vocab_size, windows * length, network.recall.spec)
    return tokens, targets, found.map(lambda each: each.unflatten(0, (windows, length)))


def with_gradients(network, loss):
    results = [loss.detach(), *(each.grad for each in network.parameters())]
    network.zero_grad()
    return [each.to(torch.float64, copy=True) for each in results]


def by_autograd(network, batch, scale=1.0):
    tokens, targets, evidence = batch
    loss = network(tokens, targets=targets, evidence=evidence)[0]
    (scale * loss).backward()
    return with_gradients(network, loss)


def by_kernel(network, batch, scale=1.0, dtype=torch.float32):
    fused = network.fused_pass(batch[0].shape[1], dtype)
    return with_gradients(network, fused(*batch, scale))


@pytest.mark.parametrize("choice", INSTRUCTION_SETS)
@pytest.mark.parametrize("spec", compiled_specs(0.0))
@settings(max_examples=8)
@given(
    st.integers(9, 70),
    st.integers(1, 2),
    st.sampled_from([None, 1, 3]),
    st.integers(20, 90),
    st.sampled_from(["off", "corpus"]),
    st.integers(1, 5),
    st.integers(4, 70),
)
@example(32, 2, None, 128, "off", 5, 64)  # Rows that are spaced out, and a last group of one.
@example(33, 1, None, 51, "corpus", 3, 67)  # Every product has an odd depth.
def test_the_loss_and_all_gradients_are_the_networks(
    choice, spec, d_model, layers, heads, vocabulary, recall, windows, length
):
    network = random_network(vocabulary, d_model, layers, heads=heads, recall=recall, spec=spec)
    batch = random_batch(network, windows, length)
    expected = by_autograd(copy.deepcopy(network).double(), batch, 0.25)
    with using_kernels(choice):
        # The norm of a head's output magnifies float32's rounding where that output is small.
        assert_all_close(by_kernel(network, batch, 0.25), expected, 1e-3)
        # A factor has 8 bits. Rounding can also move a token across a ReLU or the floor.
        found = by_kernel(network, batch, 0.25, torch.bfloat16)
    found, expected = (torch.cat([x.flatten() for x in each[1:]]) for each in (found, expected))
    assert 1e-4 < (found - expected).norm() / expected.norm() < 0.15


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("recall", ["off", "corpus"])
def test_the_bits_are_the_same_on_any_number_of_threads(each_library, recall, dtype):
    network = random_network(VOCABULARY, 32, recall=recall)
    batch = random_batch(network, 15, 64)
    results = []
    for count in (1, 2, 3, 8):  # More than there are cores, so that groups finish out of turn.
        with using_threads(count):
            results.append(by_kernel(network, batch, dtype=dtype))
    for other in results[1:]:
        assert all(map(torch.equal, other, results[0]))


def test_dropout_draws_the_masks_of_the_blocks(with_kernels):
    network = random_network(VOCABULARY, 32).train()
    for module in (network, *network.blocks):
        module.dropout = 0.3
    batch, results = random_batch(network, 5, 64), []
    for form in (by_kernel, by_autograd):
        torch.manual_seed(3)
        results.append(form(network, batch))
    assert_all_close(*results, 1e-3)
    assert abs(results[0][0] - by_kernel(network.eval(), batch)[0]) > 0.1


def test_passes_add_up_until_the_gradients_are_cleared_and_see_new_weights(with_kernels):
    network = random_network(VOCABULARY, 32, recall="corpus")
    first, second = random_batch(network, 3, 40), random_batch(network, 4, 40)
    fused = network.fused_pass(40, torch.float32)
    for _ in range(2):
        expected = map(torch.add, by_autograd(network, first), by_autograd(network, second))
        found = with_gradients(network, fused(*first, 1.0) + fused(*second, 1.0))
        assert_all_close(found, list(expected), 1e-3)
        with torch.no_grad():
            for each in network.parameters():
                each *= 0.9


def test_what_the_kernel_does_not_know_is_left_to_autograd(with_kernels):
    def is_fused(network, window=64, dtype=torch.float32):
        return network.fused_pass(window, dtype) is not None

    assert is_fused(network := random_network())
    assert not is_fused(network, window=8192)
    assert not is_fused(network, dtype=torch.float16)
    assert not is_fused(random_network(mixer="delta,attention", attention_window=8))
    assert not is_fused(random_network().double())
    with using_kernels("off"):
        assert not is_fused(network)


@pytest.mark.parametrize("token", [-1, VOCABULARY])
def test_a_token_outside_the_vocabulary_is_refused(with_kernels, token):
    tokens = torch.tensor([[1, token]])
    with pytest.raises(InputError, match="vocabulary"):
        random_network(VOCABULARY).fused_pass(2, torch.float32)(tokens, tokens, None, 1.0)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_a_failed_allocation_is_a_memory_error_and_the_next_pass_works(with_kernels):
    import resource

    network = random_network(VOCABULARY, 256, 1)
    fused, tokens = network.fused_pass(256, torch.float32), torch.ones(4096, 256, dtype=torch.int64)
    limits = resource.getrlimit(resource.RLIMIT_AS)
    # The gradient of the input alone takes a gibibyte.
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**27, limits[1]))
    try:
        with pytest.raises(MemoryError):
            fused(tokens, tokens, None, 1.0)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert fused(tokens[:1], tokens[:1], None, 1.0).isfinite()
