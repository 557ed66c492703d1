"""Pictures, turned into the parts of OpenAI's messages. The library decodes and checks them."""

import base64
import io
import os
from collections.abc import Iterable
from typing import IO, Any, Protocol, runtime_checkable

from ._errors import InvalidInputError


@runtime_checkable
class PillowImage(Protocol):
    def convert(self, mode: str, /) -> "PillowImage": ...
    def save(self, file: IO[bytes], format: str, /, *, compress_level: int) -> None: ...


Image = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | PillowImage
"""A file's name, its bytes or the open file, or an image from Pillow."""


def parts(images: Iterable[Image] | Image) -> list[dict[str, Any]]:
    # A single name would otherwise be taken for a list of letters, and an open file for one of lines.
    is_many = isinstance(images, Iterable) and not isinstance(images, str | bytes | bytearray | memoryview | io.IOBase)
    listed: Any = images if is_many else [images]
    # The library finds the format from the bytes.
    urls = (f"data:image/*;base64,{base64.b64encode(_file_bytes(image)).decode()}" for image in listed)
    return [{"type": "image_url", "image_url": {"url": url}} for url in urls]


def _file_bytes(image: object) -> bytes:
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, io.BufferedIOBase):
        return image.read()
    if isinstance(image, str | os.PathLike):
        try:
            with open(image, "rb") as file:
                return file.read()
        except OSError as cause:
            raise InvalidInputError(f"cannot read the image {os.fspath(image)}: {cause.strerror}") from cause
    if isinstance(image, PillowImage):
        # PNG loses nothing, and with an alpha channel it holds a picture of any mode.
        png = io.BytesIO()
        image.convert("RGBA").save(png, "PNG", compress_level=1)
        return png.getvalue()
    raise InvalidInputError(f"an image is a file's name, its bytes or a Pillow image, not {type(image).__name__}")
