"""The formats that hold documents rather than fields. Mail and HTML have modules of their own."""

import contextlib
import json
import logging
import posixpath
import re
import urllib.parse
import zipfile
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from fastweight._errors import InputError
from fastweight._text import records
from fastweight._text.archives import check_zip_member
from fastweight._text.decoding import Findings, decode
from fastweight._text.formats import mail
from fastweight._text.formats.web_pages import html_to_text, read_html
from fastweight._text.read_options import ReadOptions
from fastweight._text.records import Record
from fastweight._text.skip_log import BinaryError, UnreadableError, needs_documents_extra
from fastweight._text.source import SourceFile, read_at_least

# The libraries build trees that are tens of times the size of what they parse.
MAX_XML_BYTES = 16 << 20
MAX_PDF_PAGE_BYTES = 8 << 20
_PASTED_PICTURE = re.compile(r"(data:image/[\w.+-]+;base64,)[\w+/=]{100,}")


@contextlib.contextmanager
def _opened(file: SourceFile, format: str) -> Iterator[IO[bytes]]:
    with file.seekable() as stream:
        try:
            yield stream
        except (UnreadableError, InputError):
            raise
        except Exception as error:  # On damaged input, these libraries raise whatever they meet.
            raise UnreadableError(f"damaged {format} file ({error})") from error


def _check_parts(parts: list[zipfile.ZipInfo], limit: int) -> None:
    for part in parts:
        check_zip_member(part)
    if sum(part.file_size for part in parts) > limit:
        raise UnreadableError(f"it unpacks to over {limit >> 20} MiB of markup; split it")


def read_word(file: SourceFile) -> Iterator[Record]:
    with _opened(file, "Word") as stream:
        with needs_documents_extra():
            import mammoth

            from fastweight._text.formats.word_markup import as_shown

        packed = zipfile.ZipFile(stream)
        markup = [part for part in packed.infolist() if part.filename.endswith((".xml", ".rels"))]
        _check_parts(markup, MAX_XML_BYTES)
        shown, hidden = as_shown({part.filename: packed.read(part) for part in markup})
        if hidden:
            file.left_out["passages of hidden text"] += hidden
        # By way of HTML, since the library's plain text drops footnotes and line breaks.
        page = mammoth.convert_to_html(shown, convert_image=lambda image: []).value
    yield Record("", html_to_text(page), file.source.size)


def read_epub(file: SourceFile) -> Iterator[Record]:
    with _opened(file, "EPUB") as stream:
        book = zipfile.ZipFile(stream)
        chapters = [book.getinfo(name) for name in _reading_order(book)]
        _check_parts(chapters, records.MAX_RECORD_CHARS)
        if "META-INF/encryption.xml" in book.namelist():
            locked = _attributes(book, "META-INF/encryption.xml", "CipherReference")
            names = {urllib.parse.unquote(each["URI"]) for each in locked}
            if any(chapter.filename in names for chapter in chapters):
                raise UnreadableError("an EPUB whose text is encrypted")
        # The standard allows only UTF-8, or UTF-16 with a byte order mark.
        options, findings = ReadOptions(encoding="utf-8"), Findings()
        pages = (decode(iter([book.read(each)]), options, findings) for each in chapters)
        texts = [html_to_text("".join(page)) for page in pages]
    if findings.replaced:
        reason = f"bytes that are not UTF-8 ({findings.replaced:,} in all), read as U+FFFD"
        file.skip_log.skip(file.source.path, reason)
    yield Record("", "\n\n".join(filter(None, texts)), file.source.size)


def _reading_order(book: zipfile.ZipFile) -> Iterator[str]:
    package = _attributes(book, "META-INF/container.xml", "rootfile")[0]["full-path"]
    links = {item["id"]: item["href"] for item in _attributes(book, package, "item")}
    for entry in _attributes(book, package, "itemref"):
        link = urllib.parse.unquote(links[entry["idref"]])
        yield posixpath.normpath(posixpath.join(posixpath.dirname(package), link))


def _attributes(book: zipfile.ZipFile, name: str, tag: str) -> list[dict[str, str]]:
    with needs_documents_extra():
        from lxml import etree

    _check_parts([book.getinfo(name)], MAX_XML_BYTES)
    root = etree.fromstring(book.read(name), etree.XMLParser(resolve_entities=False))
    return [dict(element.attrib) for element in root.iter(f"{{*}}{tag}")]


def read_pdf(file: SourceFile) -> Iterator[Record]:
    pages, size = [], 0
    with _opened(file, "PDF") as stream:
        with needs_documents_extra():
            import pypdf

        logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # It remarks on every quirk.
        reader = pypdf.PdfReader(stream)
        if reader.is_encrypted and not reader.decrypt(""):
            raise UnreadableError("a PDF that is protected by a password")
        for number, page in enumerate(reader.pages, 1):
            contents = page.get_contents()
            if contents is not None and len(contents.get_data()) > MAX_PDF_PAGE_BYTES:
                raise UnreadableError(f"page {number} is over {MAX_PDF_PAGE_BYTES >> 20} MiB")
            pages.append(page.extract_text().strip())
            if (size := size + len(pages[-1])) > records.MAX_RECORD_CHARS:
                raise UnreadableError(f"over {records.MAX_RECORD_CHARS:,} characters; split it")
    if not size:
        raise BinaryError("a PDF with no text; if it is a scan, run OCR on it")
    if blank := pages.count(""):
        file.left_out["PDF pages with no text"] += blank
    # A font's broken map to Unicode can give half of a surrogate pair.
    text = "\n\n".join(filter(None, pages)).encode(errors="replace").decode()
    yield Record("", text, file.source.size)


def read_notebook(file: SourceFile) -> Iterator[Record]:
    limit = records.MAX_RECORD_CHARS
    if len(text := read_at_least(file.text(), limit + 1)) > limit:
        raise UnreadableError(f"a notebook of over {limit:,} characters; clear its outputs")
    if not text:
        return
    try:
        sources = [source for cell in _cells(json.loads(text)) if (source := _source(cell)).strip()]
    except (ValueError, RecursionError) as error:
        raise UnreadableError(f"damaged notebook ({error})") from error
    except (KeyError, TypeError, AttributeError) as error:
        raise UnreadableError("damaged notebook (it has no list of cells with sources)") from error
    yield Record("", _PASTED_PICTURE.sub(r"\1", "\n\n".join(sources)), len(text))


def _cells(notebook: Any) -> list[Any]:
    # Before version 4, cells were in worksheets, and the source of code was its "input".
    return [cell for sheet in notebook.get("worksheets", [notebook]) for cell in sheet["cells"]]


def _source(cell: Any) -> str:
    return "".join(cell.get("source", cell.get("input", "")))


class DocumentFormat(NamedTuple):
    name: str
    read: Callable[[SourceFile], Iterator[Record]]


DOCUMENT_FORMATS = {
    ".ipynb": DocumentFormat("notebook cells", read_notebook),
    ".mbox": DocumentFormat("mail", mail.read_mbox),
    ".eml": DocumentFormat("mail", mail.read_message),
    ".docx": DocumentFormat("Word", read_word),
    ".pdf": DocumentFormat("PDF", read_pdf),
    ".epub": DocumentFormat("EPUB", read_epub),
    **dict.fromkeys((".html", ".htm", ".xhtml"), DocumentFormat("HTML", read_html)),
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
