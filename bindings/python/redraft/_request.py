"""Python's arguments, turned into the JSON that the library reads."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, SupportsIndex

from . import _images
from ._errors import InvalidInputError
from ._options import RequestOptions

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
"""What the user says, a conversation as OpenAI writes it, or token ids."""


def request_json(prompt: Prompt | None, options: RequestOptions) -> str:
    form = without_none(options)
    if "messages" in form and prompt is not None:
        raise InvalidInputError("give a prompt or `messages`, not both")
    prompt = form.pop("messages", prompt)
    for key, field in (("draft", "draft_len"), ("rollback", "rollback")):
        if key in form:
            form["speculation"] = {**form.get("speculation", {}), field: form.pop(key)}
    kind, content = _prompt(prompt, form.pop("raw", False), form.pop("suffix", None))
    if images := _images.parts(form.pop("images", ())):
        if kind != "chat" or not content:
            raise InvalidInputError("`images` need a message to go in")
        content = [*content[:-1], _with_images(content[-1], images)]
    return to_json(form | {kind: content})


def _prompt(prompt: object, raw: bool, suffix: str | None) -> tuple[str, Any]:
    if isinstance(prompt, str):
        if suffix is not None:
            return "infill", {"prefix": prompt, "suffix": suffix}
        return ("text", prompt) if raw else ("chat", [{"role": "user", "content": prompt}])
    if isinstance(prompt, bytes | bytearray | Mapping) or not isinstance(prompt, Iterable):
        raise InvalidInputError(
            f"a prompt is a string, a list of messages or of token ids, not {type(prompt).__name__}"
        )
    if raw or suffix is not None:
        raise InvalidInputError("`raw` and `suffix` need a prompt that is a string")
    items = list(prompt)
    return "tokens" if items and isinstance(items[0], SupportsIndex) else "chat", items


def _with_images(message: object, images: list[dict[str, Any]]) -> object:
    if not isinstance(message, Mapping):
        raise InvalidInputError(f"`images` need a last message that is a dict, not {type(message).__name__}")
    content = message.get("content") or []
    return {
        **message,
        "content": images + (content if isinstance(content, list) else [{"type": "text", "text": content}]),
    }


def without_none(options: Mapping[str, object]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def to_json(form: Mapping[str, object]) -> str:
    """Field by field, so that an error can name the field."""
    fields = []
    for name, value in form.items():
        try:
            fields.append(f"{json.dumps(name)}:{json.dumps(value, allow_nan=False, default=_plain)}")
        except (TypeError, ValueError, RecursionError) as cause:
            raise InvalidInputError(f"{name}: {cause}") from cause
    return "{" + ",".join(fields) + "}"


def _plain(value: Any) -> object:
    """What JSON can hold of paths, of NumPy's and PyTorch's values, and of Pydantic's models."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, type):
        if hasattr(value, "model_json_schema"):
            return value.model_json_schema()
    elif hasattr(value, "model_dump"):
        return value.model_dump(exclude_none=True)
    elif hasattr(value, "tolist"):
        return value.tolist()
    elif isinstance(value, Iterable) and not isinstance(value, bytes):
        return list(value)
    raise TypeError(f"{type(value).__name__} cannot be written as JSON")
