"""Traces each kind of block with its Triton kernels into one graph, and prints how far its results
are from the eager ones. Dynamo needs real kernels, so the interpreter takes only their launches.
"""

import functools
import json

import torch
import torch.utils._triton
from triton.runtime import JITFunction, driver
from triton.runtime.interpreter import InterpretedFunction

from fastweight._axiom.shape import AxiomShape
from fastweight._model.building import build_network
from fastweight._model.shape import TTTShape
from support.absent_card import AbsentCard, using_triton_forms

SIZES = {"vocab_size": 50, "d_model": 32, "start_token": 0}
SHAPES = {
    "ttt": TTTShape(layers=3, mixer="delta,attention", attention_window=16, recall="off", **SIZES),
    "axiom": AxiomShape(layers=1, learned_gate=True, **SIZES),
}


def gradient(network, tokens):
    network.zero_grad()
    torch.manual_seed(1)
    network(tokens, targets=tokens.roll(-1, 1))[0].backward()
    return torch.cat([each.grad.flatten() for each in network.parameters()])


def traced(shape, tokens):
    """The network, and how many launches each of its graphs has."""
    network, launches = build_network(shape, dropout=0.1), []
    for each in network.parameters():
        torch.nn.init.normal_(each, std=0.2)

    def count_launches(graph, inputs):
        parts = [each for each in graph.modules() if isinstance(each, torch.fx.GraphModule)]
        launches.append(sum("triton" in str(x.target) for each in parts for x in each.graph.nodes))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    for block in network.block_modules():
        block.forward = torch.compile(
            block.forward, fullgraph=True, dynamic=False, backend=count_launches
        )
    gradient(network, tokens)
    return network, launches


def error_of(network, tokens):
    with torch.compiler.set_stance("fail_on_recompile"):
        found = gradient(network, tokens)
    with torch.compiler.set_stance("force_eager"):
        expected = gradient(network, tokens)
    return float((found - expected).norm() / expected.norm())


def main():
    torch.manual_seed(0)
    tokens = torch.randint(50, (1, 16))
    driver.set_active(AbsentCard(90))
    torch.utils._triton.has_triton = lambda: True  # Or dynamo would not know a kernel.
    # The interpreter changes Triton for good, so all is traced before anything is launched.
    JITFunction.run = lambda *given, **named: None
    networks = {name: traced(shape, tokens) for name, shape in SHAPES.items()}
    interpreted = functools.cache(InterpretedFunction)
    JITFunction.run = lambda kernel, *given, **named: interpreted(kernel.fn).run(*given, **named)
    JITFunction.__call__ = lambda kernel, *given, **named: interpreted(kernel.fn)(*given, **named)
    return {
        name: {"launches": launches, "error": error_of(network, tokens)}
        for name, (network, launches) in networks.items()
    }


if __name__ == "__main__":
    with using_triton_forms():
        print(json.dumps(main()))
