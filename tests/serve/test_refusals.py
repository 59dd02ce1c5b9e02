"""Who is turned away, what is too much, and what happens when a client leaves."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time

import openai
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastweight._serve import limits
from fastweight._serve.limits import RequestError
from fastweight._serve.listening import Access, ask_the_kernel, search_own_processes
from support.commands import refusal
from support.server import serving

COMPLETIONS = "/v1/completions"


def message_of(reply, status):
    assert reply.status == status, reply
    assert reply.json["error"].keys() == {"message", "type", "param", "code"}
    return reply.json["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body", "status", "phrase"),
    [
        (COMPLETIONS, b"{", 400, "JSON object"),
        (COMPLETIONS, b"[]", 400, "JSON object"),
        (COMPLETIONS, b'{"prompt":"\xff"}', 400, "UTF-8"),
        (COMPLETIONS, {"prompt": "<|fim_start|>a<|fim_gap|>b"}, 400, "<|fim_start|>"),
        (COMPLETIONS, {"prompt": "<fim_prefix>a<fim_suffix>b"}, 400, "<fim_prefix>"),
        (COMPLETIONS, {"prompt": "[PRE]a[SUF]b[MID]"}, 400, "[MID]"),
        (COMPLETIONS, {"prompt": "a<|mask:0|>b<|mask:0|>"}, 400, "<|mask:0|>"),
        (COMPLETIONS, b"[" * 100_000, 400, "JSON"),
        (COMPLETIONS, b'{"temperature":NaN}', 400, "temperature"),
        (COMPLETIONS, {"prompt": ["a", 1]}, 400, "prompt must be a string, a list"),
        (COMPLETIONS, {"prompt": [-1]}, 400, "prompt must be"),
        (COMPLETIONS, {"prompt": []}, 400, "empty list"),
        (COMPLETIONS, {"prompt": [10**30], "stream": True}, 400, "no token"),
        (COMPLETIONS, {"max_tokens": limits.MAX_TOKENS + 1}, 400, "max_tokens"),
        (COMPLETIONS, {"max_tokens": "3"}, 400, "max_tokens"),
        (COMPLETIONS, {"logprobs": 6}, 400, "logprobs"),
        (COMPLETIONS, {"stop": ["a"] * 65}, 400, "stop"),
        (COMPLETIONS, {"prompt": ["a"] * 11, "n": 3}, 400, "32 completions"),
        (COMPLETIONS, {"n": 9, "max_tokens": 4096}, 400, "32,768 tokens in all"),
        (COMPLETIONS, {"prompt": ["\x01" * 70_000] * 2, "stream": True}, 400, "131,072 tokens"),
        (COMPLETIONS, {"prompt": "\x01" * 5000, "n": 32, "echo": True}, 400, "read or echo"),
        (COMPLETIONS + "/", {}, 404, "POST /v1/completions"),
        ("/infill", {"input_extra": [{"filename": "a"}]}, 400, "input_extra.0.text"),
        (COMPLETIONS, {"best_of": 2}, 400, "best_of"),
        (COMPLETIONS, {"logit_bias": {"1": 1}}, 400, "logit_bias"),
        ("/infill", {"input_extra": ["a"]}, 400, "input_extra"),
        ("/infill", {"stream": True}, 400, "does not stream"),
        ("/tokenize", {}, 400, "prompt"),
        ("/detokenize", {"tokens": [330]}, 400, "no token 330"),
        ("/v1/chat/completions", {}, 404, "POST /v1/completions"),
        (COMPLETIONS, None, 405, "no GET"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_gets_openais_error_object(server, path, body, status, phrase):
    assert phrase in message_of(server.request(path, body), status)


FIELDS = "prompt suffix max_tokens n logprobs echo stream stream_options temperature top_k top_p "
FIELDS += "seed stop repeat_penalty input_prefix input_extra n_predict n_indent n_cmpl tokens"
ATOMS = st.none() | st.booleans() | st.integers(-2, 5) | st.floats() | st.text(max_size=5)
VALUES = st.recursive(ATOMS | st.just(10**25), lambda x: st.lists(x, max_size=3), max_leaves=4)


@given(st.dictionaries(st.sampled_from(FIELDS.split()), VALUES, max_size=3))
def test_no_body_makes_it_fail(server, body):
    for path in (COMPLETIONS, "/infill", "/tokenize", "/detokenize"):
        reply = server.request(path, body)
        assert reply.status in (200, 400)
        assert b"server_error" not in reply.raw


def test_a_large_body_is_refused_whether_or_not_it_says_its_size(server):
    with server.begin(COMPLETIONS, {}, length=limits.BODY_BYTES + 1) as link:
        assert link.recv(100).startswith(b"HTTP/1.1 413")
    with socket.create_connection(("127.0.0.1", server.port)) as link:
        size = limits.BODY_BYTES + 1
        head = "POST /infill HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
        link.sendall(f"{head}{size:x}\r\n".encode() + b" " * size)
        assert link.recv(100).startswith(b"HTTP/1.1 413")


def wait_for_status(server, status):
    deadline = time.monotonic() + 60
    while (reply := server.request("/v1/models")).status != status:
        assert time.monotonic() < deadline
    return reply


def test_a_full_queue_refuses_more_and_recovers(server):
    with contextlib.ExitStack() as stack:
        for _ in range(limits.OPEN_REQUESTS):
            stack.enter_context(server.begin(COMPLETIONS, {}, length=100))
        assert "Try again" in message_of(wait_for_status(server, 429), 429)
        assert server.request("/health").status == 200
    wait_for_status(server, 200)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_stops_its_work(server, stream):
    """Work that went on would leave its snapshots, so nothing here depends on a speed."""
    body = {"prompt": f"{stream}" + "\x01\x02 " * 43_000, "max_tokens": 1}
    process = psutil.Process(server.process.pid)
    with server.begin(COMPLETIONS, {"prompt": ["a", body["prompt"]], "stream": stream}) as link:
        if stream:  # Leave in the middle, once the short prompt is answered.
            assert link.recv(100).startswith(b"HTTP/1.1 200")
    while process.cpu_percent(0.2) > 20:
        pass
    usage = server.request(COMPLETIONS, body).json["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] < usage["prompt_tokens"] / 2


def test_a_signal_ends_open_requests_with_an_error_object(run):
    body = {"prompt": "\x01\x02 " * 43_000}
    with serving(run) as server, server.begin(COMPLETIONS, body) as plain:
        with server.begin(
            COMPLETIONS, {"prompt": ["a", body["prompt"] + "a"], "stream": True}
        ) as link:
            received = link.recv(100)
            server.process.send_signal(signal.SIGINT)
            received += link.makefile("rb").read()
        assert b"is stopping" in received
        assert b"data: [DONE]" in received
        assert plain.recv(100).startswith(b"HTTP/1.1 503")
        assert server.process.wait(60) == 128 + signal.SIGINT


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "site.example"},
        {"Host": "localhost.site.example:8012"},
        {"Host": "192.0.2.1"},
        {"Host": ""},
        {"Origin": "https://site.example"},
        {"Origin": "http://localhost:1"},
        {"Origin": "null"},
    ],
    ids=str,
)
def test_web_pages_are_refused(server, headers):
    for path, body in ((COMPLETIONS, {}), ("/health", None)):
        assert message_of(server.request(path, body, **headers), 403)


@pytest.mark.parametrize("host", ["localhost", "LocalHost:1", "[::1]:8012", "127.0.0.1"])
def test_each_name_of_loopback_is_allowed(server, host):
    assert server.request("/v1/models", Host=host).status == 200


def scope_for(host):
    return {"headers": [(b"host", host.encode())], "client": None, "server": None}


def test_off_loopback_any_address_is_allowed_but_only_known_names():
    access = Access(None, {"box"}, allows_any_address=True)
    for host in ("192.0.2.1:8012", "[2001:db8::1]", "box:1"):
        access.check(scope_for(host), is_private=False)
    with pytest.raises(RequestError, match="--allow-host"):
        access.check(scope_for("site.example"), is_private=False)


def test_the_key_may_come_from_the_environment(run):
    with serving(run, "--allow-host", "Box", FASTWEIGHT_API_KEY="sesame") as server:
        assert server.client("sesame").completions.create(model="", prompt="the").choices
        with pytest.raises(openai.AuthenticationError):
            server.client("sesam").completions.create(model="", prompt="the")
        for header in ({}, {"Authorization": "Basic sesame"}, {"Authorization": "Bearer sésame"}):
            assert "API key" in message_of(server.request("/tokenize", {}, **header), 401)
        assert server.request("/health", Host="box:80").status == 200


def test_mistakes_in_the_command(run, server, monkeypatch):
    monkeypatch.delenv("FASTWEIGHT_API_KEY", raising=False)
    assert "--api-key" in refusal("serve", run, "--host", "0.0.0.0")
    assert "API key must" in refusal("serve", run, "--api-key", "")
    assert "already in use" in refusal("serve", run, "--port", server.port)
    assert "--port must" in refusal("serve", run, "--port", 70000)
    assert "no model" in refusal("serve", run / "absent", "--port", 0)
    monkeypatch.setattr("fastweight._cli.serve.find_spec", lambda name: None)
    assert "fastweight[serve]" in refusal("serve", run)


def test_a_stream_is_made_of_events_and_ends_as_clients_expect(server):
    *events, done, rest = server.request(COMPLETIONS, {"stream": True}).raw.split(b"\n\n")
    assert (done, rest) == (b"data: [DONE]", b"")
    assert json.loads(events[-1].removeprefix(b"data: "))["choices"][0]["finish_reason"]


@contextlib.contextmanager
def socket_of_another_user(family=socket.AF_INET):
    if getattr(os, "geteuid", lambda: 1)():
        pytest.skip("needs root, to act as another user")
    os.seteuid(65534)
    try:
        link = socket.socket(family)
    finally:
        os.seteuid(0)
    with link:
        yield link


@pytest.mark.parametrize(("path", "status"), [("/v1/models", b"403"), ("/health", b"200")])
def test_another_user_is_refused(server, path, status):
    with socket_of_another_user() as link:
        link.connect(("127.0.0.1", server.port))
        link.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        assert link.recv(100).split()[1] == status


@pytest.mark.parametrize("check", [ask_the_kernel, search_own_processes])
@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "::ffff:127.0.0.1"])
def test_a_connection_is_the_owners_only_while_the_owner_holds_it(check, host):
    family = socket.AF_INET6 if host == "::1" else socket.AF_INET
    try:
        listener = socket.create_server((host.removeprefix("::ffff:"), 0), family=family)
        link = socket.create_connection((host, listener.getsockname()[1]))
    except OSError:
        pytest.skip("needs IPv6")
    with listener, link, listener.accept()[0] as accepted:
        ends = accepted.getpeername()[:2], accepted.getsockname()[:2]
        assert check(*ends)
        if not os.geteuid() and check is search_own_processes:
            with subprocess.Popen(["cat"], stdin=link, user=65534) as other:
                link.close()
                is_owners = check(*ends)
                other.kill()
            assert not is_owners
        link.close()
        assert not check(*ends)


def test_headers_that_never_end_are_timed_out(server):
    beginnings = (
        b"",
        b"GET /health HTTP/1.1\r\nHo",
        b"GET /health HTTP/1.1\r\nHost: [::1]\r\n\r\n",
    )
    links = [socket.create_connection(("127.0.0.1", server.port), 120) for _ in beginnings]
    with server.begin(COMPLETIONS, {"max_tokens": 1}, length=18) as slow_body:
        for link, beginning in zip(links, beginnings, strict=True):
            link.sendall(beginning)
        assert links[-1].recv(999).startswith(b"HTTP/1.1 200")
        links[-1].sendall(b"GET /")
        for link in links:
            with link, link.makefile("rb") as replies:
                assert replies.read() in (b"", b'{"status":"ok"}')
        slow_body.sendall(b" ")
        assert slow_body.recv(100).startswith(b"HTTP/1.1 200")
