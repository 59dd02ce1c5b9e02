"""The settings, sizes and costs of the default network."""

import collections
import dataclasses
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from fastweight._errors import InputError
from fastweight._model.architecture import Architecture, Options, Size
from fastweight._model.costs import Execution, Work
from fastweight._model.mixers.kinds import MixerKind
from fastweight._model.mixers.registry import find_mixer
from fastweight._model.shape import TTTShape

if TYPE_CHECKING:
    from torch import nn

    from fastweight._model.ttt_network import TTTNetwork

# For each token: the lookup and the gate, counted by the time that they take, and what they keep.
_RECALL_FLOPS, _EVIDENCE_BYTES = 8e5, 3000
# The fused pass gives each thread whole windows, so long ones would leave most threads idle. Past
# these weights it gains under a tenth, which is not worth the memory for their packed copies.
_LONGEST_FUSED_WINDOW, _MOST_FUSED_WEIGHTS = 256, 6e6
_TOKENS_IN_A_GROUP = 128  # kTokensInAGroup in csrc/stack_loss
# For each token and layer: all of a fused pass but its products, counted by the time that it takes.
_FUSED_FLOPS_PER_FEATURE = 2500


class TTTArchitecture(Architecture[TTTShape]):
    name = "ttt"
    shape_type = TTTShape
    settings = ("d_model", "layers", "mixer", "heads", "recall")
    training_settings = ("recall",)
    tokens_per_weight = 5.0
    adamw_lr = 0.01
    embedding_memory = 1.4
    scoring_cost = 0.8  # Only training has a fused pass.

    def build(self, shape: TTTShape, dropout: float) -> "TTTNetwork":
        from fastweight._model.ttt_network import RecallingNetwork, TTTNetwork

        kind = TTTNetwork if shape.recall == "off" else RecallingNetwork
        return kind(shape, dropout, _longest_fused_window(shape))

    def build_by_block(
        self, shape: TTTShape, dropout: float
    ) -> tuple["TTTNetwork", Iterator["nn.Module"]]:
        import torch

        if any(kind.shares_weights(shape) for kind, _ in _layers(shape)):
            return self.build(shape, dropout), iter(())
        with torch.device("meta"):
            network = self.build(shape, dropout)
        return network, network.draw_weights(network.build_mixer)

    def check(self, options: Options) -> None:
        pattern = _pattern(options)
        kinds = [find_mixer(name) for name in pattern]
        if options.get("layers", len(pattern)) < len(pattern):
            raise InputError(
                f"--mixer names {len(pattern)} layers, but --layers is {options['layers']}. "
                "Raise --layers, or shorten the pattern."
            )
        if options.get("heads") and not any(kind.takes_heads for kind in kinds):
            raise InputError(
                f"--heads means nothing to {options['mixer']}, whose factory has no `heads` "
                "keyword. Drop it."
            )
        if options.get("d_model", 0) % (step := _width_step(options)):
            raise InputError(
                f"--mixer {options['mixer']} divides the width into heads of an even size, so "
                f"--d-model must be a multiple of {step}, not {options['d_model']}."
            )

    def try_out(self, shape: TTTShape) -> None:
        from fastweight._model.mixers.laws import refuse_looking_ahead

        for kind, _ in _layers(shape):
            kind.try_out(shape)
            if not kind.is_exportable:  # Ours are, and the tests check them.
                refuse_looking_ahead(kind.name, shape)

    def sizes(self, options: Options) -> list[Size]:
        least, step = len(_pattern(options)), _width_step(options)
        fitted = ((d + -d % step, max(least, depth)) for d, depth in super().sizes(options))
        return list(dict.fromkeys(fitted))

    def make_shape(self, fields: Options, window: int) -> TTTShape:
        recall = {"recall": self.recall_mode(fields), "recall_spec": self.recall_spec(fields)}
        shape = TTTShape(**{**fields, **recall})
        if "attention" in shape.pattern and shape.attention_window is None:
            # It has learned nothing about greater distances than those within a training window.
            return dataclasses.replace(shape, attention_window=window)
        return shape

    def shortest_window(self, options: Options) -> int:
        return max(find_mixer(name).shortest_window for name in _pattern(options))

    def label(self, shape: TTTShape) -> str:
        if shape.heads:
            return f"{self.name} ({shape.mixer}; heads {shape.heads})"
        return self.name if shape.mixer == TTTShape.mixer else f"{self.name} ({shape.mixer})"

    def count_parameters(self, shape: TTTShape) -> int:
        d = shape.d_model
        mixers = sum(n * kind.count_parameters(shape) for kind, n in _layers(shape))
        blocks = shape.layers * (2 * d + _mlp_weights(shape)) + mixers
        return (shape.vocab_size + 1) * d + blocks + _recall_parameters(shape)

    def work(self, shape: TTTShape) -> Work:
        mixers = [(n, kind.work(shape)) for kind, n in _layers(shape)]
        recall = 0 if shape.recall == "off" else _RECALL_FLOPS + 6 * shape.d_model**2
        other = sum(n * (1500 * shape.d_model + work.other_flops) for n, work in mixers)
        if _longest_fused_window(shape):
            other = _FUSED_FLOPS_PER_FEATURE * shape.d_model * shape.layers
        weights = sum(n * (_mlp_weights(shape) + work.matrix_weights) for n, work in mixers)
        return Work(weights, other + recall)

    def activation_bytes(self, shape: TTTShape, execution: Execution) -> float:
        element = execution.element
        if execution.has_fused_blocks:
            block, backward = 8 + 6 * element, 16 + 6 * element
        else:
            block, backward = 24 + 10 * element, 120
        mixers = sum(n * kind.kept_bytes(shape, execution) for kind, n in _layers(shape))
        recall = 0 if shape.recall == "off" else _EVIDENCE_BYTES + 3 * element * shape.d_model
        blocks = shape.d_model * (shape.layers * block + backward) + mixers
        return execution.fragmentation * (blocks + recall)

    def has_fused_pass(self, shape: TTTShape, window: int) -> bool:
        return window <= _longest_fused_window(shape)

    def fused_pass_bytes(self, shape: TTTShape, window: int, threads: int) -> tuple[float, float]:
        """Activations exist only for the group of windows that each thread is working on."""
        d, group = shape.d_model, window * math.ceil(_TOKENS_IN_A_GROUP / window)
        activations = 60 * d * shape.layers + 6 * shape.vocab_size
        # The weights in two layouts, and the terms of their gradient that wait their turn.
        packed = (8 + 4 * min(threads - 1, 2)) * self.count_parameters(shape)
        evidence = 0 if shape.recall == "off" else _EVIDENCE_BYTES + 4 * d
        return packed + threads * group * activations, 4 * d + evidence

    def transformers_module(self, shape: TTTShape) -> str:
        for name in shape.pattern:
            if not find_mixer(name).is_exportable:
                raise InputError(
                    f"This model cannot be exported for Hugging Face. The export carries its own "
                    f"code, and has none for the mixer {name!r}. Share the model's folder together "
                    "with the package that provides the mixer."
                )
        return "fastweight._model.modeling_fastweight"


