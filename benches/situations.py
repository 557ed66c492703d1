#!/usr/bin/env python3
"""Races servers where drafting is hardest: sampling, other languages, four streams at once, and an agent's session.

    situations.py 'plain=redraft serve -m M -d none --port PORT' 'default=redraft serve -m M --port PORT'

The prompts are model-written. Each server's speed and wait for the first token are given over those of the first.
"""

import argparse
import contextlib
import inspect
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import race
from race import Reply, stream

ENGLISH = [
    "Why do the leaves of some trees change colour in autumn?",
    "Write a short letter that invites a neighbour to a garden party.",
    "Compare trains and planes for a journey of 600 kilometres.",
    "Write a Python function that merges two sorted lists.",
]
GERMAN = [
    "Erkläre auf Deutsch, wie eine Wärmepumpe funktioniert.",
    "Schreibe eine kurze Geschichte über einen Leuchtturmwärter.",
    "Welche Vorteile und Nachteile hat das Leben auf dem Land?",
]
CHINESE = ["请用中文解释为什么天空是蓝色的。", "写一个关于一只小猫找家的故事。", "学习一门外语有哪些好方法？"]
# One batch's time moves by 5% on a shared machine. Without the cache, a repeat learns nothing from the last.
STREAM_REPEATS = 5


class Round(NamedTuple):
    """Requests that are sent at once."""

    situation: str
    bodies: list[dict[str, Any]]


def asking(text: str, **fields: float) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}], **fields}


def agent_session() -> list[dict[str, Any]]:
    """The history grows by a file that is read and by its edited copy, and is sent whole with every turn."""
    messages = [
        {"role": "system", "content": "You are a coding agent. Answer a request to edit with the whole function."}
    ]
    edits = [
        (inspect.getsource(race.speeds), "group", "chosen"),
        (inspect.getsource(race.prompts), "texts", "questions"),
        (inspect.getsource(race.report), "own", "theirs"),
        (inspect.getsource(race.race), "urls", "addresses"),
    ]
    bodies = []
    for source, old, new in edits:
        turns = [
            (f"I have read this:\n```python\n{source}```\nWhat does it do?", "It is part of a benchmark."),
            (f"Rename `{old}` to `{new}` in it.", f"```python\n{source.replace(old, new)}```"),
        ]
        for question, answer in turns:
            messages.append({"role": "user", "content": question})
            bodies.append({"messages": messages.copy()})
            messages.append({"role": "assistant", "content": answer})
    return bodies


def rounds() -> list[Round]:
    return [
        Round("warm-up", [asking("Count to twenty.")]),
        *(Round("temperature 0.7", [asking(text, temperature=0.7, seed=1)]) for text in ENGLISH),
        *(Round("German", [asking(text)]) for text in GERMAN),
        *(Round("Chinese", [asking(text)]) for text in CHINESE),
        *[Round("four streams", [asking(text, cache_prompt=False) for text in ENGLISH])] * STREAM_REPEATS,
        *(Round("an agent", [body]) for body in agent_session()),
    ]


def send(url: str, bodies: list[dict[str, Any]], tokens: int) -> Reply:
    """Several replies count as one, from the first token of any to the last of all."""
    began = time.perf_counter()
    with ThreadPoolExecutor(len(bodies)) as pool:
        replies = list(pool.map(lambda body: stream(url, {"max_tokens": tokens, **body}), bodies))
    seconds = time.perf_counter() - began - min(reply.wait for reply in replies)
    wait = sum(reply.wait for reply in replies) / len(replies)
    return Reply("\0".join(reply.text for reply in replies), sum(reply.tokens for reply in replies), seconds, wait)


def speed(replies: list[Reply]) -> float:
    return sum(reply.tokens for reply in replies) / sum(reply.seconds for reply in replies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("servers", nargs="+", metavar="NAME=COMMAND")
    parser.add_argument("--tokens", type=int, default=160)
    args = parser.parse_args()
    results: dict[str, dict[str, list[Reply]]] = {}
    with contextlib.ExitStack() as stack:
        commands = dict(server.split("=", 1) for server in args.servers)
        urls = {name: stack.enter_context(race.started(command)) for name, command in commands.items()}
        for situation, bodies in rounds():
            for name, url in urls.items():
                results.setdefault(situation, {}).setdefault(name, []).append(send(url, bodies, args.tokens))
    del results["warm-up"]
    for situation, by_server in results.items():
        first = next(iter(by_server.values()))
        for name, own in by_server.items():
            wait = sum(reply.wait for reply in own) / sum(reply.wait for reply in first)
            same = sum(a.text == b.text for a, b in zip(first, own, strict=True))
            figures = f"{speed(own):6.1f} tok/s, {speed(own) / speed(first):.2f}x; first token {wait:.2f}x"
            print(f"{situation:16}{name:10}{figures}; {same}/{len(own)} equal")


if __name__ == "__main__":
    main()
