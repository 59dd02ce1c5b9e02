"""The chance that a line is a copy of one nearby, which a small model often gives too little."""

import collections

from fastweight._inference.suggesting.gap import Gap

# The odds of a copy are a product of powers, fitted by likelihood on choice.py's code bases.
_ODDS, _BY_LINE_ABOVE, _BY_LINE_BELOW, _BY_LENGTH = 0.3, 0.5, 0.85, -0.75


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
