"""The control socket's protocol: one JSON object a line.

A request is {"command": NAME, ...}, with the fields of a `Command`. Its reply is any number of {"item": ...} and
{"progress": [done, total]} lines, and then {"result": ...} or {"error": TEXT, "kind": ..., "cause": ...,
"remedy": ...}.

Values are dataclasses, whose field names are the JSON keys. A key that no field has is ignored, and a field with a
default may be missing, so acmctl and the daemon need not be of the same release.
"""

from __future__ import annotations

import dataclasses
import json
import reprlib
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Any, ClassVar, Generic, Literal, TypeAlias, TypeVar, Union, get_args, get_origin, get_type_hints

from acmd.wire.text import Trouble


class WrongShape(ValueError):
    """A JSON value is not of the type that was asked for."""


@cache
def _field_types(kind: type) -> dict[str, Any]:
    hints = get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


def to_json(value: object) -> object:
    """Convert an enum or the top level of a dataclass. This is the `default` of json.dumps."""
    if isinstance(value, Enum):
        return value.value
    kind: type = type(value)
    return {name: getattr(value, name) for name in _field_types(kind)}


def from_json(kind: Any, value: object, name: str = "the message") -> Any:
    container = get_origin(kind)
    if container in (Union, UnionType):
        return _first_that_fits(get_args(kind), value, name)
    if container is Literal:
        if value in get_args(kind):
            return value
    elif container is tuple:
        if isinstance(value, list):
            return tuple(from_json(get_args(kind)[0], each, name) for each in value)
    elif type(value) is kind or (kind is float and type(value) is int):
        return value
    elif issubclass(kind, Enum) and isinstance(value, str):
        with suppress(ValueError):
            return kind(value)
    elif dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return _record(kind, value)
    raise WrongShape(f"{name} cannot be {reprlib.repr(value)}")


def _first_that_fits(kinds: tuple[Any, ...], value: object, name: str) -> Any:
    if value is None and NoneType in kinds:
        return None
    *earlier, last = (kind for kind in kinds if kind is not NoneType)
    for kind in earlier:
        with suppress(WrongShape):
            return from_json(kind, value, name)
    return from_json(last, value, name)


def _record(kind: Any, value: dict[str, object]) -> Any:
    fields = {name: from_json(each, value[name], name) for name, each in _field_types(kind).items() if name in value}
    for field in dataclasses.fields(kind):
        if field.name not in fields and field.default is dataclasses.MISSING:
            raise WrongShape(f"{field.name} is missing")
    return kind(**fields)


Result = TypeVar("Result")
Item = TypeVar("Item")
Destinations: TypeAlias = str | tuple[str, ...] | None  # None: all


@dataclass(frozen=True)
class Command(Generic[Result, Item]):
    """A request names the type of its result, and of the items that come before it."""

    name: ClassVar[str]
    root_only: ClassVar[bool] = False

    @classmethod
    def reply_types(cls) -> tuple[Any, ...]:
        """The types of the result and of an item."""
        return get_args(cls.__orig_bases__[0])  # type: ignore[attr-defined]


RUN_DIR = "/run"
CONTROL_SOCKET = "acmd.sock"
MAX_REQUEST_LINE = 16384


class Refusal(Enum):
    USAGE = "usage"
    DENIED = "denied"
    FAILED = "failed"


class ControlError(Exception):
    """Why a command was not carried out, in words for an operator."""

    def __init__(self, kind: Refusal, cause: str, remedy: str = "") -> None:
        self.trouble = Trouble(cause, remedy)
        super().__init__(str(self.trouble))
        self.kind = kind


def encode_line(**fields: object) -> bytes:
    return json.dumps(fields, default=to_json).encode() + b"\n"
