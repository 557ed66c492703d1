#!/usr/bin/env python3
"""Measures a `redraft serve` of its own, on loopback. Options after the mode go to the server. Linux only.

second-turn: the time to the first token of a turn after a long prompt, from the prefix cache and cold.
soak: the server's resident memory over many requests that fill and churn the cache.
"""

import argparse
import json
import random
import re
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

Messages = list[dict[str, str]]


def chat(url: str, messages: Messages, tokens: int) -> tuple[float, str, int, int]:
    """Seconds, the answer, the prompt's tokens and how many of those were cached."""
    body = json.dumps({"messages": messages, "max_tokens": tokens, "temperature": 0}).encode()
    request = urllib.request.Request(f"{url}/v1/chat/completions", body, {"Content-Type": "application/json"})
    began = time.perf_counter()
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=600) as response:
        reply = json.load(response)
    seconds, usage = time.perf_counter() - began, reply["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return seconds, reply["choices"][0]["message"]["content"], usage["prompt_tokens"], cached


def user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def second_turn(url: str) -> None:
    first = [user("Ada the fox lived in the forest. " * 246)]
    answer = {"role": "assistant", "content": chat(url, first, 32)[1]}
    rest = [answer, user("Write the 7 times table up to 12.")]
    # Another first word makes the same turn cold.
    for name, opening in ("cached", first), ("cold", [user("Ben" + first[0]["content"][3:])]):
        seconds, _, prompt, cached = chat(url, opening + rest, 1)
        print(f"{name}: {seconds:.2f} s to the first token; {cached} of {prompt} prompt tokens cached")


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
    parser.add_argument("mode", choices=["second-turn", "soak"])
    parser.add_argument("--redraft", default=Path(__file__).resolve().parent.parent / "target/release/redraft")
    args, options = parser.parse_known_args()
    with subprocess.Popen(
        [args.redraft, "serve", "--port", "0", *options], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            log = iter(server.stderr or ())
            url = next((url for line in log for url in re.findall(r"http://127\.0\.0\.1:\d+", line)), None)
            if url is None:
                raise SystemExit("the server did not start")
            # A full pipe would stop the server.
            ThreadPoolExecutor(1).submit(list, log)
            if args.mode == "soak":
                soak(url, server.pid)
            else:
                second_turn(url)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
