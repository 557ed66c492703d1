"""Sends JSON schemas to a running server, and checks each reply with the `jsonschema` package.

Usage: schemas.py SCHEMAS.jsonl [--url URL] [--max-tokens N] [--every K]

Each line of the file has an `id` and a `schema`. Every schema is asked for plain and with drafts, and the two replies
must be equal. On a server with `-d none`, the drafts are the tokens that the schema forces.
"""

import argparse
import json
import sys
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

import jsonschema


def ask(url: str, schema: object, draft: int | str, max_tokens: int) -> dict[str, Any]:
    body = {
        "messages": [{"role": "user", "content": f"Write a short example in JSON of: {json.dumps(schema)[:300]}"}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "example", "schema": schema}},
        "temperature": 0,
        "max_tokens": max_tokens,
        "draft": draft,
        "timings_per_token": True,
    }
    request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode())
    try:
        return json.load(urllib.request.urlopen(request))
    except urllib.error.HTTPError as error:
        return json.load(error)


def fault(schema: object, text: str) -> str | None:
    try:
        validator = jsonschema.validators.validator_for(schema)
        validator(schema, format_checker=validator.FORMAT_CHECKER).validate(json.loads(text))
    except (ValueError, jsonschema.ValidationError) as error:
        return str(error).splitlines()[0]
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("schemas", type=Path)
    parser.add_argument("--url", default="http://127.0.0.1:8080")
    parser.add_argument("--max-tokens", type=int, default=200)
    parser.add_argument("--every", type=int, default=1, help="take only every K-th schema")
    args = parser.parse_args()
    cases = [json.loads(line) for line in args.schemas.read_text().splitlines()][:: args.every]
    taken = ended = faults = tokens = accepted = 0
    milliseconds = [0.0, 0.0]
    for case in cases:
        replies = [ask(args.url, case["schema"], draft, args.max_tokens) for draft in (0, "auto")]
        if errors := [reply["error"]["message"] for reply in replies if "error" in reply]:
            print(f"refused {case['id']}: {errors[0]}", flush=True)
            continue
        plain, drafted = (reply["choices"][0] for reply in replies)
        has_ended = plain["finish_reason"] == "stop"
        problem = fault(case["schema"], plain["message"]["content"]) if has_ended else None
        if problem or plain != drafted:
            print(f"WRONG {case['id']}: {problem or 'drafted differs from plain'}", flush=True)
            faults += 1
        taken, ended = taken + 1, ended + has_ended
        tokens += replies[1]["timings"]["predicted_n"]
        accepted += replies[1]["timings"]["draft_n_accepted"]
        for index, reply in enumerate(replies):
            milliseconds[index] += reply["timings"]["predicted_ms"]
    print(f"{taken} of {len(cases)} schemas taken; {ended} replies ended by themselves; {faults} wrong")
    print(f"{accepted} of {tokens} tokens were drafts; decoding was {milliseconds[0] / milliseconds[1]:.2f}x as fast")
    sys.exit(faults > 0)


if __name__ == "__main__":
    main()
