import logging
import os
import shutil
import subprocess

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fastweight._errors import InputError
from support.corpora import read, write_files
from support.formats import LFS_POINTER, tarred, zipped

posix_only = pytest.mark.skipif(os.name == "nt", reason="needs links and named pipes")


def tree(folder, *names):
    """Files that each hold their own name."""
    return write_files(folder, {name: name for name in names})


def test_order_is_fixed_and_each_file_is_read_once(tmp_path):
    tree(tmp_path, "b/c.txt", "é.txt", "a.md", "Z", "b/a/x.RS")
    expected = ["Z", "a.md", "é.txt", "b/c.txt", "b/a/x.RS"]
    assert read(tmp_path, tmp_path / "b", tmp_path / "a.md") == (expected, [])


def test_what_tools_made_is_left_out(tmp_path):
    tree(tmp_path, "a", ".git/HEAD", "env/pyvenv.cfg", "env/lib/x.py", "__pycache__/x")
    tree(tmp_path, "run/fastweight-run.json", "run/x", "m/config.json", "m/model.safetensors")
    assert read(tmp_path) == (["a"], [])


def test_gitignore_nests_and_is_inherited(tmp_path):
    tree(tmp_path, ".git/HEAD", "a.log", "out/x", "src/b.log", "src/keep.log", "src/out/y")
    tree(tmp_path, "src/deep/gen", "src/gen", "data/c.log", "data/d")
    rules = {".gitignore": "*.log\n/out/\ndata/*\n!\n", "src/.gitignore": "!keep.log\r\n/gen\r\n"}
    write_files(tmp_path, rules)
    expected = ["src/keep.log", "src/deep/gen", "src/out/y"]
    assert read(tmp_path)[0] == read(tmp_path / "src")[0] == expected
    assert read(tmp_path / "a.log", tmp_path / "data")[0] == ["a.log", "data/d"]


@pytest.mark.parametrize(
    ("top", "nested", "expected"),
    [
        ("*\n!*/\n!*.py\n", "", ["a.py", "s/b.py", "s/t/c.py"]),
        ("s/**\n!s/**/\n!*.py\n", "", ["a.py", "s/b.py", "s/t/c.py"]),
        ("*.log  \n", "!t/\n", ["a.py", "s/b.py", "s/t/c.py"]),
        ("/*\n!/s\n", "c.py/\n*.log\n", ["s/b.py", "s/t/c.py"]),
        ("", "*\n!.gitignore\n", ["a.py"]),
        ("*/\n", "", ["a.py"]),
    ],
)
def test_a_rule_for_a_folder_does_not_speak_for_its_files(tmp_path, top, nested, expected):
    tree(tmp_path, "a.py", "s/b.py", "s/t/c.py", "s/t/c.log")
    write_files(tmp_path, {".gitignore": top, "s/.gitignore": nested})
    assert read(tmp_path)[0] == expected


@pytest.mark.parametrize(
    ("top", "own"),
    [
        ("/data/\n", ""),
        ("deep/*\n**/deep/*\n", ""),
        ("/data/**\n!/data/**/\n!*.dvc\n", ""),
        ("*\n!.bashrc\n", ""),
        ("", "*\n!.gitignore\n!README.md\n"),
    ],
)
def test_naming_a_folder_that_is_kept_out_of_git_lifts_only_that_rule(tmp_path, top, own):
    tree(tmp_path, ".git/HEAD", "data/deep/a", "data/deep/in/b", "data/deep/k.pem")
    write_files(tmp_path, {".gitignore": f"*.pem\n{top}", "data/deep/.gitignore": own})
    assert read(tmp_path / "data/deep")[0] == ["data/deep/a", "data/deep/in/b"]
    assert read(tmp_path)[0] == []


def test_a_list_of_kinds_to_keep_holds_in_a_named_folder(tmp_path):
    tree(tmp_path, ".git/HEAD", "src/a.py", "src/k.pem")
    write_files(tmp_path, {".gitignore": "*\n!*/\n!*.py\n"})
    assert read(tmp_path / "src")[0] == read(tmp_path)[0] == ["src/a.py"]


