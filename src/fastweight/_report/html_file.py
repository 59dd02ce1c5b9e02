"""What our HTML pages share: how they begin, and what they may replace."""

from pathlib import Path

from fastweight._errors import InputError
from fastweight._files import may_replace

_OPENING = (
    '<!doctype html><html lang="en"><meta charset="utf-8">'
    '<meta name="generator" content="fastweight">'
)


def head(title: str, style: str) -> str:
    """`title` is already escaped."""
    return (
        f'{_OPENING}<meta name="viewport" content="width=device-width">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>{title} · fastweight</title><style>{style}</style>"
    )


def check_destination(path: Path, flag: str) -> None:
    if not path.parent.is_dir():
        raise InputError(f"There is no folder {path.parent} to write the page in. Create it.")
    if not may_replace(path, _is_our_page):
        raise InputError(
            f"{path} exists and is not a page by fastweight. Give {flag} another name."
        )


def _is_our_page(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(_OPENING)) == _OPENING.encode()
    except OSError:
        return False
