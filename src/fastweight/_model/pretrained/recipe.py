"""How recall's gate is trained on a frozen base: briefly, since every token is slow."""

from fastweight._errors import InputError
from fastweight._model.architecture import Size
from fastweight._model.recipe import TOKENS_KEPT_PER_SECOND, Dynamics, Recipe, power_of_two

_MOST_USEFUL_STEPS = 1000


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
        return max(1 << 21, round(TOKENS_KEPT_PER_SECOND * (self.settings.time or 0)))

    def validation_windows(self, steps: int, batch_size: int) -> int:
        """Only a sample, of about a sixteenth of what is trained."""
        return min(64, max(8, steps * batch_size // 16))

    def dropout(self, epochs: float) -> float:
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
