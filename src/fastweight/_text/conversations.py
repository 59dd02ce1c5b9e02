"""Writes out a list of chat messages, as OpenAI, ShareGPT and their kin store them."""

import json
from typing import Any

_ROLE_KEYS = ("role", "from", "speaker", "sender")
_CONTENT_KEYS = ("content", "value", "text", "parts", "message", "utterance")
_THOUGHT_KEYS = ("reasoning_content", "thinking")


class Conversation(str):
    """Each message as "role: content", with a blank line between two."""

    __slots__ = ()


def as_conversation(items: list[Any]) -> Conversation | None:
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
