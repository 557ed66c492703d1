#!/usr/bin/env python3
"""Races OpenAI-compatible servers on real prompts, and prints their decoding speed by kind of prompt.

    race.py question.jsonl 'plain=redraft serve -m M -d none --port PORT' 'peer=llama-server -m M --port PORT'

question.jsonl is the file of that name in hemingkx/Spec-Bench. The editing prompts, in edits.jsonl, are model-written.
The servers take turns, prompt by prompt, and each sees a prompt once. Speed is counted from the first token.
"""

import argparse
import contextlib
import json
import shlex
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

EDITS = Path(__file__).with_name("edits.jsonl")
KINDS = {
    "chat": ("writing", "stem", "humanities"),
    "code": ("coding",),
    "maths": ("math_reasoning",),
    "summary": ("summarization",),
    "edit": ("edit",),
}
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Reply(NamedTuple):
    text: str
    tokens: int
    seconds: float
    wait: float


def prompts(spec_bench: Path, first: int, count: int) -> list[tuple[str, str]]:
    rows = [json.loads(line) for path in (spec_bench, EDITS) for line in path.read_text().splitlines()]
    chosen = []
    for kind, categories in KINDS.items():
        texts = [row["turns"][0] for row in rows if row["category"] in categories and len(row["turns"][0]) < 2500]
        chosen += [(kind, texts[(first + i) * 7 % len(texts)]) for i in range(min(count, len(texts)))]
    return chosen


@contextlib.contextmanager
def started(command: str) -> Iterator[str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    process = subprocess.Popen(
        [port if word == "PORT" else word for word in shlex.split(command)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        for _ in range(1500):
            with contextlib.suppress(OSError):
                DIRECT.open(f"http://127.0.0.1:{port}/health", timeout=5)
                break
            if process.poll() is not None:
                raise SystemExit(f"exited at start: {command[-150:]}")
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()


def ask(url: str, text: str, tokens: int) -> Reply:
    return stream(url, {"messages": [{"role": "user", "content": text}], "max_tokens": tokens})


def stream(url: str, fields: dict[str, Any]) -> Reply:
    body = {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}, **fields}
    request = urllib.request.Request(
        f"{url}/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    reply, sent, began = "", time.perf_counter(), 0.0
    with DIRECT.open(request, timeout=900) as lines:
        for chunk in (json.loads(line[6:]) for line in lines if line.startswith(b"data: {")):
            reply += "".join(choice["delta"].get("content") or "" for choice in chunk["choices"])
            began = began or (time.perf_counter() if reply else 0.0)
    return Reply(reply, chunk["usage"]["completion_tokens"] - 1, time.perf_counter() - began, began - sent)


def race(commands: dict[str, str], work: list[tuple[str, str]], tokens: int) -> dict[str, list[Reply]]:
    replies: dict[str, list[Reply]] = {name: [] for name in commands}
    with contextlib.ExitStack() as stack:
        urls = {name: stack.enter_context(started(command)) for name, command in commands.items()}
        for _, text in [("warm-up", "Count to twenty."), *work]:
            for name, url in urls.items():
                replies[name].append(ask(url, text, tokens))
    return {name: own[1:] for name, own in replies.items()}


def speeds(work: list[tuple[str, str]], replies: list[Reply]) -> dict[str, float]:
    groups = {kind: [r for (own, _), r in zip(work, replies, strict=True) if own == kind] for kind, _ in work} | {
        "all": replies
    }
    return {kind: sum(r.tokens for r in group) / sum(r.seconds for r in group) for kind, group in groups.items()}


def report(work: list[tuple[str, str]], replies: dict[str, list[Reply]]) -> None:
    first = next(iter(replies.values()))
    for name, own in replies.items():
        same = sum(a.text == b.text for a, b in zip(first, own, strict=True))
        print(
            f"{name:14}",
            *(f"{kind} {speed:6.1f}" for kind, speed in speeds(work, own).items()),
            f"tok/s; {same}/{len(own)} replies as the first server's",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("spec_bench", type=Path)
    parser.add_argument("servers", nargs="+", metavar="NAME=COMMAND")
    parser.add_argument("--prompts", type=int, default=3, help="of each kind")
    parser.add_argument("--skip", type=int, default=0, help="prompts of each kind")
    parser.add_argument("--tokens", type=int, default=128)
    args = parser.parse_args()
    work = prompts(args.spec_bench, args.skip, args.prompts)
    report(work, race(dict(server.split("=", 1) for server in args.servers), work, args.tokens))


if __name__ == "__main__":
    main()
