"""The settings and costs of recall on a base. Its size is not ours to choose."""

from typing import TYPE_CHECKING

from fastweight._errors import InputError
from fastweight._model.architecture import Architecture, Options
from fastweight._model.costs import FRAGMENTATION, Execution, Work
from fastweight._model.pretrained.base_files import find_base, find_unchanged_base
from fastweight._model.shape import CONFIDENCE, PretrainedShape
from fastweight._recall.spec import DEFAULT_SPEC, RecallSpec
from fastweight._tokens.tokenizer import Tokenizer

if TYPE_CHECKING:
    from fastweight._model.network import Network


class PretrainedArchitecture(Architecture[PretrainedShape]):
    name = "pretrained"
    shape_type = PretrainedShape
    settings = ("base", "recall")
    training_settings = ("recall",)
    tokens_per_weight = 0.0
    adamw_lr = 0.02
    window = 256
    has_frozen_base = True
    scoring_cost = 1.0

    def describe(self, name: str) -> PretrainedShape:
        from fastweight._model.pretrained.base_loading import describe_base, require_transformers

        require_transformers()  # Before a download, which may be long.
        return describe_base(find_base(name))

    def build(self, shape: PretrainedShape, dropout: float) -> "Network":
        from fastweight._model.pretrained import base_loading
        from fastweight._model.pretrained.frozen_base import FrozenBase
        from fastweight._model.pretrained.pretrained_network import PretrainedNetwork

        base_loading.require_transformers()
        model = base_loading.load_causal_model(find_unchanged_base(shape))
        return PretrainedNetwork(shape, FrozenBase(model, shape))

    def own_tokenizer(self, shape: PretrainedShape) -> Tokenizer:
        return find_unchanged_base(shape).tokenizer()

    def check(self, options: Options) -> None:
        if options.get("recall") == "off":
            raise InputError("--recall off leaves nothing to train on a frozen --base. Drop it.")

    def recall_mode(self, options: Options) -> str:
        return options.get("recall") or "corpus"

    def recall_spec(self, options: Options) -> RecallSpec:
        return options.get("recall_spec") or DEFAULT_SPEC

    def label(self, shape: PretrainedShape) -> str:
        return f"recall on the frozen {shape.base}"

    def count_parameters(self, shape: PretrainedShape) -> int:
        context = (shape.recall_spec.gate_units + 1) * (shape.d_model + CONFIDENCE)
        return context + shape.recall_spec.gate_size(shape.vocab_size)

    def frozen_bytes(self, shape: PretrainedShape) -> int:
        return 6 * shape.base_parameters  # In float32, beside the file's half-precision weights.

    def work(self, shape: PretrainedShape) -> Work:
        return Work(0, 2 * shape.base_parameters + 2 * shape.layers * shape.d_model * self.window)

    def activation_bytes(self, shape: PretrainedShape, execution: Execution) -> float:
        keys_and_values = 2 * shape.layers * execution.element
        return FRAGMENTATION * shape.d_model * (keys_and_values + 100)

    def transformers_module(self, shape: PretrainedShape) -> str:
        raise InputError(
            "A model trained with --base cannot be exported for Hugging Face. Share it with "
            "--format fastweight, or use `fastweight serve`."
        )
