"""Asserting, as your own tests can, that drafted output equals plain output in every bit of every logit.

MODEL=... DRAFTER=... pytest test_exactness.py    # without them, the built-in toy pair
"""

import os
from collections.abc import Iterator
from typing import Literal

import pytest

import redraft
from redraft.testing import assert_drafted_equals_plain

PROMPT = "Tell a story about Ada the fox in the forest."


@pytest.fixture(scope="module")
def engine() -> Iterator[redraft.Engine]:
    model, drafter = os.environ.get("MODEL"), os.environ.get("DRAFTER")
    with redraft.Engine(model, drafter) if model else redraft.Engine.demo(drafter) as engine:
        yield engine


@pytest.mark.parametrize(("draft", "rollback"), [(3, "replay"), (7, "redecode"), ("tree:15", "replay")])
def test_greedy(engine: redraft.Engine, draft: int | str, rollback: Literal["replay", "redecode"]) -> None:
    # A long reply has many rollbacks; a short one can pass on an engine that is wrong.
    assert_drafted_equals_plain(engine, PROMPT, max_tokens=200, ignore_eos=True, draft=draft, rollback=rollback)


def test_sampled(engine: redraft.Engine) -> None:
    assert_drafted_equals_plain(engine, PROMPT, max_tokens=200, ignore_eos=True, temperature=0.9, seed=1)
