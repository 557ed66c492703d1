"""The keywords of engines and requests, for type checkers. The library itself reads and checks them."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

from ._images import Image

Path = str | PathLike[str]


class EngineOptions(TypedDict, total=False):
    """Each has the name and the meaning of a method of Rust's `EngineBuilder`. `None` leaves the default."""

    quantize: Literal["q8_0", "q4_k_m"] | None
    keep_quantized: bool | None
    lora: Path | None
    chat_template_file: Path | None
    mmproj: Path | None
    image_tokens: int | None
    draft_source: Literal["none", "builtin", "on_disk", "auto", "mtp", "copy"] | None
    drafter_type: Literal["auto", "q8_0", "q5_0", "file"] | None
    draft_window: int | None
    copy_drafts: bool | None
    trees: bool | None
    backend: Literal["auto", "vulkan", "cpu"] | None
    device: int | None
    devices: Sequence[int] | None
    split: Sequence[float] | None
    remote: Sequence[str] | None
    remote_ca: Path | None
    threads: int | None
    slots: int | None
    queue: int | None
    context: int | None
    prefill_chunk: int | None
    kv_type: Literal["f16", "q8_0"] | None
    prefix_cache_bytes: int | None
    cache_dir: Path | None
    cache_dir_bytes: int | None
    gpu_layers: int | None
    cpu_experts: bool | None


class RequestOptions(TypedDict, total=False):
    """All but the first five have the name and meaning of a method of Rust's `Request`. `None` leaves the default."""

    messages: Sequence[Mapping[str, Any]] | None
    """A conversation, in place of the prompt."""
    raw: bool | None
    """Continue the prompt as it is, with no chat template."""
    suffix: str | None
    """Write what lies between the prompt and this."""
    images: Iterable[Image] | None
    """Pictures that go before the text of the last message."""
    draft: int | str | None
    """Drafts per round: "auto", a chain of so many, where 0 is plain decoding, or "tree:N"."""
    rollback: Literal["replay", "redecode"] | None

    max_tokens: int | None
    min_tokens: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    min_indent: int | None
    ignore_eos: bool | None

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repeat_last_n: int | None
    logit_bias: Mapping[int, float] | None
    model_sampling: bool | None

    json_schema: Mapping[str, Any] | type | None
    """A schema, or a Pydantic model."""
    regex: str | None
    lark: str | None
    choice: Sequence[str] | None

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "required", "none"] | Mapping[str, str] | None
    """`{"named": NAME}` forces one tool."""
    allowed_tools: Sequence[str] | None
    parallel_tool_calls: bool | None

    template_args: Mapping[str, Any] | None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None
    reasoning_budget: int | None
    continue_final_message: bool | None
    escape_special_tokens: bool | None
    parse_reasoning: bool | None
    parse_tool_calls: bool | None
    related_files: Sequence[Mapping[str, str]] | None

    logprobs: int | None
    prompt_logprobs: bool | None
    logits: bool | None
    cache: bool | None
    cache_salt: str | None
    prediction: str | None
