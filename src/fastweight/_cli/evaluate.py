"""`fastweight eval`"""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastweight._cli.reading import (
    DEFAULT_MODEL,
    DEFAULT_READING,
    InputPath,
    ModelFlags,
    ReadingFlags,
)
from fastweight._cli.terminal import JsonFlag, show_json, show_result

if TYPE_CHECKING:
    from fastweight._inference.scoring.evaluation import Evaluation


def evaluate(
    model: Path,
    /,
    *paths: InputPath,
    json: JsonFlag = False,
    using: ModelFlags = DEFAULT_MODEL,
    reading: ReadingFlags = DEFAULT_READING,
) -> None:
    """Measure a model's loss on held-out text.

    Args:
        model: A run folder, a model folder or an Axiom .bin file.
        paths: Files and folders, or - for standard input.
    """
    from fastweight._api.sources import Sources

    loaded, sources = using.load(model, only_scores=True), Sources(paths, None, reading.keywords())
    total = loaded._evaluate(sources, using.adaptation)
    if json:
        skipped = [dataclasses.asdict(each) for each in sources.skipped]
        show_json(
            {
                "documents": total.documents,
                **figures(total),
                "recall": loaded.recall,
                "skipped": skipped,
            }
        )
    else:
        show_result(
            f"{total.bits_per_byte:.4f} bits per byte, {total.nats_per_byte:.4f} nats per byte, "
            f"{total.loss:.4f} nats per token\n{total.tokens:,} tokens, {total.bytes:,} bytes, "
            f"{total.documents:,} document{'s' * (total.documents != 1)}"
        )


def figures(total: "Evaluation") -> dict[str, Any]:
    names = ("tokens", "bytes", "loss", "nats_per_byte", "bits_per_byte")
    return {name: getattr(total, name) for name in names}
