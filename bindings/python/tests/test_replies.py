"""Engines, requests and whole replies."""

import dataclasses
import json
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy
import pydantic
import pytest
from support import CPU, ENDLESS, FIXTURES, OPENING, ROOT, STORY

import redraft
from redraft.testing import assert_drafted_equals_plain

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "strict": True,
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Oslo"]}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}


def test_a_model_loads_from_files_and_reports_its_progress():
    seen = []
    pair = FIXTURES / "pair"
    engine = redraft.Engine(pair / "target", drafter=pair / "dflash2", context=512, on_progress=seen.append, **CPU)
    assert (engine.info.drafter, engine.info.context, engine.info.backend) == ("dflash2", 512, "cpu")
    assert seen[-1].done == seen[-1].total > 0
    assert engine.generate(STORY, stop=".").text + "." == OPENING


def test_the_draft_length_changes_the_figures_and_not_the_reply(engine):
    plain, *drafted = (engine.generate(STORY, max_tokens=60, draft=draft) for draft in (0, 3, "7", "tree:15", "auto"))
    assert plain.text.startswith(OPENING) and (len(plain.tokens), plain.finish_reason) == (60, "length")
    assert all((reply.text, reply.tokens) == (plain.text, plain.tokens) for reply in drafted)
    assert (plain.stats.tokens_per_round, plain.stats.drafted, len(plain.stats.rounds)) == (1, 0, 59)
    assert [len(reply.stats.acceptance_by_position) for reply in drafted[:2]] == [3, 7]
    stats = drafted[1].stats
    assert stats.tokens_per_round > 2 and stats.accepted == sum(round.accepted for round in stats.rounds)
    assert 0 < stats.verify_time < stats.decode_time < 60
    assert max(len(round.nodes) for round in drafted[2].stats.rounds) == 15
    assert json.loads(json.dumps(dataclasses.asdict(drafted[2])))["stats"]["rounds"][0]["nodes"][0]["parent"] is None


def test_every_form_of_a_prompt_gives_the_same_tokens(engine):
    rendered, ids = engine.render(STORY), engine.tokenize(STORY)
    assert rendered == f"<|im_start|>user\n{STORY}<|im_end|>\n<|im_start|>assistant\n"
    assert engine.encode(rendered) == ids and engine.decode(ids) == rendered
    for prompt, options in [
        ([{"role": "user", "content": STORY}], {}),
        (rendered, {"raw": True}),
        (ids, {}),
        (numpy.array(ids), {"temperature": numpy.float32(0), "seed": None}),
    ]:
        assert engine.generate(prompt, max_tokens=1, **options).prompt_ids == ids


def test_sampling_follows_its_seed_and_reports_probabilities(engine):
    first, again, other = (engine.generate(STORY, max_tokens=30, temperature=2, seed=seed) for seed in (1, 1, 2))
    assert first.tokens == again.tokens != other.tokens
    reply = engine.generate(STORY, max_tokens=1, logit_bias={70: 100}, logprobs=2, prompt_logprobs=True)
    assert reply.tokens == [70] and reply.logprobs[0].top[0] == (70, reply.logprobs[0].logprob)
    assert len(reply.prompt_logprobs) == len(reply.prompt_ids) - 1


def test_constraints(engine):
    class Animal(pydantic.BaseModel, extra="forbid"):
        kind: Literal["fox", "owl"]
        tame: bool

    assert Animal.model_validate_json(engine.generate(STORY, json_schema=Animal).text)
    assert engine.generate(STORY, json_schema={"enum": ["é"]}).text == '"é"'
    assert re.fullmatch(r"[0-9]{3}", engine.generate(STORY, regex="[0-9]{3}").text)
    assert engine.generate(STORY, lark='start: "a" "b"').text == "ab"
    assert engine.generate(STORY, choice=("Yes.", "No.")).text in ("Yes.", "No.")


def test_a_tool_is_called_and_its_turn_goes_back_into_the_chat(engine):
    chat = [{"role": "user", "content": "Is it cold?"}]
    forced = {"tools": [WEATHER], "tool_choice": {"named": "weather"}, "max_tokens": 200}
    *events, reply = engine.stream(chat, **forced).events()
    assert reply.tool_calls == [redraft.ToolCall("weather", {"city": "Oslo"})] and reply.tool_calls[0] in events
    prompt = engine.render([*chat, reply.message, {"role": "tool", "content": "3 degrees"}], tools=[WEATHER])
    assert re.search(r'assistant\n.*"city": "Oslo".*3 degrees', prompt, re.DOTALL)


