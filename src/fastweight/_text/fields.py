"""Finds the fields of a record that hold its text, and joins them."""

import contextlib
import functools
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fastweight._text.credentials import blank

FieldPath = tuple[str, ...]
Fields = tuple[FieldPath, ...]
Samples = dict[FieldPath, list[str]]
"""The texts in some records, by field. A record that is itself text has the path ()."""

USUAL_NAMES = frozenset({"text", "content", "contents", "body", "document", "message", "code"})
CONVERSATION_NAMES = (
    "messages", "conversations", "conversation", "dialogue", "dialog", "chat", "chat_messages",
)  # fmt: skip
_QUESTIONS = ("instruction", "prompt", "input", "question")
_ANSWERS = ("output", "response", "completion", "chosen", "answer")
_EXCHANGE = (
    "system", "system_prompt", "history", "instruction", "prompt", "context", "input", "question",
    *_ANSWERS,
)  # fmt: skip
_SYSTEM = ("system",)
_ID = re.compile(r"(.*_)?(u?u?id|guid|hash|sha\d*)")
_LABEL = re.compile(r"(.*_)?(title|headline|subject|name|author|date|category|tags|source|url)")
_PROSE = re.compile(r"[^\W\d_]\S*\s+\S*[^\W\d_]|[^\x00-\u2e7f]{4}")
_TITLE_CHARS = 100
_MAX_DEPTH = 8
_ROLE_KEYS = ("role", "from", "speaker", "sender")
_CONTENT_KEYS = ("content", "value", "text", "parts", "message", "utterance")
_THOUGHT_KEYS = ("reasoning_content", "thinking")


