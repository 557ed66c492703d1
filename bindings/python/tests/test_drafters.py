"""Drafters that are written in Python."""

import gc
import weakref

import pytest
from support import CPU, STORY

import redraft
from redraft.testing import assert_drafted_equals_plain

SHORT = {"max_tokens": 40, "draft": 4}


class Oracle:
    """Knows the reply, and gets every fifth token wrong. It notes what it is told."""

    __slots__ = ("calls", "known", "told")

    def __init__(self, reply):
        self.known, self.calls, self.told = reply.prompt_ids + reply.tokens, [], []

    def begin(self, request, prompt):
        self.calls.append(("begin", request, len(prompt)))

    def propose(self, context, draft):
        assert context == self.known[: len(context)] and draft.request == self.calls[-1][1]
        for at, token in enumerate(self.known[len(context) :][: draft.room], len(context)):
            draft.push(token if at % 5 else 0, 0.8)
        draft.branch([(token, 0.7) for token in self.known[len(context) :][: draft.branch_room]])

    def accept(self, request, tokens, accepted):
        self.told.append((tokens, accepted))

    def end(self, request):
        self.calls.append(("end", request))


@pytest.fixture(scope="module")
def expected(engine):
    return engine.generate(STORY, **SHORT)


def test_its_guesses_are_verified_and_it_is_told_what_was_kept(expected):
    oracle = Oracle(expected)
    with redraft.Engine.demo(oracle, copy_drafts=False, **CPU) as engine:
        reply = engine.generate(STORY, **SHORT)
        assert reply.tokens == expected.tokens == [token for tokens, _ in oracle.told for token in tokens]
        assert 0 < sum(accepted for _, accepted in oracle.told) == reply.stats.accepted < reply.stats.drafted
        tree = engine.generate(STORY, max_tokens=40, draft="tree:15")
        assert tree.stats.tokens_per_round > reply.stats.tokens_per_round
        assert_drafted_equals_plain(engine, STORY, **SHORT)
    assert oracle.calls[:2] == [("begin", 1, len(reply.prompt_ids)), ("end", 1)] and len(oracle.calls) == 8


def test_a_draft_can_be_filled_without_an_engine():
    draft = redraft.Draft(room=2, vocabulary=10)
    for token in (4, 5, 6):
        draft.push(token)
    assert (draft.tokens, draft.room) == ([4, 5], 0)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda engine, draft: 1 / 0, "ZeroDivisionError"),
        (lambda engine, draft: [1, 2], "must give its guesses to `draft.push`"),
        (lambda engine, draft: draft.push(-1), "OverflowError"),
        (lambda engine, draft: engine.generate(STORY), "cannot wait for the engine"),
        (lambda engine, draft: engine.close(), "cannot wait for the engine"),
    ],
)
def test_one_that_fails_is_dropped_with_a_warning(expected, caplog, capfd, mistake, cause):
    class Faulty:
        def propose(self, context, draft):
            return mistake(engine, draft)

    engine = redraft.Engine.demo(Faulty(), **CPU)
    assert engine.generate(STORY, **SHORT).tokens == expected.tokens
    (warning,) = caplog.records
    assert warning.name == "redraft" and cause in warning.message
    assert capfd.readouterr().err == ""


def test_it_may_ask_another_engine(engine, expected):
    class Other:
        def propose(self, context, draft):
            for token in engine.generate(context, max_tokens=draft.room, ignore_eos=True).tokens:
                draft.push(token, 1)

    stats = redraft.Engine.demo(Other(), **CPU).generate(STORY, **SHORT).stats
    assert stats.accepted == stats.drafted > 20


def test_an_engine_is_collected_although_its_drafter_refers_to_it():
    class Knowing:
        def propose(self, context, draft):
            draft.push(self.engine.encode(" the")[0])

    drafter = Knowing()
    drafter.engine = redraft.Engine.demo(drafter, **CPU)
    assert drafter.engine.generate(STORY, **SHORT).stats.drafted > 0
    engine = weakref.ref(drafter.engine)
    del drafter
    gc.collect()
    assert engine() is None
