"""The language server: suggestions for the buffers of each workspace folder, from that folder."""

import asyncio
import contextlib
import importlib.metadata
import os
import re
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import psutil
from lsprotocol import types as lsp
from pygls.lsp.server import LanguageServer
from pygls.uris import to_fs_path
from pygls.workspace import TextDocument

from fastweight._errors import InputError
from fastweight._escaping import harmless
from fastweight._progress import Progress, Update
from fastweight._serve.scheduler import Scheduler, Work
from fastweight._text.read_options import ReadOptions
from fastweight._workspace import advisor
from fastweight._workspace.workspace import Workspace

_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]*\Z")
_WORD = re.compile(r"\w*")
_LONGEST_WORD = 256
Cursor = lsp.InlineCompletionParams | lsp.CompletionParams


class Buffer(TextDocument):
    @property
    def lines(self) -> Sequence[str]:
        """pygls also ends a line at a form feed and the like, which would misplace every edit."""
        lines = _LINE.findall(self.source)
        return lines if self.source[-1:] in "\r\n" else lines[:-1]

    def around(self, position: lsp.Position) -> tuple[str, str]:
        offset = self.offset_at_position(position)
        return self.source[:offset], self.source[offset:]


class _EditorProgress(Progress):
    """It may be used from any thread."""

    def __init__(self, server: LanguageServer) -> None:
        self._server, self._later = server, asyncio.get_running_loop().call_soon_threadsafe

    def warn(self, text: str) -> None:
        message = lsp.ShowMessageParams(lsp.MessageType.Warning, harmless(text))
        self._later(self._server.window_show_message, message)

    @contextlib.contextmanager
    def task(self, title: str, total: float | None) -> Iterator[Update]:
        server, token, window = (
            self._server,
            uuid.uuid4().hex,
            self._server.client_capabilities.window,
        )
        if not (window and window.work_done_progress):
            yield lambda done, detail: None
            return

        def send(value: Any) -> None:
            self._later(server.progress, lsp.ProgressParams(token, value))

        self._later(
            server.window_work_done_progress_create, lsp.WorkDoneProgressCreateParams(token)
        )
        send(lsp.WorkDoneProgressBegin(harmless(title), percentage=0 if total else None))
        try:
            yield lambda done, detail: send(
                lsp.WorkDoneProgressReport(percentage=round(100 * done / (total or 1)))
            )
        finally:
            send(lsp.WorkDoneProgressEnd())


