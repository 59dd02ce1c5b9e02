"""Completing with a folder as it is now."""

import dataclasses
import functools
from collections.abc import Callable, Generator, Sequence

from fastweight._inference.generation.memory import for_model
from fastweight._inference.suggesting.choice import Suggestion
from fastweight._inference.suggesting.suggester import Place
from fastweight._serve.completer import Completer
from fastweight._serve.limits import RequestError
from fastweight._workspace.advisor import Advisor, Cursor
from fastweight._workspace.tree_recall import TreeRecall
from fastweight._workspace.workspace import Workspace


@dataclasses.dataclass(frozen=True)
class _PlaceInATree(Place):
    cursor: Cursor


class TreeCompleter(Completer):
    def __init__(self, recall: TreeRecall, advisor: Advisor, min_confidence: float | None) -> None:
        model = dataclasses.replace(recall.memory._stored, corpus=recall.corpus)
        super().__init__(for_model(recall.memory, model), recall.healer, min_confidence)
        self._recall, self._advisor = recall, advisor

    def place(self, prefix: str, suffix: str, extra: str, stops: Sequence[str]) -> Place:
        """Plug-ins collect `extra` as the user moves about, so it is often older than the tree."""
        cursor = Cursor(prefix, suffix, None, stops)
        return _PlaceInATree(**vars(self._recall.read(*cursor)), cursor=cursor)

    def suggest(
        self, place: Place, max_tokens: int, count: int
    ) -> Generator[None, None, list[Suggestion]]:
        assert isinstance(place, _PlaceInATree)
        limits = (self._min_confidence, max_tokens, count)
        return self._advisor.suggest(self._recall, place.cursor, *limits, place=place)


def following(workspace: Workspace, min_confidence: float | None) -> Callable[[], Completer]:
    completer_of = functools.lru_cache(1)(TreeCompleter)

    def present() -> Completer:
        if (recall := workspace.recall) is None:
            raise RequestError("There is no model of the folder yet. See the server's log.", 503)
        return completer_of(recall, workspace.advisor, min_confidence)

    return present
