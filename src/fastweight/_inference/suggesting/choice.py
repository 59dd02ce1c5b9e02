"""Which text to show, out of all that a search has found, and where to cut it."""

import dataclasses
import re
import unicodedata
from collections.abc import Iterator

from fastweight._inference.suggesting.forecast import Forecast
from fastweight._inference.suggesting.gap import Gap

LEAST_CONFIDENCE = 0.3
"""By default. Only a long suggestion is worth showing at so little."""
LEAST_FOR_MORE_LINES = 0.8
# In characters of typing: what a right suggestion is worth besides its own, and a wrong one costs.
_REWARD, _PENALTY = 2, 5


@dataclasses.dataclass(frozen=True)
class Suggestion:
    """A text to insert at the cursor, which is empty if the model is unsure."""

    text: str
    confidence: float
    """The probability that the text is what would be typed next. It is 0 for an empty one."""


def choose(
    forecast: Forecast, gap: Gap, min_confidence: float | None, count: int
) -> list[Suggestion]:
    """The best suggestion, and then the likeliest other whole lines. Empty ones make up `count`."""
    ranked = sorted(forecast.fills, key=lambda text: -forecast.fills[text])
    lines = list(_as_suggestions(ranked, forecast, gap))
    if min_confidence == 0 and lines:
        best = lines[0]
    else:
        least = LEAST_CONFIDENCE if min_confidence is None else min_confidence
        cuts = _as_suggestions(_cuts(forecast, gap, least), forecast, gap)
        worthwhile = (each for each in cuts if min_confidence is not None or _worth(each) > 0)
        best = max(worthwhile, key=_worth, default=Suggestion("", 0.0))
    # An editor would show the second in place of an empty first.
    others = [each for each in lines if each != best and best.text]
    return [best, *others, *[Suggestion("", 0.0)] * count][:count]


def _worth(suggestion: Suggestion) -> float:
    """The typing that it can be expected to save. Editors type the indentation themselves."""
    saved = len(re.sub(r"\s\s+", " ", suggestion.text)) + _REWARD
    return suggestion.confidence * saved - (1 - suggestion.confidence) * _PENALTY


def _cuts(forecast: Forecast, gap: Gap, least: float) -> list[bytes]:
    """The texts that are sure enough, and end with a word or, after the first line, with a line."""
    cuts, total = [], forecast.total
    for text, probability in forecast.begins.items():
        if probability < least * total:
            continue
        if b"\n" in text:
            is_whole = forecast.begins.get(text + b"\n", 0) >= LEAST_FOR_MORE_LINES * total
            is_cut = is_whole and not text[-1:].isspace()
        elif gap.is_before_words:
            is_cut = forecast.fills.get(text, 0) > probability / 2
        else:
            ends_word = forecast.ends_word.get(text, 0) > probability / 2
            is_cut = not text[-1:].isspace() and (ends_word or not _may_end_inside_a_word(text))
        if is_cut:
            cuts.append(text)
    return cuts


def _may_end_inside_a_word(text: bytes) -> bool:
    """Chinese and Japanese put nothing between words, so any of their characters may end one."""
    last = text.decode(errors="replace")[-1]
    return (last.isalnum() or last == "_") and unicodedata.east_asian_width(last) != "W"


def _as_suggestions(texts: list[bytes], forecast: Forecast, gap: Gap) -> Iterator[Suggestion]:
    for text in filter(gap.takes, texts):
        if "\ufffd" not in (decoded := text.decode(errors="replace")):
            yield Suggestion(decoded, min(1.0, max(0.0, forecast.begins[text] / forecast.total)))
