"""Continuing prompts: read each one, then sample all of them a token at a time."""

import codecs
import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch

from fastweight._errors import InputError
from fastweight._inference.generation.memory import Memory, continue_reading
from fastweight._inference.generation.sampling import PENALISED_TOKENS, Sampling, penalise, sample
from fastweight._inference.generation.token_healing import Cut, TokenHealer, Ways
from fastweight._inference.scoring.scorer import Scorer
from fastweight._model.network import Logits
from fastweight._recall.cursors import RecallCursor
from fastweight._tokens.tokenizer import Tokenizer

Finish = Literal["stop", "length"]


class Draw(NamedTuple):
    """One choice among the next tokens, or among the ways to complete a prompt's last token."""

    logits: Logits
    """The model's own, which hold until the next draw."""
    chosen: int
    bytes_of: Callable[[int], bytes]


class Step(NamedTuple):
    draw: Draw
    text: str
    """What has become final with it."""
    finish: Finish | None


class TextStream:
    """Turns bytes into text, holding back what may begin a character or a stop string."""

    def __init__(self, stop: Sequence[str]) -> None:
        self.stopped = False
        self._stop = stop
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
        self._held = ""

    def add(self, data: bytes) -> str:
        """The text that has become final. It ends before the first stop string to be completed."""
        text = self._held + self._decoder.decode(data)
        if not self._stop:
            return text
        found = [(at + len(stop), at) for stop in self._stop if (at := text.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        cut = 0
        while not any(stop.startswith(text[cut:]) for stop in self._stop):
            cut += 1
        self._held = text[cut:]
        return text[:cut]

    def close(self) -> str:
        """What was held for a stop string that never came. Half a character is dropped."""
        return self._held


class Continuation:
    """The text that follows one prompt, in the making."""

    def __init__(self, tokenizer: Tokenizer, settings: Sampling, index: int) -> None:
        self._tokenizer, self._settings = tokenizer, settings
        seed = np.random.SeedSequence(settings.seed, spawn_key=(index,))
        self._rng = np.random.default_rng(seed)
        self._text_stream = TextStream(settings.stop)
        self._left = settings.max_tokens
        self._recent = collections.deque[int](maxlen=PENALISED_TOKENS)
        self.done = not self._left
        self.token = 0

    def begin(self, scorer: Scorer, cuts: Sequence[Cut]) -> Iterator[Step]:
        """Bring `scorer` to the end of the prompt, which it has read up to the `cuts`."""
        if not len(scorer.pending):
            if self._tokenizer.start_token is None:
                raise InputError("This model has no start token to begin with. Give a --prompt.")
            continue_reading(scorer, [self._tokenizer.start_token])
        if cuts:
            ways = Ways(scorer, cuts, self._tokenizer.token_bytes)
            chosen = sample(ways.logits, self._settings, self._rng)
            scorer.pending = np.concatenate([scorer.pending, ways.ids(chosen)])  # Not learned from.
            if ways.extra(chosen):
                yield self._write(Draw(ways.logits, chosen, ways.extra), is_end=False)

    def advance(self, logits: Logits) -> Step:
        # A model may have more outputs than its tokenizer has tokens.
        logits, settings = logits[: self._tokenizer.vocab_size], self._settings
        self.token = sample(penalise(logits, self._recent, settings), settings, self._rng)
        self._recent.append(self.token)
        draw = Draw(logits, self.token, self._tokenizer.token_bytes)
        return self._write(draw, is_end=self.token == self._tokenizer.start_token)

    def _write(self, draw: Draw, *, is_end: bool) -> Step:
        text = self._text_stream.add(draw.bytes_of(draw.chosen))
        self._left -= 1
        has_stopped = is_end or self._text_stream.stopped
        self.done = has_stopped or not self._left
        if not self.done:
            return Step(draw, text, None)
        return Step(draw, text + self._text_stream.close(), "stop" if has_stopped else "length")


def split_prompt(ids: list[int], healer: TokenHealer | None) -> tuple[list[int], list[Cut]]:
    """The tokens to read as they are, and the cuts at which the rest is chosen again."""
    return healer.split(ids) if healer else (ids, [])


def generate(
    memory: Memory,
    prompts: Sequence[str],
    tokenizer: Tokenizer,
    healer: TokenHealer | None,
    settings: Sampling,
) -> Iterator[tuple[int, str]]:
    """Yield the index of a prompt with each new piece of its continuation."""
    rows = [Continuation(tokenizer, settings, index) for index in range(len(prompts))]
    indices = range(len(prompts) if settings.max_tokens else 0)
    # A scorer that learns from its prompt has weights of its own, so it cannot share a batch.
    size = 1 if memory._scorer.evaluator else max(len(indices), 1)
    try:
        for batch in (indices[start : start + size] for start in indices[::size]):
            scorers = [memory._scorer.fork() for _ in batch]
            for index, scorer in zip(batch, scorers, strict=True):
                sure, cuts = split_prompt(tokenizer.encode(memory._tail + prompts[index]), healer)
                continue_reading(scorer, sure)
                steps = rows[index].begin(scorer, cuts)
                yield from ((index, step.text) for step in steps if step.text)
            for place, step in decode(scorers, [rows[index] for index in batch]):
                if step.text:
                    yield batch[place], step.text
    except FloatingPointError as error:
        raise memory._scorer.overflow() from error


def decode(scorers: Sequence[Scorer], rows: Sequence[Continuation]) -> Iterator[tuple[int, Step]]:
    """Each step of the rows that have begun, with the row's place among them."""
    if all(row.done for row in rows):
        return
    firsts, states = zip(*(scorer.predict() for scorer in scorers), strict=True)
    logits: Logits = torch.cat(firsts).float().cpu().numpy()
    prompts = [(each.document, each.pending) for each in scorers if each.document is not None]
    corpus = scorers[0].corpus
    cursor = RecallCursor(prompts, None if corpus is None else corpus.ngrams) if prompts else None
    evidence = None if cursor is None else cursor.evidence
    decoder = scorers[0].network.decoder(states, evidence, [each.draft for each in scorers])
    while True:
        for place, row in enumerate(rows):
            if not row.done:
                yield place, row.advance(logits[place])
        if all(row.done for row in rows):
            return
        tokens = [row.token for row in rows]
        if cursor is not None:
            cursor.advance(tokens)
        logits = decoder(tokens)
