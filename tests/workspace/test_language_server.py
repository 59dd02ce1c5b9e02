"""A real `fastweight lsp` process, driven over the protocol."""

import os
import resource
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lsprotocol import types as lsp
from pygls.workspace import PositionCodec

from fastweight._serve.language_server import Buffer
from support.commands import refusal, warm_command
from support.corpora import snapshot, write_files
from support.editor import Editor, as_folder, eventually, has_ended, position_after
from support.made_up_secrets import TEXT, leaks
from support.projects import beginning, calls, made_up, module, project, put_in_cache

OLD, NEW, THIRD = ("kobalt" + made_up(seed) for seed in ("old", "new", "third"))


def offered(editor, root):
    """Which of the names it completes."""
    text = editor.suggest(root / "new.py", beginning(OLD))
    return next((name for name in (OLD, NEW, THIRD) if text.startswith(name[6:])), None)


def comes_to_offer(editor, root, name):
    eventually(lambda: offered(editor, root) == name)


def test_it_follows_saves_buffers_renames_and_a_large_checkout(run, root, cache):
    put_in_cache(cache, write_files(root, {"uses.py": calls(OLD)}), run)
    with Editor([root], cache, command=warm_command()) as editor:
        assert "completionProvider" not in editor.capabilities
        comes_to_offer(editor, root, OLD)
        editor.show(uses := root / "uses.py", calls(OLD))
        uses.write_text(calls(NEW))  # The editor has not yet read it again.
        comes_to_offer(editor, root, NEW)
        editor.show(uses, calls(THIRD))
        assert NEW[6:] not in editor.suggest(uses, calls(THIRD) + beginning(OLD))
        comes_to_offer(editor, root, THIRD)
        editor.close(uses)
        comes_to_offer(editor, root, NEW)
        write_files(root, {".gitignore": "/uses.py"})
        comes_to_offer(editor, root, None)
        uses.rename(root / "src" / "uses.py")
        comes_to_offer(editor, root, NEW)

        (root / "src" / "uses.py").unlink()
        for name in (OLD, THIRD):
            shutil.rmtree(root / "branch", ignore_errors=True)
            for number in range(2000):
                write_files(root, {f"branch/{number % 50}/{number}.py": calls(name, 1)})
                if number % 500 == 0:
                    offered(editor, root)
        comes_to_offer(editor, root, THIRD)
        shutil.rmtree(root / "branch")
        comes_to_offer(editor, root, None)
        assert editor.warnings == []


