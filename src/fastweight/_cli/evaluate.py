"""`fastweight eval`, which measures how well a model predicts a text."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastweight._cli import flags
from fastweight._cli.terminal import JsonFlag, show_json, show_result
from fastweight._errors import InputError
from fastweight._text.wording import counted

if TYPE_CHECKING:
    from fastweight._api.model import Model
    from fastweight._api.sources import Sources
    from fastweight._inference.scoring.evaluation import Evaluation


def evaluate(
    model: Path,
    /,
    *paths: flags.InputPath,
    typing: bool = False,
    cursors: int | None = None,
    min_confidence: flags.MinConfidence = None,
    json: JsonFlag = False,
    using: flags.ModelFlags = flags.DEFAULT_MODEL,
    reading: flags.ReadingFlags = flags.DEFAULT_READING,
) -> None:
    """Measure a model's loss on held-out text, or how much typing it would save.

    Args:
        model: A run folder, a model folder or an Axiom .bin file.
        paths: Files and folders, or - for standard input.
        typing: Replay typing the files, and compare the suggestions with looking up similar lines.
        cursors: With --typing, how many places to try. The default is 2,000.
    """
    from fastweight._api.sources import Sources

    if typing and using.adaptation:
        raise InputError("Suggestions do not adapt. Leave out --adapt with --typing.")
    if not typing and (cursors, min_confidence) != (None, None):
        raise InputError("--cursors and --min-confidence are for --typing. Add that.")
    loaded = using.load(model, only_scores=not typing)
    sources = Sources(paths, None, reading.keywords())
    if typing:
        result, text = _typing(loaded, sources, cursors, min_confidence)
    else:
        result, text = _loss(loaded._evaluate(sources, using.adaptation))
    if json:
        skipped = [dataclasses.asdict(each) for each in sources.skipped]
        show_json(result | {"recall": loaded.recall, "skipped": skipped})
    else:
        show_result(text)


def _loss(total: "Evaluation") -> tuple[dict[str, Any], str]:
    return {"documents": total.documents, **figures(total)}, (
        f"{total.bits_per_byte:.4f} bits per byte, {total.nats_per_byte:.4f} nats per byte, "
        f"{total.loss:.4f} nats per token\n{total.tokens:,} tokens, {total.bytes:,} bytes, "
        f"{counted(total.documents, 'document')}"
    )


def _typing(
    model: "Model", sources: "Sources", cursors: int | None, min_confidence: float | None
) -> tuple[dict[str, Any], str]:
    from fastweight._api.typing_trial import try_typing

    trial = try_typing(model, sources, cursors, min_confidence)
    result = dataclasses.asdict(trial)
    rows = [" " * 11 + "".join(f"{name:>8}" for name in result["model"])]
    for name in ("model", "line_lookup"):
        shares = "".join(f"{share:8.1%}" for share in result[name].values())
        rows.append(f"{name.replace('_', ' '):11}{shares}")
    rows.append(f"{counted(trial.cursors, 'cursor')} in {counted(trial.documents, 'document')}")
    return result, "\n".join(rows)


def figures(total: "Evaluation") -> dict[str, Any]:
    names = ("tokens", "bytes", "loss", "nats_per_byte", "bits_per_byte")
    return {name: getattr(total, name) for name in names}
