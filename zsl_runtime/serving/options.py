"""The options of a prediction request."""

import csv
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Annotated
from urllib.parse import parse_qsl

import msgspec
from msgspec import Meta

from zsl_runtime.bundle.manifest import Mode
from zsl_runtime.errors import InputError
from zsl_runtime.utils.names import NameIndex

_LIST_OPTIONS = ("only", "keep_columns")


class RequestOptions(msgspec.Struct, frozen=True):
    """The query parameters of `/predict`. The descriptions appear in the OpenAPI document."""

    mode: Annotated[Mode, Meta(description="Choose among all, unseen or seen classes.")] = "gzsl"
    top_k: Annotated[int, Meta(ge=1, description="Above 1, list this many classes in top.")] = 1
    explain: Annotated[bool, Meta(description="List what favours the prediction.")] = False
    only: Annotated[
        tuple[str, ...] | None, Meta(description="Choose among these classes: NAME,NAME.")
    ] = None
    min_confidence: Annotated[
        float | None, Meta(description="Answer unknown below this confidence.")
    ] = None
    reject_rate: Annotated[
        float | None,
        Meta(description="The fraction of listed classes' samples that may be rejected."),
    ] = None
    gamma: Annotated[
        float | None, Meta(description="The gate's threshold. Higher favours unseen classes.")
    ] = None
    keep_columns: Annotated[
        tuple[str, ...], Meta(description="Copy these fields of each row into its record: A,B.")
    ] = ()
    stream: Annotated[
        str | None, Meta(description="Append the rows to this stream, from POST /streams.")
    ] = None


def convert_options(values: Mapping[str, object]) -> RequestOptions:
    """Validate `values`, which may be strings, or raise InputError."""
    values = dict(values)
    for name, value in values.items():
        if name not in RequestOptions.__struct_fields__:
            names = ", ".join(RequestOptions.__struct_fields__)
            raise InputError(f"There is no parameter {name!r}. The parameters are: {names}.")
        if name in _LIST_OPTIONS and isinstance(value, str):
            values[name] = [value]
    try:
        return msgspec.convert(values, RequestOptions, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(f"A parameter is invalid: {str(error).replace('$.', '')}.") from None


@lru_cache(maxsize=64)  # a client sends the same query with every request
def parse_query(query: bytes) -> RequestOptions:
    """Parse a query string. As on the command line, `top-k` and a bare `explain` are valid."""
    values: dict[str, object] = {}
    lists: dict[str, list[str]] = {}
    for key, value in parse_qsl(query.decode(errors="replace"), keep_blank_values=True):
        name = key.replace("-", "_")
        if name in _LIST_OPTIONS:
            lists.setdefault(name, []).append(value)
        else:
            values[name] = value or True if name == "explain" else value
    return convert_options(values | lists)


def split_names(values: Iterable[str], classes: NameIndex | None = None) -> tuple[str, ...]:
    """Return the names in `values`, each of which is one of `classes` or a CSV row of names."""
    names: list[str] = []
    for value in values:
        if classes and classes.get(value) is not None:
            names.append(value)
            continue
        try:
            rows = list(csv.reader(value.splitlines(), skipinitialspace=True))
        except csv.Error as error:
            raise InputError(f"A list of names is invalid: {error}.") from None
        names += (name.strip() for row in rows for name in row if name.strip())
    return tuple(names)
