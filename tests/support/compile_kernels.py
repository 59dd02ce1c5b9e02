"""Compiles every Triton kernel for cards that need not be there, and prints its shared memory.

python -m support.compile_kernels bfloat16 80 90
"""

import json
import sys
from unittest import mock

import torch
from triton.runtime import JITFunction, driver

from support.absent_card import AbsentCard


def shared_memory(capability, dtype):
    driver.set_active(AbsentCard(capability))
    compiled, launch = {}, JITFunction.run

    def only_compile(kernel, *arguments, warmup, **keywords):
        compiled[kernel.__name__] = launch(kernel, *arguments, warmup=True, **keywords)

    with mock.patch.object(JITFunction, "run", only_compile):
        launch_all(dtype)
    assert all(kernel.metadata.target.arch == capability for kernel in compiled.values())
    return {name: kernel.metadata.shared for name, kernel in compiled.items()}


def launch_all(dtype, heads=2):
    from fastweight._axiom.rule import Inner
    from fastweight._axiom.rule.cuda import axiom_rule
    from fastweight._ops.add_norm.cuda import add_norm
    from fastweight._ops.delta_mixer.cuda import mix
    from fastweight._ops.head.cuda import LOSS
    from fastweight._ops.mlp.cuda import mlp
    from fastweight._recall.gate.cuda import SparseStep
    from fastweight._recall.gate.portable import gated_loss, new_gate_weights
    from fastweight._recall.lookup import no_evidence
    from fastweight._recall.spec import DEFAULT_SPEC as SPEC

    def zeros(*shape, dtype=torch.float32):
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    width, resets = 32 * heads, torch.zeros(1, 16, dtype=torch.bool)
    x, matrix = zeros(1, 16, width, dtype=dtype), zeros(width, width)
    projected = zeros(1, 16, 4 * width + 2 * heads, dtype=dtype)
    state = zeros(1, 3, 3 * width), zeros(1, heads, 32, 32)
    head = zeros(9001 + SPEC.gate_rows, width)
    gate = head, new_gate_weights(SPEC, 9001), SPEC, no_evidence(SPEC, 1, 16)
    tokens = zeros(1, 32, 3 * 640), zeros(1, 32), zeros(1, 32), zeros(1, 640, 640)
    inner = Inner(zeros(640), zeros(640), zeros(), zeros(), 1e-6, False, False)
    for out in (
        gated_loss(x, *gate, resets.long(), SparseStep),
        axiom_rule(*tokens, resets.repeat(1, 2), inner)[0],
        mix(projected, zeros(4, 3 * width), zeros(2 * heads), resets, *state)[0],
        add_norm(zeros(1, 16, width), x, zeros(width), 0.1)[1],
        mlp(x, matrix, matrix),
    ):
        out.sum().backward()
    LOSS.cross_entropy(torch.zeros(16, 9001, dtype=dtype), torch.zeros(16).long(), True)


if __name__ == "__main__":
    dtype = getattr(torch, sys.argv[1])
    print(json.dumps([shared_memory(int(capability), dtype) for capability in sys.argv[2:]]))
