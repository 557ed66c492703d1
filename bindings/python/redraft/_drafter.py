"""Drafters that are written in Python."""

from typing import Protocol, runtime_checkable

from ._native import Draft


@runtime_checkable
class Drafter(Protocol):
    """A source of guesses at the next tokens. A wrong guess costs time and never changes the output.

    One drafter serves all slots, on the engine's own thread. If it raises, it is dropped with a warning, and requests
    go on without it. To follow each request, it may also have any of these methods:

        begin(request: int, prompt: list[int])                  The request has got a slot.
        accept(request: int, tokens: list[int], accepted: int)  The reply has grown; so many tokens were guessed.
        end(request: int)                                       It has finished, failed or been cancelled.
    """

    def propose(self, context: list[int], draft: Draft, /) -> None:
        """Adds to `draft` its guesses at what follows `context`, which is the prompt and the reply so far."""


class Holder:
    """Stands for a drafter in a weak reference, which not every object can have."""

    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter

    def __getattr__(self, name: str) -> object:
        return getattr(self._drafter, name)
