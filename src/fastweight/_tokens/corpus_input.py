"""The text that a token cache is made from: found first, and read only if need be."""

from collections.abc import Sequence
from pathlib import Path

from fastweight._progress import Progress
from fastweight._text.corpus_parts import CorpusPart, find_corpus
from fastweight._text.documents import read_source
from fastweight._text.read_options import ReadOptions
from fastweight._text.skip_log import Skipped
from fastweight._tokens.spool import Spool, Texts, TextsBuilder


class CorpusInput:
    def __init__(
        self,
        paths: Sequence[str | Path],
        val: Sequence[str | Path],
        options: ReadOptions,
        avoid: Path,
    ) -> None:
        self.skipped: list[Skipped] = []
        self.parts = find_corpus(paths, val, options, self.skipped, avoid)

    def read(self, spool: Spool, progress: Progress) -> tuple[Texts, Texts | None]:
        """The training text, and the validation text if it is not to be held out of that."""
        train, val = TextsBuilder(spool), TextsBuilder(spool)
        for part in self.parts:
            self._read_part(part, val if part.is_validation else train, val, progress)
        return train.finish(), val.finish() if len(val) else None

    def summary(self) -> list[str]:
        return [line for part in self.parts for line in part.summary()]

    def updated(self, summary: list[str]) -> list[str]:
        """An earlier summary of the same files, around which other files may have come or gone."""
        told = "".join(summary)
        counts = (each for part in self.parts for each in part.skip_log.left_out.items())
        if all(f" {count:,} {rule}" in told for rule, count in counts):
            return summary
        return [line for line in summary if line.startswith("Read")] + self.summary()

    def _read_part(
        self, part: CorpusPart, own: TextsBuilder, val: TextsBuilder, progress: Progress
    ) -> None:
        kept, before = part.skip_log.kept, len(own)
        with progress.task(f"Reading the {part.title}", len(part.sources)) as update:
            for done, source in enumerate(part.sources):
                for number, document in enumerate(read_source(source, part.options, part.skip_log)):
                    if number % 1024 == 0:
                        update(done, f"{kept.count:,} documents")
                    (val if document.is_validation else own).add(document.pieces())
            update(len(part.sources), f"{kept.count:,} documents")
        part.close(is_empty=len(own) == before)
