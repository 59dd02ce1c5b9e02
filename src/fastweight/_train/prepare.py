"""The second phase of a run: its tokens and their index, made from the corpus or found again."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from fastweight._allocator import keep_no_freed_memory, release_freed_memory
from fastweight._config import Settings, flag
from fastweight._errors import InputError
from fastweight._model.recipe import SMALLEST_VOCABULARY
from fastweight._plan.preparation_limits import (
    sample_limit,
    token_allowance,
    warn_if_too_much_text,
)
from fastweight._plan.run_file import DataRecord, RunFile
from fastweight._plan.threads import chosen_threads
from fastweight._progress import log
from fastweight._recall.stored_index import StoredIndex, ensure_index
from fastweight._storage.run_folder import RunFolder, find_run
from fastweight._text.read_options import FLAGS, ReadOptions
from fastweight._text.skip_log import tell
from fastweight._text.source import STDIN
from fastweight._text.wording import for_the_shell
from fastweight._tokens.cache_builder import TokenSettings
from fastweight._tokens.preparation import ChangedTextError, Preparation
from fastweight._tokens.reading_rules import READING_VERSION
from fastweight._tokens.token_cache import (
    MANIFEST,
    TOKENIZER,
    Manifest,
    TokenCache,
    manifest_if_whole,
)
from fastweight._tokens.tokenizer import Tokenizer, find_tokenizer
from fastweight._train.resolve import Intent

# Not the limit on tokens, which `--time` may have set.
_CARRIED_OVER = (*(name for name in FLAGS if name != "strict"), "val")


class Prepared(NamedTuple):
    run_file: RunFile
    """With how the text was read."""
    cache: TokenCache
    corpus: StoredIndex | None


def prepare(
    intent: Intent, *, check: bool, before_tokenizing: Callable[[], object] = lambda: None
) -> Prepared:
    """Hold the run's claim. With `check`, damaged shards are found now, and not when read."""
    request, stored, tokenizer = intent.request, intent.stored, _given_tokenizer(intent)
    if request.corpus:
        cache, data = _read(intent, tokenizer, check, before_tokenizing)
    else:
        cache, data = _reopen(intent, tokenizer, check), stored.data or DataRecord()
    if stored.plan is None:
        cache.warn_of_overlap()
        data = dataclasses.replace(data, reading=cache.reading)
    elif cache.digest != stored.plan.data:
        raise InputError(
            f"The tokens in {request.run.data} are not those that this run began with. "
            "Restore that folder, or choose a new --out."
        )
    if (prepared := dataclasses.replace(stored, data=data)) != stored:
        prepared.write(request.run)
    index = _index(intent, cache)
    release_freed_memory()
    return Prepared(prepared, cache, index)


def open_prepared(intent: Intent) -> Prepared:
    """What another process has just prepared."""
    cache = TokenCache.open(intent.request.run.data)
    return Prepared(RunFile.read(intent.request.run), cache, _index(intent, cache))


def _index(intent: Intent, cache: TokenCache) -> StoredIndex | None:
    spec = (intent.stored.plan or intent.recipe).recall_spec
    return ensure_index(cache, spec, intent.request.progress, chosen_threads()) if spec else None


def _given_tokenizer(intent: Intent) -> Tokenizer | None:
    """That of the flag, of the model to start from, or of the shape."""
    settings = intent.request.settings
    given = None if settings.tokenizer is None else Tokenizer.load(settings.tokenizer)
    if intent.shape is None:
        return given
    if intent.origin is None:
        return given or intent.recipe.architecture.own_tokenizer(intent.shape)
    if given is not None and given.digest != intent.origin.tokenizer.digest:
        raise InputError("The model of --init-from has another tokenizer. Drop --tokenizer.")
    if intent.origin.tokenizer.start_token is None:
        raise InputError(
            f"The tokenizer of {settings.init_from} has no end-of-text token to put between "
            "documents. Train it further with `fastweight train-semantic`."
        )
    return intent.origin.tokenizer


