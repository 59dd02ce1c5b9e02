"""What is taken for a secret, in every shape of file."""

import gzip
import json
import logging
import os
import textwrap
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastweight._text import credentials
from fastweight._text.credentials import blank, blank_stream
from support import formats
from support.commands import fastweight, fastweight_json, refusal
from support.corpora import prose, read, write_files
from support.made_up_secrets import (
    BLANKED,
    KEY_BODY,
    KEY_LINES,
    LINES,
    TEXT,
    UNMARKED,
    leaks,
    private_key,
)

KEY = private_key()


@pytest.mark.parametrize("line", LINES)
def test_a_value_is_blanked_and_nothing_else(line):
    assert blank(line.format(LINES[line])) == line.format("***") == blank(line.format("***"))


KEYS = {
    "plain": KEY,
    "crlf": KEY.replace("\n", "\r\n"),
    "encrypted": private_key("RSA PRIVATE KEY", ["Proc-Type: 4,ENCRYPTED", "DEK-Info: AES,00", ""]),
    "pgp": private_key("PGP PRIVATE KEY BLOCK", ["Version: 2", ""]),
    "in json": json.dumps(private_key("PRIVATE KEY")),
    "with escaped slashes": json.dumps(KEY).replace("/", "\\/"),
    "in yaml": textwrap.indent(KEY, "    "),
    "in a log": textwrap.indent(KEY, "2026-01-02 03:04:05 INFO deploy - "),
    "in code": " +\n".join(f'"{line}\\n"' for line in KEY.splitlines()),
    "on one line": KEY.replace("\n", " "),
    "unwrapped": f"-----BEGIN EC PRIVATE KEY-----{KEY_BODY}-----END EC PRIVATE KEY-----",
    "cut off": KEY.partition("-----END")[0],
    "putty": "\n".join(["Private-Lines: 7", *KEY_LINES, "Private-MAC: 00"]),
}


@pytest.mark.parametrize("shape", KEYS)
def test_a_private_key_is_blanked_however_it_is_wrapped(shape):
    before, after = prose(0), f"\n{prose(1, 20)}commit {'1f' * 20}\n"
    found = blank(before + KEYS[shape] + after)
    assert not leaks(found)
    assert found.startswith(before)
    assert found.endswith(after)
    assert found.count("***") == 1


@pytest.mark.parametrize(
    "text",
    [
        'if "-----BEGIN PRIVATE KEY-----" in x:\n    parse(x)\nend = "-----END PRIVATE KEY-----"',
        f'HEADER = "-----BEGIN PRIVATE KEY-----"\n{"/" * 60}\n# {"=" * 60}',
        KEY.replace("OPENSSH PRIVATE KEY", "CERTIFICATE"),
        "hf_quantizer_config_from_the_pretrained_model npm_package_config_some_long_name_v2",
        f"sk-toggleable__label-arrow task-{'a1' * 20} pypi-simple-index-mirror-settings",
        "http://localhost:8080/@vite/client ssh://git@example.org:team/repo.git@v1",
        "postgres://{user}:{password}@db ${DB}://a:${PASSWORD}@b ftp://a:$PASS@b s://%s:%s@%s",
        "1,http://h:8080,Alice,alice@example.org http://localhost:3000?email=a@example.org",
        "docker://alpine:3.18@sha256:00 MSG.SOME_LongIdentifier2 pypi-publish-release-v1-action",
        f"aws_secret_access_key is read from the file at commit {'1f' * 20}",
        "connect(user=user, password=password) http://[::1]:80/@me EURASIA0123456789ABCDEF",
    ],
)
def test_what_only_looks_like_one_stays(text):
    assert blank(text) == text


@given(
    st.lists(st.sampled_from([*TEXT.splitlines(), *KEYS.values(), prose(0, 40)]), max_size=40),
    st.integers(1, 9000),
)
def test_a_stream_is_blanked_as_the_whole_text_is(parts, size):
    text, counts = "\n\n".join(parts) * 3, [[], []]
    pieces = (text[at : at + size] for at in range(0, len(text), size))
    with mock.patch.object(credentials, "LONGEST_CHARS", 1500):
        streamed = "".join(blank_stream(pieces, lambda: counts[0].append(1)))
    assert streamed == blank(text, lambda: counts[1].append(1))
    assert counts[0] == counts[1]


