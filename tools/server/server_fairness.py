#!/usr/bin/env python3
"""Measures what one demanding client costs the others, and the server's memory.

    tools/server/server_fairness.py --binary target/release/quantmill [--model MODEL] [-- FLAGS]

Each measurement has a server of its own. It reads /proc, so it needs Linux.
"""

import argparse
import asyncio
import json
import random
import socket
import time
import urllib.error
import urllib.request

from serving import CHAT, HOST, REAL_MODEL, TINY_MODEL, Json, Server, ask, parse_with_flags, serving


def chat(text: str, **more: object) -> Json:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 1} | more


def words(count: int) -> str:
    return " ".join(random.choices(["one", "two", "red", "sea", "dog"], k=count))


async def one_token(server: Server) -> float:
    answer = await ask(server.port, CHAT, chat(words(8), cache_salt=str(random.random())))
    return answer.arrivals[-1] - answer.sent


async def behind(server: Server, what: str, demanding: Json) -> None:
    alone = min([await one_token(server) for _ in range(3)])
    other = asyncio.create_task(ask(server.port, CHAT, demanding))
    await asyncio.sleep(2)
    wait = await one_token(server)
    assert not other.done(), "the other request was too light"
    answer = await other
    print(
        f"a one-token chat takes {alone:.2f} s alone, and {wait:.2f} s behind {what}, "
        f"which ends after {answer.arrivals[-1] - answer.sent:.0f} s"
    )


def post(server: Server, request: Json) -> tuple[int, int]:
    """The status, and the size of the response."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(server.url + CHAT, json.dumps(request).encode()) as response:
            return response.status, len(response.read())
    except urllib.error.HTTPError as error:
        return error.code, len(error.read())


def memory(server: Server, what: str, request: Json) -> None:
    post(server, chat("Hello"))
    before, start = server.mib("VmHWM"), time.monotonic()
    status, size = post(server, request)
    print(
        f"{what}: status {status} after {time.monotonic() - start:.2f} s, {size / 2**20:.1f} MiB; "
        f"the server's peak grows by {server.mib('VmHWM') - before:.0f} MiB"
    )


def stalled_clients(server: Server) -> None:
    """Each kind could fill the 288 places by itself, and together they pass the connections."""

    def connect(body: bytes, length: int) -> socket.socket:
        client = socket.socket()
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.connect((HOST, server.port))
        head = f"POST {CHAT} HTTP/1.1\r\nContent-Length: {length}\r\n\r\n"
        client.sendall(head.encode() + body)
        return client

    options = {"max_tokens": 200, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    body = json.dumps(chat("Hello", n=96, stream=True, **options)).encode()
    held = [connect(body, len(body)) for _ in range(3)]
    while server.metrics()["vllm:generation_tokens_total"] < 3 * 96 * 200:
        time.sleep(0.5)
    held += [connect(b"{", 99) for _ in range(300)]
    beside_streams, _ = post(server, chat("Hello"))
    held += [connect(b"{", 99) for _ in range(600)]
    beside_uploads, _ = post(server, chat("Hello"))
    start = time.monotonic()
    server.process.terminate()
    code = server.process.wait()
    print(
        f"beside 288 unread choices and 300 unfinished uploads: status {beside_streams}; "
        f"beside 900 uploads: {beside_uploads}; SIGTERM ends the server with {code} after "
        f"{time.monotonic() - start:.1f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--binary", default="target/release/quantmill")
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--prompt-words", type=int, default=4000)
    parser.add_argument("--choice-tokens", type=int, default=32)
    args = parse_with_flags(parser)
    real, tiny = [args.model, *args.flags], [TINY_MODEL, "--device", "cpu", "-t", "1"]

    with serving(args.binary, *real) as server:
        long = chat(words(args.prompt_words))
        asyncio.run(behind(server, f"a prompt of {args.prompt_words} words", long))
        many = chat("Hello", n=128, max_tokens=args.choice_tokens, ignore_eos=True)
        asyncio.run(behind(server, "n=128", many))
    with serving(args.binary, *real) as server:
        memory(server, "a prompt of 4 MB", chat(words(1_000_000)))
    with serving(args.binary, *tiny) as server:
        ranked = {"logprobs": True, "top_logprobs": 20, "ignore_eos": True}
        memory(server, "logprobs of n=128", chat("Hello", n=128, max_tokens=230, **ranked))
    with serving(args.binary, *tiny) as server:
        stalled_clients(server)


if __name__ == "__main__":
    main()
