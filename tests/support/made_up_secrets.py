"""Secrets of each kind. They are made here, so that no scanner takes this repository for a leak."""

import random
import string
import textwrap

_RANDOM = random.Random(0)


def _made_up(length, alphabet=string.ascii_letters + string.digits):
    return "".join(_RANDOM.choices(alphabet, k=length))


KEY_BODY = _made_up(407, string.ascii_letters + string.digits + "+/") + "="
KEY_LINES = textwrap.wrap(KEY_BODY, 64)


def private_key(kind="OPENSSH PRIVATE KEY", headers=()):
    return "\n".join([f"-----BEGIN {kind}-----", *headers, *KEY_LINES, f"-----END {kind}-----\n"])


_CAPITALS = string.ascii_uppercase + string.digits
LINES = {
    "STRIPE_SECRET_KEY=sk_live_{}": _made_up(24),
    'token = "ghp_{}"': _made_up(36),
    "https://github_pat_{}@example.org/a.git": f"{_made_up(22)}_{_made_up(59)}",
    r'"a line\nhf_{}"': _made_up(34, string.ascii_letters),
    "Bearer sk-ant-{}.": f"api03-{_made_up(8)}_{_made_up(80)}-AA",
    "OPENAI_API_KEY: sk-{}": _made_up(48),
    "slack: xoxb-{}": f"1234567890-1234567890123-{_made_up(24)}",
    "https://hooks.slack.com/services/{}": f"T{_made_up(8)}/B{_made_up(10)}/{_made_up(24)}",
    "<key>glpat-{}</key>": f"{_made_up(9)}-7{_made_up(9)}",
    "sendgrid SG.{}": f"{_made_up(22)}.{_made_up(43)}",
    "?key=AIza{}&q=1": _made_up(35),
    "id,AKIA{},": _made_up(16, _CAPITALS),
    "aws_secret_access_key = {}": f"{_made_up(20)}/{_made_up(19)}",
    'AWS_SECRET_ACCESS_KEY="{}"': f"+{_made_up(39)}",
    'AWS_SECRET_ACCESS_KEY: str    = "{}"': _made_up(40),
    "- name: AWS_SECRET_ACCESS_KEY #  value: {}": _made_up(40),
    "\x1b[32mghs_{}\x1b[0m": _made_up(36),
    "?next=token%3dnpm_{}": _made_up(36),
    "Server=db; Password={};": _made_up(14),
    "mysql://shop:{}@db": f"123#{_made_up(12)}",
    "amqp://shop:{}@queue": f"({_made_up(6)}<{_made_up(7)}",
    "tls.key: LS0tLS1CRUdJTi{}": f"BSU0EgUFJJVkFURSBLRVktLS0tLQp{_made_up(99)}",
    "Authorization: Bearer eyJ{}": f"{_made_up(30)}.eyJ{_made_up(60)}.{_made_up(43)}",
    "postgres://shop:{}@db.example.org:5432/shop": _made_up(14),
    "redis://:{}@cache": f"{_made_up(7)}@#/{_made_up(7)}",
    "smtp://me@example.org:{}@mail.example.org": f"${_made_up(13)}",
    "jdbc:mysql://db/shop?user=a&password={}&ssl=1": _made_up(14),
}
"""Each line, with the value that goes in its braces."""
TEXT = "".join(f"{line.format(value)}\n" for line, value in LINES.items())
BLANKED = "".join(f"{line.format('***')}\n" for line in LINES)
UNMARKED = _made_up(16)
"""Only the name of its file gives this one away."""


def leaks(text):
    """The pieces of any secret that are in the text."""
    values = (*LINES.values(), *KEY_LINES, UNMARKED)
    pieces = (value[at : at + 12] for value in values for at in range(len(value) - 11))
    return [piece for piece in pieces if piece in text]
