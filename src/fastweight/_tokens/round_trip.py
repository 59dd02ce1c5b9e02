"""Keeps account of the text that a given tokenizer does not give back."""

import itertools
import operator
import threading
import unicodedata
from collections import Counter

from fastweight._errors import InputError
from fastweight._progress import log
from fastweight._text.wording import counted

_CHARACTERS_NAMED = 5


class RoundTrips:
    """Most published tokenizers change a few rare characters, which few texts have."""

    def __init__(self, refused_as: str | None = None) -> None:
        """With `refused_as`, the tokenizer's name, any change is an error."""
        self._refused_as = refused_as
        self._lost: Counter[str] = Counter()
        self._has_warned = False
        self._lock = threading.Lock()  # Batches are encoded side by side.

    def check(self, text: str, decoded: str) -> None:
        if text == decoded:
            return
        at = sum(itertools.takewhile(bool, map(operator.eq, text, decoded)))
        before, after = (each[max(0, at - 10) : at + 10] for each in (text, decoded))
        if self._refused_as:
            raise InputError(
                f"The tokenizer {self._refused_as} changes text of this corpus: {before!a} comes "
                f"back as {after!a}. Give one that neither adds spaces nor changes the case, or "
                "leave out --tokenizer to train one."
            )
        with self._lock:
            self._lost += Counter(text) - Counter(decoded)
            if not self._has_warned:
                self._has_warned = True
                log.warning(
                    "The tokenizer drops or changes some characters of the text, first in %a, "
                    "which comes back as %a. The model does not see them as they are.",
                    before,
                    after,
                )

    def start_counting(self) -> None:
        self._lost.clear()

    def describe_losses(self) -> str | None:
        if not self._lost:
            return None
        named = (
            f"U+{ord(char):04X} {unicodedata.name(char, '').lower()}".rstrip() + f" ({count:,})"
            for char, count in self._lost.most_common(_CHARACTERS_NAMED)
        )
        others = ", and others" * (len(self._lost) > _CHARACTERS_NAMED)
        total = counted(self._lost.total(), "character")
        return f"The tokenizer dropped or changed {total} of the text: {', '.join(named)}{others}."
