"""Takes apart the prompts in which editors ask a code model to fill in the middle."""

import re
from typing import NamedTuple

from fastweight._serve.responses import RequestError

# What comes before the prefix, before the suffix, and before the answer.
_TEMPLATES = (
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Stable Code, Granite, Mellum
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>"),  # Seed-Coder
    tuple(f"<\uff5cfim\u2581{part}\uff5c>" for part in ("begin", "hole", "end")),  # DeepSeek
    ("<PRE> ", " <SUF>", " <MID>"),  # Code Llama
    ("[PREFIX]", "[SUFFIX]", "[MIDDLE]"),  # Codestral
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # CodeGeeX
)
_FILE_MARKER = re.compile(r"<\|?(?:s|repo_?name|file_?name|file_sep|file_separator)\|?>|\+{5} ")
_ANY_MARKER = re.compile(
    r"<[|\uff5c\[]?(?i:fim)(?![a-z])[^<>\s]{0,24}>"
    r"|<[|\uff5c][^<>\s]{0,24}(?i:prefix|suffix|middle|hole|mask|fill)[^<>\s]{0,24}>"
    r"|<\|?(?i:suf|mid|middle|fill_me)\|?>|<COMPLETION>|\[(?:PREFIX|SUFFIX|MID|MIDDLE)\]"
)
_LAST_MARKER = re.compile(f"(?:{_ANY_MARKER.pattern})$")


class Surroundings(NamedTuple):
    prefix: str
    suffix: str
    extra: str = ""


def take_apart(prompt: str) -> Surroundings | None:
    """None for plain text, which may well mention a marker, but neither begins nor ends with it."""
    for before_prefix, before_suffix, before_answer in _TEMPLATES:
        body, is_closed, answer = prompt.rpartition(before_answer)
        if not is_closed:
            body, answer = prompt, ""
        if answer.strip() in ("", "<|assistant|>"):
            answer = ""
        extra, is_opened, prefix = body.partition(before_prefix)
        extra, is_suffix_first, suffix = extra.partition(before_suffix)
        if not is_suffix_first:
            prefix, _, suffix = prefix.partition(before_suffix)
        is_at_an_end = not extra or _FILE_MARKER.match(extra) or (is_closed and not answer)
        if is_opened and (is_closed or is_suffix_first) and is_at_an_end:
            return Surroundings(prefix + answer, suffix, _FILE_MARKER.sub("\n", extra))
    if marker := _ANY_MARKER.match(prompt) or _LAST_MARKER.search(prompt.rstrip()[-64:]):
        raise RequestError(
            f"The prompt has {marker[0]}, but is not a whole fill-in template that this server "
            "knows. Use <fim_prefix>...<fim_suffix>...<fim_middle>, or the field suffix.",
            field="prompt",
        )
    return None
