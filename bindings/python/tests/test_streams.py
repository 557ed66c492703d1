"""Streams, plain and async, and cancelling them."""

import asyncio
import gc
import json
import threading

import numpy
import pytest
from support import CPU, DEADLINE, ENDLESS, OPENING, STORY, eventually, random_model

import redraft
from redraft.events import Prefill, Text, Token


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, DEADLINE))


def test_the_pieces_join_to_the_reply(engine):
    stream = engine.stream(STORY, max_tokens=40)
    pieces = list(stream)
    assert len(pieces) > 10 and "".join(pieces) == stream.wait().text == engine.generate(STORY, max_tokens=40).text
    assert list(stream) == []


def test_events_tell_how_each_token_came(engine):
    first, *events, reply = engine.stream(STORY, max_tokens=40, draft=7, logprobs=1, logits=True).events()
    tokens = [event for event in events if isinstance(event, Token)]
    assert isinstance(first, Prefill) and first.total == len(reply.prompt_ids)
    assert [token.id for token in tokens] == reply.tokens == [numpy.argmax(token.logits) for token in tokens]
    assert [token.logprobs for token in tokens] == reply.logprobs
    assert sum(token.origin == "drafted" for token in tokens) == reply.stats.accepted > 0
    assert "".join(event.text for event in events if isinstance(event, Text)) == reply.text


def test_another_thread_cancels_a_wait_and_the_reply_is_kept(engine):
    stream = engine.stream(STORY, **ENDLESS)
    first = next(stream)
    # It could not run if the wait held the GIL.
    threading.Timer(0.01, stream.cancel).start()
    reply = stream.wait()
    assert reply.finish_reason == "cancelled" and reply.text.startswith(first)


def test_dropping_a_stream_or_leaving_it_frees_the_slot():
    engine = redraft.Engine.demo(**CPU)
    with engine.stream(STORY, **ENDLESS) as stream:
        next(stream)
    assert stream.wait().finish_reason == "cancelled"
    for _ in engine.stream(STORY, **ENDLESS):
        break
    assert engine.generate(STORY, max_tokens=1).stats.queue_time < 2


def test_a_stream_keeps_its_engine_and_a_shutdown_serves_it():
    assert "".join(redraft.Engine.demo(**CPU).stream(STORY, max_tokens=20)).startswith(OPENING)
    engine = redraft.Engine.demo(**CPU)
    stream = engine.stream(STORY, max_tokens=100, ignore_eos=True)
    engine.shutdown()
    assert len(stream.wait().tokens) == 100


def test_a_failure_ends_the_stream_with_its_tokens_and_is_raised_again_by_wait(tmp_path):
    # An untied model in which the embedding of token 0 is NaN.
    file = random_model("hybrid", tmp_path) / "model.safetensors"
    weights = bytearray(file.read_bytes())
    data = 8 + int.from_bytes(weights[:8], "little")
    start = data + json.loads(weights[8:data])["model.embed_tokens.weight"]["data_offsets"][0]
    weights[start : start + 2] = b"\xc0\x7f"
    file.write_bytes(weights)
    engine = redraft.Engine(tmp_path, **CPU)
    stream = engine.stream([9], logit_bias={0: 100})
    for call in (lambda: list(stream), stream.wait, lambda: run(engine.agenerate([9], logit_bias={0: 100}))):
        with pytest.raises(redraft.NonFiniteError) as caught:
            call()
        assert caught.value.tokens == [0]


def test_more_tasks_than_slots_stream_at_once(engine):
    async def read(seed):
        stream = engine.stream(STORY, max_tokens=10, temperature=1.5, seed=seed)
        return "".join([piece async for piece in stream]), (await stream).text

    async def main():
        return await asyncio.gather(*map(read, range(40)))

    for seed, texts in enumerate(run(main())):
        assert texts == (engine.generate(STORY, max_tokens=10, temperature=1.5, seed=seed).text,) * 2


def test_the_loop_runs_while_a_task_waits_and_cancelling_the_task_cancels_the_request():
    engine = redraft.Engine.demo(**CPU)

    async def main():
        task = asyncio.create_task(engine.agenerate(STORY, **ENDLESS))
        while not engine.status().active:
            await asyncio.sleep(0.001)
        # This one has no slot, so its reads time out, and that must lose nothing.
        waiting = engine.stream(STORY, max_tokens=20)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(waiting), 0.01)
        task.cancel()
        *events, reply = [event async for event in waiting.events()]
        assert isinstance(events[0], Prefill) and reply.text.startswith(OPENING) and reply.stats.queue_time < 2

    run(main())


def test_a_stream_outlives_a_loop_and_its_helper_thread_ends_with_the_engine():
    before = set(threading.enumerate())
    engine = redraft.Engine.demo(**CPU)
    blocking, stream = engine.stream(STORY, **ENDLESS), engine.stream(STORY, max_tokens=200, ignore_eos=True)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(anext(stream), 0.01))
    blocking.cancel()
    eventually(lambda engine=engine: not engine.status().queued)
    assert len(run(stream).tokens) == 200
    del engine, blocking, stream
    eventually(lambda: gc.collect() >= 0 and set(threading.enumerate()) <= before)
