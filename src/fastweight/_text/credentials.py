"""Recognises secrets: the files that exist to hold them, and unmistakable values in other text.

The scanners on PyPI take several times as long as tokenizing does. Here each pattern opens with a
literal or a rare character, which `re` finds without trying the rest.
"""

import os
import re
from collections.abc import Callable, Generator, Iterable

HOLDING_SECRETS = "holding secrets"
BLANK = "***"
LONGEST_CHARS = 1 << 19
"""No secret that is found is longer."""
_LEAD_CHARS = 1024
"""The most that a secret is recognised by, before its value."""

_PATHS = re.compile(
    r"""(?: \.env (?:[._-](?!.*(?:example|sample|template|dist|defaults))[^/]+)? | [^/]+\.env
        | \.envrc | \.dev\.vars | [._]netrc | \.pgpass | \.my\.cnf | \.npmrc | \.pypirc | \.htpasswd
        | \.git-credentials | \.vault-token | \.s3cfg | \.boto | kubeconfig
        | id_(?:rsa|dsa|ecdsa|ed25519)(?:_sk)? | [^/]+\.(?:key|ppk|p12|pfx|jks|tfstate|tfvars)
        | \.?(?:credentials|secrets?|client_secret[^/]*)\.(?:json|ya?ml|toml|ini)
        | \.aws/credentials | \.docker/config\.json | \.kube/config | \.(?:ssh|gnupg)/[^/]+
    ) (?:\.(?:bak|backup|old|orig|gz|bz2|xz|zst)|~)?""",
    re.VERBOSE | re.IGNORECASE,
)
_KEY_HEADER = r"BEGIN [A-Za-z0-9 ]{0,30}(?:PRIVATE KEY|Static key)[A-Z0-9 ]{0,7}----"
_FIRST_LINE = re.compile(rf"\s*(?:----[ -]{_KEY_HEADER}|PuTTY-User-Key-File-|AGE-SECRET-KEY-)")

# Names in code begin with these too, so a long run of letters and digits must follow.
_COMMON_PREFIXES = """
    ghp_ gho_ ghu_ ghs_ ghr_ hf_ api_org_ npm_ rubygems_ sk- gsk_ xai- pplx- r8_ lin_api_ ntn_ pul-
    dop_v1_ doo_v1_ dor_v1_ shpat_ shpca_ shppa_ shpss_ sntryu_ whsec_ dp.pt. dp.st. glc_ glsa_
"""
_RARE_PREFIXES = """
    sk_live_ sk_test_ rk_live_ rk_test_ sk-ant- sk-proj- sk-svcacct- sk-admin- sk-or- github_pat_
    glpat- gldt- glrt- glptt- xoxa- xoxb- xoxe- xoxp- xoxr- xoxs- xapp- pypi- dckr_pat_ GOCSPX-
    ya29. hvs. hvb. SG. PMAK- xkeysib- sq0atp- sq0csp- tskey- AGE-SECRET-KEY-
"""


def _token_after(mark: str) -> str:
    """The tokens whose prefixes end in `mark`. A prefix cannot end a word, as in "task-"."""
    common, rare = (
        "|".join(
            rf"(?<={re.escape(x)})(?<![^\\][a-z]{re.escape(x)})" for x in each if x[-1] == mark
        )
        for each in (_COMMON_PREFIXES.split(), _RARE_PREFIXES.split())
    )
    looks_random = r"[\w-]{0,99}(?:[A-Za-z]\d|\d[A-Za-z]|[A-Z]{2}[a-z])"
    return (
        rf"{re.escape(mark)}(?=[\w-]{{16}})(?![a-z_-]{{0,29}}+[^\w-])"  # Most names stop here.
        rf"(?:(?=[A-Za-z0-9]{{30}})(?:{common})|(?={looks_random})(?:{rare}))"
        r"((?:[\w-]|\.(?=[\w-]{9})){16,4096})"
    )


