"""An editor's side of the language server protocol, written from its specification alone."""

import itertools
import json
import os
import queue
import subprocess
import sys
import threading
import time

import psutil

COMMAND = (sys.executable, "-m", "fastweight")
INLINE = {"textDocument": {"inlineCompletion": {}}, "window": {"workDoneProgress": True}}


def eventually(condition, seconds=120):
    """The first true value that it gives."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "It never came about."
        time.sleep(0.05)
    return value


def as_folder(path):
    return {"uri": path.as_uri(), "name": path.name}


class Editor:
    def __init__(self, folders, cache, *flags, capabilities=INLINE, command=COMMAND, **variables):
        self.process = subprocess.Popen(
            [*command, "lsp", *flags],
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
            env=os.environ | {"XDG_CACHE_HOME": str(cache)} | variables,
        )
        self.log, self.warnings, self.progress = [], [], []
        self._numbers, self._replies, self._open = itertools.count(1), queue.Queue(), set()
        self._writing = threading.Lock()
        self._readers = [
            threading.Thread(target=each, daemon=True) for each in (self._listen, self._read_log)
        ]
        for reader in self._readers:
            reader.start()
        self.capabilities = self.request(
            "initialize",
            processId=os.getpid(),
            capabilities=capabilities,
            workspaceFolders=list(map(as_folder, folders)),
        )["capabilities"]
        self.notify("initialized")

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        with self.process:
            if kind is None and self.process.poll() is None:
                self._send(id=next(self._numbers), method="shutdown")
                self.reply()
                self._send(method="exit")
                assert self.process.wait(30) == 0
            self.process.terminate()
            for reader in self._readers:
                reader.join(30)
        assert not any("Traceback" in line for line in self.log), "".join(self.log)

    def notify(self, method, **params):
        self._send(method=method, params=params)

    def begin(self, method, **params):
        self._send(id=(number := next(self._numbers)), method=method, params=params)
        return number

    def reply(self):
        return self._replies.get(timeout=120)

    def request(self, method, **params):
        number, reply = self.begin(method, **params), self.reply()
        assert (reply["id"], reply.get("error")) == (number, None), reply
        return reply["result"]

    def show(self, path, text):
        """Puts this text into the file's buffer."""
        document = {"uri": path.as_uri(), "version": next(self._numbers)}
        if path in self._open:
            self.change(path, {"text": text})
        else:
            self._open.add(path)
            document |= {"languageId": "", "text": text}
            self.notify("textDocument/didOpen", textDocument=document)

    def change(self, path, *changes):
        document = {"uri": path.as_uri(), "version": next(self._numbers)}
        self.notify("textDocument/didChange", textDocument=document, contentChanges=changes)

    def close(self, path):
        self._open.remove(path)
        self.notify("textDocument/didClose", textDocument={"uri": path.as_uri()})

    def cursor(self, path, prefix):
        position = position_after(prefix, self.capabilities["positionEncoding"])
        return {"textDocument": {"uri": path.as_uri()}, "position": position}

    def suggestion_after(self, path, prefix):
        cursor = self.cursor(path, prefix) | {"context": {"triggerKind": 2}}
        items = self.request("textDocument/inlineCompletion", **cursor)["items"]
        return items[0]["insertText"] if items else ""

    def suggest(self, path, prefix, suffix=""):
        self.show(path, prefix + suffix)
        return self.suggestion_after(path, prefix)

    def has_said(self, words):
        return sum(words in line for line in self.log)

    def trainers(self):
        children = psutil.Process(self.process.pid).children()
        return [each for each in children if _is_trainer(each)]

    def _send(self, **message):
        body = json.dumps({"jsonrpc": "2.0", **message}).encode()
        with self._writing:
            self.process.stdin.write(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
            self.process.stdin.flush()

    def _listen(self):
        stream = self.process.stdout
        while headers := b"".join(iter(lambda: stream.readline().strip(), b"")):
            size = int(headers.removeprefix(b"Content-Length:").partition(b"C")[0])
            match message := json.loads(stream.read(size)):
                case {"method": "window/showMessage", "params": {"message": text}}:
                    self.warnings.append(text)
                case {"method": "$/progress", "params": {"value": value}}:
                    self.progress.append(value)
                case {"method": _, "id": number}:
                    self._send(id=number, result=None)
                case {"id": _}:
                    self._replies.put(message)

    def _read_log(self):
        for line in self.process.stderr:
            self.log.append(line.decode())


def position_after(prefix, encoding):
    *above, line = prefix.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    name, size = {"utf-8": ("utf-8", 1), "utf-16": ("utf-16-le", 2)}.get(encoding, ("utf-32-le", 4))
    return {"line": len(above), "character": len(line.encode(name)) // size}


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _is_trainer(process):
    try:
        return "fastweight._workspace.trainer" in process.cmdline()
    except psutil.Error:
        return False
