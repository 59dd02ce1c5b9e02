"""The sizes and costs of the Axiom engine's model."""

from typing import TYPE_CHECKING

from fastweight._axiom.shape import RATE_POSITIONS, AxiomShape
from fastweight._errors import InputError
from fastweight._model.architecture import Architecture
from fastweight._model.costs import FRAGMENTATION, Execution, Work
from fastweight._progress import log

if TYPE_CHECKING:
    import torch

    from fastweight._model.network import Network

SPECIAL_TOKENS = ("<unk>", "<pad>", "<eos>")


class AxiomArchitecture(Architecture[AxiomShape]):
    name = "axiom"
    shape_type = AxiomShape
    settings = ("d_model", "layers", "inner_lr", "stabilize", "learned_gate", "gradient")
    training_settings = ("gradient",)
    special_tokens = SPECIAL_TOKENS
    tokens_per_weight = 20.0  # Its layer has no MLP, and gains far less from more weights.
    adamw_lr = 0.02
    window = RATE_POSITIONS  # It must see each position to learn its rate.

    def build(self, shape: AxiomShape, dropout: float) -> "Network":
        from fastweight._axiom.network import AxiomNetwork

        return AxiomNetwork(shape, dropout)

    def automatic_device(self, fastest: "torch.device") -> "torch.device":
        import torch

        from fastweight._axiom.rule import runs_on_card
        from fastweight._ops import kernels

        if fastest.type == "cpu" or not kernels.is_loaded() or runs_on_card(fastest):
            return fastest
        log.info(
            "Using the CPU, since Axiom's GPU kernel has not passed its check on this device. "
            "--device %s overrides that, at the cost of several Python calls for every token.",
            fastest.type,
        )
        return torch.device("cpu")

    def count_parameters(self, shape: AxiomShape) -> int:
        from fastweight._axiom.network import AxiomBlock
        from fastweight._model.specimen import count_parameters, specimen

        block = count_parameters(specimen(lambda: AxiomBlock(shape), shape.d_model))
        return (2 * shape.vocab_size + 1) * shape.d_model + shape.layers * block

    def work(self, shape: AxiomShape) -> Work:
        state_entries = shape.layers * shape.d_model**2
        return Work(3 * state_entries, 60 * state_entries)

    def activation_bytes(self, shape: AxiomShape, execution: Execution) -> float:
        d = shape.d_model
        kept = 48 + d / 4 if execution.has_kernels else 120 + 12 * d
        if execution.has_triton:  # Two copies of the state for each chunk of 32 tokens.
            kept = 120 + d / 4
        return FRAGMENTATION * d * (shape.layers * kept + 48)

    def transformers_module(self, shape: AxiomShape) -> str:
        raise InputError(
            "Only ttt models can be exported for Hugging Face, and this is an Axiom model. "
            "Export it with --format axiom, or train one with --arch ttt."
        )