def git(*arguments):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.org")
    subprocess.run(["git", *identity, *map(str, arguments)], check=True, capture_output=True)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize(
    "settings",
    [
        {".config/git/ignore": "*.pem"},
        {".gitconfig": "[core]\nexcludesFile = ~/mine", "mine": "*.pem"},
        {
            ".gitconfig": '[includeIf "gitdir:~/repo/"]\npath = work',
            "work": "[core]\nexcludesfile = ~/mine",
            "mine": "*.pem",
        },
        {"repo/.git/info/exclude": "*.pem"},
    ],
    ids=["usual place", "named", "included", "the repository's"],
)
def test_gits_other_files_of_rules_hold_in_every_work_tree(tmp_path, monkeypatch, settings):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL"):
        monkeypatch.delenv(name, raising=False)
    git("init", tmp_path / "repo")
    git("-C", tmp_path / "repo", "commit", "--allow-empty", "-m", "Begin")
    git("-C", tmp_path / "repo", "worktree", "add", tmp_path / "other")
    write_files(tmp_path, settings)
    for name in ("repo", "other", "no repository"):
        folder = write_files(tree(tmp_path / name, "s/a", "s/k.pem"), {".gitignore": "!b.pem"})
        expected = ["s/a", "s/b.pem", *["s/k.pem"] * (name == "no repository")]
        assert read(tree(folder, "s/b.pem"))[0] == read(folder / "s")[0] == expected
    write_files(tmp_path, {".gitconfig": "[core"})
    with pytest.raises(InputError, match="git cannot read its settings"):
        read(tmp_path / "repo")


@pytest.mark.parametrize(("name", "pack"), [("a.zip", zipped), ("a.tar", tarred)])
@pytest.mark.parametrize("top", ["", "repo/"])
def test_an_archive_ignores_what_its_folder_would(tmp_path, name, pack, top):
    files = {x: x for x in ("a", "k.pem", "out/b", "s/keep.pem", "s/c.log", "s/out/d", "e.tmp")}
    files |= {".gitignore": "*.pem\n/out/\n", "s/.gitignore": "!keep.pem\r\n*.log\r\n"}
    files |= {".git/info/exclude": "*.tmp"}
    placeholder = {"a": "a", "k.pem": "", ".gitignore": "*\n!.gitignore\n"}
    for content, expected in ((files, ["a", "s/keep.pem", "s/out/d"]), (placeholder, ["a"])):
        write_files(tmp_path, {name: pack({top + path: text for path, text in content.items()})})
        assert read(tmp_path / name) == (expected, [])
    assert read(write_files(tmp_path / "folder", files))[0] == ["a", "s/keep.pem", "s/out/d"]


def test_include_and_exclude(tmp_path):
    tree(tmp_path, "a.py", "a.md", "src/b.py", "tests/c.py")
    assert read(tmp_path, include=("*.py",), exclude=("tests",))[0] == ["a.py", "src/b.py"]
    assert read(tmp_path, include=("src/",))[0] == ["src/b.py"]


