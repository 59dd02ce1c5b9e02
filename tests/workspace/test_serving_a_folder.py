"""`serve FOLDER` and `serve RUN --watch FOLDER`."""

import shutil
import signal

import fastweight
from support.bases import make_base
from support.commands import refusal
from support.corpora import write_files
from support.editor import eventually
from support.projects import beginning, calls, made_up, put_in_cache
from support.server import serving

OLD, NEW = ("kobalt" + made_up(seed) for seed in ("old", "new"))


def infill(server, **fields):
    reply = server.request("/infill", {"input_prefix": beginning(OLD), **fields})
    return reply.json.get("content", "")


def test_a_folder_is_followed_on_every_route_and_stale_extras_are_ignored(run, root, cache):
    write_files(root, {"uses.py": calls(OLD), "b.txt": calls(OLD)})
    others = {"config.json": "{}", "tokenizer.json": "{}", "model.bin": "", ".git/HEAD": ""}
    put_in_cache(cache, write_files(root, others), run, exclude=("*.txt",))
    with serving(root, "--exclude", "*.txt", says_more=True) as server:
        eventually(lambda: infill(server).startswith(OLD[6:]))
        write_files(root, {"uses.py": calls(NEW)})
        eventually(lambda: infill(server, input_extra=[{"text": calls(OLD)}]).startswith(NEW[6:]))
        for fields in ({}, {"suffix": "\n"}):
            body = {"prompt": beginning(OLD), "temperature": 0, **fields}
            reply = server.request("/v1/completions", body).json
            assert reply["choices"][0]["text"].startswith(NEW[6:])
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait() == 128 + signal.SIGINT


def test_it_says_so_while_there_is_no_model(tmp_path, cache):
    (root := tmp_path / "empty").mkdir()
    with serving(root, says_more=True) as server:
        assert server.request("/health").status == 503
        assert (
            "no model of the folder yet" in server.request("/infill", {}).json["error"]["message"]
        )


def test_a_model_on_a_base_follows_a_folder_and_trains_nothing(root, cache, tmp_path):
    run = fastweight.train(root, tmp_path / "run", base=make_base(tmp_path / "base"), steps=30).run
    body = {"prompt": beginning(OLD), "temperature": 0, "max_tokens": 10}
    with serving(run, "--watch", root, says_more=True) as server:
        eventually(lambda: server.request("/health").status == 200)
        for name in (OLD, NEW):
            write_files(root, {"uses.py": calls(name)})
            expected = name[6:].encode()
            eventually(lambda: expected in server.request("/v1/completions", body).raw)  # noqa: B023
            assert infill(server).startswith(name[6:])
    assert not (cache / "fastweight" / "folders").exists()


def test_mistakes_in_the_command(run, root, tmp_path, monkeypatch):
    def refused(*arguments):
        return refusal("serve", *arguments, "--port", 0)

    alone = fastweight.train(root, tmp_path / "alone", steps=1, d_model=16, recall="document").run
    assert "cannot follow a folder" in refused(alone, "--watch", root)
    assert "would leave it out" in refused(run, "--watch", root, "--recall", "document")
    assert "is not a folder" in refused(run, "--watch", root / "absent")
    write_files(alone, {".git/HEAD": ""})
    assert "cannot follow a folder" in refused(alone, "--watch", root)
    shutil.rmtree(alone / "best")
    assert "has no model yet" in refused(alone, "--watch", root)
    assert "takes no --watch" in refused(root, "--watch", root)
    assert "is not a model" in refused(write_files(tmp_path / "part", {"model.safetensors": ""}))
    monkeypatch.setenv("HOME", str(root))
    assert "home directory" in refused(root)
