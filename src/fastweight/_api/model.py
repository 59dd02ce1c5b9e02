"""A trained model, and what can be done with it."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypedDict, Unpack, overload

import numpy as np
import torch

from fastweight._api.sources import Paths, Reading, Sources, Texts, as_tuple, check_keywords
from fastweight._errors import InputError
from fastweight._files import expand_home
from fastweight._inference.generation.continuation import generate
from fastweight._inference.generation.memory import (
    Memory,
    for_model,
    identity,
    load_memory,
    read_more,
)
from fastweight._inference.generation.sampling import Sampling
from fastweight._inference.generation.token_healing import TokenHealer
from fastweight._inference.scoring.adapt_rate import DEFAULT_RATE, TRIAL_TOKENS, choose_rate
from fastweight._inference.scoring.evaluation import Evaluation, add_up, noting_near_copies, watched
from fastweight._inference.scoring.lines import (
    CALIBRATION_TOKENS,
    FileScore,
    Line,
    ShadedLine,
    break_tokens,
    percentile_of,
    split_lines,
)
from fastweight._inference.scoring.scorer import Scorer
from fastweight._inference.scoring.spans import (
    Scored,
    Span,
    cached_spans,
    encode_documents,
    reading_special_tokens,
    score_spans,
)
from fastweight._inference.suggesting.choice import Suggestion
from fastweight._inference.suggesting.suggester import Suggester
from fastweight._logs.normal_lines import NormalLines, trained_lines
from fastweight._logs.places import Tally
from fastweight._logs.watcher import Watcher
from fastweight._model.architectures import architecture_of
from fastweight._model.network import Network
from fastweight._ops.device import choose_device
from fastweight._optim.precision import reading_precision
from fastweight._progress import SILENT, Progress, log
from fastweight._storage.model_folder import StoredModel
from fastweight._storage.model_paths import StrPath, open_model, with_recall
from fastweight._storage.run_folder import RunFolder, find_run
from fastweight._tokens.token_cache import TokenCache
from fastweight._tokens.tokenizer import Tokenizer

# A CPU streams this much in a few milliseconds, which is what launching a token's kernels takes.
_MOST_BYTES_DECODED_ON_THE_CPU = 100 << 20


class _NoValidationError(InputError):
    """The model has no validation text, as opposed to a damaged one."""


class Generating(TypedDict, total=False):
    max_tokens: int
    temperature: float
    top_k: int | None
    top_p: float
    seed: int | None
    stop: str | Sequence[str]
    repetition_penalty: float
    memory: Memory | None
    adapt: bool | float


class Model:
    """A trained model, from `fastweight.load`; the constructor is private. No method changes it.

    Wherever there is an `adapt`, True makes a copy of the model learn from the text as it reads,
    at a rate chosen on its run's validation text, and a number below 1 gives that rate.
    """

    def __init__(
        self,
        stored: StoredModel,
        device: str | torch.device | None = None,
        *,
        precision: str = "auto",
        run: RunFolder | None = None,
        progress: Progress = SILENT,
        only_scores: bool = False,
    ) -> None:
        """With no `device`, the network stays where it is."""
        if not isinstance(stored, StoredModel):
            raise TypeError("Open a model with fastweight.load(path).")
        self._stored, self._run, self._progress = stored, run, progress
        self._network, self._tokenizer = stored.network.eval(), stored.tokenizer
        if device == "auto":
            self._network.to(_automatic_device(self._network, only_scores))
        elif device is not None:
            self._network.to(choose_device(device))
        self._network.reading_dtype = reading_precision(precision, self._network.device).dtype
        self._network.get_ready(precision == "auto" and self._network.device.type == "cpu")

    def __repr__(self) -> str:
        count = self._network.count_parameters()
        return f"<fastweight.Model of {count:,} parameters on {self._network.device}>"

    @property
    def recall(self) -> str:
        """What it recalls: "corpus" (and the document), "document" or "off"."""
        return self._stored.recall

    @overload
    def generate(self, prompt: str = "", **settings: Unpack[Generating]) -> str: ...
    @overload
    def generate(
        self, prompt: list[str] | tuple[str, ...], **settings: Unpack[Generating]
    ) -> list[str]: ...
    def generate(self, prompt: Texts = "", **settings: Unpack[Generating]) -> str | list[str]:
        """The continuation of a prompt, without the prompt, or a list of them for a list.

        Args:
            max_tokens: The most tokens to add; 256 by default.
            temperature: 0 always takes the likeliest token; 0.8 by default.
            top_k: Draw only from this many of the likeliest tokens.
            top_p: Draw only from the likeliest tokens that make up this share of the probability.
            seed: The same seed gives the same text. Each prompt of a list draws its own numbers.
            stop: End just before this string, or the first of these.
            repetition_penalty: Above 1, it makes the last 64 generated tokens less likely.
            memory: Text that comes before the prompt, from `read` or `load_memory`.
            adapt: Learn from the prompt. A memory learns or not as it did when it was made.
        """
        prompts = as_tuple(prompt)
        pieces: list[list[str]] = [[] for _ in prompts]
        for index, text in self._generate(prompts, settings):
            pieces[index].append(text)
        texts = ["".join(each) for each in pieces]
        return texts[0] if isinstance(prompt, str) else texts

    def stream(self, prompt: str = "", **settings: Unpack[Generating]) -> Iterator[str]:
        """What `generate` gives, in pieces of whole characters as they are made."""
        if not isinstance(prompt, str):
            raise InputError("`stream` takes one string. For several prompts, use `generate`.")
        return (text for _, text in self._generate([prompt], settings))

    def suggest(
        self, prefix: str, suffix: str = "", min_confidence: float | None = None
    ) -> Suggestion:
        """What an editor should show at a cursor between `prefix` and `suffix`, if anything.

        By default a long text needs less confidence than a short one. `min_confidence` sets one
        limit for all, and 0 always gives the rest of the line.
        """
        if not (isinstance(prefix, str) and isinstance(suffix, str)):
            raise InputError("The prefix and the suffix must be strings.")
        return self._suggester.suggest(prefix, suffix, min_confidence)

    def evaluate(
        self,
        paths: Paths = (),
        *,
        text: Texts | None = None,
        adapt: bool | float = False,
        **reading: Unpack[Reading],
    ) -> Evaluation:
        """The loss on files and folders, or on `text`: one document or several."""
        return self._evaluate(Sources(paths, text, reading), adapt)

    def score(
        self,
        paths: Paths = (),
        *,
        text: Texts | None = None,
        adapt: bool | float = False,
        log: bool = False,
        **reading: Unpack[Reading],
    ) -> Iterator[Line]:
        """Every line of files and folders, or of `text`, with its surprise, as it is read.

        With `log`, a line of a kind that the model was trained on has no surprise.
        """
        sources = Sources(paths, text, reading, is_log=log)
        results = self._watch(sources, adapt) if log else self._score(sources, adapt)
        return (result.plain() for result in results if isinstance(result, ShadedLine))

    def calibrate(
        self, percentile: float, *, adapt: bool | float = False, log: bool = False
    ) -> float:
        """The bits per byte within which this percentage of the run's validation lines stay.

        With `log` they are all of normal kinds, so it is 0.
        """
        if isinstance(percentile, str) or not 0 <= percentile <= 100:
            raise InputError(f"A percentile must be a number from 0 to 100, not {percentile!r}.")
        if log:
            _refuse_to_adapt(adapt)
            if not self._trained_lines.shapes:
                raise InputError(
                    "This model holds no normal lines. Give its run folder, or --normal; or give a "
                    "number of bits per byte."
                )
            return 0.0
        try:
            validation = self._validation(CALIBRATION_TOKENS)
        except _NoValidationError as error:
            raise InputError(
                f"{error} To calibrate, give the run folder; or give a number of bits per byte."
            ) from error
        scored = score_spans(([span] for span in validation), self._line_scorer(adapt))
        results = split_lines(watched(scored, self._progress), self._scoring_tokenizer)
        return percentile_of((each for each in results if isinstance(each, Line)), percentile)

    def read(
        self,
        paths: Paths = (),
        *,
        text: Texts | None = None,
        memory: Memory | None = None,
        adapt: bool | float = False,
        keep_secrets: bool = False,
        **reading: Unpack[Reading],
    ) -> Memory:
        """Read files and folders, or `text`, after what is in `memory`, for `generate` to go on.

        Secrets are left out as they are in training, unless `keep_secrets` is true.
        """
        sources = Sources(paths, text, reading, keep_secrets=keep_secrets)
        documents = sources.documents(self._network.conventions)
        first = list(itertools.islice(documents, 1))
        if not first and text is None:
            raise InputError(
                "There is no text to read. Give files that hold some, and check --include, "
                "--exclude and --keep-secrets."
            )
        start = self._starting_point(memory, adapt)
        return read_more(start, itertools.chain(first, documents), self._progress)

    def load_memory(self, path: StrPath) -> Memory:
        """Open what `Memory.save` wrote for this model."""
        return load_memory(Path(expand_home(path)), self._stored)

    def _generate(self, prompts: Sequence[str], settings: Generating) -> Iterator[tuple[int, str]]:
        check_keywords(settings, Generating.__annotations__)
        memory, adapt = settings.pop("memory", None), settings.pop("adapt", False)
        sampling = Sampling(**{**settings, "stop": as_tuple(settings.get("stop") or ())})  # type: ignore[arg-type]
        if not all(isinstance(prompt, str) for prompt in prompts):
            raise InputError("Each prompt must be a string.")
        start = self._starting_point(memory, adapt)
        return generate(start, prompts, self._tokenizer, self._healer, sampling)

    @functools.cached_property
    def _healer(self) -> TokenHealer | None:
        return TokenHealer(self._tokenizer) if self._network.conventions.heals_prompts else None

    @functools.cached_property
    def _suggester(self) -> Suggester:
        return Suggester(self._starting_point(None, False), self._healer)

    @functools.cached_property
    def _scoring_tokenizer(self) -> Tokenizer:
        if self._network.conventions.reads_special_tokens:
            return reading_special_tokens(self._tokenizer)
        return self._tokenizer

    def _starting_point(self, memory: Memory | None, adapt: bool | float) -> Memory:
        if memory is None:
            return Memory(self._stored, self._scorer(adapt))
        if not isinstance(memory, Memory):
            raise InputError(f"{memory!r} is not a Memory. Open a saved one with `load_memory`.")
        if identity(memory._stored) != identity(self._stored):
            raise InputError("That is the memory of another model. Read the text with this one.")
        evaluator, adapt = memory._scorer.evaluator, _checked(adapt)
        rate = evaluator.rate if evaluator else 0.0
        if adapt is not False and not (rate if adapt is True else adapt == rate):
            made = f"at the rate {rate:g}" if evaluator else "without --adapt"
            raise InputError(
                f"The memory was made {made}, and goes on in the same way. Leave out --adapt and "
                "--adapt-rate, or read the text again."
            )
        return for_model(memory, self._stored)

    def _evaluate(self, sources: Sources, adapt: bool | float) -> Evaluation:
        return add_up(self._scored(sources, self._scorer(adapt)), self._scoring_tokenizer)

    def _score(self, sources: Sources, adapt: bool | float) -> Iterator[ShadedLine | FileScore]:
        return split_lines(self._scored(sources, self._line_scorer(adapt)), self._scoring_tokenizer)

    def _watch(
        self,
        sources: Sources,
        adapt: bool | float,
        normal_paths: Sequence[str] = (),
        threshold: float = 0.0,
    ) -> Iterator[ShadedLine | FileScore]:
        _refuse_to_adapt(adapt)
        if not break_tokens(self._tokenizer):
            raise InputError("This model's tokenizer has no line break, which --log needs.")
        normal = NormalLines(self._trained_lines, normal_paths, sources.options)
        if normal.current().is_empty:
            log.warning("This model holds no normal lines, so every kind is new. Give --normal.")
        watcher = Watcher(normal, self._scoring_tokenizer, self._scorer(False), threshold)
        return watcher.watch(sources.documents(self._network.conventions), self._progress)

    @functools.cached_property
    def _trained_lines(self) -> Tally:
        return trained_lines(self._run, self._stored.corpus, self._tokenizer, self._progress)

    def _scored(self, sources: Sources, scorer: Scorer) -> Iterator[Scored]:
        tokenizer, corpus = self._scoring_tokenizer, scorer.corpus
        documents = sources.documents(self._network.conventions)
        batches = encode_documents(documents, tokenizer, sources.live, corpus)
        return noting_near_copies(watched(score_spans(batches, scorer), self._progress))

    def _line_scorer(self, adapt: bool | float) -> Scorer:
        scorer = self._scorer(adapt)
        if breaks := break_tokens(self._tokenizer):
            scorer.breaks = torch.tensor(breaks, device=self._network.device)
        return scorer

    def _scorer(self, adapt: bool | float) -> Scorer:
        adapt = _checked(adapt)
        rate = self._chosen_rate if adapt is True else float(adapt)
        return Scorer(self._network, rate, corpus=self._stored.corpus)

    @functools.cached_property
    def _chosen_rate(self) -> float:
        try:
            validation = self._validation(TRIAL_TOKENS)
        except _NoValidationError as error:
            log.info("%s Adapting at the rate %g; --adapt-rate sets another.", error, DEFAULT_RATE)
            return DEFAULT_RATE
        rate = choose_rate(self._network, self._stored.corpus, validation, self._progress)
        log.info("Adapting at the rate %g, chosen on the run's validation text.", rate)
        return rate

    def _validation(self, limit: int) -> list[Span]:
        if self._run is None or not self._run.data.is_dir():
            raise _NoValidationError("This model has no run folder with validation text.")
        cache = TokenCache.open(self._run.data)
        spans = cached_spans(cache.val, cache.tokenizer.start_token, limit)
        if not spans or cache.tokenizer.digest != self._tokenizer.digest:
            raise _NoValidationError(f"{self._run.data} has no validation text for this model.")
        return spans


def _automatic_device(network: Network, only_scores: bool) -> torch.device:
    architecture = architecture_of(network.shape)
    size = 4 * network.count_parameters() + architecture.frozen_bytes(network.shape)
    if size <= _MOST_BYTES_DECODED_ON_THE_CPU and not only_scores:
        return torch.device("cpu")
    return architecture.automatic_device(choose_device())


def _refuse_to_adapt(adapt: bool | float) -> None:
    if _checked(adapt):
        raise InputError("--adapt would learn an incident as normal. Leave it out with --log.")


def _checked(adapt: object) -> bool | float:
    if isinstance(adapt, bool | np.bool_):
        return bool(adapt)
    # A step of 1 in every weight wrecks a model, and `adapt=1` most likely means True.
    if isinstance(adapt, int | float | np.floating) and 0 <= adapt < 1:
        return float(adapt)
    raise InputError(
        f"--adapt-rate must be at least 0 and below 1, not {adapt!r}. Try {DEFAULT_RATE}, or let "
        "--adapt (in Python, adapt=True) choose it."
    )


def load(
    path: StrPath,
    *,
    device: str | torch.device | None = None,
    tokenizer: StrPath | None = None,
    recall: str | None = None,
    precision: str = "auto",
) -> Model:
    """Load a run's best model, a model folder or an Axiom `.bin` file.

    Args:
        device: Such as "cpu" or "cuda:1". The default is the CPU, or a GPU for a large model.
        tokenizer: For a `.bin` file, a tokenizer.json to use in place of the one its sidecar names.
        recall: "document" leaves the corpus out, and "corpus" insists on it.
        precision: For reading text: "fp32", "bf16" or "fp16". The default is bf16 on a GPU that has
            it, and otherwise fp32 with any base quantised.
    """
    path, tokenizer = expand_home(path), tokenizer and expand_home(tokenizer)
    stored = with_recall(open_model(path, tokenizer), path, recall)
    return Model(stored, device or "auto", precision=precision, run=find_run(path))