class SuggestionServer(LanguageServer):
    def __init__(
        self, options: ReadOptions, min_confidence: float | None, base: str | None
    ) -> None:
        super().__init__("fastweight", importlib.metadata.version("fastweight"))
        self._options, self._min_confidence, self._base = options, min_confidence, base
        self._scheduler = Scheduler()
        self._folders: dict[str, Workspace | None] = {}
        """By their real paths. Each starts with its first buffer, and is None if it is refused."""
        self._handle(lsp.INITIALIZE, self._initialize)
        self._handle(lsp.INITIALIZED, lambda _: self._start_a_lone_folder())
        self._handle(lsp.WORKSPACE_DID_CHANGE_WORKSPACE_FOLDERS, self._update_folders)
        self._handle(lsp.TEXT_DOCUMENT_DID_OPEN, self._open)
        self._handle(lsp.TEXT_DOCUMENT_DID_CHANGE, lambda x: self._pass_on(x.text_document.uri))
        for method in (lsp.TEXT_DOCUMENT_DID_SAVE, lsp.TEXT_DOCUMENT_DID_CLOSE):
            self._handle(method, lambda x: self._pass_on(x.text_document.uri, is_as_on_disk=True))

        @self.feature(lsp.TEXT_DOCUMENT_INLINE_COMPLETION, lsp.InlineCompletionOptions())
        async def inline(cursor: lsp.InlineCompletionParams) -> lsp.InlineCompletionList:
            _, text = await self._suggest(cursor)
            item = lsp.InlineCompletionItem(text, range=lsp.Range(cursor.position, cursor.position))
            return lsp.InlineCompletionList([item] if text else [])

        @self.feature(lsp.TEXT_DOCUMENT_COMPLETION, lsp.CompletionOptions([".", "("]))
        async def listed(cursor: lsp.CompletionParams) -> lsp.CompletionList:
            prefix, text = await self._suggest(cursor)
            items = [self._as_item(prefix, text, cursor.position)] if text else []
            return lsp.CompletionList(is_incomplete=True, items=items)

    def close(self) -> None:
        for workspace in filter(None, list(self._folders.values())):
            workspace.close()

    def _handle(self, method: str, handler: Callable[[Any], None]) -> None:
        self.feature(method)(lambda params: handler(params))  # It cannot mark a bound method.

    def _initialize(self, params: lsp.InitializeParams) -> None:
        self._progress = _EditorProgress(self)
        for process in psutil.Process().parents():  # In a container, the id would be another's.
            if process.pid == params.process_id:
                threading.Thread(target=_end_with, args=[process], daemon=True).start()
        if not self.workspace.folders and (root := self.workspace.root_uri):
            self.workspace.add_folder(lsp.WorkspaceFolder(root, ""))
        # An editor that shows it inline would otherwise list it as well.
        if (abilities := params.capabilities.text_document) and abilities.inline_completion:
            self.protocol.fm.feature_options[lsp.TEXT_DOCUMENT_COMPLETION] = None

    def _roots(self) -> set[str]:
        return {path for each in self.workspace.folders.values() if (path := _path_of(each.uri))}

    def _start_a_lone_folder(self) -> None:
        if len(roots := self._roots()) == 1:
            self._workspace_at(*roots)

    def _update_folders(self, params: lsp.DidChangeWorkspaceFoldersParams) -> None:
        for root in self._folders.keys() - self._roots():
            if workspace := self._folders.pop(root):
                workspace.close()
        self._start_a_lone_folder()
        # No others, since one that is older than its file would pass for an edited one.
        moved = [_path_of(each.uri) for each in (*params.event.added, *params.event.removed)]
        for buffer in self.workspace.text_documents.values():
            if any(map(Path(_path_of(buffer.uri)).is_relative_to, moved)):
                self._pass_on(buffer.uri)

    def _workspace_at(self, root: str) -> Workspace | None:
        if root not in self._folders:
            try:
                workspace = Workspace(
                    root, self._options, self._progress, self._progress.warn, base=self._base
                )
                self._folders[root] = workspace
                workspace.start()
            except InputError as error:
                self._folders[root] = None
                self._progress.warn(str(error))
        return self._folders[root]

    def _workspace_of(self, path: str) -> Workspace | None:
        """That of the innermost folder. A file outside them all gets no suggestions."""
        roots = filter(Path(path).is_relative_to, self._roots())
        return self._workspace_at(root) if (root := max(roots, key=len, default=None)) else None

    def _open(self, params: lsp.DidOpenTextDocumentParams) -> None:
        given, codec = params.text_document, self.workspace.position_codec
        buffer = Buffer(given.uri, given.text, given.version, position_codec=codec)
        self.workspace.text_documents[unquote(given.uri)] = buffer
        self._pass_on(given.uri)
        if workspace := self._workspace_of(_path_of(given.uri)):
            workspace.note_opening(given.text)

    def _pass_on(self, uri: str, is_as_on_disk: bool = False) -> None:
        if workspace := self._workspace_of(path := _path_of(uri)):
            text = None if is_as_on_disk else self.workspace.get_text_document(uri).source
            workspace.edit(path, text)

    async def _suggest(self, cursor: Cursor) -> tuple[str, str]:
        """The text before the cursor, and the suggestion. It is empty if the buffer moves on."""
        buffer = self.workspace.get_text_document(cursor.text_document.uri)
        workspace = self._workspace_of(path := _path_of(buffer.uri))
        if not (isinstance(buffer, Buffer) and workspace and (recall := workspace.recall)):
            return "", ""
        (prefix, suffix), source, found = buffer.around(cursor.position), buffer.source, list[str]()

        def work() -> Work[str]:
            asked = advisor.Cursor(prefix, suffix, path)
            yield (yield from workspace.advisor.suggest(recall, asked, self._min_confidence))[
                0
            ].text

        async def is_outdated() -> bool:
            return buffer.source != source

        await self._scheduler.run(work(), found.extend, is_outdated)
        return prefix, "" if await is_outdated() else found[0]

    def _as_item(self, prefix: str, text: str, cursor: lsp.Position) -> lsp.CompletionItem:
        """It replaces the word that is being typed, since editors filter their lists by that."""
        word = next(_WORD.finditer(prefix[:-_LONGEST_WORD:-1]))[0][::-1]
        column = cursor.character - self.workspace.position_codec.client_num_units(word)
        replaced, whole = lsp.Range(lsp.Position(cursor.line, column), cursor), word + text
        first, *more = whole.strip().splitlines()
        return lsp.CompletionItem(
            label=harmless(first) + " …" * bool(more),
            kind=lsp.CompletionItemKind.Text,
            filter_text=whole,
            text_edit=lsp.TextEdit(replaced, whole),
            insert_text_mode=lsp.InsertTextMode.AsIs,
        )


def _end_with(editor: psutil.Process) -> None:
    """Its end closes our input, unless another of its children has inherited the pipe."""
    editor.wait()
    os._exit(1)


def _path_of(uri: str) -> str:
    """Empty for what is no file."""
    return os.path.realpath(path) if (path := to_fs_path(uri)) else ""