def test_threads_share_the_slots_and_get_what_they_would_alone(engine):
    def story(seed):
        return engine.generate(STORY, max_tokens=40, temperature=1.5, seed=seed).tokens

    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(story, range(6))) == [story(seed) for seed in range(6)]


def test_the_assertion_passes_only_if_it_proves_something(engine):
    comparison = assert_drafted_equals_plain(engine, STORY, max_tokens=100)
    assert comparison.plain.tokens == comparison.drafted.tokens and comparison.drafted.stats.rollbacks > 0
    with pytest.raises(AssertionError, match="nothing was drafted"):
        assert_drafted_equals_plain(engine, STORY, max_tokens=5, draft=0)


def test_closing_keeps_what_the_cache_has_yet_to_save(tmp_path):
    def cached_tokens():
        with redraft.Engine.demo(cache_dir=tmp_path / "cache", **CPU) as engine:
            return engine.generate(STORY * 30, max_tokens=1).stats.cached_tokens

    assert cached_tokens() == 0 < cached_tokens()


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        (STORY, {"max_token": 1}, "unknown field `max_token`"),
        (STORY, {"max_tokens": -1}, "max_tokens: invalid value"),
        (STORY, {"draft": "many"}, "expected `auto`, a number of drafts"),
        (STORY, {"temperature": float("nan")}, "temperature: Out of range"),
        (STORY, {"seed": object()}, "seed: object cannot be written"),
        (STORY, {"regex": "("}, "regular expression"),
        (STORY, {"suffix": "."}, "fill"),
        ("\ud800", {}, r"chat\[0\]"),
        ([{"role": "boss", "content": STORY}], {}, "boss"),
        ([], {}, "message"),
        ([10**6], {}, "1000000"),
        ([1], {"raw": True}, "need a prompt that is a string"),
        (None, {}, "not NoneType"),
        (b"Hello", {}, "not bytes"),
        (bytearray(b"Hello"), {}, "not bytearray"),
        (STORY, {"messages": []}, "not both"),
    ],
)
def test_a_bad_request_names_its_cause(engine, prompt, options, cause):
    with pytest.raises(redraft.InvalidInputError, match=cause):
        engine.generate(prompt, **options)


def test_each_failure_has_the_exception_of_its_kind(tmp_path):
    with pytest.raises(redraft.LoadError, match="no-such-model") as caught:
        redraft.Engine("no-such-model")
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    (tmp_path / "model.safetensors").write_bytes((FIXTURES / "pair/dflash/model.safetensors").read_bytes())
    with pytest.raises(redraft.UnsupportedError, match="bert"):
        redraft.Engine(tmp_path)
    with pytest.raises(ValueError, match="kv_type: unknown variant `f8`"):
        redraft.Engine.demo(kv_type="f8")
    with pytest.raises(ValueError, match="has a method `propose`"):
        redraft.Engine.demo(drafter=7)

    with redraft.Engine.demo(queue=0, **CPU) as engine:
        with pytest.raises(redraft.TooLongError):
            engine.generate([70] * 9000)
        running = engine.stream(STORY, **ENDLESS)
        with pytest.raises(redraft.BusyError):
            engine.generate(STORY)
        engine.health()
    assert running.wait().finish_reason == "cancelled"
    for call in (engine.health, lambda: engine.generate(STORY)):
        with pytest.raises(redraft.ShutDownError):
            call()


def variants(file, enum):
    body = re.search(rf"pub enum {enum} {{(.*?)\n}}", (ROOT / file).read_text(), re.DOTALL)[1]
    return {re.sub(r"\B([A-Z])", r"_\1", name).lower() for name in re.findall(r"^    (\w+)", body, re.MULTILINE)}


def test_the_package_knows_every_kind_of_error_and_event():
    assert set(redraft._errors._BY_KIND) == variants("src/error.rs", "ErrorKind")
    assert set(redraft.events._READERS) == variants("src/engine/reply.rs", "Event")


def test_messages_may_be_a_keyword(engine):
    assert engine.render(messages=[{"role": "user", "content": STORY}]) == engine.render(STORY)


def test_the_typed_keywords_are_those_that_the_library_reads(engine):
    def expected(call):
        with pytest.raises(redraft.InvalidInputError) as caught:
            call(unknown=1)
        return set(re.findall(r"`(\w+)`", str(caught.value))) - {"unknown"}

    assert expected(redraft.Engine.demo) == {*redraft.EngineOptions.__annotations__, "drafter"}
    read = expected(lambda **options: engine.generate(STORY, **options))
    typed = set(redraft.RequestOptions.__annotations__)
    assert read - typed == {"chat", "text", "tokens", "infill", "speculation"}
    assert typed - read == {"messages", "raw", "suffix", "images", "draft", "rollback"}
