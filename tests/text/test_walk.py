import os

import pytest

from fastweight._errors import InputError
from support.corpora import read, write_files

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
    tree(tmp_path, "src/deep/gen", "src/gen", "data/c.log")
    rules = {".gitignore": "*.log\n/out/\ndata/*\n!\n", "src/.gitignore": "!keep.log\r\n/gen\r\n"}
    write_files(tmp_path, rules)
    expected = ["src/keep.log", "src/deep/gen", "src/out/y"]
    assert read(tmp_path)[0] == read(tmp_path / "src")[0] == expected
    assert read(tmp_path / "a.log", tmp_path / "data")[0] == ["a.log", "data/c.log"]


@pytest.mark.parametrize(
    ("top", "nested", "expected"),
    [
        ("*\n!*/\n!*.py\n", "", ["a.py", "s/b.py", "s/t/c.py"]),
        ("s/**\n!s/**/\n!*.py\n", "", ["a.py", "s/b.py", "s/t/c.py"]),
        ("*.log  \n", "!t/\n", ["a.py", "s/b.py", "s/t/c.py"]),
        ("/*\n!/s\n", "c.py/\n*.log\n", ["s/b.py", "s/t/c.py"]),
        ("", "*\n!.gitignore\n", ["a.py"]),
    ],
)
def test_a_rule_for_a_folder_does_not_speak_for_its_files(tmp_path, top, nested, expected):
    tree(tmp_path, "a.py", "s/b.py", "s/t/c.py", "s/t/c.log")
    write_files(tmp_path, {".gitignore": top, "s/.gitignore": nested})
    assert read(tmp_path)[0] == expected


def test_naming_a_folder_that_is_kept_out_of_git_reads_it(tmp_path):
    tree(tmp_path, ".git/HEAD", "own/a", "data/deep/b.log")
    rules = {".gitignore": "/data/\n*.log\n", "own/.gitignore": "*\n!.gitignore\n!README.md\n"}
    write_files(tmp_path, rules)
    assert read(tmp_path / "own", tmp_path / "data/deep")[0] == ["own/a", "data/deep/b.log"]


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
    assert texts == ["root/a", "root/sub/c", "other/b"]
    assert [os.path.basename(skip.path) for skip in skipped] == ["dead", "me", "pipe"]


def test_a_missing_path_is_an_error_before_anything_is_read(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*absent"):
        read(tree(tmp_path, "a"), tmp_path / "absent")