def _longest_fused_window(shape: TTTShape) -> int:
    """Of those on which a CPU trains this network in one native call, or 0."""
    if set(shape.pattern) != {"delta"}:
        return 0
    block = find_mixer("delta").work(shape).matrix_weights + _mlp_weights(shape)
    weights = shape.layers * block + shape.vocab_size * shape.d_model
    return _LONGEST_FUSED_WINDOW if weights <= _MOST_FUSED_WEIGHTS else 0


def _pattern(options: Options) -> list[str]:
    return options.get("mixer", TTTShape.mixer).split(",")


def _width_step(options: Options) -> int:
    heads = options.get("heads")
    return math.lcm(*(find_mixer(name).width_step(heads) for name in _pattern(options)))


def _layers(shape: TTTShape) -> list[tuple[MixerKind, int]]:
    """Each kind of mixer, with the number of layers that have it."""
    counts = collections.Counter[str]()
    for first, name in enumerate(shape.pattern):
        counts[name] += len(range(first, shape.layers, len(shape.pattern)))
    return [(find_mixer(name), count) for name, count in counts.items()]


def _recall_parameters(shape: TTTShape) -> int:
    """Those of a `RecallLayer`."""
    if (spec := shape.recall_spec) is None:
        return 0
    into_and_context = shape.d_model * (shape.d_model + spec.summary_size + spec.gate_units + 1)
    return spec.feature_size + into_and_context + spec.gate_size(shape.vocab_size)


def _mlp_weights(shape: TTTShape) -> int:
    return 2 * shape.mlp_ratio * shape.d_model**2
