"""What comes back, read from the library's JSON."""

import json
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar

Form = dict[str, Any]
T = TypeVar("T")


@dataclass(frozen=True)
class Logprobs:
    """Natural logarithms of probabilities, before temperature and truncation."""

    logprob: float
    """Of the chosen token."""
    top: list[tuple[int, float]]
    """The most likely ids, best first."""


@dataclass(frozen=True)
class ToolCall:
    """A function that the model asks to have run."""

    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Node:
    """One draft of a tree."""

    token: int
    parent: int | None
    """The index of the draft that it follows, if any."""


@dataclass(frozen=True)
class Round:
    """One pass of the target over the last token and its drafts."""

    anchor: int
    """The position of that token."""
    draft: list[int]
    accepted: int
    drafter: str | None
    nodes: list[Node]
    """All the drafts of a tree, parents first."""


@dataclass(frozen=True)
class Stats:
    """How one reply was produced. Times are in seconds."""

    tokens_per_round: float
    """The accepted drafts and the target's own token, on average. 1 is plain decoding."""
    drafted: int
    accepted: int
    rollbacks: int
    """The rounds that rejected a draft."""
    acceptance_by_position: list[float]
    """For the first draft of a round, the second and so on: the share that was kept."""
    cached_tokens: int
    queue_time: float
    prefill_time: float
    decode_time: float
    """From the first token to the last. The next three are parts of it."""
    draft_time: float
    verify_time: float
    rollback_time: float
    mask_time: float
    encoded_images: int
    """The images that the tower encoded for this reply. The prompt's others were in a cache."""
    image_time: float
    rounds: list[Round] = field(repr=False)


@dataclass(frozen=True)
class Reply:
    """A whole reply."""

    text: str
    """The answer, without reasoning, tool calls or a stop string."""
    reasoning: str
    tool_calls: list[ToolCall]
    finish_reason: Literal["stop", "length", "cancelled"]
    stop: str | None
    """The stop string that ended it, if one did."""
    tokens: list[int] = field(repr=False)
    """Every generated token, up to and including the one that ended the reply."""
    reasoning_tokens: int = field(repr=False)
    prompt_ids: list[int] = field(repr=False)
    logprobs: list[Logprobs] = field(repr=False)
    prompt_logprobs: list[Logprobs] = field(repr=False)
    stats: Stats = field(repr=False)

    @property
    def message(self) -> dict[str, Any]:
        """The reply as the next message of its conversation."""
        calls = [{"name": call.name, "arguments": json.dumps(call.arguments)} for call in self.tool_calls]
        extras = {"reasoning": self.reasoning, "tool_calls": [{"type": "function", "function": it} for it in calls]}
        return {"role": "assistant", "content": self.text} | {name: value for name, value in extras.items() if value}


def filled(kind: type[T], form: Form, **converted: object) -> T:
    """A dataclass, from the fields of `form` that it has."""
    values = form | converted
    return kind(**{it.name: values[it.name] for it in fields(kind)})  # type: ignore[arg-type]


def read_logprobs(form: Form) -> Logprobs:
    return Logprobs(form["logprob"], [(token, logprob) for token, logprob in form["top"]])


def read_tool_call(form: Form) -> ToolCall:
    # Python's integers can have all the digits that the model wrote.
    exact = form.get("exact_arguments")
    return ToolCall(form["name"], json.loads(exact) if exact else form["arguments"])


def _read_round(form: Form) -> Round:
    return filled(Round, form, nodes=[Node(**node) for node in form.get("nodes", ())])


def _read_stats(form: Form) -> Stats:
    seconds = {name: time["secs"] + time["nanos"] / 1e9 for name, time in form.items() if name.endswith("_time")}
    return filled(Stats, form, rounds=[_read_round(it) for it in form["rounds"]], **seconds)


def read_reply(form: Form) -> Reply:
    return filled(
        Reply,
        form,
        tool_calls=[read_tool_call(it) for it in form["tool_calls"]],
        logprobs=[read_logprobs(it) for it in form["logprobs"]],
        prompt_logprobs=[read_logprobs(it) for it in form["prompt_logprobs"]],
        stats=_read_stats(form["stats"]),
    )