def _read(
    intent: Intent,
    tokenizer: Tokenizer | None,
    check: bool,
    before_tokenizing: Callable[[], object],
) -> tuple[TokenCache, DataRecord]:
    request, plan, data = intent.request, intent.stored.plan, _record_for(intent)
    if tokenizer is not None:
        data = dataclasses.replace(data, flags=dataclasses.replace(data.flags, vocab_size=None))
    wanted = _token_settings(intent, data, tokenizer)
    if request.settings.memory_budget or (plan and plan.memory_budget):
        keep_no_freed_memory()
    options = {name: value for name, value in data.flags.given().items() if name in FLAGS}
    with Preparation(
        request.corpus,
        request.run.data,
        wanted,
        val=data.flags.val or (),
        options=ReadOptions(**options, strict=bool(request.settings.strict)),
        progress=request.progress,
        reading=READING_VERSION if plan is None else data.reading,
    ) as preparation:
        try:
            is_same = _is_same_request(data, intent.stored.data or DataRecord())
            cache = preparation.reuse(frozen=plan is not None, is_same_request=is_same, check=check)
            if cache is None:
                if plan is None:
                    warn_if_too_much_text(request.settings.time, *preparation.stored_bytes)
                    data = _with_way_to_tokenizer(data, wanted)
                size = preparation.training_bytes
                vocab_size = tokenizer.vocab_size if tokenizer else _vocab_size(intent, size)
                before_tokenizing()
                cache = preparation.build(vocab_size, plan.data if plan else None)
        except ChangedTextError as error:
            raise InputError(f"{error}{_way_to_fine_tune(intent, data)}") from None
    release_freed_memory()
    if data.flags.max_tokens is None and wanted.max_tokens and (limit := cache.capped_at):
        advice = intent.recipe.token_limit_advice
        log.info(f"Keeping {limit:,} tokens from across the corpus, {advice}.")
        data = dataclasses.replace(data, flags=dataclasses.replace(data.flags, max_tokens=limit))
    return cache, data


def _token_settings(intent: Intent, data: DataRecord, tokenizer: Tokenizer | None) -> TokenSettings:
    settings, stored, recipe = intent.request.settings, intent.stored, intent.recipe
    manifest, vocab_size = manifest_if_whole(intent.request.run.data), data.flags.vocab_size
    if tokenizer is None and vocab_size is None:
        tokenizer = _earlier_given_tokenizer(intent, data, manifest)
    special_tokens, limit = list(recipe.architecture.special_tokens), data.flags.max_tokens
    if stored.plan is None:
        allowance = None
        if limit is None and settings.time is not None:
            if manifest is None:
                limit = intent.timed_recipe(may_guess=True).token_limit()
                recalled = recipe.recall_spec if recipe.recall == "corpus" else None
                allowance = token_allowance(settings, intent.request.started, recalled)
            elif stored.data is None:  # It was killed before it could record its limit.
                limit = manifest.capped_at
        sample = sample_limit(settings, recipe.device_type)
        return TokenSettings(
            tokenizer, vocab_size, special_tokens, limit, sample, allowance=allowance
        )
    is_same_size = stored.data and vocab_size == stored.data.flags.vocab_size
    spares = _spare_tokenizers(intent) if is_same_size else []
    return TokenSettings(
        tokenizer, vocab_size, special_tokens, limit, data.tokenizer_sample, spares
    )


def _vocab_size(intent: Intent, training_bytes: int) -> int:
    """A run that has lost its cache must ask for the size that it asked for at first."""
    if (plan := intent.stored.plan) is None:
        return intent.timed_recipe(may_guess=True).vocab_size_for_text(training_bytes)
    # The recipe asks only for these. Any other size means that the text ran out of merges.
    if (size := plan.shape.vocab_size).bit_count() == 1 or size == SMALLEST_VOCABULARY:
        return size
    return max(1 << size.bit_length(), intent.recipe.vocab_size_for_text(training_bytes))


def _with_way_to_tokenizer(data: DataRecord, wanted: TokenSettings) -> DataRecord:
    """What it takes to find the tokenizer again, or to train it again, if the cache is lost."""
    if wanted.tokenizer is not None:
        return dataclasses.replace(data, tokenizer=wanted.tokenizer.digest, tokenizer_sample=None)
    return dataclasses.replace(data, tokenizer=None, tokenizer_sample=wanted.sample_limit)


def _spare_tokenizers(intent: Intent) -> list[Path]:
    run, plan = intent.request.run, intent.stored.plan
    folders = [*sorted(run.data.glob("tokens-*")), run.best]
    if plan is not None and plan.init_from is not None:
        folders += [RunFolder(Path(plan.init_from)).best, Path(plan.init_from)]
    return [folder / TOKENIZER for folder in folders]


def _earlier_given_tokenizer(
    intent: Intent, data: DataRecord, manifest: Manifest | None
) -> Tokenizer | None:
    """The run's tokenizer if it was given rather than trained, for then nothing can remake it."""
    digest = data.tokenizer
    if manifest is not None:
        digest = None if manifest.trained_vocab_size else manifest.tokenizer_digest
    if digest is None:
        return None
    if tokenizer := find_tokenizer(_spare_tokenizers(intent), digest):
        return tokenizer
    raise InputError(
        f"The tokenizer that {intent.request.run.path} was given is missing or damaged. Name a "
        f"copy with --tokenizer. If it came from a model, that is the model's {TOKENIZER}."
    )


