"""Completing with a folder as it is now."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from fastweight._inference.generation.memory import for_model
from fastweight._inference.suggesting.suggester import Place
from fastweight._serve.completer import Completer
from fastweight._serve.limits import RequestError
from fastweight._workspace.tree_recall import TreeRecall
from fastweight._workspace.workspace import Workspace


class TreeCompleter(Completer):
    def __init__(self, recall: TreeRecall, min_confidence: float | None) -> None:
        model = dataclasses.replace(recall.memory._stored, corpus=recall.corpus)
        super().__init__(for_model(recall.memory, model), recall.healer, min_confidence)
        self._recall = recall

    def place(self, prefix: str, suffix: str, extra: str, stops: Sequence[str]) -> Place:
        """Plug-ins collect `extra` as the user moves about, so it is often older than the tree."""
        return self._recall.read(prefix, suffix, stops=stops)


def following(workspace: Workspace, min_confidence: float | None) -> Callable[[], Completer]:
    completer_of = functools.lru_cache(1)(TreeCompleter)

    def present() -> Completer:
        if (recall := workspace.recall) is None:
            raise RequestError("There is no model of the folder yet. See the server's log.", 503)
        return completer_of(recall, min_confidence)

    return present
