"""Reads as much of a corpus as a few seconds allow, to tell what the whole holds."""

import dataclasses
import itertools
import time
from collections import defaultdict

from fastweight._text.corpus_parts import CorpusPart
from fastweight._text.documents import format_by_name, read_source
from fastweight._text.skip_log import EXCERPT_CHARS, Amount
from fastweight._text.source import Source

SECONDS = 3.0
EXCERPTS_PER_FILE = 2
EXCERPTS = 5
_GOLDEN_RATIO = 0.6180339887498949  # Its multiples leave no large gaps.


@dataclasses.dataclass
class Survey:
    is_complete: bool = True
    """Whether every document was seen."""
    unopened: dict[str, Amount] = dataclasses.field(default_factory=lambda: defaultdict(Amount))
    """The files that there was no time for, by the format that their names suggest."""
    excerpts: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    """The name and the start of a few documents."""


def survey(part: CorpusPart, seconds: float) -> Survey:
    """What it reads is counted in the part's log."""
    result, deadline = Survey(), time.monotonic() + seconds
    for source, is_first_of_its_format in _in_turn(part.sources):
        if (left := deadline - time.monotonic()) <= 0 and not is_first_of_its_format:
            result.is_complete = False
            result.unopened[format_by_name(source)].add(source.size)
            continue
        # One large file may not take the time of all the others.
        stop = time.monotonic() + (left if len(part.sources) == 1 else max(left, 0) / 2)
        for number, document in enumerate(read_source(source, part.options, part.skip_log)):
            if number < EXCERPTS_PER_FILE and len(result.excerpts) < EXCERPTS:
                result.excerpts.append((document.name, next(document.pieces())[:EXCERPT_CHARS]))
            if number and time.monotonic() > stop:
                result.is_complete = False
                break
    if result.is_complete:
        part.close(is_empty=not part.skip_log.kept.count)
    return result


def _in_turn(sources: list[Source]) -> list[tuple[Source, bool]]:
    """An order whose every start has files of each format, and from all over the corpus."""
    groups = defaultdict(list)
    for number in sorted(range(len(sources)), key=lambda number: number * _GOLDEN_RATIO % 1):
        source = sources[number]
        groups[source.is_validation, format_by_name(source)].append(source)
    rounds = enumerate(itertools.zip_longest(*groups.values()))
    return [(source, number == 0) for number, each in rounds for source in each if source]
