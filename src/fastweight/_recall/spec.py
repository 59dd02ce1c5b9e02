"""All that a model's recall depends on, besides its weights. It is stored as part of the shape."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

from fastweight._errors import InputError
from fastweight._recall.contexts import (
    ByPlace,
    Context,
    Names,
    Ngram,
    Shape,
    Word,
    Words,
    read_context,
)
from fastweight._recall.spelling import ALL_COLUMNS, TEXT_REACH, WORD_COLUMNS

SOURCES = DOCUMENT, CORPUS = range(2)
"""Where contexts are looked up. A *slot* is a context together with a source."""
FEATURES = ("count", "share", "lateness", "distance")
"""What `hit_features` can tell of a candidate in a slot."""
SLOT_SUMMARY, OVERALL_SUMMARY, LAYOUT_SUMMARY = 3, 4, 12


def slot_of(row: int, source: int) -> int:
    """`row` is the context's place in the spec, and so in an index. The nearest occurrences come
    after the last."""
    return len(SOURCES) * row + source


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecallSpec:
    contexts: tuple[Context, ...]
    """In the order in which their successors become candidates, the most telling first."""
    places: tuple[int, ...]
    """For each context, the number of candidates at which it stops adding to them."""
    features: tuple[str, ...]
    from_document: int
    """The most occurrences in the document that count for a context."""
    from_corpus: int
    recent: int
    """The most distinct recent tokens that are listed."""
    history: int
    """How far back they may lie."""
    blended: int
    """How many of the first candidates go into the network."""
    gate_units: int
    floor: float
    """The least log-probability that the gate takes the network to give a candidate."""
    # The first spec was stored without the rest, so each default is what that does.
    key_bytes: int = 8
    """Of a key in an index: 8 or 4."""
    nearest: int = 0
    """So many of each source's occurrences, those most like the present, get their own slot."""
    sees_layout: bool = False
    """Whether the summary tells of columns, indentation, brackets and quotes."""
    recent_samples: bool = False
    """Whether generated tokens count as recent ones, as all tokens do in training."""

    def __post_init__(self) -> None:
        if unknown := [name for name in self.features if name not in FEATURES]:
            raise InputError(
                f"This release does not know the model's feature {unknown[0]!r}. Upgrade it."
            )
        if len(self.places) != len(self.contexts) or list(self.places) != sorted(self.places):
            raise ValueError("recall needs places for each context, none fewer than those before")
        if (
            max(self.from_document, self.from_corpus, self.nearest) > 255
            or self.reach >= self.history
        ):
            raise ValueError("recall counts up to 255, and keeps contexts within its history")

    def __hash__(self) -> int:
        """Of only a few fields, since each call of a kernel looks its spec up."""
        return hash((self.places, self.floor))

    def to_json(self) -> dict[str, Any]:
        contexts = [each.to_json() for each in self.contexts]
        lists = {"contexts": contexts, "places": [*self.places], "features": [*self.features]}
        return vars(self) | lists

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        converted: dict[str, Any] = {
            "contexts": tuple(map(read_context, content["contexts"])),
            "places": tuple(content["places"]),
            "features": tuple(content["features"]),
            "floor": float(content["floor"]),  # JSON tools drop its ".0", and kernels go by type.
        }
        return cls(**{**content, **converted})

    @property
    def reach(self) -> int:
        """The most tokens that a context, the layout or a likeness depends on."""
        as_text = TEXT_REACH if self.sees_layout or self.nearest else 0
        return max(as_text, *(each.length for each in self.contexts))

    @property
    def spelling_columns(self) -> int:
        reads_text = self.sees_layout or any(isinstance(x, ByPlace) for x in self.contexts)
        return ALL_COLUMNS if reads_text else WORD_COLUMNS

    @property
    def candidates(self) -> int:
        return self.places[-1]

    @property
    def slots(self) -> int:
        return len(SOURCES) * (len(self.contexts) + bool(self.nearest))

    @property
    def feature_size(self) -> int:
        return len(self.features) * self.slots

    @property
    def summary_size(self) -> int:
        return SLOT_SUMMARY * self.slots + OVERALL_SUMMARY + LAYOUT_SUMMARY * self.sees_layout

    @property
    def index_bytes(self) -> int:
        """For each token, at most: its keys with their share of the directory, and itself."""
        return math.ceil((self.key_bytes + 0.25) * len(self.contexts) + self.key_bytes / 2)

    @property
    def most_indexed(self) -> int:
        """Tokens in one index. A short key leaves less and less room for its hash."""
        return 1 << (24 if self.key_bytes == 8 else 28)

    @property
    def gate_rows(self) -> int:
        """Those that the gate adds to the head: one for each unit, one for the strength of recency,
        and at least one of padding, up to a size that suits matrix units."""
        return 8 * math.ceil((self.gate_units + 2) / 8)

    def gate_shapes(self, vocab_size: int) -> dict[str, tuple[int, ...]]:
        """The parts of the gate's vector, in their order. `GateWeights` explains them."""
        return {
            "by_feature": (self.feature_size, self.gate_units),
            "by_summary": (self.summary_size, self.gate_units),
            "by_log_prob": (self.gate_units,),
            "out": (2, self.gate_units),
            "out_bias": (2,),
            "recency": (self.recent,),
            "gains": (vocab_size,),
        }

    def gate_size(self, vocab_size: int) -> int:
        return sum(map(math.prod, self.gate_shapes(vocab_size).values()))


FIRST_SPEC = RecallSpec(
    contexts=(Ngram(12), Ngram(6), Ngram(4), Ngram(3), Ngram(2), Word(12)),
    # Only the word fills the last places, or the corpus would crowd out recent names.
    places=(12, 12, 12, 12, 12, 16),
    features=("count", "share", "lateness", "distance"),
    from_document=16,
    from_corpus=32,
    recent=256,
    history=2048,
    blended=4,
    gate_units=32,
    # Training teaches the gate nothing about tokens that the corpus lacks, whose log-probabilities
    # sink far below all others. With a floor they look like rare ones, and are copied as those are.
    floor=-8.0,
)
"""That of the models which were stored without one. It never changes."""

DEFAULT_SPEC = dataclasses.replace(
    FIRST_SPEC,
    contexts=(Ngram(4), Words(), Ngram(2), Names(), Shape()),
    places=(24, 24, 24, 24, 32),
    from_document=32,
    from_corpus=80,
    gate_units=64,
    key_bytes=4,
    nearest=16,
    sees_layout=True,
    recent_samples=True,
)
"""That of a new model. csrc/common/recall_specs.h should list it."""
