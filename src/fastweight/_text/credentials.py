"""Recognises secrets: the files that exist to hold them, and unmistakable values in other text.

detect-secrets takes ten times as long as all the rest of `prepare`. Here each pattern opens with a
literal, which `re` finds without trying the rest.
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
    r"""(?!.*[._-](?:example|sample|template|dist|defaults)\b)
    (?: \.env (?:[._-][^/]+)? | [^/]+\.env | \.envrc | \.dev\.vars | [^/]+\.tf(?:state|vars)[^/]*
        | [._]netrc | \.pgpass | \.my\.cnf | \.npmrc | \.pypirc | \.htpasswd
        | \.git-credentials | \.vault-token | \.s3cfg | \.boto | kubeconfig
        | id_(?:rsa|dsa|ecdsa|ed25519)(?:_sk)? | [^/]+\.(?:key|ppk|p12|pfx|jks)
        | \.?(?:credentials|secrets?|client_secret[^/]*)\.(?:json|ya?ml|toml|ini)
        | (?:[^/]*(?:accessKeys|credentials)|rootkey)\.csv
        | \.aws/credentials | \.docker/config\.json | \.kube/config
    ) (?:\.(?:bak|backup|old|orig|gz|bz2|xz|zst)|~)?""",
    re.VERBOSE | re.IGNORECASE,
)
_FOLDERS = (".ssh", ".gnupg")
_KEY_HEADER = r"BEGIN [A-Za-z0-9 ]{0,30}(?:PRIVATE KEY|Static key)[A-Z0-9 ]{0,7}----"
_FIRST_LINE = re.compile(
    rf"\s*(?:----[ -]{_KEY_HEADER}|PuTTY-User-Key-File-|AGE-SECRET-KEY-|(?:\w+ )?Private-Key:[ \n])"
)
_FIELD = re.compile(r"secret.?access.?key", re.IGNORECASE)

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
    """The tokens whose prefixes end in `mark`."""

    def any_of(prefixes: str) -> str:
        # A prefix cannot end a word, as in "task-". It can follow "\n", "%3D" or a colour code.
        escaped = (re.escape(each) for each in prefixes.split() if each.endswith(mark))
        return "|".join(rf"(?<={x})(?<![A-Za-z][a-z]{x})(?<!\D[A-Z]{x})" for x in escaped)

    looks_random = r"[A-Za-z0-9]{16}|(?:[a-z_-]{0,16}+[A-Z0-9]){3}"
    return (
        rf"{re.escape(mark)}(?=[\w-]{{16}})(?<=[A-Za-z0-9].)(?={looks_random})"
        rf"(?:(?=[A-Za-z0-9]{{30}})(?:{any_of(_COMMON_PREFIXES)})|{any_of(_RARE_PREFIXES)})"
        r"((?:[\w-]|\.(?=[\w-]{9})){16,4096})"
    )


_BASE64 = r"(?:[A-Za-z0-9+/]|\\/)"
_GAP = r"(?:(?!----).){0,400}?"
"""What quoting, indenting or logging puts between the lines of a key. It stops at the key's end."""
# The long lines of base64 after the header, and then all up to the end, or one short last line.
_KEY = (
    rf"{_KEY_HEADER}-?{_GAP}(?<!\\)(?!//)({_BASE64}{{40,8192}}+"
    rf"(?:{_GAP}{_BASE64}{{40,128}}+){{0,480}}"
    rf"(?:{_GAP}(?=\r?\n?----[ -]END)|(?:\s|\\[nr]){{0,32}}{_BASE64}{{1,40}})?)"
)
# It has no prefix, so it is known by what comes shortly before it.
_CLOUD_KEY = (
    rf".{{1,120}}?(?<![A-Za-z0-9+/])(?={_BASE64}{{0,39}}[A-Z])(?={_BASE64}{{0,39}}[a-z])"
    rf"({_BASE64}{{40,100}}+)(?![\w+/-])"
)
_KEY_NAMES = r"(?i:(?<=secret.access.key)|(?<=SecretAccessKey)|(?<=aws.secret.key)|(?<=AccountKey))"
_KEY_ID = r"IA(?<=A[KS]IA)(?<![A-Z]A[KS]IA)"
# Not ${NAME}, {name}, %(name)s, <name>, $NAME, %s, a blank or user.password.
_NO_TEMPLATE = (
    r"(?![$%]?[{(<][^@\s]{0,99}[})>]s?(?![^@&;\s\"'])|\$[A-Z_]+(?![^@&;\s\"'])|%s\b|\*\*\*"
    r"|\w{1,40}\.password\b)"
)
_URL_PASSWORD = (
    # A web address often has a query or other text straight after its port.
    r":\\?/\\?/(?!(?:(?<=http://)|(?<=https://))[^\s:/]{0,128}:\d{1,5}[?#,;|<)])"
    # After a user with an @ in it, a slash begins the path.
    r"(?:[^\s:/\"'<>\[@]{0,128}:(?!/)|[^\s:/\"'<>\[]{0,128}:(?=[^\s/]{1,512}@))"
    rf"(?!\d{{1,5}}/|\$?{{[^}}]{{0,99}}}}[/?#,;|<)]){_NO_TEMPLATE}"  # That would be a port.
    r"([^\s\"]{1,512}?)(?=@(?![^\s/\"',]{0,128}@|sha256:)[\w\[{$%<])"
)
_PARAMETER = (
    r"(?:(?i:(?<=[?&;]password=)|(?<=\\u0026password=))|(?<=; Password=))"
    rf"{_NO_TEMPLATE}([^\s&;\"'<>`]{{1,512}})"
)
_VALUES = [
    re.compile(pattern, re.ASCII | re.DOTALL)
    for pattern in (
        _KEY,
        # A key's header and body in base64, as Kubernetes keeps them.
        r"LS0tLS1CRUdJTi(?=\w{0,24}(?:UFJJVkFURS|BSSVZBVEUg|QUklWQVRFI))([A-Za-z0-9+/=]{40,32768})",
        r"Private-Lines: \d{1,3}\s{1,2}([A-Za-z0-9+/=\s]{20,8192}?)\s{1,2}Private-MAC",
        *map(_token_after, "_-."),
        rf"{_KEY_ID}([A-Z0-9]{{16}})(?![A-Z0-9])",
        r"AIza([\w-]{35})(?![\w+/=-])",
        r"eyJ([\w-]{10,4096}+\.eyJ[\w-]{10,16384}+\.[\w-]{16,4096})",
        r"ks\.slack\.com/(?:services|workflows|triggers)/([\w/]{40,128})",
        f"ey{_KEY_NAMES}{_CLOUD_KEY}",
        f"EY{_KEY_NAMES}{_CLOUD_KEY}",
        f"{_KEY_ID}[A-Z0-9]{{16}}{_CLOUD_KEY}",
        _URL_PASSWORD,
        f"word={_PARAMETER}",
        f"WORD={_PARAMETER}",
    )
]
"""In each, the first group is the secret."""


def has_secret_name(path: str) -> bool:
    *folders, name = path.replace(os.sep, "/").split("/")
    names = [name, *(f"{folder}/{name}" for folder in folders[-1:] if folder.startswith("."))]
    return any(map(_PATHS.fullmatch, names)) or any(each in folders for each in _FOLDERS)


def has_secret_field(field_names: str) -> bool:
    """Read apart from its field's name, such a value would look like any other text."""
    return _FIELD.search(field_names) is not None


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