SECRET_FILES = {
    **dict.fromkeys(
        [".env", "deploy/.env.production", "prod.env", ".ENV.bak", ".netrc", ".aws/credentials"],
        f"SHOP_TOKEN={UNMARKED}\n",
    ),
    **dict.fromkeys(
        [".ssh/work/deploy", "id_ed25519", "config/master.key", "a.tfvars.json"], UNMARKED
    ),
    "secrets.yaml.gz": gzip.compress(UNMARKED.encode()),
    "renamed.csv": f"Access key ID,Secret access key\nAKIA{'A' * 16},{UNMARKED * 3}\n",
    "backup/server.txt": KEY,
    "saved-on-windows.pem": f"\n{KEY}".replace("\n", "\r\n").encode("utf-16"),
    "putty": f"PuTTY-User-Key-File-3: ssh-rsa\n{UNMARKED}",
}
OTHER_FILES = {name: name for name in (".env.example", "env.py", "id_rsa.pub", "secrets.py")}


@pytest.mark.parametrize("pack", [None, formats.zipped, formats.tarred])
def test_files_of_secrets_are_left_out_and_counted(tmp_path, caplog, pack):
    files, path = SECRET_FILES | OTHER_FILES, tmp_path
    if pack:
        path = tmp_path / ("a.zip" if pack is formats.zipped else "a.tar")
    write_files(tmp_path, {path.name: pack(files)} if pack else files)
    with caplog.at_level(logging.INFO):
        assert read(path, include=("*",), strict=True) == (list(OTHER_FILES), [])
    assert f"Left out: {len(SECRET_FILES)} holding secrets" in caplog.text
    assert "Blanked" not in caplog.text
    assert len(read(path, keep_secrets=True)[0]) == len(files)


@pytest.mark.skipif(os.name == "nt", reason="needs links")
def test_neither_a_shells_star_nor_a_link_lets_one_in(tmp_path):
    write_files(tmp_path, {"home/.netrc": UNMARKED, "corpus/prod.env": UNMARKED, "corpus/k": KEY})
    (tmp_path / "corpus/notes.txt").symlink_to("../home/.netrc")
    assert read(tmp_path / "corpus") == read(*(tmp_path / "corpus").iterdir()) == ([], [])
    assert "or --keep-secrets" in refusal("preview", tmp_path / "corpus")


RECORDS = [{"text": prose(0) + TEXT}]
CONTAINERS = {
    "a.txt.gz": gzip.compress(RECORDS[0]["text"].encode()),
    "a.jsonl": formats.jsonl(RECORDS),
    "a.csv": formats.table(RECORDS),
    "a.parquet": formats.parquet(RECORDS),
    "a.ipynb": formats.notebook(RECORDS[0]["text"]),
    "a.eml": bytes(formats.message(RECORDS[0]["text"], cte="base64")),
    "a.docx": formats.word([RECORDS[0]["text"].replace("\x1b", "")]),
    "a.zip": formats.zipped({"a.jsonl": formats.jsonl(RECORDS)}),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_values_are_blanked_in_every_format(read_file, name):
    (text,), _ = read_file(name, CONTAINERS[name])
    assert text.replace("\x1b", "").split() == (prose(0) + BLANKED).replace("\x1b", "").split()
    assert leaks(read_file(name, CONTAINERS[name], keep_secrets=True)[0][0])


def test_an_aws_key_is_known_by_the_id_before_it():
    assert blank(f"login('AKIA{'A' * 16}', '{'aB1/' * 10}')") == "login('AKIA***', '***')"


def test_a_large_file_is_counted_once_though_it_is_read_twice(tmp_path):
    filler = prose(0, 100) * 330
    path = write_files(tmp_path, {"a.log": (TEXT + filler) * 3}) / "a.log"
    outcome = fastweight("preview", path, "--jsonl")
    assert json.loads(outcome.stdout)["text"] == (BLANKED + filler) * 3
    assert f"Blanked: {3 * len(LINES)} secrets in 1 file" in outcome.stderr


def test_preview_counts_and_never_prints(tmp_path):
    token = TEXT.splitlines()[0].partition("=")[2]
    keyed = formats.jsonl([{token: prose(0), "other": prose(1)}] * 3)
    write_files(tmp_path, {"a.py": TEXT + prose(0, 99), "keyed.jsonl": keyed, **SECRET_FILES})
    for flags in ((), ("--json",), ("--jsonl",)):
        outcome = fastweight("preview", tmp_path, *flags)
        assert not leaks(outcome.stdout + outcome.stderr)
    assert f"a.py: {len(LINES)} secrets" in fastweight("preview", tmp_path).stdout
    facts = fastweight_json("preview", tmp_path)
    assert facts["blanked"] == [{"path": str(tmp_path / "a.py"), "count": len(LINES)}]
    assert [(x["reason"], x["count"]) for x in facts["left_out"]] == [
        ("holding secrets", len(SECRET_FILES))
    ]