def test_no_text_passes_between_folders_and_a_home_is_refused(run, root, cache, tmp_path):
    other, home = (
        write_files(tmp_path / "other", project()),
        write_files(tmp_path / "home", project()),
    )
    put_in_cache(cache, write_files(root, {"uses.py": calls(OLD), "keys.py": 3 * TEXT}), run)
    put_in_cache(cache, write_files(other, {"uses.py": calls(NEW)}), run)
    flags = {"command": warm_command(), "HOME": str(home)}
    with Editor([root, home], cache, "--min-confidence=0", "--stdio", **flags) as editor:
        comes_to_offer(editor, root, OLD)
        editor.show(root / "uses.py", calls(OLD))
        (root / "uses.py").write_text(calls(THIRD))  # The buffer is now older than its file.
        comes_to_offer(editor, root, THIRD)
        assert offered(editor, other) is offered(editor, home) is None
        event = {"added": [as_folder(other)], "removed": []}
        editor.notify("workspace/didChangeWorkspaceFolders", event=event)
        comes_to_offer(editor, other, NEW)
        write_files(root, {"later.py": calls(later := made_up("later"))})
        eventually(lambda: later[6:] in editor.suggest(root / "new.py", beginning(later)))
        assert offered(editor, root) == THIRD
        for line in TEXT.splitlines():
            assert not leaks(editor.suggest(root / "new.py", line[: len(line) // 4]))
        event = {"added": [], "removed": [as_folder(root)]}
        editor.notify("workspace/didChangeWorkspaceFolders", event=event)
        assert (offered(editor, root), offered(editor, other)) == (None, NEW)
        assert ["is a home directory" in each for each in editor.warnings] == [True]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_an_editor_without_inline_text_gets_the_same_as_an_item(run, root, cache, encoding):
    put_in_cache(cache, write_files(root, {"uses.py": calls(OLD)}), run)
    abilities, path = {"general": {"positionEncodings": [encoding]}}, root / "a b%é.py"
    with Editor([root], cache, capabilities=abilities, command=warm_command()) as editor:
        assert editor.capabilities["positionEncoding"] == encoding
        assert "completionProvider" in editor.capabilities
        comes_to_offer(editor, root, OLD)
        editor.show(path, (above := "# \f\u2028\r\ndef main(value):\r\n  😀é value = ") + "\r\n")
        for typed in range(6):
            at = position_after(above + OLD[:typed], encoding)
            editor.change(path, {"range": {"start": at, "end": at}, "text": OLD[typed]})
        inline, cursor = (
            editor.suggestion_after(path, above + OLD[:6]),
            editor.cursor(path, above + OLD[:6]),
        )
        (item,) = editor.request("textDocument/completion", **cursor)["items"]
        assert inline.startswith(OLD[6:])
        replaced = {"start": position_after(above, encoding), "end": cursor["position"]}
        assert item["textEdit"] == {"range": replaced, "newText": OLD[:6] + inline}

        # Reading so much text takes far longer than the next message does to arrive.
        editor.show(path, prefix := "".join(map(module, range(1000))) + beginning(OLD))
        numbers = [
            editor.begin("textDocument/completion", **editor.cursor(path, prefix)) for _ in "ab"
        ]
        editor.notify("$/cancelRequest", id=numbers[0])
        editor.show(path, "")
        replies = {reply["id"]: reply for reply in (editor.reply(), editor.reply())}
        assert replies[numbers[0]]["error"]["code"] == lsp.LSPErrorCodes.RequestCancelled
        assert replies[numbers[1]]["result"]["items"] == []
        assert (offered(editor, root), editor.progress) == (OLD, [])


_TEXTS = st.lists(
    st.sampled_from(["a", "é", "😀", "\n", "\r\n", "\f", "\x85", "\u2028"]), max_size=8
)


@given(_TEXTS, _TEXTS, _TEXTS, _TEXTS, st.sampled_from(["utf-8", "utf-16", "utf-32"]))
def test_an_incremental_edit_lands_where_the_editor_means_it(before, old, new, after, encoding):
    before, old, new, after = map("".join, (before, old, new, after))
    start, end, cursor = (
        lsp.Position(**position_after(before + each, encoding)) for each in ("", old, new)
    )
    buffer = Buffer("file:///a", before + old + after, position_codec=PositionCodec(encoding))
    buffer.apply_change(lsp.TextDocumentContentChangePartial(lsp.Range(start, end), new))
    assert buffer.around(cursor) == (before + new, after)


@pytest.mark.skipif(sys.platform != "linux", reason="It changes the limits of another process.")
def test_a_new_folder_gets_a_model_despite_a_full_disk_and_kills(tmp_path, cache, monkeypatch):
    (root := tmp_path / "project").mkdir()
    monkeypatch.chdir(root)
    script = [str(Path(sys.executable).with_name("fastweight"))]
    with Editor([root], cache, command=script, PYTHONDONTWRITEBYTECODE="1") as first:
        eventually(lambda: first.has_said("Suggestions begin once"))
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.prlimit(first.process.pid, resource.RLIMIT_FSIZE, (100, usual[1]))
        traps = dict.fromkeys(["fastweight.py", "torch.py", "sitecustomize.py"], "open('ran', 'w')")
        written = snapshot(write_files(root, project(100) | traps))
        assert "Free some space" in eventually(lambda: first.warnings)[0]
        assert offered(first, root) is None
        resource.prlimit(first.process.pid, resource.RLIMIT_FSIZE, usual)
        eventually(first.trainers)[0].kill()
        eventually(lambda: any("trainer was stopped" in each for each in first.warnings))
        (trainer,) = eventually(first.trainers)
        trainer.suspend()
        with Editor([root], cache, "--min-confidence=0", command=script) as second:
            eventually(lambda: any("Another editor" in x.get("title", "") for x in second.progress))
            assert second.trainers() == []
            trainer.resume()
            eventually(lambda: any(each.get("percentage") for each in first.progress))
            first.process.kill()
            eventually(lambda: has_ended(trainer))
            known = made_up(3)
            eventually(
                lambda: second.suggest(root / "new.py", beginning(known)).startswith(known[6:])
            )
    assert snapshot(root) == written
    assert stat.S_IMODE((cache / "fastweight" / "folders").stat().st_mode) == 0o700


def test_a_better_model_takes_over_without_a_gap_and_drift_starts_another(run, root, cache):
    quick = put_in_cache(cache, write_files(root, {"uses.py": calls(OLD)}), run, is_quick=True)
    with Editor([root], cache) as editor:
        comes_to_offer(editor, root, OLD)
        (trainer,) = eventually(editor.trainers)
        eventually(
            lambda: all(os.getpriority(os.PRIO_PROCESS, x.id) == 19 for x in trainer.threads())
        )
        eventually(lambda: editor.has_said("a full model") or offered(editor, root) != OLD)
        assert (offered(editor, root), quick.exists(), editor.trainers()) == (OLD, False, [])
        write_files(root, {f"more/{seed}.py": module(seed, 999) for seed in range(100, 130)})
        (trainer,) = eventually(editor.trainers)
    assert has_ended(trainer)


def test_a_damaged_model_is_trained_again_and_the_server_ends_with_its_editor(run, root, cache):
    (put_in_cache(cache, root, run) / "model.safetensors").write_bytes(b"damaged")
    # The editor's other child keeps the server's input open.
    editor = subprocess.Popen(
        [sys.executable, "-c", _EDITOR, root, cache],
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])},
    )
    with editor:
        assert b"cannot be used, and is trained again" in editor.stdout.readline()
        holder, *others = (psutil.Process(int(x)) for x in editor.stdout.readline().split())
        editor.kill()
        editor.wait()
        try:
            eventually(lambda: all(map(has_ended, others)), 30)
        finally:
            holder.kill()


_EDITOR = """
import pathlib, subprocess, sys, time
from support.editor import Editor, eventually
editor = Editor([pathlib.Path(sys.argv[1])], sys.argv[2])
holder = subprocess.Popen(["sleep", "300"], stdout=editor.process.stdin)
print(eventually(lambda: editor.warnings)[0])
print(holder.pid, editor.process.pid, eventually(editor.trainers)[0].pid, flush=True)
time.sleep(300)
"""


def test_mistakes_in_the_command(monkeypatch):
    assert "from 0 to 1" in refusal("lsp", "--min-confidence", 2)
    monkeypatch.setitem(sys.modules, "pygls", None)
    assert "fastweight[lsp]" in refusal("lsp")
