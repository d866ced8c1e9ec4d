"""Starts `quantmill serve` and talks to it, for the scripts that test and time it.

It needs only the standard library.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

HOST = "127.0.0.1"
CHAT = "/v1/chat/completions"
ROOT = Path(__file__).resolve().parents[2]
TINY_MODEL = str(ROOT / "crates/quantmill/tests/fixtures/llama")
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# What `run_client_tests` calls its model, and the key that it wants.
NAME, KEY = "local", "test-key"
Json = dict[str, Any]


def parse_with_flags(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """What follows `--` is for quantmill, and is returned as `flags`."""
    cut = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    return parser.parse_args(sys.argv[1:cut], argparse.Namespace(flags=sys.argv[cut + 1 :]))


@dataclass
class Server:
    process: subprocess.Popen[str]
    port: int

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    def mib(self, measure: str = "VmRSS") -> float:
        """Its resident memory, or with `VmHWM` the peak of that. It needs Linux."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split(f"{measure}:")[1].split()[0]) / 1024

    def metrics(self) -> dict[str, float]:
        """Each metric's value, summed over its labels."""
        values: dict[str, float] = {}
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{self.url}/metrics") as response:
            for line in response.read().decode().splitlines():
                if not line.startswith("#"):
                    name = line.partition("{")[0]
                    values[name] = values.get(name, 0) + float(line.rpartition(" ")[2])
        return values


@contextmanager
def serving(binary: str, model: str, *flags: str, port: int = 0) -> Iterator[Server]:
    """The end of the server's log is shown only if something fails."""
    command = [binary, "serve", model, "--json", "--port", str(port), *flags]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            assert process.stdout
            ready = json.loads(process.stdout.readline() or "null")
            if not ready:
                raise SystemExit("the server did not start")
            yield Server(process, int(ready["url"].rpartition(":")[2]))
        except BaseException:
            log.seek(max(0, log.tell() - 4000))
            sys.stderr.buffer.write(log.read())
            raise
        finally:
            process.kill()


def run_client_tests(module: Json, connect: Callable[[Server], Any]) -> None:
    """Serves a real model, and calls each `test_` function of a module with a client for it."""
    parser = argparse.ArgumentParser(description=module["__doc__"].splitlines()[0])
    parser.add_argument("--binary", default="target/release/quantmill")
    parser.add_argument("--model", default=REAL_MODEL)
    args = parse_with_flags(parser)
    flags = ["--device", "cpu", "--ctx", "1k", "--temp", "0", "--name", NAME, "--api-key", KEY]
    with serving(args.binary, args.model, *flags, *args.flags) as server:
        client = connect(server)
        for name, test in list(module.items()):
            if name.startswith("test_"):
                test(client)
                print(name, "passed", flush=True)
        server.process.terminate()
        assert server.process.wait() == 0


class Refused(Exception):
    """The server, or a proxy before it, reported an error."""


@dataclass
class Answer:
    """A response, as far as it has come. Times are those of `time.monotonic`."""

    sent: float = 0.0
    headers: dict[str, str] = field(default_factory=dict)
    text: str = ""
    arrivals: list[float] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)
    finish_reason: str | None = None
    usage: Json = field(default_factory=dict)

    def take(self, chunk: Json) -> None:
        if "error" in chunk:
            raise Refused(chunk["error"]["message"])
        self.usage = chunk.get("usage") or self.usage
        for choice in chunk["choices"]:
            message = choice.get("delta") or choice.get("message") or {}
            self.text += choice.get("text") or message.get("content") or ""
            self.logprobs += (choice["logprobs"] or {}).get("content", [])
            self.finish_reason = choice["finish_reason"]
            self.arrivals.append(time.monotonic())


async def pieces(reader: asyncio.StreamReader, headers: dict[str, str]) -> AsyncIterator[bytes]:
    if "content-length" in headers:
        yield await reader.readexactly(int(headers["content-length"]))
        return
    while size := int(await reader.readuntil(b"\n"), 16):
        yield (await reader.readexactly(size + 2))[:-2]


async def ask(port: int, path: str, request: Json, answer: Answer | None = None) -> Answer:
    """One request on a connection of its own. Cancelling it drops the connection."""
    answer = answer or Answer()
    if request.get("stream"):
        request = {**request, "stream_options": {"include_usage": True}}
    body = json.dumps(request).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {len(body)}\r\n\r\n"
    answer.sent = time.monotonic()
    reader, writer = await asyncio.open_connection(HOST, port)
    try:
        writer.write(head.encode() + body)
        status, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        answer.headers = {k.lower(): v for k, _, v in (line.partition(": ") for line in lines)}
        whole = status.split()[1] != "200" or not request.get("stream")
        pending, done = b"", False
        async for piece in pieces(reader, answer.headers):
            pending += piece
            if not whole:
                *events, pending = pending.split(b"\n\n")
                for event in events:
                    done = event == b"data: [DONE]"
                    if event.startswith(b"data: {"):
                        answer.take(json.loads(event.removeprefix(b"data: ")))
        if status.split()[1] != "200":
            raise Refused(f"{status}: {pending.decode()}")
        if whole:
            answer.take(json.loads(pending))
        elif not done:
            raise EOFError("the stream has no end")
        return answer
    finally:
        writer.close()
