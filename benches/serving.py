#!/usr/bin/env python3
"""Measures a `redraft serve` of its own, on loopback. Options after the mode go to the server. Linux only.

second-turn: the time to the first token of a turn after a long prompt, from the prefix cache and cold.
restart: the time to the first token of a long prompt, cold and from --cache-dir after the server was killed.
saving: the speed of decoding with --cache-dir and without, in conversations that two servers take turns at.
soak: the server's resident memory over many requests that fill and churn the cache.
"""

import argparse
import json
import random
import re
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

Messages = list[dict[str, str]]
# Long enough for a server to save the end of a reply.
SAVING_SECONDS = 1.0


class Reply(NamedTuple):
    seconds: float
    text: str
    prompt_tokens: int
    cached_tokens: int
    tokens_per_second: float


class Server(NamedTuple):
    url: str
    pid: int


@contextmanager
def serving(command: list[str]) -> Iterator[Server]:
    """The server is killed at the end, so it saves nothing on its way out."""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = iter(server.stderr or ())
            url = next((url for line in log for url in re.findall(r"http://127\.0\.0\.1:\d+", line)), None)
            if url is None:
                raise SystemExit("the server did not start")
            # A full pipe would stop the server.
            ThreadPoolExecutor(1).submit(list, log)
            yield Server(url, server.pid)
        finally:
            server.kill()


def chat(url: str, messages: Messages, tokens: int) -> Reply:
    body = json.dumps(
        {"messages": messages, "max_tokens": tokens, "temperature": 0, "timings_per_token": True}
    ).encode()
    request = urllib.request.Request(f"{url}/v1/chat/completions", body, {"Content-Type": "application/json"})
    began = time.perf_counter()
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=600) as response:
        reply = json.load(response)
    seconds, usage, text = time.perf_counter() - began, reply["usage"], reply["choices"][0]["message"]["content"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return Reply(seconds, text, usage["prompt_tokens"], cached, reply["timings"]["predicted_per_second"])


def report_first_token(name: str, reply: Reply) -> None:
    cached = f"{reply.cached_tokens} of {reply.prompt_tokens} prompt tokens cached"
    print(f"{name}: {reply.seconds:.2f} s to the first token; {cached}")


def user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def second_turn(url: str) -> None:
    first = [user("Ada the fox lived in the forest. " * 246)]
    answer = {"role": "assistant", "content": chat(url, first, 32).text}
    rest = [answer, user("Write the 7 times table up to 12.")]
    # Another first word makes the same turn cold.
    for name, opening in ("cached", first), ("cold", [user("Ben" + first[0]["content"][3:])]):
        report_first_token(name, chat(url, opening + rest, 1))


def restart(command: list[str], folder: str) -> None:
    prompt = [user("Ada the fox lived in the forest. " * 1000)]
    for name in "cold", "restarted", "restarted again":
        began = time.perf_counter()
        with serving([*command, "--cache-dir", folder]) as server:
            started = time.perf_counter() - began
            report_first_token(f"{name}, after a start of {started:.2f} s", chat(server.url, prompt, 1))
            time.sleep(SAVING_SECONDS)
    print(f"the folder holds {sum(path.stat().st_size for path in Path(folder).rglob('*')) / 1e6:.0f} MB")


def saving(command: list[str], folder: str) -> None:
    ratios = []
    with serving(command) as without, serving([*command, "--cache-dir", folder]) as saver:
        for number in range(2, 13):
            system = {"role": "system", "content": f"Table {number}. " * 30}
            messages, speeds = [system, user(f"Write the {number} times table up to 12.")], {}
            for server in (without, saver) if number % 2 else (saver, without):
                speeds[server] = chat(server.url, messages, 96).tokens_per_second
                time.sleep(SAVING_SECONDS)
            ratios.append(speeds[saver] / speeds[without])
            print(f"{speeds[without]:.2f} tok/s without the folder, and {speeds[saver]:.2f} with it")
    print(f"median ratio {statistics.median(ratios):.3f}, from {min(ratios):.3f} to {max(ratios):.3f}")


def soak(url: str, pid: int) -> None:
    def request(number: int) -> None:
        rng = random.Random(number)
        system = {"role": "system", "content": f"Table {rng.randrange(40)}. " * rng.randint(1, 30)}
        chat(url, [system, user(f"Write the {rng.randint(2, 12)} times table up to {number}.")], 24)

    with ThreadPoolExecutor(6) as pool:
        for done in range(250, 2001, 250):
            list(pool.map(request, range(done - 250, done)))
            resident = re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]
            print(f"{done} requests: {int(resident) / 1024:.1f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["second-turn", "restart", "saving", "soak"])
    parser.add_argument("--redraft", default=Path(__file__).resolve().parent.parent / "target/release/redraft")
    args, options = parser.parse_known_args()
    command = [args.redraft, "serve", "--port", "0", *options]
    if args.mode in ("restart", "saving"):
        with tempfile.TemporaryDirectory() as folder:
            (restart if args.mode == "restart" else saving)(command, folder)
        return
    with serving(command) as server:
        if args.mode == "soak":
            soak(server.url, server.pid)
        else:
            second_turn(server.url)


if __name__ == "__main__":
    main()
