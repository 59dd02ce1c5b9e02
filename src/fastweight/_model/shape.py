"""The settings that fix a network's weights and arithmetic."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from fastweight._recall.spec import FIRST_SPEC, RecallSpec

USUAL_HEAD_SIZE = 32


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
    """What every architecture has. A default is for new models: stored ones have every field."""

    vocab_size: int
    d_model: int
    layers: int
    start_token: int
    """Opens every training document, and so also ends the one before it."""

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        if missing := [each.name for each in dataclasses.fields(cls) if each.name not in content]:
            raise ValueError(f"its shape has no {missing[0]}")
        return cls(**content)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecallingShape(Shape):
    """Of an architecture that can have recall."""

    recall: str
    """What it was trained to recall: corpus, document or off."""
    recall_spec: RecallSpec | None = None

    def __post_init__(self) -> None:
        if (self.recall == "off") != (self.recall_spec is None):
            raise ValueError("a shape has a spec of recall unless recall is off")

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"recall_spec": self.recall_spec and self.recall_spec.to_json()}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        spec = content["recall_spec"]
        return super().from_json({**content, "recall_spec": spec and RecallSpec.from_json(spec)})


@dataclasses.dataclass(frozen=True, kw_only=True)
class TTTShape(RecallingShape):
    mlp_ratio: int = 4
    mixer: str = "delta"
    """Names with commas between them, repeated over the layers."""
    heads: int | None = None
    """None leaves the number to each mixer."""
    attention_window: int | None = None
    """How many tokens an attention layer sees, counting the current one."""

    @property
    def pattern(self) -> list[str]:
        return self.mixer.split(",")

    def mixer_of(self, layer: int) -> str:
        return self.pattern[layer % len(self.pattern)]


def recall_spec_of(shape: Shape) -> RecallSpec | None:
    return shape.recall_spec if isinstance(shape, RecallingShape) else None


def upgrade_shape(arch: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    """What `from_json` takes, for the fields that any release stored."""
    upgraded = dict(fields)
    if arch == "ttt" and "mixer" not in fields:  # The first release had one mixer, and no recall.
        upgraded |= {"mixer": "delta", "heads": None, "attention_window": None}
        upgraded |= {"recall": "off", "recall_floor": None}
    if "recall_floor" in upgraded:  # Of a spec, the second release stored only the floor.
        spec = FIRST_SPEC.to_json() | {"floor": upgraded.pop("recall_floor")}
        upgraded["recall_spec"] = None if upgraded["recall"] == "off" else spec
    return upgraded
