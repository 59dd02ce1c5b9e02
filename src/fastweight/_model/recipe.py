"""The rules that turn a corpus size and a run's length into a model and its settings.

They were fitted on 20 kB to 8 MB of prose and of code, with delta layers up to width 128 (192
without recall). For large runs they lead into published laws. Nothing here measures, so the same
inputs give the same choices.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from fastweight._config import Settings
from fastweight._model import scaling_laws
from fastweight._model.architecture import Architecture, Options, Size
from fastweight._model.costs import Work
from fastweight._model.shape import Shape
from fastweight._recall.spec import RecallSpec

_BYTES_PER_TOKEN, _TOKENS_PER_ENTRY, _FEWEST_TOKENS_PER_ENTRY = 2.8, 300, 100
_FEWEST_ENTRIES_FOR_512 = 100
SMALLEST_VOCABULARY = 320
"""The bytes and a few merges. On 20 kB of text, 512 was 3 to 6% worse."""
_MOST_WEIGHTS_PER_DISTINCT_TOKEN = 3.0
WORK_OF_A_CPU = 5e13
"""In FLOPs: several minutes on two recent cores."""
# Dropout cost up to 1% at five epochs. From 16 epochs to 32 the loss falls by 1% at most.
_FEWEST_EPOCHS_FOR_DROPOUT, _DEFAULT_EPOCHS, _MANY_EPOCHS, MOST_TIMED_EPOCHS = 7, 8, 16, 32
_SHORTEST_MEMORY_IN_STEPS = 25
_FEWEST_DEFAULT_STEPS, _STEPS_OF_A_BRIEF_RUN = 200, 400
_TOKENS_TO_FILL_A_GPU, _STEPS_OF_A_LONG_RUN = 1 << 14, 5000
_SPARE_TOKENS = 2
"""A `--time` run keeps at least this many times the tokens that it expects to have time for."""


def power_of_two(number: float) -> int:
    return 2 ** round(math.log2(max(1, number)))


class Dynamics(NamedTuple):
    """How the optimizer moves, apart from its rates."""

    momentum: float
    betas: tuple[float, float]
    decay_share: float
    weight_decay: float


@dataclasses.dataclass(frozen=True)
class Recipe:
    """For a network that learns all its weights."""

    architecture: Architecture[Any]
    settings: Settings
    options: Options
    """The fields of the shape that flags, or a model to start from, have fixed."""
    device_type: str = "cpu"
    processes: int = 1
    default_work: float = WORK_OF_A_CPU
    """The most FLOPs, over all processes, of a run that is given no length."""
    work: float | None = None
    """The matrix arithmetic that fits into `--time`, in FLOPs. None for the other lengths."""
    other_cost: float = 1.0
    """How many times longer the rest of the work takes here, beside that arithmetic."""

    most_default_tokens: ClassVar[float] = math.inf
    """For a run that is given no length."""
    token_limit_advice: ClassVar[str] = (
        "to fit the time and the memory. To keep them all, run `fastweight prepare` first, in a "
        "new --out"
    )
    overfit_advice: ClassVar[str] = "More text would give a better one, and so would --base"
    shows_a_sample: ClassVar[bool] = True
    """Whether the model writes quickly enough for the command to end with some of its text."""

    @property
    def recall(self) -> str:
        return self.architecture.recall_mode(self.options)

    @property
    def recall_spec(self) -> RecallSpec | None:
        return self.architecture.recall_spec(self.options)

    @property
    def echo_tokens(self) -> int:
        """As many as recall weighs to compare two texts."""
        return 0 if self.recall == "off" else 16

    def check(self) -> None:
        """Refuse a model that cannot be made."""
        self.architecture.check(self.options)
        self._work(self.architecture.sizes(self.options)[0])

    def shape(self, size: Size, vocab_size: int, start_token: int) -> Shape:
        sizes = {"d_model": size[0], "layers": size[1], "vocab_size": vocab_size}
        fields = {**self.options, **sizes, "start_token": start_token}
        return self.architecture.make_shape(fields, self.window(size[0]))

    def window(self, d_model: int) -> int:
        """A small model gains more from many short windows, but code needs a certain length."""
        usual = max(128 if self.device_type == "cpu" else 256, power_of_two(d_model / 2))
        usual = max(usual, self.architecture.shortest_window(self.options))
        return self.settings.window or self.architecture.window or usual

    def weights(self, size: Size) -> float:
        return self._work(size).matrix_weights

    def work_per_token(self, size: Size, vocab_size: int) -> float:
        """FLOPs, counting what is not a matrix product by the time that it takes."""
        weights, other_flops = self._work(size)
        return 6 * (weights + vocab_size * size[0]) + self.other_cost * other_flops

    @functools.cached_property
    def _work(self) -> Callable[[Size], Work]:
        """Cached, since a user's mixer is built to be measured. The vocabulary plays no part."""
        return functools.cache(lambda size: self.architecture.work(self.shape(size, 1, 0)))

    def vocab_size(self, size: Size, distinct_tokens: float) -> int:
        """Grows with the model, as long as the text has enough of each token to learn it."""
        if self.settings.vocab_size is not None:
            return self.settings.vocab_size
        # Recall needs no training to predict a rare token, and longer ones extend its n-grams.
        by_model = (4 if self.recall == "off" else 5) * math.sqrt(self.weights(size))
        by_text = distinct_tokens / _TOKENS_PER_ENTRY
        if by_text < _FEWEST_ENTRIES_FOR_512:
            return SMALLEST_VOCABULARY
        return min(32768, max(512, power_of_two(min(by_model, by_text))))

    def batch_size(self, tokens: float, window: int, distinct_tokens: float) -> int:
        """Grows as the root of the run's tokens, so that the number of steps grows too."""
        useful = min(tokens, _MANY_EPOCHS * distinct_tokens)
        least = 1024
        if self.device_type != "cpu":  # Enough to fill each GPU, if that leaves enough steps.
            filled = min(self.processes, int(useful / _STEPS_OF_A_LONG_RUN / _TOKENS_TO_FILL_A_GPU))
            least = _TOKENS_TO_FILL_A_GPU * max(1, filled)
        is_large = useful >= scaling_laws.FEWEST_TOKENS
        best = scaling_laws.batch_tokens(useful) if is_large else 1.4 * math.sqrt(useful)
        return max(1, max(least, power_of_two(best)) // window)

    def tokens(self, size: Size, vocab_size: int, distinct_tokens: float) -> float:
        """How many tokens the run will train on, repeats included."""
        settings = self.settings
        if settings.epochs is not None:
            return max(1, settings.epochs * distinct_tokens)
        if settings.steps is not None:
            tokens, window = 1.0, self.window(size[0])
            for _ in range(12):  # The batch and the run's tokens each depend on the other.
                batch_size = settings.batch_size or self.batch_size(tokens, window, distinct_tokens)
                tokens = settings.steps * batch_size * window
            return tokens
        if self.work is not None:
            affordable = self.work / self.work_per_token(size, vocab_size)
            return max(1, min(affordable, MOST_TIMED_EPOCHS * distinct_tokens))
        affordable = self.default_work / self.work_per_token(size, vocab_size)
        return max(1, min(affordable, self.most_default_tokens, _DEFAULT_EPOCHS * distinct_tokens))

    def sizes(self, distinct_tokens: float) -> tuple[list[Size], str]:
        """The best size and then the smaller ones, and what keeps it from being larger."""
        ladder = self.architecture.sizes(self.options)
        chosen, limit = ladder[:1], "given" if len(ladder) == 1 else "the largest size there is"
        tokens_per_weight = self.architecture.tokens_per_weight
        if self.recall != "off":  # It does the memorising, so more text beats more weights.
            tokens_per_weight *= 2.6
        for size in ladder[1:]:
            tokens = self.tokens(size, self.vocab_size(size, distinct_tokens), distinct_tokens)
            weights = self.weights(size)
            if tokens < weights * scaling_laws.tokens_per_weight(weights, tokens_per_weight):
                return chosen, "a larger one would learn less in a run of this length"
            if weights > _MOST_WEIGHTS_PER_DISTINCT_TOKEN * distinct_tokens:
                return chosen, "a larger one would only memorise this much text"
            chosen.insert(0, size)
        return chosen, limit

    def vocab_size_for_text(self, size_in_bytes: int) -> int:
        distinct_tokens = min(
            size_in_bytes / _BYTES_PER_TOKEN, self.settings.max_tokens or math.inf
        )
        return self.vocab_size(self.sizes(distinct_tokens)[0][0], distinct_tokens)

    def token_limit(self) -> int:
        """For `--time`. Tokenizing a large corpus could use it up, on text that is never read."""
        plenty = 1e15
        size = self.sizes(plenty)[0][0]
        expected = self.tokens(size, self.vocab_size(size, plenty), plenty)
        return round(max(1 << 19, _SPARE_TOKENS * expected))

    def validation_windows(self, steps: int, batch_size: int) -> int | None:
        """How many are scored, or None for all the text."""
        return None

    def default_steps(self, tokens: float, tokens_per_step: int) -> int:
        return max(_FEWEST_DEFAULT_STEPS, round(tokens / tokens_per_step))

    def most_timed_steps(self, steps_in_an_epoch: float) -> int:
        return max(_FEWEST_DEFAULT_STEPS, round(MOST_TIMED_EPOCHS * steps_in_an_epoch))

    def may_overfit(self, epochs: float) -> bool:
        return epochs > _MANY_EPOCHS

    def eval_every(self, steps: int, epochs: float) -> int:
        """A text that is repeated too often is at its best early, and only for a few epochs."""
        usual = max(10, min(1000, steps // 12))
        return min(usual, max(5, round(2 * steps / epochs))) if self.may_overfit(epochs) else usual

    def dropout(self, epochs: float, weights_per_token: float) -> float:
        """It grows with how often the text repeats, and with the room that there is to memorise."""
        if epochs < _FEWEST_EPOCHS_FOR_DROPOUT:
            return 0.0
        return round(min(0.3, 0.07 * math.log2(max(1, epochs * weights_per_token / 5))), 2)

    def stray_share(self, epochs: float, tokens_per_entry: float) -> float:
        """They gained 2 to 5% on 20 kB of text, and under 1% on 200 kB."""
        if self.recall == "off" or self.settings.init_from or epochs < _FEWEST_EPOCHS_FOR_DROPOUT:
            return 0.0
        return 0.15 if tokens_per_entry < _FEWEST_TOKENS_PER_ENTRY else 0.0

    def rates(
        self, size: Size, optimizer: str, steps: int, tokens_per_step: int
    ) -> tuple[float, float]:
        """For the hidden matrices and for the other parameters. `--lr` moves both."""
        main, adamw = self.usual_rates(size, optimizer, steps, tokens_per_step)
        given, factor = self.settings.lr, 0.3 if self.settings.init_from else 1
        factor = given / main if given else factor
        return given or main * factor, (main if optimizer == "adamw" else adamw) * factor

    def usual_rates(
        self, size: Size, optimizer: str, steps: int, tokens_per_step: int
    ) -> tuple[float, float]:
        weights, tokens = self.weights(size), steps * tokens_per_step
        if weights >= scaling_laws.SMALLEST_WEIGHTS and tokens >= scaling_laws.FEWEST_TOKENS:
            muon, adamw = scaling_laws.muon_rates(size[0], tokens_per_step)
            return scaling_laws.adamw_rate(weights, tokens) if optimizer == "adamw" else muon, adamw
        adamw = self.architecture.adamw_lr * min(1, math.sqrt(128 / size[0]))
        return adamw / 2 if optimizer == "adamw" else 2.5 * adamw, adamw

    def dynamics(self, optimizer: str, steps: int, rate: float) -> Dynamics:
        """Runs unlike the short ones that the recipe was fitted on get the usual values."""
        is_short = steps < _STEPS_OF_A_LONG_RUN
        is_fitted = is_short and optimizer == "muon"
        betas, decay_share = ((0.8, 0.99), 0.5) if is_fitted else ((0.9, 0.95), 0.7)
        if is_fitted and steps < _STEPS_OF_A_BRIEF_RUN:
            betas, decay_share = (0.6, 0.95), 0.4
        return Dynamics(
            momentum=0.9 if is_short else 0.95,
            betas=betas,
            decay_share=decay_share,
            # Weights forget in 1 / (rate × decay) steps, which must be a tenth of the run or more.
            weight_decay=min(0.1, 10 / (rate * steps)),
        )

    def embedding_decay(self, adamw_rate: float, steps_in_an_epoch: float) -> float:
        """The least for AdamW beside Muon. A network memorises a small text mostly in its
        embedding, which therefore forgets soon. One that is fine-tuned must not."""
        if self.settings.init_from:
            return 0.0
        memory = self.architecture.embedding_memory * steps_in_an_epoch
        return 1 / (adamw_rate * max(_SHORTEST_MEMORY_IN_STEPS, memory))
