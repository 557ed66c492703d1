#!/usr/bin/env python3
"""Streams one reply from Rust, Python and C, on one thread and on four, and prints their shares of Rust's speed.

    cargo build --release --workspace --exclude xtask
    benches/bindings.py hf:HuggingFaceTB/SmolLM2-135M-Instruct

A reader (benches/readers/) takes a model, options and a request, and loads an engine with four slots. For each number
on its stdin, so many threads each stream the reply, and it prints the seconds and the bytes of text. The readers take
turns, and a share is the median over the turns. They are started several times, since a process's luck with its
memory can outweigh a binding's cost.
"""

import argparse
import contextlib
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
READERS = ROOT / "benches/readers"
SLOTS = 4
Command = list[str | Path]


def build_readers(built: Path, scratch: Path) -> dict[str, Command]:
    """All three use the one library that Cargo has built."""

    def run(*command: str | Path) -> str:
        environment = os.environ | {"PKG_CONFIG_PATH": f"{scratch}/lib/pkgconfig"}
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=environment).stdout

    library = [f"--extern=redraft={built}/libredraft.rlib", f"-Ldependency={built}/deps"]
    run("rustc", "-O", "--edition=2024", READERS / "reader.rs", *library, "-o", scratch / "rust")
    run(ROOT / "bindings/c/install", "--built", built, scratch)
    flags = shlex.split(run("pkg-config", "--cflags", "--libs", "redraft"))
    run("cc", "-O2", "-pthread", READERS / "reader.c", *flags, f"-Wl,-rpath,{scratch}/lib", "-o", scratch / "c")
    run(ROOT / "bindings/python/stage", built)
    python: Command = ["env", f"PYTHONPATH={built}/python", sys.executable, READERS / "reader.py"]
    return {"Rust": [scratch / "rust"], "Python": python, "C": [scratch / "c"]}


def ask(reader: subprocess.Popen[str], threads: int) -> tuple[float, int]:
    assert reader.stdin and reader.stdout
    print(threads, file=reader.stdin, flush=True)
    if not (answer := reader.stdout.readline().split()):
        sys.exit("A reader has failed.")
    return float(answer[0]), int(answer[1])


def take_turns(commands: dict[str, Command], turns: int, seconds: dict[tuple[int, str], list[float]]) -> None:
    with contextlib.ExitStack() as stack:
        readers, names = {}, list(commands)
        for name, command in commands.items():
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            readers[name] = stack.enter_context(process)
            _, length = ask(process, 1)
        for turn in range(turns):
            for threads in (1, SLOTS):
                for name in names[turn % len(names) :] + names[: turn % len(names)]:
                    time, total = ask(readers[name], threads)
                    if total != threads * length:
                        sys.exit(f"{name} has read another reply.")
                    seconds[threads, name].append(time)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--built", type=Path, default=ROOT / "target/release", help="where Cargo has put its build")
    parser.add_argument("--options", type=json.loads, default={}, help="more of the engine's options, in JSON")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--starts", type=int, default=4)
    parser.add_argument("--turns", type=int, default=3, help="for each start")
    args = parser.parse_args()
    # Plain decoding does the same work in every turn, which drafts that follow the clock would not.
    options = {"slots": SLOTS, "drafter": "none", "context": 2048} | args.options
    chat = [{"role": "user", "content": "Tell a story about Ada the fox in the forest."}]
    request = {"chat": chat, "max_tokens": args.tokens, "ignore_eos": True, "cache": False}

    seconds: dict[tuple[int, str], list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        readers = build_readers(args.built.resolve(), Path(scratch))
        commands = {name: [*it, args.model, json.dumps(options), json.dumps(request)] for name, it in readers.items()}
        for _ in range(args.starts):
            take_turns(commands, args.turns, seconds)

    print("| Threads | From | Tokens/s | Of Rust's speed | Lowest and highest turn |\n|---|---|---|---|---|")
    for (threads, name), times in seconds.items():
        shares = [rust / time for rust, time in zip(seconds[threads, "Rust"], times, strict=True)]
        speed, spread = threads * args.tokens / statistics.median(times), f"{min(shares):.1%} to {max(shares):.1%}"
        print(f"| {threads} | {name} | {speed:.1f} | {statistics.median(shares):.1%} | {spread} |")


if __name__ == "__main__":
    main()
