"""A real `fastweight serve` process on the loopback interface."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
from typing import NamedTuple

import openai

from support.commands import COMMAND, warm_command


class Reply(NamedTuple):
    status: int
    raw: bytes

    @property
    def json(self):
        return json.loads(self.raw)


class Server(NamedTuple):
    process: subprocess.Popen
    """Unless it was started cold, this is a relay: see `support.warm`."""
    port: int

    def client(self, key="unused"):
        url, direct = f"http://127.0.0.1:{self.port}/v1", openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=url, api_key=key, max_retries=0, http_client=direct)

    def request(self, path, body=None, **headers):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, 120)) as link:
            link.request("GET" if body is None else "POST", path, data, headers)
            response = link.getresponse()
            return Reply(response.status, response.read())

    def begin(self, path, body, length=None):
        """Send a request, and return its open socket."""
        data, link = json.dumps(body).encode(), socket.create_connection(("127.0.0.1", self.port))
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(data)}"
        link.sendall(f"{head}\r\n\r\n".encode() + data)
        return link


@contextlib.contextmanager
def serving(*arguments, is_cold=False, says_more=False, **variables):
    """At the end, the server must have written no traceback. Unless it `says_more`, nothing."""
    command = [*(COMMAND if is_cold else warm_command()), "serve", *map(str, arguments), "--port=0"]
    options = {"stderr": subprocess.PIPE, "text": True, "env": os.environ | variables}
    with subprocess.Popen(command, **options) as process:
        try:
            lines = []
            for line in process.stderr:
                lines.append(line)
                if found := re.search(r"at http://127.0.0.1:(\d+)", line):
                    break
            assert found, lines
            yield Server(process, int(found[1]))
        finally:
            process.terminate()
        rest = process.stderr.read()
        assert "Traceback" not in rest if says_more else rest == ""
