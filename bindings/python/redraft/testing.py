"""Checks, for your own tests, that drafted output equals plain output bit for bit."""

import json
from dataclasses import dataclass
from typing import Unpack

from ._engine import Engine
from ._options import RequestOptions
from ._reply import Reply, read_reply
from ._request import Prompt, request_json

__all__ = ["Comparison", "assert_drafted_equals_plain"]


@dataclass(frozen=True)
class Comparison:
    """A request's two replies."""

    plain: Reply
    drafted: Reply


def assert_drafted_equals_plain(
    engine: Engine, prompt: Prompt | None = None, **options: Unpack[RequestOptions]
) -> Comparison:
    """Runs a request plain and drafted, past the cache and with one seed, and compares the bits of every logit.

    It raises `MismatchError`, an `AssertionError`, at the first position that differs. It does so too if nothing was
    drafted or nothing rolled back, since equality then proves nothing. Here `draft="auto"` is the longest draft.
    """
    __tracebackhide__ = True
    form = json.loads(engine._native.check_drafted_equals_plain(request_json(prompt, options)))
    return Comparison(read_reply(form["plain"]), read_reply(form["drafted"]))
