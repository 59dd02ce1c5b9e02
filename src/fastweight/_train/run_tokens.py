"""The token cache of a run: made from the corpus if one is given, and else the one it has."""

import dataclasses
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fastweight._allocator import keep_no_freed_memory, release_freed_memory
from fastweight._config import Settings, flag
from fastweight._errors import InputError
from fastweight._model.architectures import find_architecture
from fastweight._plan.plan import Plan
from fastweight._plan.preparation_limits import sample_limit, warn_if_too_much_text
from fastweight._plan.recipe import Recipe
from fastweight._plan.run_file import RunFile, claim
from fastweight._progress import Progress, log
from fastweight._recall.corpus_index import ensure_index
from fastweight._storage.run_folder import RunFolder
from fastweight._text.read_options import FLAGS, ReadOptions
from fastweight._text.skip_log import tell
from fastweight._tokens.cache_builder import TokenSettings
from fastweight._tokens.preparation import ChangedTextError, Preparation
from fastweight._tokens.token_cache import (
    MANIFEST,
    READING_VERSION,
    TokenCache,
    manifest_if_whole,
)
from fastweight._tokens.tokenizer import Tokenizer
from fastweight._tokens.tokenizer_training import SampleLimit
from fastweight._train.data_flags import corpus_paths, spell_data_flags
from fastweight._train.tokenizer_recovery import earlier_given_tokenizer, spare_tokenizers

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
    before_tokenizing: Callable[[], object] = lambda: None,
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
        data = stored.data | given | {"corpus": corpus_paths(paths)}
        for name in ("include", "exclude", "val"):
            if name not in given and data.get(name):
                log.info("Reading with %s %s, as before.", flag(name), shlex.join(data[name]))
        if tokenizer is not None:
            data.pop("vocab_size", None)
        request = _token_settings(run, stored, data, recipe, tokenizer)
        cache, is_new = _reuse_or_build(
            run, stored, paths, data, request, recipe, progress, check, before_tokenizing
        )
        data = _with_time_limit(data, request.max_tokens, cache, recipe)
        if is_new and stored.plan is None:
            data = _with_way_to_tokenizer(data, request)
        return cache, _record(run, stored, data, cache)

    if stored == RunFile() and not (run.data / MANIFEST).exists():
        raise InputError(f"{run.path} has no text yet. Name the files or folders to train on.")
    cache = _reopen(run, stored, given, tokenizer)
    if check:
        cache.check()
    if stored.plan is None:
        tell(cache.summary)
    return cache, _record(run, stored, stored.data, cache)


def _token_settings(
    run: RunFolder,
    stored: RunFile,
    data: dict[str, Any],
    recipe: Recipe,
    tokenizer: Tokenizer | None,
) -> TokenSettings:
    manifest, vocab_size = manifest_if_whole(run.data), data.get("vocab_size")
    if tokenizer is None and vocab_size is None:
        tokenizer = earlier_given_tokenizer(run, stored, manifest)
    limit = data.get("max_tokens") or (None if manifest else _limit_by_time(recipe))
    if (plan := stored.plan) is None:
        special_tokens = list(recipe.architecture.special_tokens)
        sample = sample_limit(recipe.settings, recipe.device_type)
        return TokenSettings(tokenizer, vocab_size, special_tokens, limit, sample)
    special_tokens = list(find_architecture(plan.arch).special_tokens)
    sample = SampleLimit(*data["tokenizer_sample"]) if "tokenizer_sample" in data else None
    spares = spare_tokenizers(run, plan) if vocab_size == stored.data.get("vocab_size") else []
    return TokenSettings(tokenizer, vocab_size, special_tokens, limit, sample, spares)


def _reuse_or_build(
    run: RunFolder,
    stored: RunFile,
    paths: Sequence[str | Path],
    data: dict[str, Any],
    request: TokenSettings,
    recipe: Recipe,
    progress: Progress,
    check: bool,
    before_tokenizing: Callable[[], object],
) -> tuple[TokenCache, bool]:
    """The cache, and whether it had to be built."""
    plan = stored.plan
    if (recipe.settings.memory_budget or (plan and plan.memory_budget)) is not None:
        keep_no_freed_memory()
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
            if cache is not None:
                return cache, False
            if plan is None:
                warn_if_too_much_text(recipe.settings.time, *preparation.stored_bytes)
            vocab_size = _default_vocab_size(recipe, plan, preparation.training_bytes)
            before_tokenizing()
            cache = preparation.build(vocab_size, plan.data if plan else None)
        except ChangedTextError as error:
            raise InputError(f"{error}{_way_to_fine_tune(run, paths, data)}") from None
    release_freed_memory()
    return cache, True


def _with_time_limit(
    data: dict[str, Any], limit: int | None, cache: TokenCache, recipe: Recipe
) -> dict[str, Any]:
    if "max_tokens" in data or limit is None or len(cache.train) < limit:
        return data
    reason, cure = "which is more than --time allows for", "run `fastweight prepare` first"
    if recipe.has_frozen_base:
        reason, cure = "to leave time for training", "start again with a larger --max-tokens"
    log.info(
        f"Keeping {limit:,} tokens from across the corpus, {reason}. To keep them all, {cure}."
    )
    return data | {"max_tokens": limit}


def _with_way_to_tokenizer(data: dict[str, Any], request: TokenSettings) -> dict[str, Any]:
    """What it takes to find the tokenizer again, or to train it again, if the cache is lost."""
    data = {key: data[key] for key in data if key not in ("tokenizer", "tokenizer_sample")}
    if request.tokenizer is not None:
        return data | {"tokenizer": request.tokenizer.digest}
    return data | ({"tokenizer_sample": list(request.sample_limit)} if request.sample_limit else {})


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
    had = {"vocab_size": cache.tokenizer.vocab_size, "raw": False, "keep_secrets": False}
    had |= stored.data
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
