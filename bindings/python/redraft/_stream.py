"""A reply as it is produced, for plain code and for asyncio."""

import asyncio
import contextlib
import functools
import json
import threading
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any, Self

from . import _native
from ._errors import Error, InvalidInputError
from ._reply import Reply
from .events import Event, Text, _read

if TYPE_CHECKING:
    from ._engine import Engine


class Stream:
    """A running request. `for` and `async for` give the pieces of its text; `wait()` and `await` give the reply.

    Events wait in memory, so a slow reader stalls nobody. Dropping the stream, or leaving its `with`, cancels it.
    """

    def __init__(self, engine: "Engine", native: _native.Stream) -> None:
        self._engine, self._native = engine, native
        self._reply: Reply | None = None
        self._failure: Error | None = None
        # The native stream remembers one task to wake.
        self._turn = asyncio.Lock()

    def events(self) -> "Events":
        """All that happens, and not only the text."""
        return Events(self)

    def cancel(self) -> None:
        """Ends the reply early, from any thread. What there is of it is kept, with the `finish_reason` "cancelled"."""
        self._native.cancel()

    def wait(self) -> Reply:
        """Waits for the rest, and returns the whole reply, also if all of it has been read."""
        self._next(only_last=True)
        return self._outcome()

    def __await__(self) -> Generator[Any, None, Reply]:
        yield from self._anext(only_last=True).__await__()
        return self._outcome()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        for event in self.events():
            if isinstance(event, Text):
                return event.text
        raise StopIteration

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        async for event in self.events():
            if isinstance(event, Text):
                return event.text
        raise StopAsyncIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.cancel()

    def _next(self, only_last: bool = False) -> Event | None:
        with self._reading():
            return self._take(self._native.next(only_last))

    async def _anext(self, only_last: bool = False) -> Event | None:
        if wakeups := self._engine._native.take_wakeups():
            threading.Thread(target=_run_wakeups, args=[wakeups], name="redraft-wakeups", daemon=True).start()
        async with self._turn:
            while True:
                ready = asyncio.Event()
                wake = functools.partial(asyncio.get_running_loop().call_soon_threadsafe, ready.set)
                with self._reading():
                    if (text := self._native.poll(only_last, wake)) is not None:
                        return self._take(text)
                await ready.wait()

    def _take(self, text: str) -> Event | None:
        form = json.loads(text)
        event = None if form is None else _read(form)
        if isinstance(event, Reply):
            self._reply = event
        return event

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Error as failure:
            self._failure = failure
            raise
        except KeyboardInterrupt:
            # It is raised in the native wait, or just after that has returned an event.
            self.cancel()
            raise

    def _outcome(self) -> Reply:
        if self._reply is None:
            raise self._failure or InvalidInputError("another reader has taken the stream's last event")
        return self._reply


class Events:
    """A stream's events, for `for` or `async for`. The last is the `Reply`."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        if (event := self._stream._next()) is None:
            raise StopIteration
        return event

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if (event := await self._stream._anext()) is None:
            raise StopAsyncIteration
        return event


def _run_wakeups(wakeups: _native.Wakeups) -> None:
    for wake in wakeups:
        # The task's loop may have closed.
        with contextlib.suppress(RuntimeError):
            wake()
