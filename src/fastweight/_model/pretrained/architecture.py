"""Recall on a frozen base: its costs and its recipe. Its size is not ours to choose."""

from typing import TYPE_CHECKING

from fastweight._config import require_base_packages
from fastweight._errors import InputError
from fastweight._model.architecture import Architecture, Options, Size
from fastweight._model.costs import FRAGMENTATION, Execution, Work
from fastweight._model.pretrained.base_files import (
    CONFIDENCE,
    PretrainedShape,
    find_base,
    find_unchanged_base,
)
from fastweight._model.recipe import Dynamics, Recipe, power_of_two
from fastweight._tokens.tokenizer import Tokenizer

if TYPE_CHECKING:
    from fastweight._model.network import Network
_MOST_USEFUL_STEPS = 1000


class PretrainedArchitecture(Architecture[PretrainedShape]):
    name = "pretrained"
    shape_type = PretrainedShape
    settings = ("base", "recall")
    training_settings = ("recall",)
    tokens_per_weight = 0.0
    adamw_lr = 0.02
    window = 256
    has_fused_head = False
    scoring_cost = 1.0

    def describe(self, name: str) -> PretrainedShape:
        from fastweight._model.pretrained.base_loading import describe_base

        require_base_packages()  # Before a download, which may be long.
        return describe_base(find_base(name))

    def build(self, shape: PretrainedShape, dropout: float) -> "Network":
        from fastweight._model.pretrained.network import PretrainedNetwork

        require_base_packages()
        return PretrainedNetwork(shape, find_unchanged_base(shape))

    def own_tokenizer(self, shape: PretrainedShape) -> Tokenizer:
        return find_unchanged_base(shape).tokenizer()

    def check(self, options: Options) -> None:
        if options.get("recall") == "off":
            raise InputError("--recall off leaves nothing to train on a frozen --base. Drop it.")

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


class BaseRecipe(Recipe):
    most_default_tokens = 1 << 16
    echo_tokens = 0  # A base has learned to copy by itself.
    token_limit_advice = (
        "to leave time for training. To keep them all, start again with a larger --max-tokens"
    )
    overfit_advice = "More text would give a better one"
    shows_a_sample = False

    def check(self) -> None:
        super().check()
        if self.settings.dropout is not None:
            raise InputError("--dropout has nothing to act on in a frozen base. Drop it.")

    def work_per_token(self, size: Size, vocab_size: int) -> float:
        """The base's own work includes its head."""
        return super().work_per_token(size, 0)

    def batch_size(self, tokens: float, window: int, distinct_tokens: float) -> int:
        """The gate gains more from many steps than from quiet ones."""
        return max(1, power_of_two(tokens / _MOST_USEFUL_STEPS) // window)

    def token_limit(self) -> int:
        """It trains on little of the text, but recalls all that is kept."""
        return 1 << 21

    def validation_windows(self, steps: int, batch_size: int) -> int:
        """Only a sample, of about a sixteenth of what is trained."""
        return min(64, max(8, steps * batch_size // 16))

    def dropout(self, epochs: float, weights_per_token: float) -> float:
        return 0.0

    def stray_share(self, epochs: float, tokens_per_entry: float) -> float:
        return 0.0

    def usual_rates(
        self, size: Size, optimizer: str, steps: int, tokens_per_step: int
    ) -> tuple[float, float]:
        """The gate has one size, whatever the base's."""
        adamw = self.architecture.adamw_lr
        return adamw if optimizer == "adamw" else 5 * adamw, adamw

    def dynamics(self, optimizer: str, steps: int, rate: float) -> Dynamics:
        """It gets only a hundred or so steps, and more momentum overshoots."""
        return Dynamics(momentum=0.7, betas=(0.5, 0.95), decay_share=0.7, weight_decay=0.0)
