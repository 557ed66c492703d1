#!/usr/bin/env python3
"""Times a model with parts on a worker, through a proxy that delays every byte, and prints a Markdown table.

    remote.py REDRAFT MODEL DRAFTER layers:0-15 ffn:0-31

Both sides run on this machine's CPU, with one thread each. The setups take turns, and each figure is a median.
"""

import argparse
import itertools
import json
import os
import queue
import re
import secrets
import socket
import statistics
import subprocess
import threading
import time

ONE_THREAD = ["--backend", "cpu", "--threads", "1"]
PROMPTS = [
    "Tell a story about Hugo the owl in the harbor.",
    "Write the 9 times table up to 11.",
    "Convert to JSON: Elif is a baker in Oslo; Dev is a nurse in Cairo.",
    "Write a Python class Timer with fields limit, size.",
]


def relay(source: socket.socket, sink: socket.socket, delay: float) -> None:
    """Bytes that are on their way do not hold up those behind them."""
    on_the_way: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

    def deliver() -> None:
        while (piece := on_the_way.get())[1]:
            if (left := piece[0] - time.perf_counter()) > 0:
                time.sleep(left)
            sink.sendall(piece[1])
        sink.shutdown(socket.SHUT_WR)

    threading.Thread(target=deliver, daemon=True).start()
    while data := source.recv(1 << 20):
        on_the_way.put((time.perf_counter() + delay, data))
    on_the_way.put((0.0, b""))


def start_proxy(port: int, round_trip_ms: float) -> int:
    listener = socket.create_server(("127.0.0.1", 0))

    def serve() -> None:
        while True:
            ends = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
            for source, sink in (ends, ends[::-1]):
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=relay, args=(source, sink, round_trip_ms / 2000), daemon=True).start()

    threading.Thread(target=serve, daemon=True).start()
    return int(listener.getsockname()[1])


def measure(args: argparse.Namespace, options: list[str]) -> list[float]:
    """Plain and drafted tokens a second; round trips a pass; bytes for one row and for eight."""
    command = [args.redraft, "bench", "--json", "-m", args.model, "-d", args.drafter, *ONE_THREAD, *options]
    command += ["--only", "steps,drafts", "--rows", "1,8", "--repeats", "1", "--draft", "auto", "-n", str(args.tokens)]
    command += [word for prompt in PROMPTS for word in ("--prompt", prompt)]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, check=True).stdout)
    plain, drafted = (report["drafts"][draft]["tok_s"] for draft in ("0", "auto"))
    one, eight = (report.get("remote", {}).get(rows, {"round_trips": 0, "bytes": 0}) for rows in ("1", "8"))
    return [plain, drafted, one["round_trips"], one["bytes"], eight["bytes"]]


def race(args: argparse.Namespace, setups: dict[str, list[str]]) -> None:
    turns = [[measure(args, options) for options in setups.values()] for _ in range(args.turns)]
    print("| On the worker | Plain, tok/s | Drafted | Speed-up | Round trips a pass | Bytes, 1 row | 8 rows |")
    print("|---|---:|---:|---:|---:|---:|---:|")
    for name, *results in zip(setups, *turns, strict=True):
        plain, drafted, trips, one, eight = map(statistics.median, zip(*results, strict=True))
        speeds = f"{plain:.2f} | {drafted:.2f} | {drafted / plain:.2f}x"
        print(f"| {name} | {speeds} | {trips:g} | {one:,.0f} | {eight:,.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("redraft", "model", "drafter"):
        parser.add_argument(name)
    parser.add_argument("shares", nargs="+", metavar="layers|ffn:A-B")
    parser.add_argument("--round-trips", type=float, nargs="+", default=[0, 1, 20], metavar="MS")
    parser.add_argument("--tokens", type=int, default=32, help="in each reply")
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    os.environ["REDRAFT_WORKER_KEY"] = secrets.token_hex()
    command = [args.redraft, "worker", "-m", args.model, "--port", "0", *ONE_THREAD]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as worker:
        try:
            greeting = worker.stderr.readline() if worker.stderr else ""
            if not (port := re.search(r"127\.0\.0\.1:(\d+)", greeting)):
                raise SystemExit(greeting)
            setups: dict[str, list[str]] = {"Nothing": []}
            for share, delay in itertools.product(args.shares, args.round_trips):
                setups[f"`{share}`, {delay:g} ms"] = [
                    "--remote",
                    f"{share}@127.0.0.1:{start_proxy(int(port[1]), delay)}",
                ]
            race(args, setups)
        finally:
            worker.kill()


if __name__ == "__main__":
    main()
