"""Types in a real Neovim that has the manual's settings, and renames a function behind its back.

It needs `nvim` 0.12 or later, `git` and `sed`. The repository is a copy of cyclopts.
"""

import collections
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cyclopts
import psutil

from benchmarks.commands import seconds_of
from benchmarks.corpora import read_texts
from tests.support.editor import eventually, has_ended

MANUAL = Path(__file__).parents[1] / "docs" / "editors.md"
OTHER_KEYS = {"<Left>": "{} _", "?": "{}_? ", "<CR>": "{}_| "}
BUFFER = r"substitute(join(getline(1, '$'), '|'), '\s\+', ' ', 'g')"
GREY_TEXT = """
    (nvim_buf_get_extmarks(0, nvim_get_namespaces()['nvim.lsp.inline_completion'], 0, -1,
    {'details': v:true}) + [[0, 0, 0, {'virt_text': [['']]}]])[0][3].virt_text[0][0]
"""


class Neovim:
    def __init__(self, work: Path, file: Path) -> None:
        settings = re.search(r"```lua\n(.*?)```", MANUAL.read_text("utf-8"), re.DOTALL)[1]
        (work / "init.lua").write_text(settings)
        self._address = work / "socket"
        self._variables = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            **{f"XDG_{kind}_HOME": str(work / kind) for kind in ("CACHE", "CONFIG", "STATE")},
        }
        command = ["nvim", "--headless", "-u", work / "init.lua", "--listen", self._address, file]
        silent = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        self.process = subprocess.Popen(command, **silent, env=self._variables)
        eventually(self._address.exists)

    def type(self, keys: str) -> None:
        self._remote("--remote-send", keys)

    def value(self, expression: str) -> str:
        return self._remote("--remote-expr", " ".join(expression.split()))

    def suggestion_for(self, line: str) -> str:
        """Types the line anew. Neovim asks 200 ms after the last key."""
        self.type(f"<Esc>ggcG{line}")
        time.sleep(0.35)
        return self.value(GREY_TEXT)

    def _remote(self, *arguments: str) -> str:
        command = ["nvim", "--headless", "--clean", "--server", self._address, *arguments]
        done = subprocess.run(command, capture_output=True, env=self._variables, check=True)
        return done.stdout.decode()


def most_called(root: Path) -> str:
    """Of the functions whose name no other name shares up to its last word."""
    text = "".join(read_texts(root))
    own = set(re.findall(r"^def ([a-z]+_[a-z_]+)\(", text, re.MULTILINE))
    own = {x for x in own if set(re.findall(rf"\b{x.rpartition('_')[0]}_\w+", text)) == {x}}
    calls = collections.Counter(x for x in re.findall(r"= (\w+)\(", text) if x in own)
    return calls.most_common(1)[0][0]


def try_it(editor: Neovim, root: Path, old: str, opened: float) -> None:
    stem, _, ending = old.rpartition("_")
    typed, new = f"result = {stem}_", f"{stem}_elsewhere"
    grey = eventually(lambda: editor.suggestion_for(typed))
    print(f"{time.perf_counter() - opened:.1f} s after opening: {typed}[{grey}]")
    editor.type(f"{grey[0]}<Tab>")  # Sooner than Neovim asks again.
    eventually(lambda: editor.value("getline('.')") == typed + grey, 5)
    assert grey.startswith(ending)
    print("Tab accepts it, even straight after another key.")
    for keys, lines in OTHER_KEYS.items():
        eventually(lambda: editor.suggestion_for(typed))
        editor.type(f"{keys}<Tab>")
        time.sleep(0.2)
        assert editor.value(BUFFER) == lines.format(typed[:-1]), keys
    print("After other keys, Tab is a tab.")

    subprocess.run(["sed", "-i", rf"s/\b{old}\b/{new}/g", *root.rglob("*.py")], check=True)
    seconds = seconds_of(
        lambda: eventually(lambda: editor.suggestion_for(typed).startswith("elsewhere"), 30)
    )
    print(f"{seconds:.1f} s after the rename: {typed}[{editor.value(GREY_TEXT)}]")
    started = psutil.Process(editor.process.pid).children(recursive=True)
    editor.process.kill()
    seconds = seconds_of(lambda: eventually(lambda: all(map(has_ended, started)), 30))
    print(f"{seconds:.1f} s after Neovim is killed, its {len(started)} processes have ended.")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        root, no_bytecode = Path(folder, "repository"), shutil.ignore_patterns("__pycache__")
        shutil.copytree(Path(cyclopts.__file__).parent, root, ignore=no_bytecode)
        old = most_called(root)
        subprocess.run(["git", "init", "--quiet", root], check=True)
        opened, editor = time.perf_counter(), Neovim(Path(folder), root / "new.py")
        with editor.process:
            try:
                try_it(editor, root, old, opened)
            finally:
                editor.process.kill()


if __name__ == "__main__":
    main()
