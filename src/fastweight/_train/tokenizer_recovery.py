"""Finding a run's tokenizer when its token cache is damaged."""

from pathlib import Path

from fastweight._errors import InputError
from fastweight._plan.plan import Plan
from fastweight._plan.run_file import RunFile
from fastweight._storage.run_folder import RunFolder
from fastweight._tokens.token_cache import TOKENIZER, Manifest
from fastweight._tokens.tokenizer import Tokenizer, find_tokenizer


def spare_tokenizers(run: RunFolder, plan: Plan | None) -> list[Path]:
    folders = [*sorted(run.data.glob("tokens-*")), run.best]
    if plan is not None and plan.init_from is not None:
        folders += [RunFolder(Path(plan.init_from)).best, Path(plan.init_from)]
    return [folder / TOKENIZER for folder in folders]


def earlier_given_tokenizer(
    run: RunFolder, stored: RunFile, manifest: Manifest | None
) -> Tokenizer | None:
    """The run's tokenizer if it was given rather than trained, for then nothing can remake it."""
    digest = stored.data.get("tokenizer")
    if manifest is not None:
        digest = None if manifest.trained_vocab_size else manifest.tokenizer_digest
    if digest is None:
        return None
    if tokenizer := find_tokenizer(spare_tokenizers(run, stored.plan), digest):
        return tokenizer
    raise InputError(
        f"The tokenizer that {run.path} was given is missing or damaged. Name a copy with "
        f"--tokenizer. If it came from a model, that is the model's {TOKENIZER}."
    )
