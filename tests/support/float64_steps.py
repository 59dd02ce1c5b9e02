"""Repeats each step of a run in float64, from the run's own weights, so errors cannot build up."""

import contextlib
import copy
from collections import defaultdict
from types import SimpleNamespace
from unittest import mock

import torch.nn.functional as F
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fastweight._model.network import Network
from fastweight._model.ttt_network import TTTNetwork

# With these flags, the optimizer is handed the plain gradient of the mean loss.
UNALTERED_GRADIENTS = ("--dropout", 0, "--clip-norm", 0)


@contextlib.contextmanager
def steps_in_float64():
    """Yields each step's exact loss, and by parameter the relative errors of the run's gradients.

    Every batch must fit in one micro-batch.
    """
    found, batch = SimpleNamespace(losses=[], gradient_errors=defaultdict(list)), SimpleNamespace()

    forward, fused_pass = Network.forward, TTTNetwork.fused_pass

    def note_batch(network, inputs, *rest, **keywords):
        if keywords.get("targets") is not None:
            batch.network, batch.inputs, batch.keywords = network, inputs, keywords
        return forward(network, inputs, *rest, **keywords)

    def noting_pass(network, *settings):
        def note_and_run(inputs, targets, evidence, scale):
            batch.network, batch.inputs = network, inputs
            batch.keywords = {"targets": targets, "evidence": evidence}
            return fused(inputs, targets, evidence, scale)

        return (fused := fused_pass(network, *settings)) and note_and_run

    def compare(*_):
        network = batch.network
        twin = copy.deepcopy(network).double()
        twin.zero_grad()
        logits = twin.logits(twin(batch.inputs, evidence=batch.keywords["evidence"])[0])
        loss = F.cross_entropy(logits.flatten(0, 1), batch.keywords["targets"].flatten())
        loss.backward()
        found.losses.append(loss.item())
        for name, exact in twin.named_parameters():
            if exact.grad.any():  # At first, the zeros that end each branch let no gradient in.
                error = network.get_parameter(name).grad - exact.grad
                found.gradient_errors[name].append((error.norm() / exact.grad.norm()).item())

    with (
        register_optimizer_step_pre_hook(compare),
        mock.patch.object(Network, "forward", note_batch),
        mock.patch.object(TTTNetwork, "fused_pass", noting_pass),
    ):
        yield found
