#!/usr/bin/env python3
"""Stops, kills and restarts one of two replicas behind HAProxy, while clients keep asking.

    python3 tools/server/server_replicas.py --binary target/debug/quantmill

It runs the `haproxy` on PATH with deploy/haproxy.cfg, all on loopback.
"""

import argparse
import asyncio
import os
import socket
import subprocess
import time
from contextlib import ExitStack
from dataclasses import dataclass

from serving import CHAT, HOST, ROOT, TINY_MODEL, Answer, Refused, Server, ask, serving

FLAGS = ["--device", "cpu", "-t", "1", "--drain-delay", "3"]
TOKENS = 200
CLIENTS = 24


@dataclass
class Attempt:
    answer: Answer
    whole: bool

    @property
    def replica(self) -> str | None:
        return self.answer.headers.get("x-replica")


class Clients:
    def __init__(self, port: int) -> None:
        self.port = port
        self.attempts: list[Attempt] = []
        self.busy = False

    async def one(self, stream: bool) -> None:
        messages = [{"role": "user", "content": "Hello"}]
        request = {"messages": messages, "max_tokens": TOKENS, "ignore_eos": True, "stream": stream}
        while self.busy:
            answer = Answer()
            try:
                await ask(self.port, CHAT, request, answer)
                whole = answer.usage["completion_tokens"] == TOKENS
            except (EOFError, OSError, Refused):
                whole = False
            self.attempts.append(Attempt(answer, whole))

    async def around(self, what: str, server: Server, signal: str | None) -> tuple[float, int]:
        """Loads the proxy before, during and after a signal. Returns its time and the status."""
        self.attempts, self.busy = [], True
        running = asyncio.gather(*(self.one(stream=index % 4 > 0) for index in range(CLIENTS)))
        await asyncio.sleep(4)
        status = 0
        if signal:
            getattr(server.process, signal)()
            status = await asyncio.to_thread(server.process.wait)
        ended = time.monotonic()
        await asyncio.sleep(4)
        self.busy = False
        await running
        counts = {name: self.served_by(name) for name in ("a", "b")}
        print(f"{what}: whole answers {counts}, lost {len(self.lost())}", flush=True)
        return ended, status

    def served_by(self, replica: str) -> int:
        return sum(it.whole and it.replica == replica for it in self.attempts)

    def lost(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts if not attempt.whole]


def free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return int(probe.getsockname()[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--binary", default="target/release/quantmill")
    binary = parser.parse_args().binary
    with ExitStack() as stack:

        def replica(port: int = 0) -> Server:
            return stack.enter_context(serving(binary, TINY_MODEL, *FLAGS, port=port))

        a, b, clients = replica(), replica(), Clients(free_port())
        ports = {"LISTEN": clients.port, "REPLICA_A": a.port, "REPLICA_B": b.port}
        addresses = {name: f"{HOST}:{port}" for name, port in ports.items()}
        command = ["haproxy", "-db", "-f", str(ROOT / "deploy/haproxy.cfg")]
        proxy = stack.enter_context(subprocess.Popen(command, env=os.environ | addresses))
        stack.callback(proxy.kill)
        time.sleep(2)

        _, status = asyncio.run(clients.around("SIGTERM to a", a, "terminate"))
        assert status == 0 and clients.served_by("a") and not clients.lost()

        a = replica(a.port)
        killed, _ = asyncio.run(clients.around("a restarted, then SIGKILL to it", a, "kill"))
        assert clients.served_by("a") and clients.lost()
        for lost in clients.lost():
            assert lost.answer.sent < killed and lost.replica == "a", lost

        a = replica(a.port)
        asyncio.run(clients.around("a restarted", a, None))
        assert clients.served_by("a") and not clients.lost()


if __name__ == "__main__":
    main()
