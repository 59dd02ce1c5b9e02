"""The token cache of a run: made from the corpus if one is given, and else the one it has."""

import dataclasses
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastweight._allocator import release_freed_memory
from fastweight._config import Settings, flag
from fastweight._errors import InputError
from fastweight._model.architectures import find_architecture
from fastweight._plan.plan import Plan
from fastweight._plan.preparation_limits import sample_limit, warn_if_too_much_text
from fastweight._plan.recipe import Recipe
from fastweight._plan.run_file import RunFile, claim
from fastweight._progress import Progress, log
from fastweight._storage.run_folder import RunFolder
from fastweight._text.read_options import FLAGS, ReadOptions
from fastweight._text.skip_log import tell
from fastweight._tokens.cache_builder import TokenSettings
from fastweight._tokens.corpus_index import ensure_index
from fastweight._tokens.preparation import ChangedTextError, Preparation
from fastweight._tokens.token_cache import (
    MANIFEST,
    READING_VERSION,
    TOKENIZER,
    Manifest,
    TokenCache,
    find_tokenizer,
    manifest_if_whole,
)
from fastweight._tokens.tokenizer import Tokenizer
from fastweight._tokens.tokenizer_training import SampleLimit
from fastweight._train.data_flags import corpus_paths, spell_data_flags

# A `--time` run keeps this many times the tokens that it expects to have time for.
_SPARE_TOKENS = 2
_TOKENS_KEPT_PER_SECOND = 50_000


def given_tokenizer(settings: Settings) -> Tokenizer | None:
    return None if settings.tokenizer is None else Tokenizer.load(settings.tokenizer)


def prepare_run(
    run: RunFolder, paths: Sequence[str | Path], settings: Settings, progress: Progress
) -> TokenCache:
    """Without a length to go by, the vocabulary is the one that suits a default run on a CPU."""
    with claim(run):
        stored, recipe = RunFile.read(run), Recipe(settings, "cpu", None)
        tokenizer = given_tokenizer(settings)
        cache, _ = open_corpus(run, stored, paths, recipe, tokenizer, progress, check=True)
        if (stored.plan or recipe).recall != "off":
            ensure_index(cache, progress)
        return cache


def open_corpus(
    run: RunFolder,
    stored: RunFile,
    paths: Sequence[str | Path],
    recipe: Recipe,
    tokenizer: Tokenizer | None,
    progress: Progress,
    *,
    check: bool = False,
) -> tuple[TokenCache, RunFile]:
    """The cache, and the run file with the settings that it was read with.

    With `check`, damage anywhere in the shards is found now, rather than when it is read.
    """
    given: dict[str, Any] = {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in recipe.settings.given("Data").items()
        if name not in ("tokenizer", "strict")
    }
    if "val" in given:
        given["val"] = [
            path if path == "-" else str(Path(path).absolute()) for path in given["val"]
        ]
    if paths:
        return _prepare(run, stored, paths, given, recipe, tokenizer, progress, check)
    if stored == RunFile() and not (run.data / MANIFEST).exists():
        raise InputError(f"{run.path} has no text yet. Name the files or folders to train on.")
    cache = _reopen(run, stored, given, tokenizer)
    if check:
        cache.check()
    if stored.plan is None:
        tell(cache.summary)
    return cache, _record(run, stored, stored.data, cache)


def _prepare(
    run: RunFolder,
    stored: RunFile,
    paths: Sequence[str | Path],
    given: dict[str, Any],
    recipe: Recipe,
    tokenizer: Tokenizer | None,
    progress: Progress,
    check: bool,
) -> tuple[TokenCache, RunFile]:
    data, plan = stored.data | given, stored.plan
    data["corpus"] = corpus_paths(paths)
    for name in ("include", "exclude"):
        if name not in given and data.get(name):
            log.info("Reading with %s %s, as before.", flag(name), shlex.join(data[name]))
    manifest = manifest_if_whole(run.data)
    if tokenizer is not None:
        data.pop("vocab_size", None)
    elif "vocab_size" not in data:
        tokenizer = _earlier_given_tokenizer(run, stored, manifest)
    if plan is None:
        data.pop("tokenizer", None)
        data |= {"tokenizer": tokenizer.digest} if tokenizer else {}
    limit = data.get("max_tokens") or (None if manifest else _limit_by_time(recipe))
    sample = (
        data.get("tokenizer_sample") if plan else sample_limit(recipe.settings, recipe.device_type)
    )
    keeps_tokenizer = plan is not None and data.get("vocab_size") == stored.data.get("vocab_size")
    architecture = recipe.architecture if plan is None else find_architecture(plan.arch)
    request = TokenSettings(
        tokenizer,
        data.get("vocab_size"),
        list(architecture.special_tokens),
        limit,
        SampleLimit(*sample) if sample else None,
        _spare_tokenizers(run, plan) if keeps_tokenizer else (),
    )
    options: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in data.items()
        if name in FLAGS
    }
    with Preparation(
        paths,
        run.data,
        request,
        val=data.get("val", ()),
        options=ReadOptions(**options, strict=bool(recipe.settings.strict)),
        progress=progress,
        reading=READING_VERSION if plan is None else data.get("reading", 1),
    ) as preparation:
        try:
            is_same = _is_same_request(data, stored.data)
            cache = preparation.reuse(frozen=plan is not None, is_same_request=is_same, check=check)
            if cache is None:
                if plan is None:
                    warn_if_too_much_text(recipe.settings.time, *preparation.stored_bytes)
                    data.pop("tokenizer_sample", None)
                    data |= {"tokenizer_sample": list(sample)} if sample else {}
                vocab_size = _default_vocab_size(recipe, plan, preparation.training_bytes)
                cache = preparation.build(vocab_size, plan.data if plan else None)
                release_freed_memory()
        except ChangedTextError as error:
            raise InputError(f"{error}{_way_to_fine_tune(run, paths, data)}") from None
    if "max_tokens" not in data and limit is not None and len(cache.train) >= limit:
        data["max_tokens"] = limit
        reason = "which is more than --time allows for"
        cure = "run `fastweight prepare` first"
        if recipe.has_frozen_base:
            reason, cure = "to leave time for training", "start again with a larger --max-tokens"
        log.info(
            f"Keeping {limit:,} tokens from across the corpus, {reason}. To keep them all, {cure}."
        )
    return cache, _record(run, stored, data, cache)