_BASE64 = r"(?:[A-Za-z0-9+/]|\\/)"
_GAP = r"(?:(?!----).){0,400}?"
"""What quoting, indenting or logging puts between the lines of a key. It stops at the key's end."""
_KEY = (
    rf"{_KEY_HEADER}-?{_GAP}(?<!\\)(?!//)({_BASE64}{{40,8192}}+"
    rf"(?:{_GAP}{_BASE64}{{40,128}}+){{0,480}}"
    rf"(?:{_GAP}(?=\r?\n?----[ -]END)|(?:\s|\\[nr]){{0,32}}{_BASE64}{{1,40}})?)"
)
_NAMED_KEY = (
    r"(?i:(?<=secret_access_key)|(?<=SecretAccessKey)|(?<=AccountKey))"
    rf"[^\w+/]{{1,8}}({_BASE64}{{40,128}})"
)
_NO_TEMPLATE = r"(?![$%]?[{(]|\$[A-Z_]+(?![^@&;\s\"'])|%s\b|\*\*\*)"
_AT_HOST = r"(?=@(?![^\s/\"',]{0,128}@)[\w\[{$%<])"
_URL_PASSWORD = (
    # After a user with an @ in it, or after a number, a slash begins the path.
    r":\\?/\\?/(?:[^\s:/\"'<>\[@]{0,128}:(?!\d*/)|[^\s:/\"'<>\[]{0,128}:(?=[^\s/]{1,512}@))"
    rf"{_NO_TEMPLATE}([^\s\"<>]{{1,512}}?){_AT_HOST}"
)
_VALUES = [
    re.compile(pattern, re.ASCII | re.DOTALL)
    for pattern in (
        _KEY,
        r"Private-Lines: \d{1,3}\s{1,2}([A-Za-z0-9+/=\s]{20,8192}?)\s{1,2}Private-MAC",
        *map(_token_after, "_-."),
        r"IA(?<=A[KS]IA)(?<![A-Z]A[KS]IA)([A-Z0-9]{16})(?![A-Z0-9])",
        r"AIza([\w-]{35})(?![\w+/=-])",
        r"eyJ([\w-]{10,4096}+\.eyJ[\w-]{10,16384}+\.[\w-]{16,4096})",
        r"ks\.slack\.com/(?:services|workflows|triggers)/([\w/]{40,128})",
        f"ey{_NAMED_KEY}",
        f"EY{_NAMED_KEY}",
        _URL_PASSWORD,
        rf"word=(?<=[?&;][pP]assword=){_NO_TEMPLATE}([^\s&;\"'<>`]{{1,512}})",
    )
]
"""In each, the first group is the secret."""


def has_secret_name(path: str) -> bool:
    parts = path.replace(os.sep, "/").rsplit("/", 2)
    is_hidden_folder = len(parts) > 1 and parts[-2].startswith(".")
    return bool(
        _PATHS.fullmatch(parts[-1]) or (is_hidden_folder and _PATHS.fullmatch("/".join(parts[-2:])))
    )


def has_secret_start(head: str) -> bool:
    return _FIRST_LINE.match(head) is not None


def blank(text: str, on_blank: Callable[[], object] = lambda: None) -> str:
    """The text with each secret value replaced. `on_blank` is called once for each."""
    return _blank_between(text, 0, len(text), on_blank)[0]


def blank_stream(
    pieces: Iterable[str], on_blank: Callable[[], object] = lambda: None
) -> Generator[str, None, None]:
    """`blank` for a text of any length, wherever its pieces are cut."""
    text, start, damage = "", 0, None
    try:
        for piece in pieces:
            text += piece
            if len(text) - start > 4 * LONGEST_CHARS:
                done, end = _blank_between(text, start, len(text) - LONGEST_CHARS, on_blank)
                yield done
                start = min(end, _LEAD_CHARS)
                text = text[end - start :]
    except Exception as error:  # The text before a break is still good.
        damage = error
    if len(text) > start:
        yield _blank_between(text, start, len(text), on_blank)[0]
    if damage:
        raise damage


def _blank_between(
    text: str, start: int, stop: int, on_blank: Callable[[], object]
) -> tuple[str, int]:
    """That part of the text, and where it ends: past `stop`, if a secret lies across that."""
    spans = [found.span(1) for pattern in _VALUES for found in pattern.finditer(text)]
    parts: list[str] = []
    for first, end in sorted(spans):
        if first >= max(stop, start):
            break
        if first >= start:
            parts += text[start:first], BLANK
            on_blank()
        start = max(start, end)
    return "".join([*parts, text[start:stop]]), max(start, stop)
