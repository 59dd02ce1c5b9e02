"""Reads the text that a browser would show for an HTML page."""

import re
from collections.abc import Iterable, Iterator

from fastweight._text import records
from fastweight._text.records import Record
from fastweight._text.skip_log import UnreadableError, needs_documents_extra
from fastweight._text.source import SourceFile, read_at_least

_UNSEEN = frozenset({"title", "script", "style", "template", "noscript", "svg", "select", "rp"})
_PARAGRAPHS = "p h1 h2 h3 h4 h5 h6 pre blockquote table ul ol dl hr figure section article"
_LINES = "div li tr dt dd caption figcaption header footer nav main aside address form summary"
_LINE_ENDS = dict.fromkeys(_PARAGRAPHS.split(), 2) | dict.fromkeys(_LINES.split(), 1)
_SPACES = re.compile(r"[ \t\n\r\f]+")
# XHTML may close these at once. To an HTML parser, the rest of the page would be inside them.
_CLOSED_AT_ONCE = re.compile(r"<(?:title|script|style|textarea|iframe)\b[^<>]*/>", re.IGNORECASE)
_MAX_DEPTH = 10_000


def read_html(file: SourceFile) -> Iterator[Record]:
    limit = records.MAX_RECORD_CHARS
    if len(page := read_at_least(file.text(), limit + 1)) > limit:
        raise UnreadableError(f"an HTML page of over {limit:,} characters; split it")
    yield Record("", html_to_text(page), len(page))


def html_to_text(page: str) -> str:
    with needs_documents_extra():
        from lxml import etree

    # Events, because a tree silently loses all that follows a few hundred unclosed tags.
    parser = etree.HTMLParser(target=_TextWriter(), huge_tree=True)
    parser.feed(_CLOSED_AT_ONCE.sub("", page) or " ")
    return parser.close()


class _TextWriter:
    """Takes lxml's events. A block starts a line, and spaces collapse except in <pre>."""

    def __init__(self) -> None:
        self._parts: list[str] = []
        self._depth = self._unseen = self._preformatted = self._line_ends = 0
        self._gap = ""

    def start(self, tag: str, attributes: Iterable[str]) -> None:
        self._step(tag, 1)
        if self._depth > _MAX_DEPTH:
            raise UnreadableError(f"HTML nested more than {_MAX_DEPTH:,} deep")
        if tag == "br":
            self._line_ends += 1
        elif tag in ("td", "th"):
            self._gap = "\t"

    def end(self, tag: str) -> None:
        self._step(tag, -1)

    def _step(self, tag: str, inwards: int) -> None:
        self._depth += inwards
        self._unseen += inwards * (tag in _UNSEEN)
        self._preformatted += inwards * (tag == "pre")
        self._line_ends = max(self._line_ends, _LINE_ENDS.get(tag, 0))

    def data(self, text: str) -> None:
        if self._unseen:
            return
        if self._preformatted:
            words, gap_after = text, ""
        else:
            text = _SPACES.sub(" ", text)
            words, gap_after = text.strip(" "), " " * text.endswith(" ")
            self._gap = self._gap or " " * text.startswith(" ")
        if words:
            if self._parts:
                self._parts.append("\n" * self._line_ends or self._gap)
            self._parts.append(words)
            self._line_ends, self._gap = 0, gap_after

    def close(self) -> str:
        return "".join(self._parts)
