"""The training loss of a whole stack of delta blocks, and its gradients, by csrc/stack_loss.

It writes to the weights' gradients, so it is no operator. Its plain form is the network's own
`forward`, with autograd.
"""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from fastweight._errors import InputError
from fastweight._ops import kernels
from fastweight._ops.argument_checks import check, empty_like, sizes
from fastweight._ops.decode import LayerWeights
from fastweight._ops.delta_mixer import HEAD_SIZE, TAPS
from fastweight._recall.compiled import number_of
from fastweight._recall.layer import RecallLayer
from fastweight._recall.lookup import Evidence, no_evidence
from fastweight._recall.lookup.cpu import check_evidence


class StackLoss:
    """Checks the weights once, and then reads whatever they hold at each call.

    With `is_bfloat16` the factors of each matrix product are rounded, and all else stays float32.
    """

    def __init__(
        self,
        embedding: Tensor,
        norm: Tensor,
        layers: Sequence[LayerWeights],
        recall: RecallLayer | None,
        *,
        start_token: int,
        dropout: float,
        is_bfloat16: bool,
    ) -> None:
        vocab, d = sizes("embedding", embedding, 2)
        if not 0 <= dropout < 1:
            raise InputError(f"A dropout of {dropout} must be in [0, 1).")
        self._weights = [
            embedding,
            norm,
            *(x for each in layers for x in (*each[:-1], *each.mixer)),
        ]
        shapes = [(vocab, d), (d,), *_block_shapes(layers[0], d) * len(layers)]
        self._spec = spec = None if recall is None else recall.spec
        own = [] if recall is None else [recall.context, recall.trust, recall.into, recall.gate]
        if spec is not None:
            self._weights += own
            shapes += [(spec.gate_units + 1, d), (spec.feature_size,), (d, d + spec.summary_size)]
            shapes += [(spec.gate_size(vocab),)]
        for index, (weight, shape) in enumerate(zip(self._weights, shapes, strict=True)):
            check(f"Weight {index}", weight, shape)

        # The kernel reads these, which keep their memory whatever becomes of the parameters.
        self._values = [each.detach() for each in self._weights]
        self._gradients = [empty_like(each) for each in self._values]
        rows = list(zip(self._values, self._gradients, strict=True))
        self._copies: list[tuple[Tensor, Tensor]] = []
        if spec is not None:  # The head has the embedding's rows, the context's, and padding.
            head, grad_head = rows[0] = tuple(norm.new_zeros(2, vocab + spec.gate_rows, d))
            del rows[-len(own)]
            places = {0: slice(vocab), -len(own): slice(vocab, vocab + spec.gate_units + 1)}
            for index, place in places.items():
                self._copies.append((head[place], self._values[index]))
                self._gradients[index] = grad_head[place]
        table = [(*map(kernels.address, row), *(*row[0].shape, 1)[:2]) for row in rows]
        self._table = torch.tensor(table, device="cpu")
        self._vocab, self._dropout, self._norms = vocab, dropout, 2 * len(layers) + 1
        gate = (0, 0.0) if spec is None else (number_of(spec), spec.floor)
        self._settings = (is_bfloat16, len(layers), vocab, start_token, float(dropout), *gate)
        self._kept_memory = torch.zeros((), dtype=torch.int64, device="cpu")
        self._release = kernels.bind("stack_release", self._kept_memory)
        weakref.finalize(self, self._release).atexit = False  # A thread may still be in the pass.

    def __call__(
        self, tokens: Tensor, targets: Tensor, evidence: Evidence | None, scale: float
    ) -> Tensor:
        """The summed loss of `tokens` [B, T], which are read from an empty state.

        The weights get `scale` times its gradient, added to any that an earlier call left them.
        """
        check("tokens", tokens, sizes("tokens", tokens, 2), torch.int64)
        check("targets", targets, tokens.shape, torch.int64)
        # Read as unsigned, a negative id is too large.
        if not (tokens.numel() and tokens.numpy().view("u8").max() < self._vocab):
            raise InputError("There must be tokens, and all of them in the vocabulary.")
        found: Sequence[Tensor | None] = [None] * len(Evidence._fields)
        if self._spec is not None:
            evidence = evidence or no_evidence(self._spec, *tokens.shape)
            found = evidence = evidence.map(Tensor.contiguous)
            check_evidence(self._spec, tokens.shape, *evidence)
            for place, weight in self._copies:
                place.numpy()[:] = weight.numpy()  # Torch would wake its threads for this.
        # One for each norm, as `add_norm` would draw them.
        seeds = torch.randint(1 << 32, (self._norms,), device="cpu") if self._dropout else None
        adds = self._weights[0].grad is self._gradients[0]
        arguments: list[kernels.Argument] = [*self._settings, self._table, adds, float(scale)]
        arguments += [*tokens.shape, seeds, tokens.contiguous(), targets.contiguous(), *found]
        losses = self._values[0].new_empty(tokens.shape)
        ran_out = losses.new_zeros((), dtype=torch.bool)
        kernels.call("stack_loss", *arguments, self._kept_memory, out=(losses, ran_out))
        if ran_out:
            self._release()
            raise MemoryError("The fused pass could not allocate its memory.")
        for weight, gradient in zip(self._weights, self._gradients, strict=True):
            weight.grad = gradient
        return losses.sum()


def _block_shapes(layer: LayerWeights, d: int) -> list[tuple[int, ...]]:
    """Those that every block must have, in the order of `Block` in stack.h."""
    hidden, heads = len(layer.up), len(layer.mixer[2]) // 2
    width = heads * HEAD_SIZE
    mixer = [(4 * width + 2 * heads, d), (TAPS, 3 * width), (2 * heads,), (d, width)]
    return [(d,), (d,), (hidden, d), (d, hidden), *mixer]
