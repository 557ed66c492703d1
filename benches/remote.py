#!/usr/bin/env python3
"""Times a model with parts on a worker, through a proxy that delays every byte, and prints a Markdown table.

    remote.py REDRAFT MODEL DRAFTER layers:0-15 ffn:0-31

Both sides run on this machine's CPU, with one thread each.
"""

import argparse
import json
import os
import queue
import re
import secrets
import socket
import subprocess
import threading
import time

ONE_THREAD = ["--backend", "cpu", "--threads", "1"]
PROMPTS = ["Tell a story about Hugo the owl in the harbor.", "Write a Python class Timer with fields limit, size."]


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


def measure(args: argparse.Namespace, name: str, options: list[str]) -> None:
    command = [args.redraft, "bench", "--json", "-m", args.model, "-d", args.drafter, *ONE_THREAD, *options]
    command += ["--only", "steps,drafts", "--rows", "1,8", "--repeats", "3", "--draft", "auto", "-n", str(args.tokens)]
    command += [word for prompt in PROMPTS for word in ("--prompt", prompt)]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, check=True).stdout)
    plain, drafted = report["drafts"]["0"], report["drafts"]["auto"]
    one, eight = (report.get("remote", {}).get(rows, {"round_trips": 0, "bytes": 0}) for rows in ("1", "8"))
    speeds = f"{report['step_ms']['1']:.0f} | {plain['tok_s']:.2f} | {drafted['tok_s']:.2f} | {drafted['speedup']:.2f}x"
    print(f"| {name} | {speeds} | {one['round_trips']} | {one['bytes']:,} | {eight['bytes']:,} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("redraft", "model", "drafter"):
        parser.add_argument(name)
    parser.add_argument("shares", nargs="+", metavar="layers|ffn:A-B")
    parser.add_argument("--round-trips", type=float, nargs="+", default=[0, 1, 20], metavar="MS")
    parser.add_argument("--tokens", type=int, default=32, help="in each reply")
    args = parser.parse_args()
    os.environ["REDRAFT_WORKER_KEY"] = secrets.token_hex()
    command = [args.redraft, "worker", "-m", args.model, "--port", "0", *ONE_THREAD]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as worker:
        try:
            greeting = worker.stderr.readline() if worker.stderr else ""
            if not (port := re.search(r"127\.0\.0\.1:(\d+)", greeting)):
                raise SystemExit(greeting)
            print("| On the worker | Step, ms | Plain | Drafted | Speed-up | Round trips | Bytes, 1 row | 8 rows |")
            print("|---|---:|---:|---:|---:|---:|---:|---:|")
            measure(args, "Nothing", [])
            for share in args.shares:
                for delay in args.round_trips:
                    remote = f"{share}@127.0.0.1:{start_proxy(int(port[1]), delay)}"
                    measure(args, f"`{share}`, {delay:g} ms", ["--remote", remote])
        finally:
            worker.kill()


if __name__ == "__main__":
    main()
