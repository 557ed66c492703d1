#!/usr/bin/env python3
"""Records how well a small model guesses a target's greedy replies, for the fit of `auto`'s constants.

    traces.py question.jsonl 'redraft serve -m TARGET --port PORT' 'redraft serve -m DRAFTER --port PORT' > traces.txt

The prompts are race.py's, and the two models share a vocabulary. A line is a reply, and a letter the guess at one
token: a capital if it was right, and from A to Z by its confidence.
"""

import argparse
import json
import math
import string
import urllib.request
from pathlib import Path
from typing import Any

from race import DIRECT, prompts, started


def post(url: str, **body: object) -> dict[str, Any]:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with DIRECT.open(request, timeout=900) as answer:
        return dict(json.load(answer))


def letter(logprob: float, leading: dict[str, float]) -> str:
    best = max(leading.values())
    letters = string.ascii_uppercase if logprob >= best else string.ascii_lowercase
    return letters[min(int(math.exp(best) * len(letters)), len(letters) - 1)]


def trace(target: str, drafter: str, text: str, tokens: int) -> str:
    messages = [{"role": "user", "content": text}]
    chat = post(f"{target}/v1/chat/completions", messages=messages, max_tokens=tokens, temperature=0)
    prompt = post(f"{target}/tokenize", messages=messages)["tokens"]
    reply = post(f"{target}/tokenize", content=chat["choices"][0]["message"]["content"], add_special=False)["tokens"]
    echo = post(f"{drafter}/v1/completions", prompt=prompt + reply, echo=True, logprobs=1, max_tokens=0)
    scores = echo["choices"][0]["logprobs"]
    return "".join(map(letter, scores["token_logprobs"][len(prompt) :], scores["top_logprobs"][len(prompt) :]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("spec_bench", type=Path)
    parser.add_argument("target", metavar="TARGET_COMMAND")
    parser.add_argument("drafter", metavar="DRAFTER_COMMAND")
    parser.add_argument("--prompts", type=int, default=6, help="of each kind")
    parser.add_argument("--tokens", type=int, default=200)
    args = parser.parse_args()
    with started(args.target) as target, started(args.drafter) as drafter:
        for _, text in prompts(args.spec_bench, 0, args.prompts):
            print(trace(target, drafter, text, args.tokens), flush=True)


if __name__ == "__main__":
    main()
