"""The formats that hold documents rather than fields, and how each is recognised."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fastweight._text.formats import mail, notebooks, office, web_pages
from fastweight._text.records import Record
from fastweight._text.source_file import SourceFile


class DocumentFormat(NamedTuple):
    name: str
    read: Callable[[SourceFile], Iterator[Record]]


DOCUMENT_FORMATS = {
    ".ipynb": DocumentFormat("notebook cells", notebooks.read_notebook),
    ".mbox": DocumentFormat("mail", mail.read_mbox),
    ".eml": DocumentFormat("mail", mail.read_message),
    ".docx": DocumentFormat("Word", office.read_word),
    ".pdf": DocumentFormat("PDF", office.read_pdf),
    ".epub": DocumentFormat("EPUB", office.read_epub),
    **dict.fromkeys((".html", ".htm", ".xhtml"), DocumentFormat("HTML", web_pages.read_html)),
}
_MAILDIR_MESSAGE = re.compile(r"(^|[/\\])(cur|new)[/\\]\d{9,}\.[^/\\]+$")


def find_document_format(file: SourceFile) -> DocumentFormat | None:
    if file.is_pipe:
        return None
    path = file.source.path
    if ("cur" in path or "new" in path) and _MAILDIR_MESSAGE.search(path):
        return DOCUMENT_FORMATS[".eml"]
    # Thunderbird and Apple Mail give their mailboxes no suffix.
    if not file.suffix and mail.starts_as_mbox(next(file.chunks(), b"")):
        return DOCUMENT_FORMATS[".mbox"]
    return DOCUMENT_FORMATS.get(file.suffix)
