"""Which text to show, out of all that a search has found, and where to cut it."""

import collections
import dataclasses
import math
import re
import unicodedata

from fastweight._inference.suggesting.beam_search import Forecast
from fastweight._inference.suggesting.gap import Gap
from fastweight._text.credentials import BLANK

# The odds of a copy are a product of powers, fitted by likelihood on choice.py's code bases.
_ODDS, _BY_LINE_ABOVE, _BY_LINE_BELOW, _BY_LENGTH = 0.3, 0.5, 0.85, -0.75
LEAST_CONFIDENCE = 0.3
"""By default. Only a long suggestion is worth showing at so little."""
LEAST_FOR_MORE_LINES = 0.8
_LEAST_FOR_FINISHED = 0.9
# In characters of typing: what being right and finishing the line add, and what a miss costs.
_RIGHT, _FINISHED, _WRONG = 1, 3, 5
# A logistic fit of being right to the log-odds, on cyclopts, ripgrep, gin and llama.vscode.
_SLOPE, _INTERCEPT = 0.9, -0.05
_BLANK = BLANK.encode()
_LONE_BLANK = re.compile(rb"(?<!\*)%b(?!\*)" % re.escape(_BLANK))  # More stars are a ruled line.


def odds_of_copies(gap: Gap) -> dict[bytes, float]:
    """For the rest of each line that begins as this one does. Equal neighbours speak for it."""
    before, after = (
        [line.rstrip() for line in text.split(b"\n") if line.strip()]
        for text in (gap.lines_above, gap.lines_below)
    )
    above = before[-1].lstrip() if before else b""
    below = after[0].lstrip() if gap.next_lines and after else b""
    found = []
    for lines in (before, after):
        bare = [b"", *(line.lstrip() for line in lines), b""]
        for line, previous, following in zip(lines, bare, bare[2:], strict=False):
            shared = len(above) * (previous == above), len(below) * (following == below)
            if (gap.typed.strip() or any(shared)) and (rest := _rest_of(line, gap)):
                found.append((rest, *shared))
    odds = collections.defaultdict[bytes, float](float)
    for rest, shared_above, shared_below in found:
        neighbours = (1 + shared_above) ** _BY_LINE_ABOVE * (1 + shared_below) ** _BY_LINE_BELOW
        odds[rest] += _ODDS * neighbours * len(rest) ** _BY_LENGTH / len(found)
    return odds


def _rest_of(line: bytes, gap: Gap) -> bytes:
    """Indentation may differ, unless it is all that has been typed."""
    typed = gap.typed
    if typed.strip():
        line, typed = line.lstrip(), typed.lstrip()
    rest = line[len(typed) :] if line.startswith(typed) else b""
    reindents = gap.is_auto_indent and rest[:1].isspace()
    return b"" if reindents or gap.repeats_a_line(rest) else rest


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

    def can_be_shown(text: bytes) -> bool:
        return gap.takes(text) and not _reaches_a_blank(text, forecast)

    ranked = filter(can_be_shown, sorted(forecast.fills, key=lambda text: -forecast.fills[text]))
    lines = [x for x in ranked if _confidence(x, forecast) >= (min_confidence or 0)]
    if forecast.fills.get(b"", 0) >= _LEAST_FOR_FINISHED * forecast.total and min_confidence == 0:
        best = b""
    elif min_confidence == 0 and lines:
        best = lines[0]
    else:
        least = LEAST_CONFIDENCE if min_confidence is None else min_confidence
        worths = {text: _worth(text, forecast) for text in _cuts(forecast, gap, least)}
        best = max(filter(can_be_shown, worths), key=worths.__getitem__, default=b"")
        if best and min_confidence is None and worths[best] <= 0:
            best = b""
    # An editor would show the second in place of an empty first.
    texts = [best, *(text for text in lines if best and text != best), *[b""] * count]
    return [Suggestion(text.decode(), _confidence(text, forecast)) for text in texts[:count]]


def _reaches_a_blank(text: bytes, forecast: Forecast) -> bool:
    """Or a part of one. The model has read it in place of each secret, but nobody types it."""
    begins, whole = forecast.begins, text.rstrip(b"*") + _BLANK
    as_a_blank = begins.get(whole, 0) - begins.get(whole + b"*", 0)
    is_inside = text.endswith(b"*") and as_a_blank > begins.get(text, 0) / 2
    return is_inside or bool(_LONE_BLANK.search(text))


def _confidence(text: bytes, forecast: Forecast) -> float:
    probability = forecast.begins.get(text, 0.0) / forecast.total
    if probability and _may_end_inside_a_word(text):  # The first half of a word is not right.
        probability = min(probability, 2 * forecast.ends_word.get(text, 0.0) / forecast.total)
    right, wrong = (max(0.0, each) ** _SLOPE for each in (probability, 1 - probability))
    return right / (right + wrong * math.exp(-_INTERCEPT))


def _worth(text: bytes, forecast: Forecast) -> float:
    """The typing that it can be expected to save. Editors type the indentation themselves."""
    confidence, finishes = _confidence(text, forecast), forecast.fills.get(text, 0) / forecast.total
    saved = len(re.sub(r"\s\s+", " ", text.decode(errors="replace"))) + _RIGHT
    return confidence * saved + finishes * _FINISHED - (1 - confidence) * _WRONG


def _cuts(forecast: Forecast, gap: Gap, least: float) -> list[bytes]:
    """The texts that are sure enough, and end with a word or, after the first line, with a line."""
    cuts, total = [], forecast.total
    for text, probability in forecast.begins.items():
        if probability <= 0 or _confidence(text, forecast) < least:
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
