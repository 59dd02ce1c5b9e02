"""What `train` reads: the corpus, and the validation text if it is given apart."""

import dataclasses
import itertools
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from fastweight._errors import InputError
from fastweight._text.credentials import HOLDING_SECRETS
from fastweight._text.documents import EMPTY, format_by_name, read_source
from fastweight._text.read_options import TRAIN, VALIDATION, ReadOptions
from fastweight._text.selection import BY_EXCLUDE, BY_GITIGNORE, BY_INCLUDE, OF_TOOLS
from fastweight._text.skip_log import EXCERPT_CHARS, Amount, SkipLog, Skipped
from fastweight._text.source import DATA_FORMATS, PLAIN_TEXT, Source, format_suffix
from fastweight._text.walk import find_sources

SURVEY_SECONDS = 3.0
EXCERPTS_PER_FILE = 2
EXCERPTS = 5
_GOLDEN_RATIO = 0.6180339887498949  # Its multiples leave no large gaps.


@dataclasses.dataclass(frozen=True)
class CorpusPart:
    is_validation: bool
    sources: list[Source]
    options: ReadOptions
    skip_log: SkipLog

    @property
    def title(self) -> str:
        return "validation text" if self.is_validation else "corpus"

    def close(self, is_empty: bool) -> None:
        """Call it once all is read."""
        self.skip_log.close()
        if is_empty:
            rules = self.skip_log.describe_left_out()
            has_secrets = HOLDING_SECRETS in self.skip_log.left_out
            raise InputError(
                f"The {self.title} is empty{f' (left out: {rules})' if rules else ''}. "
                f"Give files or folders that hold text{', or --keep-secrets' * has_secrets}."
            )

    def summary(self) -> list[str]:
        skip_log = self.skip_log
        return skip_log.inventory.summary(self.is_validation) + skip_log.left_out_summary()

    def has_surely_changed(self, since_ns: int) -> bool:
        """Whether a text other than that read at `since_ns` cannot be down to other rules."""
        is_plain = set(self.skip_log.inventory) <= {(False, PLAIN_TEXT, "", "utf-8")} and not any(
            format_suffix(source.path) in DATA_FORMATS for source in self.sources
        )
        if self.skip_log.blanked:
            return False
        rules = set(self.skip_log.left_out) - {EMPTY}
        if any(source.times and source.times[0] > since_ns for source in self.sources):
            # Only rare patterns match other files than they did.
            return is_plain and rules <= {BY_EXCLUDE, BY_INCLUDE, BY_GITIGNORE, OF_TOOLS}
        return is_plain and not (rules or self.options.include or self.options.exclude)


def find_corpus(
    paths: Sequence[str | Path],
    val: Sequence[str | Path],
    options: ReadOptions,
    skipped: list[Skipped],
    avoid: Path | None = None,
) -> list[CorpusPart]:
    def find(is_validation: bool, paths: Sequence[str | Path], options: ReadOptions) -> CorpusPart:
        skip_log = SkipLog(skipped, options.strict)
        sources = find_sources(paths, options, skip_log, avoid)
        return CorpusPart(is_validation, sources, options, skip_log)

    splits = (TRAIN,) if val else (TRAIN, VALIDATION)
    parts = [find(False, paths, dataclasses.replace(options, splits=splits))]
    if val:
        parts.append(find(True, val, dataclasses.replace(options, include=(), exclude=())))
    return parts


@dataclasses.dataclass
class Survey:
    is_complete: bool = True
    """Whether every document was seen."""
    unopened: dict[str, Amount] = dataclasses.field(default_factory=lambda: defaultdict(Amount))
    """The files that there was no time for, by the format that their names suggest."""
    excerpts: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    """The name and the start of a few documents."""


def survey(part: CorpusPart, seconds: float) -> Survey:
    """Reads as much as the time allows, and counts that in the part's log."""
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
