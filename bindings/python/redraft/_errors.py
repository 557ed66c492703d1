"""One exception for each kind of the library's errors."""

import json
from collections.abc import Sequence
from typing import ClassVar


class Error(Exception):
    """A failure, with the `tokens` and `text` from before it. Those are the ones that a healthy run gives."""

    kind: ClassVar[str]
    tokens: Sequence[int] = ()
    text: str = ""


class LoadError(Error):
    """A model or drafter is missing or damaged, or does not match its partner."""

    kind = "load"


class UnsupportedError(Error):
    """The files are of an architecture, a format or a tensor type that this release does not run."""

    kind = "unsupported"


class NetworkError(Error):
    """The hub cannot be reached, or a download broke off. Trying again later may succeed."""

    kind = "network"


class InvalidInputError(Error, ValueError):
    """An option or a request is not valid."""

    kind = "invalid_input"


class TooLongError(Error, ValueError):
    """The prompt does not fit the context."""

    kind = "too_long"


class BusyError(Error):
    """The queue is full; the request may be tried again."""

    kind = "busy"


class NoDeviceError(Error):
    """There is no usable device of the kind asked for."""

    kind = "no_device"


class OutOfMemoryError(Error):
    """The plan or an allocation does not fit the device."""

    kind = "out_of_memory"


class DeviceLostError(Error):
    """The device was lost. The engine serves no further requests."""

    kind = "device_lost"


class UnreachableError(Error):
    """A worker on another machine cannot be reached. A running engine serves again once it is back."""

    kind = "unreachable"


class NonFiniteError(Error):
    """The model gave a logit that is NaN or infinite."""

    kind = "non_finite"


class ShutDownError(Error):
    """The engine has shut down."""

    kind = "shut_down"


class MismatchError(Error, AssertionError):
    """Drafted and plain decoding differed, or the comparison proved nothing."""

    kind = "mismatch"


class InternalError(Error):
    """A fault in Redraft or in the driver."""

    kind = "internal"


_BY_KIND = {exception.kind: exception for exception in Error.__subclasses__()}


def from_json(text: str) -> Error:
    """The native module calls this."""
    form = json.loads(text)
    error = _BY_KIND[form["kind"]](form["message"])
    error.tokens, error.text = form["tokens"], form["text"]
    return error
