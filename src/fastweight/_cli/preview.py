"""`fastweight preview`."""

import dataclasses
from collections.abc import Iterator
from typing import Annotated, Any

from cyclopts import Parameter

from fastweight._cli.flags import Config, Corpus, with_settings
from fastweight._cli.terminal import JsonFlag, show_json, show_result
from fastweight._config import Settings
from fastweight._errors import InputError
from fastweight._text.corpus_parts import SURVEY_SECONDS, CorpusPart, Survey, find_corpus, survey
from fastweight._text.documents import read_source
from fastweight._text.read_options import FLAGS, ReadOptions
from fastweight._text.skip_log import Skipped, tell
from fastweight._text.wording import counted, in_units, printable, such_as

JsonlFlag = Annotated[bool, Parameter(help="Print every document as a JSON object: path and text.")]


@with_settings([], also=["val", *FLAGS])
def preview(
    *corpus: Corpus,
    config: Config = None,
    json: JsonFlag = False,
    jsonl: JsonlFlag = False,
    **settings: Any,
) -> None:
    """Show what train would read from these paths, how, and what it would leave out."""
    if not corpus:
        raise InputError("Name the files or folders to preview, as in: fastweight preview notes/")
    if json and jsonl:
        raise InputError("--json gives a summary, and --jsonl every document. Give one of them.")
    given = Settings.parse(settings, config).given()
    options = ReadOptions(**{name: given[name] for name in FLAGS if name in given})
    skipped: list[Skipped] = []
    parts = find_corpus(corpus, given.get("val", ()), options, skipped)
    if jsonl:
        _show_documents(parts)
        return
    result = _describe([(x, survey(x, SURVEY_SECONDS / len(parts))) for x in parts], skipped)
    if json:
        show_json(result)
    else:
        show_result("\n".join(_lines(result)))


def _show_documents(parts: list[CorpusPart]) -> None:
    for part in parts:
        for source in part.sources:
            for document in read_source(source, part.options, part.skip_log):
                line = {"path": document.name, "text": "".join(document.pieces())}
                is_validation = document.is_validation or part.is_validation
                show_json({**line, "validation": True} if is_validation else line)
        part.close(is_empty=not part.skip_log.kept.count)
        tell(part.skip_log.left_out_summary())


def _describe(surveys: list[tuple[CorpusPart, Survey]], skipped: list[Skipped]) -> Any:
    read: list[dict[str, Any]] = []
    unopened: list[dict[str, Any]] = []
    left_out: list[dict[str, Any]] = []
    blanked: list[dict[str, Any]] = []
    for part, found in surveys:
        skip_log = part.skip_log
        read += (
            {
                "validation": kind.is_validation or part.is_validation,
                "format": kind.format,
                "fields": kind.field_names or None,
                "encoding": kind.encoding or None,
                "files": tally.files,
                "bytes": tally.bytes,
                "documents": tally.documents,
                "example": tally.first_path,
            }
            for kind, tally in skip_log.inventory.largest_first()
        )
        unopened += (
            {"format": format, "files": amount.count, "bytes": amount.size}
            for format, amount in found.unopened.items()
        )
        left_out += (
            {"reason": rule, "count": count, "example": printable(skip_log.first_left_out[rule])}
            for rule, count in sorted(skip_log.left_out.items())
        )
        blanked += ({"path": printable(x), "count": n} for x, n in skip_log.blanked.items())
    return {
        "complete": all(found.is_complete for _, found in surveys),
        "read": read,
        "unopened": unopened,
        "left_out": left_out,
        "blanked": blanked,
        "skipped": [dataclasses.asdict(each) for each in skipped],
        "excerpts": [{"path": path, "text": text} for _, x in surveys for path, text in x.excerpts],
    }


def _lines(result: Any) -> Iterator[str]:
    for title, is_validation in (("To train on", False), ("To validate on", True)):
        kinds = [kind for kind in result["read"] if kind["validation"] == is_validation]
        yield from _section(title, [_kind_line(kind, result["complete"]) for kind in kinds])
    yield from _section("Not opened, for lack of time", list(map(_files, result["unopened"])))
    left_out = [
        f"{x['count']:,} {x['reason']} {such_as(x['count'], x['example'])}"
        for x in result["left_out"]
    ]
    yield from _section("Left out", left_out)
    blanked = [f"{x['path']}: {counted(x['count'], 'secret')}" for x in result["blanked"]]
    yield from _section("Blanked", _first_few(blanked))
    skipped = [f"{each['path']}: {each['reason']}" for each in result["skipped"]]
    yield from _section("Skipped", _first_few(skipped))
    for excerpt in result["excerpts"]:
        yield from _section(f"The start of {excerpt['path']}", excerpt["text"].split("\n")[:6])
    if not result["complete"]:
        yield "Only a sample was read, so there may be more to leave out. --jsonl reads it all."
    elif not any(kind["validation"] for kind in result["read"]):
        yield "About 5% of the text will be held out to validate on."


def _first_few(lines: list[str]) -> list[str]:
    return lines[:5] + [f"and {len(lines) - 5:,} more, which --json lists"] * (len(lines) > 5)


def _section(title: str, lines: list[str]) -> list[str]:
    return [f"{title}:", *(f"  {line}".rstrip() for line in lines), ""] if lines else []


def _kind_line(kind: Any, is_complete: bool) -> str:
    encoding = f", {kind['encoding']}" if kind["encoding"] else ""
    documents = "at least " * (not is_complete) + counted(kind["documents"], "document")
    fields = f" from {kind['fields']}" if kind["fields"] else ""
    example = such_as(kind["files"], kind["example"])
    return f"{_files(kind)}{encoding}, {documents}{fields} {example}"


def _files(kind: Any) -> str:
    return f"{kind['format']}: {counted(kind['files'], 'file')}, {in_units(kind['bytes'])}"
