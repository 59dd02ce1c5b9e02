"""The rules that turn a corpus size and a run's length into a model and its settings.

They were fitted on prose and on code; docs/training.md gives the reasons. Nothing here measures
anything, so the same inputs always give the same choices.
"""

import dataclasses
import math

from fastweight._config import Settings

# (width, depth), each rung two to three times the work of the one before.
LADDER = (
    *((64, 1), (64, 2), (96, 2), (128, 2), (128, 3), (192, 3), (256, 4), (384, 4), (384, 6)),
    *((512, 8), (768, 8), (768, 12), (1024, 16), (1536, 20), (2048, 24)),
)
Size = tuple[int, int]

_BYTES_PER_TOKEN = 2.8
_TOKENS_PER_WEIGHT = 3.0
_MOST_WEIGHTS_PER_DISTINCT_TOKEN = 3.0
# With no length given: about five minutes on two recent cores, or on a data-centre GPU.
_DEFAULT_WORK = {"cpu": 5e13, "mps": 2e14, "cuda": 1e16}
_DEFAULT_EPOCHS = 8
_FEWEST_DEFAULT_STEPS = 200


@dataclasses.dataclass(frozen=True)
class Recipe:
    settings: Settings
    device_type: str
    work: float | None
    """The matrix arithmetic that fits into `--time`, in FLOPs. None for the other lengths."""

    @property
    def is_axiom(self) -> bool:
        return self.settings.arch == "axiom"

    @property
    def window(self) -> int:
        return self.settings.window or (128 if self.device_type == "cpu" else 512)

    def weights(self, size: Size) -> int:
        """Those in the hidden matrices, which is where a model's capacity and cost lie."""
        d_model, layers = size
        return (3 if self.is_axiom else 13) * layers * d_model**2

    def work_per_token(self, size: Size, vocab_size: int) -> float:
        """FLOPs, counting what is not a matrix product by the time that it takes."""
        d_model, layers = size
        between_products = (60 * d_model if self.is_axiom else 6000) * d_model * layers
        return 6 * (self.weights(size) + vocab_size * d_model) + between_products

    def vocab_size(self, size: Size, distinct_tokens: float) -> int:
        """The head should not cost more than the layers, nor have tokens too rare to learn."""
        if self.settings.vocab_size is not None:
            return self.settings.vocab_size
        by_cost, by_text = 8 * size[0] * max(1, size[1] / 2), distinct_tokens / 200
        return min(32768, max(512, 2 ** round(math.log2(max(1, min(by_cost, by_text))))))

    def batch_size(self, tokens: float) -> int:
        """Grows as the root of the run's tokens, so that the number of steps grows too."""
        if self.settings.batch_size is not None:
            return self.settings.batch_size
        least = 1024 if self.device_type == "cpu" else 16384
        wanted = max(least, 2 ** round(math.log2(1.4 * math.sqrt(tokens))))
        return max(1, wanted // self.window)

    def tokens(self, size: Size, vocab_size: int, distinct_tokens: float) -> float:
        """How many tokens the run will train on, repeats included."""
        settings = self.settings
        if settings.epochs is not None:
            return max(1, settings.epochs * distinct_tokens)
        if settings.steps is not None:
            tokens = 1.0
            for _ in range(8):  # The batch and the run's tokens each depend on the other.
                tokens = settings.steps * self.batch_size(tokens) * self.window
            return tokens
        if self.work is not None:
            return max(1, self.work / self.work_per_token(size, vocab_size))
        affordable = _DEFAULT_WORK[self.device_type] / self.work_per_token(size, vocab_size)
        return max(1, min(affordable, _DEFAULT_EPOCHS * distinct_tokens))

    def sizes(self, distinct_tokens: float) -> tuple[list[Size], str]:
        """The best size and then the smaller ones, and what keeps it from being larger."""
        given = self.settings.d_model, self.settings.layers
        if given[0] is not None and given[1] is None:
            return [
                (given[0], min(LADDER[1:], key=lambda rung: abs(rung[0] - given[0]))[1])
            ], "given"
        ladder = list(dict.fromkeys((given[0] or d, given[1] or layers) for d, layers in LADDER))
        chosen, limit = ladder[:1], "given" if len(ladder) == 1 else "the largest size there is"
        for size in ladder[1:]:
            tokens = self.tokens(size, self.vocab_size(size, distinct_tokens), distinct_tokens)
            if tokens < _TOKENS_PER_WEIGHT * self.weights(size):
                return chosen, "a larger one would learn less in a run of this length"
            if self.weights(size) > _MOST_WEIGHTS_PER_DISTINCT_TOKEN * distinct_tokens:
                return chosen, "a larger one would only memorise this much text"
            chosen.insert(0, size)
        return chosen, limit

    def vocab_size_for_text(self, size_in_bytes: int) -> int:
        distinct_tokens = min(
            size_in_bytes / _BYTES_PER_TOKEN, self.settings.max_tokens or math.inf
        )
        return self.vocab_size(self.sizes(distinct_tokens)[0][0], distinct_tokens)

    def default_steps(self, tokens: float, batch_size: int) -> int:
        return max(_FEWEST_DEFAULT_STEPS, round(tokens / (batch_size * self.window)))

    def dropout(self, epochs: float) -> float:
        """None until the text repeats, then more with each doubling of the repeats."""
        return round(min(0.3, max(0.0, 0.06 * math.log2(max(1.0, epochs) / 2))), 2)

    def rates(self, d_model: int, optimizer: str) -> tuple[float, float]:
        """For the hidden matrices and for the other parameters."""
        adamw = 0.01 * math.sqrt(128 / d_model)
        main = adamw / 2 if optimizer == "adamw" else 0.02 * math.sqrt(128 / d_model)
        factor = (
            self.settings.lr / main if self.settings.lr else 0.3 if self.settings.init_from else 1
        )
        return self.settings.lr or main * factor, (main if optimizer == "adamw" else adamw) * factor

    def weight_decay(self, epochs: float, steps: float, rate: float) -> float:
        return 0.1
