"""The rules that turn a corpus size and a run's length into a model and its settings.

They were fitted on prose and on code; docs/training.md gives the reasons. Nothing here measures
anything, so the same inputs always give the same choices.
"""

import dataclasses
import math

from fastweight._config import AXIOM_RATE_POSITIONS, Settings

# (width, depth), each rung two to three times the work of the one before.
LADDER = (
    *((64, 1), (64, 2), (96, 2), (128, 2), (128, 3), (192, 3), (256, 4), (384, 4), (384, 6)),
    *((512, 8), (768, 8), (768, 12), (1024, 16), (1536, 20), (2048, 24)),
)
Size = tuple[int, int]

_BYTES_PER_TOKEN = 2.8
# Axiom's layer has no MLP, and gains far less from more weights.
_TOKENS_PER_WEIGHT = {"ttt": 5.0, "axiom": 20.0}
_MOST_WEIGHTS_PER_DISTINCT_TOKEN = 3.0
# With no length given: several minutes on two recent cores, or on a data-centre GPU.
_DEFAULT_WORK = {"cpu": 5e13, "mps": 2e14, "cuda": 1e16}
_DEFAULT_EPOCHS, _MOST_USEFUL_EPOCHS = 8, 16
_FEWEST_DEFAULT_STEPS = 200
_STEPS_OF_A_LONG_RUN = 5000


def _power_of_two(number: float) -> int:
    return 2 ** round(math.log2(max(1, number)))


@dataclasses.dataclass(frozen=True)
class Recipe:
    settings: Settings
    device_type: str
    work: float | None
    """The matrix arithmetic that fits into `--time`, in FLOPs. None for the other lengths."""

    @property
    def is_axiom(self) -> bool:
        return self.settings.arch == "axiom"

    def window(self, d_model: int) -> int:
        """A small model gains more from many short windows than from a few long ones."""
        if self.settings.window is not None:
            return self.settings.window
        if self.is_axiom:
            return AXIOM_RATE_POSITIONS  # It must see each position to learn its rate.
        return max(64 if self.device_type == "cpu" else 256, _power_of_two(d_model / 2))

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
        """Grows with the model, as long as the text has enough of each token to learn it."""
        if self.settings.vocab_size is not None:
            return self.settings.vocab_size
        by_model, by_text = 4 * math.sqrt(self.weights(size)), distinct_tokens / 300
        return min(32768, max(512, _power_of_two(min(by_model, by_text))))

    def batch_size(self, tokens: float, window: int, distinct_tokens: float) -> int:
        """Grows as the root of the run's tokens, so that the number of steps grows too."""
        if self.settings.batch_size is not None:
            return self.settings.batch_size
        least = 1024 if self.device_type == "cpu" else 16384
        useful = min(tokens, _MOST_USEFUL_EPOCHS * distinct_tokens)
        return max(1, max(least, _power_of_two(1.2 * math.sqrt(useful))) // window)

    def tokens(self, size: Size, vocab_size: int, distinct_tokens: float) -> float:
        """How many tokens the run will train on, repeats included."""
        settings = self.settings
        if settings.epochs is not None:
            return max(1, settings.epochs * distinct_tokens)
        if settings.steps is not None:
            tokens, window = 1.0, self.window(size[0])
            for _ in range(8):  # The batch and the run's tokens each depend on the other.
                tokens = settings.steps * self.batch_size(tokens, window, distinct_tokens) * window
            return tokens
        if self.work is not None:
            return max(1, self.work / self.work_per_token(size, vocab_size))
        affordable = _DEFAULT_WORK[self.device_type] / self.work_per_token(size, vocab_size)
        return max(1, min(affordable, _DEFAULT_EPOCHS * distinct_tokens))

    def sizes(self, distinct_tokens: float) -> tuple[list[Size], str]:
        """The best size and then the smaller ones, and what keeps it from being larger."""
        width, depth = self.settings.d_model, self.settings.layers
        if width is not None and depth is None:
            depth = min(LADDER[1:], key=lambda rung: abs(rung[0] - width))[1]
        ladder = list(dict.fromkeys((width or d, depth or layers) for d, layers in LADDER))
        chosen, limit = ladder[:1], "given" if len(ladder) == 1 else "the largest size there is"
        for size in ladder[1:]:
            tokens = self.tokens(size, self.vocab_size(size, distinct_tokens), distinct_tokens)
            if tokens < _TOKENS_PER_WEIGHT[self.settings.arch or "ttt"] * self.weights(size):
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

    def default_steps(self, tokens: float, tokens_per_step: int) -> int:
        return max(_FEWEST_DEFAULT_STEPS, round(tokens / tokens_per_step))

    def dropout(self, epochs: float) -> float:
        """None until the text repeats, then more with each doubling of the repeats."""
        return round(min(0.3, max(0.0, 0.05 * math.log2(max(1.0, epochs) / 2))), 2)

    def rates(self, d_model: int, optimizer: str) -> tuple[float, float]:
        """For the hidden matrices and for the other parameters."""
        adamw = (0.02 if self.is_axiom else 0.01) * min(1, math.sqrt(128 / d_model))
        main = adamw / 2 if optimizer == "adamw" else 2.5 * adamw
        factor = (
            self.settings.lr / main if self.settings.lr else 0.3 if self.settings.init_from else 1
        )
        return self.settings.lr or main * factor, (main if optimizer == "adamw" else adamw) * factor

    def momentum(self, steps: int) -> float:
        return 0.9 if steps < _STEPS_OF_A_LONG_RUN else 0.95

    def weight_decay(self, steps: int, rate: float) -> float:
        """Weights forget in 1 / (rate × decay) steps, which must be a tenth of the run or more."""
        return min(0.1, 10 / (rate * steps))
