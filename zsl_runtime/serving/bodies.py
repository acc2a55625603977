"""The bodies of `/predict`. Their text is data: it never becomes a path or a URL."""

import asyncio
import json
import sys
from collections.abc import AsyncGenerator, Iterable
from itertools import islice
from typing import Any

import msgspec
from starlette.datastructures import Headers, UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser

from zsl_runtime.errors import InputError
from zsl_runtime.preprocessing.base import Batch
from zsl_runtime.readers.sample_ref import list_frames
from zsl_runtime.serving.config import MAX_EXTRA_FIELDS, MAX_IMAGES_PER_REQUEST

NamedFile = tuple[str, bytes]
_MULTIPART_CHUNK_BYTES = 1 << 16


class _InMemoryParser(MultiPartParser):
    spool_max_size = sys.maxsize  # the body is in memory already, so no upload goes to disk


def decode_json(content: bytes) -> Any:
    """Decode JSON, or raise InputError."""
    try:
        return msgspec.json.decode(content)
    except (msgspec.DecodeError, ValueError, RecursionError):
        pass
    try:  # slower, but it accepts NaN, which Python clients write for a gap, and a byte order mark
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The body is not valid JSON: {error}.") from None


def encode_json(value: object) -> bytes:
    """Encode JSON. A number that is not finite becomes null."""
    try:
        return msgspec.json.encode(value)
    except UnicodeError:  # a lone surrogate in request text that the response repeats
        return json.dumps(value).encode()


def parse_rows(body: bytes, feature_dim: int) -> list[Any]:
    """Return the rows of a JSON body: one row, a list of rows, or an object with `rows`."""
    rows = _list_rows(decode_json(body))
    max_field_count = feature_dim + MAX_EXTRA_FIELDS
    if any(isinstance(row, dict | list) and len(row) > max_field_count for row in rows):
        raise HTTPException(413, f"A row has more than {max_field_count} fields.")
    return rows


def _list_rows(value: Any) -> list[Any]:
    if isinstance(value, dict):
        if value.keys() != {"rows"} or not isinstance(value["rows"], list):
            return [value]
        value = value["rows"]
    if not isinstance(value, list):
        raise InputError(
            "The body must be a row or a list of rows. A row is an object or a list of numbers."
        )
    is_single_row = value and not any(isinstance(item, dict | list) for item in value)
    return [value] if is_single_row else value


async def read_files(headers: Headers, body: bytes) -> list[NamedFile]:
    """Return the image that is `body`, or its multipart files, each named as uploaded."""
    media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type == "application/json":
        raise HTTPException(
            415, "This model takes images. Send a file's content as the body, or multipart files."
        )
    if not body:
        raise InputError("The body is empty. Send an image, or multipart files.")
    if media_type != "multipart/form-data":
        return [("0", body)]
    parser = _InMemoryParser(headers, _iter_chunks(body), max_files=MAX_IMAGES_PER_REQUEST)
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        status_code = 413 if "Too many files" in str(error) else 400
        raise HTTPException(status_code, f"The multipart body is invalid: {error}") from None
    try:
        files = [await _read_upload(index, *item) for index, item in enumerate(form.multi_items())]
    finally:
        await form.close()
    # The parser silently drops a part that does not end.
    if not files or not body.rstrip().endswith(b"--"):
        raise InputError("The multipart body has no file, or is truncated.")
    return files


async def _iter_chunks(body: bytes) -> AsyncGenerator[bytes, None]:
    for start in range(0, len(body), _MULTIPART_CHUNK_BYTES):
        yield body[start : start + _MULTIPART_CHUNK_BYTES]
        await asyncio.sleep(0)  # the parser runs on the event loop


async def _read_upload(index: int, field_name: str, value: UploadFile | str) -> NamedFile:
    if isinstance(value, str):
        raise InputError(
            f"The multipart field {field_name!r} is text, not a file. Give each file a filename "
            "(curl: -F file=@photo.jpg), and send options as query parameters."
        )
    return value.filename or str(index), await value.read()


def batch_files(files: Iterable[NamedFile]) -> Batch:
    """Return a sample for each image or TIFF page, but at most one more than the limit."""

    def iter_pages() -> Iterable[tuple[str, object]]:
        for name, content in files:
            refs = list_frames(content)
            for ref in refs:
                yield f"{name}#page={ref.frame_index + 1}" if len(refs) > 1 else name, ref

    names, refs = zip(*islice(iter_pages(), MAX_IMAGES_PER_REQUEST + 1), strict=True)
    return Batch(names, refs, {})
