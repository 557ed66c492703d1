"""The engine as its users hold it."""

import asyncio
import atexit
import json
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self, Unpack

from . import _native
from ._drafter import Drafter, Holder
from ._errors import InvalidInputError
from ._options import EngineOptions, Path, RequestOptions
from ._reply import Reply, filled
from ._request import Prompt, request_json, to_json, without_none
from ._stream import Stream


@dataclass(frozen=True)
class Info:
    """What an engine has loaded, and where."""

    model: str
    drafter: str | None
    max_drafts: int
    max_tree_drafts: int
    backend: Literal["vulkan", "cpu"]
    device: str
    vocabulary: int
    context: int
    slots: int
    notes: list[str]
    """What a user should be told: why this device and this drafter were chosen, and what runs elsewhere."""
    memory: dict[str, Any] = field(repr=False)
    """Rust's `MemoryPlan`."""


@dataclass(frozen=True)
class Status:
    """How many replies have a slot, how many wait for one, and how many prefixes the cache holds."""

    active: int
    queued: int
    checkpoints: int


@dataclass(frozen=True)
class Progress:
    """How many bytes of a download, or of the weights, are done."""

    download: str | None
    """The file, or `None` while the weights are being loaded."""
    quantizing: bool
    done: int
    total: int


class Engine:
    """A loaded model. Any number of threads and tasks may share it; it runs `slots` requests at once."""

    def __init__(
        self,
        model: Path,
        drafter: Path | Drafter | None = None,
        *,
        on_progress: Callable[[Progress], object] | None = None,
        **options: Unpack[EngineOptions],
    ) -> None:
        """Loads a GGUF file, a Hugging Face folder or `hf:OWNER/REPO`.

        `drafter` is named in the same ways, or is "auto", "mtp", "copy", "none", or a `Drafter` of your own.
        """
        self._load(os.fspath(model), drafter, on_progress, options)

    @classmethod
    def demo(
        cls,
        drafter: Path | Drafter | None = None,
        *,
        on_progress: Callable[[Progress], object] | None = None,
        **options: Unpack[EngineOptions],
    ) -> Self:
        """Loads the built-in toy model, by default with its own drafter."""
        engine = cls.__new__(cls)
        engine._load(None, drafter, on_progress, options)
        return engine

    def _load(
        self,
        model: str | None,
        drafter: Path | Drafter | None,
        on_progress: Callable[[Progress], object] | None,
        options: EngineOptions,
    ) -> None:
        def report(progress: str) -> None:
            if on_progress:
                on_progress(filled(Progress, json.loads(progress)))

        if not isinstance(drafter, str | os.PathLike | Drafter | None):
            raise InvalidInputError(f"a drafter is a name, or has a method `propose`; {drafter!r} is neither")
        own, named = (Holder(drafter), None) if isinstance(drafter, Drafter) else (None, drafter)
        form = to_json(without_none({**options, "drafter": named}))
        self._native = _native.Engine(model, form, weakref.ref(own) if own else None, report)
        self._drafter = own
        self.info: Info = filled(Info, json.loads(self._native.info()))
        _engines.add(self)

    def generate(self, prompt: Prompt | None = None, **options: Unpack[RequestOptions]) -> Reply:
        """Answers a user's message, a list of messages as OpenAI writes them, or continues token ids."""
        with self.stream(prompt, **options) as stream:
            return stream.wait()

    async def agenerate(self, prompt: Prompt | None = None, **options: Unpack[RequestOptions]) -> Reply:
        """`generate` for asyncio. Cancelling the task cancels the request."""
        with await asyncio.to_thread(self.stream, prompt, **options) as stream:
            return await stream

    def stream(self, prompt: Prompt | None = None, **options: Unpack[RequestOptions]) -> Stream:
        """Checks and queues a request, and returns without waiting for its reply."""
        return Stream(self, self._native.stream(request_json(prompt, options)))

    def render(self, prompt: Prompt | None = None, **options: Unpack[RequestOptions]) -> str:
        """What the chat template makes of a request, without running it."""
        return self._native.render(request_json(prompt, options))

    def tokenize(self, prompt: Prompt | None = None, **options: Unpack[RequestOptions]) -> list[int]:
        """The tokens that the model would see for a request. They need not fit the context."""
        return self._native.tokenize(request_json(prompt, options))

    def encode(self, text: str) -> list[int]:
        """The token ids of a text, with nothing added."""
        return self._native.encode(text)

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of token ids, special tokens included."""
        return self._native.decode(tokens)

    def sees_images(self) -> bool:
        """Whether the model has a tower for pictures."""
        return self._native.sees_images()

    def status(self) -> Status:
        """How busy the engine is just now."""
        return filled(Status, json.loads(self._native.status()))

    def health(self) -> None:
        """Raises the reason why the engine takes no requests, if it takes none."""
        self._native.health()

    def shutdown(self) -> None:
        """Refuses new requests, serves those already taken, and frees the device."""
        self._native.shutdown(cancel=False)

    def close(self) -> None:
        """Cancels all requests, and frees the device. Leaving a `with`, or the interpreter, does the same."""
        self._native.shutdown(cancel=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<redraft.Engine {self.info.model!r} on {self.info.device}>"


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """Later than this, a drafter could not get the GIL, and a driver would be unloaded under a running pass."""
    for engine in list(_engines):
        engine.close()
