"""Continuing prompts: read each one, then sample all of them a token at a time."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from fastweight._errors import InputError
from fastweight._inference.generation.memory import Memory, continue_reading
from fastweight._inference.generation.sampling import Sampling, sample
from fastweight._inference.generation.text_stream import TextStream
from fastweight._inference.generation.token_healing import TokenHealer
from fastweight._inference.scoring.scorer import Scorer
from fastweight._model.decoder import Logits
from fastweight._model.recall.recall_cursor import RecallCursor
from fastweight._tokens.tokenizer import Tokenizer


class _Row:
    """One continuation in the making."""

    def __init__(self, tokenizer: Tokenizer, settings: Sampling, index: int) -> None:
        self._tokenizer, self._settings = tokenizer, settings
        seed = np.random.SeedSequence(settings.seed, spawn_key=(index,))
        self._rng = np.random.default_rng(seed)
        self._text_stream = TextStream(settings.stop)
        self._left = settings.max_tokens
        self.done = not self._left
        self.token = 0

    def choose(self, logits: Logits) -> int:
        return sample(logits, self._settings, self._rng)

    def advance(self, logits: Logits) -> str:
        # A model may have more outputs than its tokenizer has tokens.
        self.token = self.choose(logits[: self._tokenizer.vocab_size])
        self.done = self.token == self._tokenizer.start_token
        return self.write(self._tokenizer.token_bytes(self.token))

    def write(self, data: bytes) -> str:
        text = self._text_stream.add(data)
        self._left -= 1
        self.done |= self._text_stream.stopped or not self._left
        return text + self._text_stream.close() if self.done else text


def generate(
    memory: Memory,
    prompts: Sequence[str],
    tokenizer: Tokenizer,
    healer: TokenHealer | None,
    settings: Sampling,
) -> Iterator[tuple[int, str]]:
    """Yield the index of a prompt with each new piece of its continuation."""
    rows = [_Row(tokenizer, settings, index) for index in range(len(prompts))]
    indices = range(len(prompts) if settings.max_tokens else 0)
    # A scorer that learns from its prompt has weights of its own, so it cannot share a batch.
    size = 1 if memory._scorer.evaluator else max(len(indices), 1)
    try:
        for batch in (indices[start : start + size] for start in indices[::size]):
            scorers = []
            for index in batch:
                scorer, text = _prefill(memory, prompts[index], tokenizer, healer, rows[index])
                scorers.append(scorer)
                if text:
                    yield index, text
            yield from _decode(scorers, [(index, rows[index]) for index in batch])
    except FloatingPointError as error:
        raise memory._scorer.overflow() from error


def _prefill(
    memory: Memory, prompt: str, tokenizer: Tokenizer, healer: TokenHealer | None, row: _Row
) -> tuple[Scorer, str]:
    """A scorer at the end of the prompt, and any text that completes the prompt's last token."""
    scorer = memory._scorer.fork()
    ids = tokenizer.encode(memory._tail + prompt)
    sure = len(ids) - (healer.count_unsure(ids) if healer else 0)
    continue_reading(scorer, ids[:sure])
    if not len(scorer.pending):
        if tokenizer.start_token is None:
            raise InputError("This model has no start token to begin with. Give a --prompt.")
        continue_reading(scorer, [tokenizer.start_token])
    if healer is None or sure == len(ids):
        return scorer, ""
    healed = healer.heal(scorer, ids[sure:], row.choose)
    scorer.pending = np.concatenate([scorer.pending, healed.ids])  # Not for learning from.
    return scorer, row.write(healed.extra) if healed.extra else ""


def _decode(scorers: list[Scorer], rows: list[tuple[int, _Row]]) -> Iterator[tuple[int, str]]:
    firsts, states = zip(*(scorer.predict() for scorer in scorers), strict=True)
    logits: Logits = torch.cat(firsts).float().cpu().numpy()
    prompts = [(each.document, each.pending) for each in scorers if each.document is not None]
    corpus = scorers[0].corpus
    cursor = RecallCursor(prompts, None if corpus is None else corpus.ngrams) if prompts else None
    step = scorers[0].network.decoder(states, None if cursor is None else cursor.evidence)
    while True:
        for place, (index, row) in enumerate(rows):
            if not row.done and (text := row.advance(logits[place])):
                yield index, text
        if all(row.done for _, row in rows):
            return
        tokens = [row.token for _, row in rows]
        if cursor is not None:
            cursor.advance(tokens)
        logits = step(tokens)