@posix_only
def test_links_and_special_files(tmp_path):
    root = tree(tmp_path, "outside", "other/b", "root/a", "root/sub/c") / "root"
    links = {"loop": ".", "up": "..", "twin": "a", "more": "../other", "dead": "no", "me": "me"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    os.mkfifo(root / "pipe")
    texts, skipped = read(root)
    assert texts == ["root/a", "root/sub/c"]
    assert [os.path.basename(skip.path) for skip in skipped] == ["dead", "me", "more", "pipe"]


@posix_only
def test_only_a_link_to_a_file_may_leave_the_corpus(tmp_path):
    root = tree(tmp_path, "blobs/1f", "home/diary", "root/a", "root/deep/b") / "root"
    links = {"cached": "../blobs/1f", "home": tmp_path / "home", "deep/chain": "../home"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    texts, skipped = read(root)
    assert texts == ["root/a", "blobs/1f", "root/deep/b"]
    assert [os.path.basename(skip.path) for skip in skipped] == ["home", "chain"]
    assert "outside the corpus" in skipped[0].reason
    assert read(root, root / "home") == ([*texts, "home/diary"], [])


def test_a_missing_path_is_an_error_before_anything_is_read(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*absent"):
        read(tree(tmp_path, "a"), tmp_path / "absent")


GLOBS = [
    *("a", "b", "*", "**", "?", "*.c", "[a-b]", "[z-a]x", "[[:digit:]]", "[!a]", "[", "\\#", "\\"),
    *("Icon[\r]", "Icon?", "a b", "a\\ b", "a ", "é", "a**", "[[:nothing:]]"),
]
NAMES = ["a", "b", "1", "x.c", "zx", "#", "a b", "é", "Icon\r"]
patterns = st.tuples(
    st.sampled_from(["", "", "!", "/", "!/"]),
    st.lists(st.sampled_from(GLOBS), min_size=1, max_size=3).map("/".join),
    st.sampled_from(["\n", "/\n", "\r\n", "  \n"]),
).map("".join)
ignore_files = st.lists(patterns, max_size=4).map("".join)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    if not shutil.which("git"):
        pytest.skip("needs git")
    folder = tmp_path_factory.mktemp("repository")
    subprocess.run(["git", "init", "--quiet", folder], check=True)
    names = [f"{parent}{name}" for parent in ("", "a/", "a/b/", "b/") for name in NAMES]
    names = [name for name in names if name not in ("a", "b", "a/b")]
    return tree(folder, *names), names


@posix_only
@settings(max_examples=300)
@given(ignore_files, ignore_files, ignore_files)
@example("[z-a]x\n[[:digit:]]\n", "Icon[\r]\n", "*.c\n")
def test_what_is_ignored_is_what_git_ignores(repository, top, nested, private):
    folder, names = repository
    top = f"!keep\n{top}"  # Without it, "*" would be taken for a data folder's placeholder.
    write_files(folder, {".gitignore": top, "a/.gitignore": nested, ".git/info/exclude": private})
    command = ["git", "-c", f"core.excludesFile={os.devnull}", "check-ignore", "--stdin", "-z"]
    git = subprocess.run(command, cwd=folder, input="\0".join(names).encode(), capture_output=True)
    assert git.returncode in (0, 1)
    assert set(read(folder, raw=True)[0]) == set(names) - set(git.stdout.decode().split("\0"))


@posix_only
def test_a_pipe_called_gitignore_is_not_waited_for(tmp_path):
    os.mkfifo(tree(tmp_path, "a") / ".gitignore")
    assert read(tmp_path) == (["a"], [])


def test_a_later_glob_overrules_an_earlier_one_and_a_bad_one_is_named(tmp_path, caplog):
    tree(tmp_path, "src/a", "src/gen/b", "c")
    assert read(tmp_path, include=("./src/", "!src/gen"))[0] == ["src/a"]
    assert read(tmp_path / "c", tmp_path / "src/a", exclude=("c",))[0] == ["src/a"]
    assert read(tmp_path / "c", exclude=("[c",))[0] == ["c"]
    assert "matches nothing" in caplog.text


GENERATED = {
    "Cargo.lock": "version = 3",
    "pnpm-lock.yaml": "lockfileVersion: 9",
    "go.sum": "a v1 h1:x",
    "dist/site.min.css": "a{}",
    "dist/app.js.map": '{"version":3}',
    "dist/app.map": '{"version":3,"sources":[],"mappings":"AAAA"}',
    "dist/chunk-1f.js": "/*! licence */\n" + "function a(b){return b}" * 200,
    "api_pb2.py": "pass",
    "enum.go": "// Code generated by stringer. DO NOT EDIT.\npackage a\n",
    "Schema.java": "/**\n * @generated\n */\n",
    ".ipynb_checkpoints/a-checkpoint.txt": "An old copy",
}
WRITTEN = {
    "lock.py": "import threading",
    "long.txt": "One paragraph on one line. " * 200,
    "make.py": 'HEADER = "// Code generated by make.py. DO NOT EDIT."\n',
    "short.js": "alert(1)",
    "world.map": "Here be dragons",
}


def test_generated_files_are_left_out_unless_asked_for(tmp_path, caplog):
    write_files(tmp_path, GENERATED | WRITTEN)
    with caplog.at_level(logging.INFO):
        assert read(tmp_path, strict=True) == (list(WRITTEN.values()), [])
    assert f"Left out: {len(GENERATED)} generated" in caplog.text
    for name, text in GENERATED.items():
        assert read(tmp_path, include=(name,)) == read(tmp_path / name) == ([text], [])
    assert read(tmp_path, include=("dist/",)) == ([], [])


@pytest.mark.parametrize("name", ["a.txt", "a.parquet", "a.jsonl.gz", "a.pdf", "a.zip", "a.ipynb"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_git_lfs_pointer_stops_the_command(tmp_path, name, newline):
    pointer = LFS_POINTER.replace("\n", newline)
    write_files(tmp_path, {name: pointer, "README.md": f"{LFS_POINTER}is what a pointer holds."})
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(InputError, match=f"{name} is a Git LFS pointer.*git lfs pull"):
            read(path)
    assert len(read(tmp_path, exclude=(name,))[0]) == 1
