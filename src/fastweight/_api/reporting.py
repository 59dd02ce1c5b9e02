"""Gathers the facts about runs and writes their page. It takes no lock, so runs may be going on."""

from collections.abc import Sequence
from pathlib import Path

from fastweight._api.model import Model
from fastweight._errors import FastweightError, InputError
from fastweight._files import write_atomic
from fastweight._inference.scoring.spans import cached_spans
from fastweight._plan.run_file import RunFile
from fastweight._progress import SILENT, Progress, log
from fastweight._report.history import RunFacts, read_history
from fastweight._report.html_file import check_destination
from fastweight._report.loss_by_position import loss_by_position
from fastweight._report.page import render
from fastweight._storage.model_folder import StoredModel, load_model
from fastweight._storage.model_paths import with_recall
from fastweight._storage.run_folder import RunFolder
from fastweight._tokens.token_cache import TokenCache

_SAMPLES, _SAMPLE_TOKENS, _PROMPT_CHARS, _PROMPT_SOURCE_TOKENS = 2, 120, 160, 4096


def write_report(paths: Sequence[Path], out: Path | None, progress: Progress = SILENT) -> Path:
    """Return where the page is, which by default is in the first run."""
    out = out or paths[0] / ("report.html" if len(paths) == 1 else "comparison.html")
    run_files = [RunFile.read(RunFolder(path)) for path in paths]
    # A slip must not take the name of a file that the run has yet to write.
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"Cannot write a page to {out}. Name an .html file.")
    check_destination(out, "--out")
    names = [path.resolve().name for path in paths]
    if len(set(names)) < len(names):
        names = [str(path) for path in paths]
    runs: list[RunFacts] = []
    with progress.task("Reading runs", len(paths)) as update:
        for path, name, run_file in zip(paths, names, run_files, strict=True):
            update(len(runs), name)
            runs.append(_gather(RunFolder(path), name, run_file))
    write_atomic(out, render(runs).encode(), is_private=True)
    return out


def _gather(run: RunFolder, name: str, run_file: RunFile) -> RunFacts:
    flags = run_file.data.flags.given() if run_file.data else {}
    try:
        facts = RunFacts(name, run_file.plan, flags, read_history(run))
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check it.") from error
    # The curves are worth seeing even if the model or its tokens are missing or damaged.
    try:
        cache = TokenCache.open(run.data)
        facts.bytes_per_token = cache.train.bytes / len(cache.train)
        facts.validation_text = (cache.fingerprint, cache.val.bytes)
        if not run.best.is_dir():
            raise InputError("The run has no model until its first evaluation.")
        # It stays on the CPU, since the run may need all of an accelerator's memory.
        model = load_model(run.best)
        if model.tokenizer.digest != cache.tokenizer.digest:
            raise InputError(f"The tokens in {run.data} are not the best model's.")
        model = with_recall(model, run.best, None)
        facts.by_position = loss_by_position(model, cache)
        facts.samples = _draw_samples(model, cache)
    except FastweightError as error:
        facts.notices.append(f"Samples and the loss by position are left out. {error}")
        log.warning("%s: %s", name, facts.notices[-1])
    return facts


def _draw_samples(model: StoredModel, cache: TokenCache) -> list[tuple[str, str]]:
    """Each prompt starts at a line in the first few kilobytes of validation text."""
    spans = cached_spans(cache.val, cache.tokenizer.start_token, _PROMPT_SOURCE_TOKENS)
    text = "".join(cache.tokenizer.decode(span.ids) for span in spans)
    # Places in the text, and not among its tokens, give runs on one corpus the same prompts.
    spacing = min(len(text), _PROMPT_SOURCE_TOKENS) // _SAMPLES
    starts = [text.rfind("\n", 0, index * spacing) + 1 for index in range(_SAMPLES)]
    prompts = [text[start : start + _PROMPT_CHARS] for start in starts]
    continuations = Model(model).generate(prompts, max_tokens=_SAMPLE_TOKENS, seed=0)
    return list(zip(prompts, continuations, strict=True))