def _way_to_fine_tune(intent: Intent, data: DataRecord) -> str:
    if not (run := intent.request.run).best.is_dir():
        return ""
    words = [*intent.request.corpus, "--out", "NEW", "--init-from", str(run.path)]
    command = f"fastweight train {for_the_shell(*words)} {_spell_flags(data.flags)}".rstrip()
    return f" To train this model further on the text as it is now: {command}"


def _reopen(intent: Intent, tokenizer: Tokenizer | None, check: bool) -> TokenCache:
    run, stored = intent.request.run, intent.stored
    if stored == RunFile() and not (run.data / MANIFEST).exists():
        raise InputError(f"{run.path} has no text yet. Name the files or folders to train on.")
    cache = TokenCache.open(run.data)
    had = {"vocab_size": cache.tokenizer.vocab_size, "raw": False, "keep_secrets": False}
    had |= stored.data.flags.given() if stored.data else {}
    given = _given_flags(intent.request.settings)
    changed = [flag(name) for name, value in given.items() if had.get(name) != value]
    if tokenizer is not None and tokenizer.digest != cache.tokenizer.digest:
        changed.append("tokenizer")
    if changed:
        cure = "name the corpus again" if stored.plan is None else "choose a new --out"
        raise InputError(
            f"The text of {run.path} was prepared with another {' and '.join(changed)}. "
            f"Leave out the flag that changes it, or {cure}."
        )
    if check:
        cache.check()
    if stored.plan is None:
        tell(cache.summary)
    return cache


def _given_flags(settings: Settings) -> dict[str, Any]:
    """As a run remembers them. It keeps a tokenizer itself, and `--strict` changes no text."""
    given = {k: v for k, v in settings.given("Data").items() if k not in ("tokenizer", "strict")}
    if settings.val is not None:
        given["val"] = tuple(x if x == STDIN else str(Path(x).absolute()) for x in settings.val)
    return given


def _record_for(intent: Intent) -> DataRecord:
    """How to read the corpus that the command names."""
    settings, before = intent.request.settings, intent.stored.data or DataRecord()
    corpus = tuple(os.path.realpath(path) for path in intent.request.corpus if path != STDIN)
    given, remembered = _given_flags(settings), before.flags.given()
    for name in ("include", "exclude", "val"):
        if name not in given and remembered.get(name):
            log.info("Reading with %s %s, as before.", flag(name), for_the_shell(*remembered[name]))
    flags = remembered | given
    if intent.origin is not None:
        flags |= _flags_of_origin(settings.init_from or "", corpus, flags)
    return dataclasses.replace(before, flags=Settings(**flags), corpus=corpus)


def _flags_of_origin(model: str, corpus: tuple[str, ...], own: dict[str, Any]) -> dict[str, Any]:
    """Flags that suit one corpus could misread another, so they are kept only for the same one."""
    if (run := find_run(model)) is None or (earlier := RunFile.read(run).data) is None:
        return {}
    kept = {
        name: value
        for name in _CARRIED_OVER
        if (value := getattr(earlier.flags, name))
        and name not in own
        and (name, value) != ("val", (STDIN,))
    }
    if kept and set(earlier.corpus).isdisjoint(corpus):
        log.warning(
            "%s was read with %s. Give that again if it suits this corpus too.",
            run.path,
            _spell_flags(Settings(**kept)),
        )
        return {}
    if kept:
        log.info("Reading with %s, as %s did.", _spell_flags(Settings(**kept)), run.path)
    return kept


def _spell_flags(flags: Settings) -> str:
    words: list[object] = []
    for name in _CARRIED_OVER:
        if value := getattr(flags, name):
            values = value if isinstance(value, tuple) else [value]
            for each in values:
                words += [flag(name)] if each is True else [flag(name), each]
    return for_the_shell(*words)


def _is_same_request(one: DataRecord, other: DataRecord) -> bool:
    """The same flags and paths, though the corpus may have moved to another place."""
    names, other_names = ({Path(path).name for path in each.corpus} for each in (one, other))
    return (
        (other_names == names or not other_names)
        and bool(one.flags.val) == bool(other.flags.val)
        and all((getattr(one.flags, x) or None) == (getattr(other.flags, x) or None) for x in FLAGS)
    )
