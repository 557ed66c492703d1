"""What `Stream.events()` gives, beside whole `ToolCall`s and at last the `Reply`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from ._reply import Logprobs, Reply, ToolCall, filled, read_logprobs, read_reply, read_tool_call

__all__ = [
    "Event",
    "Prefill",
    "PromptLogprobs",
    "Reasoning",
    "Text",
    "Token",
    "ToolCallAbandoned",
    "ToolCallArguments",
    "ToolCallBegun",
]


@dataclass(frozen=True)
class Prefill:
    """The request has a slot, or more of its prompt is in. The first count is what the cache held."""

    done: int
    total: int


@dataclass(frozen=True)
class PromptLogprobs:
    """One for each token of the prompt but the first, if they were asked for."""

    logprobs: list[Logprobs]


@dataclass(frozen=True)
class Token:
    """A token. The text that it completes, if any, follows."""

    id: int
    origin: Literal["target", "drafted", "corrected"]
    logprobs: Logprobs | None
    logits: list[float] | None = field(repr=False)


@dataclass(frozen=True)
class Text:
    """More of the answer."""

    text: str


@dataclass(frozen=True)
class Reasoning:
    """More of the reasoning."""

    text: str


@dataclass(frozen=True)
class ToolCallBegun:
    """A long call is being written. Its arguments follow, and then the whole call or word that it was abandoned."""

    name: str


@dataclass(frozen=True)
class ToolCallArguments:
    """More of the JSON of the call that was begun."""

    text: str


@dataclass(frozen=True)
class ToolCallAbandoned:
    """The call that was begun must not be run."""


Event = (
    Prefill
    | PromptLogprobs
    | Token
    | Text
    | Reasoning
    | ToolCall
    | ToolCallBegun
    | ToolCallArguments
    | ToolCallAbandoned
    | Reply
)

_READERS: dict[str, Callable[[Any], Event]] = {
    "prefill": lambda form: filled(Prefill, form),
    "prompt_logprobs": lambda forms: PromptLogprobs([read_logprobs(form) for form in forms]),
    "token": lambda form: filled(Token, form, logprobs=form["logprobs"] and read_logprobs(form["logprobs"])),
    "text": Text,
    "reasoning": Reasoning,
    "tool_call": read_tool_call,
    "tool_call_begun": lambda form: filled(ToolCallBegun, form),
    "tool_call_arguments": ToolCallArguments,
    "tool_call_abandoned": lambda _: ToolCallAbandoned(),
    "done": read_reply,
}


def _read(form: str | dict[str, Any]) -> Event:
    """An event that carries nothing is only its name."""
    ((kind, content),) = [(form, None)] if isinstance(form, str) else form.items()
    return _READERS[kind](content)