def _spare_tokenizers(run: RunFolder, plan: Plan | None) -> list[Path]:
    folders = [*sorted(run.data.glob("tokens-*")), run.best]
    if plan is not None and plan.init_from is not None:
        folders += [RunFolder(Path(plan.init_from)).best, Path(plan.init_from)]
    return [folder / TOKENIZER for folder in folders]


def _earlier_given_tokenizer(
    run: RunFolder, stored: RunFile, manifest: Manifest | None
) -> Tokenizer | None:
    """The run's tokenizer if it was given rather than trained, for then nothing can remake it."""
    digest = stored.data.get("tokenizer")
    if manifest is not None:
        digest = None if manifest.trained_vocab_size else manifest.tokenizer_digest
    if digest is None:
        return None
    if tokenizer := find_tokenizer(_spare_tokenizers(run, stored.plan), digest):
        return tokenizer
    raise InputError(
        f"The tokenizer that {run.path} was given is missing or damaged. Run this again with "
        "--tokenizer, or with the --base or --init-from that it came from."
    )


def _is_same_request(data: dict[str, Any], stored: dict[str, Any]) -> bool:
    """The same flags and paths, though the corpus may have moved to another place."""
    names, stored_names = (
        {Path(x).name for x in each.get("corpus", ())} for each in (data, stored)
    )
    return (
        stored_names in (names, set())  # Early runs do not record theirs.
        and bool(data.get("val")) == bool(stored.get("val"))
        and all((data.get(name) or None) == (stored.get(name) or None) for name in FLAGS)
    )


def _record(run: RunFolder, stored: RunFile, data: dict[str, Any], cache: TokenCache) -> RunFile:
    if stored.plan is None:
        cache.warn_of_overlap()
        data = data | {"reading": cache.reading}
    if data != stored.data:
        stored = dataclasses.replace(stored, data=data)
        stored.write(run)
    return stored


def _way_to_fine_tune(run: RunFolder, paths: Sequence[str | Path], data: dict[str, Any]) -> str:
    if not run.best.is_dir():
        return ""
    words = [*map(str, paths), "--out", "NEW", "--init-from", str(run.path)]
    command = f"fastweight train {shlex.join(words)} {spell_data_flags(data)}".rstrip()
    return f" To train this model further on the text as it is now: {command}"


def _default_vocab_size(recipe: Recipe, plan: Plan | None, training_bytes: int) -> int:
    """A run that has lost its cache must ask for the size that it asked for at first."""
    # The recipe asks for a power of two. Any other size means that the text ran out of merges.
    if plan is not None and plan.network_shape.vocab_size.bit_count() == 1:
        return plan.network_shape.vocab_size
    return recipe.vocab_size_for_text(training_bytes)


def _limit_by_time(recipe: Recipe) -> int | None:
    """Tokenizing a large corpus could use up all the time, for text that would never be read."""
    if recipe.work is None:
        return None
    seconds = recipe.settings.time or 0
    if recipe.has_frozen_base:  # It trains on little of the text, but recalls all that is kept.
        return max(1 << 21, round(_TOKENS_KEPT_PER_SECOND * seconds))
    plenty = 1e15
    size = recipe.sizes(plenty)[0][0]
    expected = recipe.tokens(size, recipe.vocab_size(size, plenty), plenty)
    # More text than that is still worth having for recall, as far as it is quick to tokenize.
    quick = min(1 << 21, max(1 << 19, 2 * _TOKENS_KEPT_PER_SECOND * seconds))
    return round(max(quick, _SPARE_TOKENS * expected))


def _reopen(
    run: RunFolder, stored: RunFile, given: dict[str, Any], tokenizer: Tokenizer | None
) -> TokenCache:
    cache = TokenCache.open(run.data)
    had = {"vocab_size": cache.tokenizer.vocab_size, "raw": False} | stored.data
    changed = [flag(name) for name, value in given.items() if had.get(name) != value]
    if tokenizer is not None and tokenizer.digest != cache.tokenizer.digest:
        changed.append("tokenizer")
    if changed:
        cure = "name the corpus again" if stored.plan is None else "choose a new --out"
        raise InputError(
            f"The text of {run.path} was prepared with another {' and '.join(changed)}. "
            f"Leave out the flag that changes it, or {cure}."
        )
    return cache
