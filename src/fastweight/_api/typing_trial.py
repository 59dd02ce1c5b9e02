"""What a model would do for somebody who typed some files, beside the line lookup."""

import dataclasses
import itertools

import numpy as np

from fastweight._api.model import Model
from fastweight._api.sources import Sources
from fastweight._errors import InputError
from fastweight._inference.scoring.spans import find_own_copy
from fastweight._inference.suggesting.suggester import Suggester, check_confidence
from fastweight._inference.suggesting.typing_replay import (
    CHARACTERS_OF_A_FILE,
    CURSORS,
    LineLookup,
    TypingFigures,
    draw_cursors,
    judge,
)
from fastweight._progress import log
from fastweight._recall.corpus_index import MOST_TOKENS
from fastweight._text.documents import Document
from fastweight._text.wording import counted
from fastweight._tokens.token_cache import TokenCache


@dataclasses.dataclass(frozen=True)
class TypingTrial:
    documents: int
    cursors: int
    model: TypingFigures
    line_lookup: TypingFigures


def try_typing(
    model: Model, sources: Sources, count: int | None, min_confidence: float | None
) -> TypingTrial:
    """Neither of the two may look at a file's own copy in the corpus."""
    check_confidence(min_confidence)
    if count is not None and count < 1:
        raise InputError(f"--cursors must be 1 or more, not {count}.")
    texts, own_copies = [], []
    for document in sources.documents(model._network.conventions):
        own_copies.append(find_own_copy(document, model._stored.corpus))
        texts.append(_beginning(document))
    if not (cursors := draw_cursors(texts, count or CURSORS)):
        raise InputError("There is no line of four characters or more to type. Give other files.")
    if trained := sum(span != (0, 0) for span in own_copies):
        log.warning(
            f"The model was trained on {counted(trained, 'document')} of these, so the figures "
            "will flatter it. For fair ones, give files that it has not seen."
        )
    lookup, ours, theirs = LineLookup(_training_texts(model)), list[str](), list[str]()
    with model._progress.task("Typing", len(cursors)) as update:
        for number, own in itertools.groupby(cursors, lambda cursor: cursor.document):
            start = model._starting_point(None, False)
            start._scorer.own_copy = own_copies[number]
            suggester = Suggester(start, model._healer)
            with lookup.without(texts[number]):
                for cursor in own:
                    ours.append(
                        suggester.suggest(cursor.prefix, cursor.suffix, min_confidence).text
                    )
                    theirs.append(lookup.suggest(cursor.prefix))
                    update(len(ours), counted(len(ours), "cursor"))
    documents = len({cursor.document for cursor in cursors})
    return TypingTrial(documents, len(cursors), judge(cursors, ours), judge(cursors, theirs))


def _beginning(document: Document) -> str:
    """Enough for the cursors and the lines below them."""
    text = ""
    for piece in document.pieces():
        if len(text := text + piece) >= 2 * CHARACTERS_OF_A_FILE:
            break
    return text[: 2 * CHARACTERS_OF_A_FILE].replace("\r\n", "\n")


def _training_texts(model: Model) -> list[str]:
    """All of the run's, or else those that the model recalls."""
    tokenizer, corpus = model._tokenizer, model._stored.corpus
    if model._run is not None and model._run.data.is_dir():
        cache = TokenCache.open(model._run.data)
        tokenizer = cache.tokenizer
        ids = np.concatenate([each.read(0, MOST_TOKENS) for each in (cache.train, cache.val)])
    elif corpus is not None:
        ids = corpus.ngrams.successors
    else:
        log.info("This model has no corpus, so the line lookup sees only the file that is typed.")
        return []
    documents = np.split(ids, np.flatnonzero(ids == tokenizer.start_token))
    return [tokenizer.decode(each.tolist()) for each in documents]
