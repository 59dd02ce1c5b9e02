"""The settings that fix a network's weights and arithmetic, as JSON values."""

import dataclasses
import math

USUAL_HEAD_SIZE = 32
CONFIDENCE = 2
"""How many numbers tell recall's gate how sure a base is."""


def default_heads(d_model: int) -> int:
    return max(1, d_model // USUAL_HEAD_SIZE)


def dividing_heads(d_model: int) -> int:
    """The number of heads that divides an even width into the even size nearest the usual one."""
    least = min(d_model, 8)  # A norm over fewer numbers leaves too little of them.
    sizes = (size for size in range(least, d_model + 1, 2) if d_model % size == 0)
    return d_model // min(
        sizes, key=lambda size: max(size / USUAL_HEAD_SIZE, USUAL_HEAD_SIZE / size)
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shape:
    """What every architecture has. A field added to a subclass needs a default for older models."""

    vocab_size: int
    d_model: int
    layers: int
    start_token: int
    """Opens every training document, and so also ends the one before it."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TTTShape(Shape):
    mlp_ratio: int = 4
    mixer: str = "delta"
    """Names with commas between them, repeated over the layers."""
    heads: int | None = None
    """None leaves the number to each mixer."""
    attention_window: int | None = None
    """How many tokens an attention layer sees, counting the current one."""
    recall: str = "off"
    """What it was trained to recall: corpus, document or off."""
    recall_floor: float | None = None
    """The least log-probability that recall's gate takes the network to give a candidate."""

    @property
    def gate_floor(self) -> float:
        return -math.inf if self.recall_floor is None else self.recall_floor

    @property
    def pattern(self) -> list[str]:
        return self.mixer.split(",")

    def mixer_of(self, layer: int) -> str:
        return self.pattern[layer % len(self.pattern)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainedShape(Shape):
    """The width and the depth are the base's."""

    base: str
    """A name on Hugging Face, or the absolute path of a folder."""
    base_revision: str | None
    base_sha256: str
    """Of its configuration, tokenizer and weights."""
    base_parameters: int
    context: int
    """The most tokens that the base sees at once."""
    recall: str = "corpus"
    recall_floor: float = -20.0
