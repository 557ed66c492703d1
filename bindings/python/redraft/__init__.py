"""Exact speculative decoding for local language models, on Vulkan and the CPU.

>>> import redraft
>>> engine = redraft.Engine.demo()  # or redraft.Engine("model.gguf", drafter="auto")
>>> engine.generate("Tell a story about Ada the fox in the forest.", stop=".", draft=7).text
'Ada the fox lived in the forest'
"""

from . import events, testing
from ._drafter import Drafter
from ._engine import Engine, Info, Progress, Status
from ._errors import (
    BusyError,
    DeviceLostError,
    Error,
    InternalError,
    InvalidInputError,
    LoadError,
    MismatchError,
    NetworkError,
    NoDeviceError,
    NonFiniteError,
    OutOfMemoryError,
    ShutDownError,
    TooLongError,
    UnreachableError,
    UnsupportedError,
)
from ._native import VERSION as __version__
from ._native import Draft
from ._options import EngineOptions, RequestOptions
from ._reply import Logprobs, Node, Reply, Round, Stats, ToolCall
from ._stream import Events, Stream

__all__ = [
    "BusyError",
    "DeviceLostError",
    "Draft",
    "Drafter",
    "Engine",
    "EngineOptions",
    "Error",
    "Events",
    "Info",
    "InternalError",
    "InvalidInputError",
    "LoadError",
    "Logprobs",
    "MismatchError",
    "NetworkError",
    "NoDeviceError",
    "Node",
    "NonFiniteError",
    "OutOfMemoryError",
    "Progress",
    "Reply",
    "RequestOptions",
    "Round",
    "ShutDownError",
    "Stats",
    "Status",
    "Stream",
    "TooLongError",
    "ToolCall",
    "UnreachableError",
    "UnsupportedError",
    "__version__",
    "events",
    "testing",
]