@functools.lru_cache(4096)
def fold(name: str) -> str:
    """Names match whatever their letter case, padding and word separator."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def sample_fields(values: Iterable[Any]) -> Samples:
    samples = defaultdict(list)
    for value in values:
        for path, text in _texts(value, (), 0):
            samples[path].append(text)
    return dict(samples)


def _texts(value: Any, path: FieldPath, depth: int) -> Iterator[tuple[FieldPath, str]]:
    if isinstance(value, str):
        yield path, _as_text(value) or value
    elif isinstance(value, int | float) and path in (("output",), ("answer",)):
        yield path, str(value)
    elif isinstance(value, dict) and depth < _MAX_DEPTH:
        for key, item in value.items():
            yield from _texts(item, (*path, key), depth + 1)
    elif isinstance(value, list) and depth < _MAX_DEPTH:
        if conversation := as_conversation(value):
            yield path, conversation
        else:
            for item in value:
                yield from _texts(item, path, depth + 1)


def find_field(samples: Samples, name: str) -> FieldPath | None:
    matches = [path for path in samples if fold(".".join(path)) == fold(name)]
    return min(matches, key=lambda path: ".".join(path) != name, default=None)


def find_fields(samples: Samples, names: Sequence[str]) -> Fields | None:
    paths = tuple(path for name in names if (path := find_field(samples, name)) is not None)
    return paths if len(paths) == len(names) else None


def guess_fields(samples: Samples) -> Fields | None:
    """The obvious choice, if there is one."""
    samples = _without_rejected(samples)
    text = find_field(samples, "text")
    on_top: Samples = {path: texts for path, texts in samples.items() if len(path) == 1}
    is_title = text is not None and any(samples[text]) and is_slight(samples[text])
    if text is not None and not (is_title and longer_field(on_top, (text,), 3)):
        return (text,)
    for name in (*CONVERSATION_NAMES, "chosen"):
        path = find_field(samples, name)
        is_chat = path and isinstance(samples[path][0], Conversation)
        if path and is_chat and (name != "chosen" or not _is_reply_to_prompt(samples, path)):
            return (_SYSTEM, path, *_replies_to(samples, path))
    if all(any(find_field(samples, x) for x in names) for names in (_QUESTIONS, _ANSWERS)):
        # All the names, since later records may use another one.
        paths = tuple(find_field(samples, name) or (name,) for name in _EXCHANGE)
        if longer_field(samples, paths) is None:
            return paths
    return _guess_one({path: texts for path, texts in samples.items() if path != text})


def _without_rejected(samples: Samples) -> Samples:
    """Preference data has a good answer and a bad one."""
    if not any(path[:1] == ("chosen",) for path in samples):
        return samples
    return {path: texts for path, texts in samples.items() if path[:1] != ("rejected",)}


def _replies_to(samples: Samples, chat: FieldPath) -> Fields:
    """The field that holds the last turn, if the messages do not."""
    answers = (path for path in samples if path != chat and path and fold(path[0]) in _ANSWERS)
    return tuple({path[:1]: None for path in answers if samples[path][0] not in samples[chat][0]})


def _is_reply_to_prompt(samples: Samples, path: FieldPath) -> bool:
    prompt = find_field(samples, "prompt")
    return prompt is not None and samples[prompt][0] not in samples[path][0]


def _guess_one(samples: Samples) -> Fields | None:
    worded = [path for path, texts in samples.items() if any(map(_has_letter, texts))]
    if len(samples) > 1:
        worded = [path for path in worded if not _is_named(_ID, path)]
    varying = [path for path in worded if not _is_constant(samples[path])]
    prose = [path for path in varying or worded if is_prose(samples[path])]
    longest = max(prose or varying or worded, key=lambda path: size(samples, [path]), default=None)
    if longest is None:
        return None
    rivals = [path for path in prose or varying or worded if path != longest]
    if is_usual(longest):
        rivals = [path for path in rivals if is_usual(path) and len(path) <= len(longest)]
    elif prose:
        rivals = [path for path in rivals if not _is_named(_LABEL, path)]
    # Code and words without spaces are not prose, but may still be the text.
    unread = max((size(samples, [path]) for path in varying if path != longest), default=0)
    is_outweighed = unread > size(samples, [longest]) and not is_usual(longest)
    return None if rivals or is_outweighed else (longest,)


def longer_field(samples: Samples, chosen: Fields, times: int = 1) -> FieldPath | None:
    """A field of prose that holds more than the chosen ones together."""
    others = [x for x in prose_fields(_without_rejected(samples)) if not _is_constant(samples[x])]
    others = [path for path in others if path[:1] not in chosen]
    longest = max(others, key=lambda path: size(samples, [path]), default=None)
    is_longer = longest is not None and size(samples, [longest]) > times * size(samples, chosen)
    return longest if is_longer else None


def prose_fields(samples: Samples) -> list[FieldPath]:
    return [path for path, texts in samples.items() if is_prose(texts)]


def size(samples: Samples, paths: Iterable[FieldPath]) -> int:
    return sum(len(text) for path in paths for text in samples.get(path, ()))


def is_known(samples: Samples, chosen: Fields) -> bool:
    """Whether the fields are those of a well-known kind of record, not merely the longest."""
    are_chats = any(isinstance(text, Conversation) for x in chosen for text in samples.get(x, ()))
    return are_chats or len(chosen) > 1 or any(map(is_usual, chosen))


def is_usual(path: FieldPath) -> bool:
    return bool(path) and fold(path[-1]) in USUAL_NAMES


def is_prose(texts: list[str]) -> bool:
    filled = [text[:200] for text in texts if text.strip()]
    return 2 * sum(bool(_PROSE.search(text)) for text in filled) >= max(len(filled), 1)


def _is_named(pattern: re.Pattern[str], path: FieldPath) -> bool:
    return bool(path) and pattern.fullmatch(fold(path[-1])) is not None


def _has_letter(text: str) -> bool:
    return any(map(str.isalpha, text))


def _is_constant(texts: list[str]) -> bool:
    return len(texts) > 2 and len(set(texts)) == 1


def is_slight(texts: list[str]) -> bool:
    return _is_constant(texts) or sum(map(len, texts)) < _TITLE_CHARS * len(texts)


def text_of(value: Any, fields: Fields) -> str | None:
    """The chosen fields of a record, with a blank line between two. None if it has none of them."""
    if len(fields) == 1:
        return _as_text(_get(value, fields[0]))
    parts = {path: _as_part(part) for path in fields if (part := _get(value, path)) is not None}
    if not parts.keys() - {_SYSTEM}:
        return None
    has_answer = any(fold(path[-1]) in _ANSWERS for path in parts)
    if not has_answer and tuple(fold(path[-1]) for path in fields) == _EXCHANGE:
        return None
    if parts.get(_SYSTEM) and any(isinstance(part, Conversation) for part in parts.values()):
        parts[_SYSTEM] = f"system: {parts[_SYSTEM]}"
    return "\n\n".join(filter(None, parts.values()))


def _as_part(value: Any) -> str:
    """Beside other fields, anything is text, as it would be in a table."""
    if (text := _as_text(value)) is not None:
        return text
    return as_conversation([value]) or json.dumps(value, ensure_ascii=False, default=str)


def _as_text(value: Any) -> str | None:
    if isinstance(value, str) and value.startswith('[{"'):  # Tables hold messages as JSON.
        with contextlib.suppress(ValueError, RecursionError):
            return as_conversation(json.loads(value)) or value
    if not isinstance(value, list):
        return value if isinstance(value, str) else None
    if (conversation := as_conversation(value)) is not None:
        return conversation
    parts = [_as_text(item) for item in value if item is not None]
    return None if None in parts else "\n\n".join(filter(None, parts))


def _get(value: Any, path: FieldPath) -> Any:
    """What a record has at `path`, or None. A list on the way gives a list."""
    for depth, key in enumerate(path):
        if isinstance(value, list):
            return [_get(item, path[depth:]) for item in value]
        if not isinstance(value, dict):
            return None
        if key not in value:
            key = _respelt(key, tuple(value))
        value = value.get(key)
    return value


@functools.lru_cache(4096)
def _respelt(key: str, keys: tuple[str, ...]) -> str:
    return next((other for other in keys if fold(other) == fold(key)), key)


def list_fields(fields: Iterable[FieldPath]) -> str:
    names = [repr(blank(".".join(path))[:40]) for path in fields if path]
    return ", ".join(names[:20]) + ", ..." * (len(names) > 20)


class Conversation(str):
    """Each message as "role: content", with a blank line between two."""

    __slots__ = ()


def as_conversation(items: list[Any]) -> Conversation | None:
    """Writes out a list of chat messages, as OpenAI, ShareGPT and their kin store them."""
    if not all(isinstance(item, dict) and _role(item) for item in items):
        return None
    if not any(key in item for item in items for key in _CONTENT_KEYS):
        return None
    turns = (f"{_role(item)}: {content}" for item in items if (content := _content(item)))
    return Conversation("\n\n".join(turns))


def _role(message: dict[str, Any]) -> str | None:
    return next((message[key] for key in _ROLE_KEYS if isinstance(message.get(key), str)), None)


def _content(value: Any) -> str:
    """Of a message, or of a part of one. A picture or a sound has none."""
    if isinstance(value, list):
        return "\n".join(filter(None, map(_content, value)))
    if not isinstance(value, dict):
        return "" if value is None else str(value)
    keys = (*_THOUGHT_KEYS, *_CONTENT_KEYS, "refusal", "tool_calls", "function_call", "function")
    parts = [_content(value.get(key)) for key in keys]
    if (arguments := value.get("arguments", value.get("input"))) is not None and value.get("name"):
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        parts.append(f"{value['name']}({arguments})")
    return "\n".join(filter(None, dict.fromkeys(parts)))  # Some exports have it under two keys.
