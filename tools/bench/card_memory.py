#!/usr/bin/env python3
"""Checks how quantmill uses an NVIDIA card's memory, and what it says when that runs out.

    tools/bench/card_memory.py peak quantmill bench MODEL tg128 pp2048 --memory 4GiB
    tools/bench/card_memory.py exhaust quantmill bench MODEL tg8 --device cuda

`peak` samples the card's memory and the process's resident set while a command runs. `exhaust`
runs a command twice, with all but a little of the card taken: from the start, and then from just
after it has found that the model fits. Both must end with an error that gives figures and a cure.
"""

import argparse
import ctypes
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

MIB = 1 << 20
# Enough for a driver's context, and too little for a model.
LEFT_MIB = 1200


class Card:
    """The first card, through the driver's own library."""

    def __init__(self) -> None:
        self.driver = ctypes.CDLL("libcuda.so.1")
        self.taken: list[ctypes.c_uint64] = []
        context = ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxSetCurrent", context)

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.driver, name)(*arguments):
            sys.exit(f"{name} failed with status {status}")

    def free_mib(self) -> int:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value // MIB

    def take_all_but(self, mib: int) -> None:
        self.taken.append(ctypes.c_uint64())
        size = ctypes.c_size_t((self.free_mib() - mib) * MIB)
        self.call("cuMemAlloc_v2", ctypes.byref(self.taken[-1]), size)

    def release(self) -> None:
        while self.taken:
            self.call("cuMemFree_v2", self.taken.pop())


def resident_mib(pid: int) -> int:
    found = re.search(r"VmRSS:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) // 1024 if found else 0


def peak(command: list[str]) -> bool:
    card = Card()
    before = card.free_mib()
    process = subprocess.Popen(command)
    on_card, on_host = [0], [0]
    while process.poll() is None:
        on_card.append(before - card.free_mib())
        on_host.append(resident_mib(process.pid))
        time.sleep(0.02)
    print(f"card: {max(on_card)} MiB at the peak, the driver's own included")
    print(f"host: {max(on_host)} MiB at the peak")
    return process.returncode == 0


def exhaust(command: list[str]) -> bool:
    card, passed = Card(), True
    for is_late in [False, True]:
        if not is_late:
            card.take_all_but(LEFT_MIB)
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        assert process.stderr
        last = ""
        for last in process.stderr:
            if is_late and last.startswith("using "):
                process.send_signal(signal.SIGSTOP)
                card.take_all_but(LEFT_MIB // 4)
                process.send_signal(signal.SIGCONT)
        is_clear = process.wait() == 1 and "iB" in last and "close what else" in last
        print(f"{'while loading' if is_late else 'from the start'}: {last.strip()}")
        passed &= is_clear
        card.release()
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["peak", "exhaust"])
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if not (peak if args.check == "peak" else exhaust)(args.command):
        sys.exit("FAILED")


if __name__ == "__main__":
    main()
