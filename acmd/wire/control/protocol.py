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
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import cache, partial
from types import NoneType, UnionType
from typing import (
    Any,
    ClassVar,
    Generic,
    Literal,
    NoReturn,
    TypeAlias,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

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


def from_json(kind: Any, value: object) -> Any:
    return _reader(kind)(value, "the message")


_Reader: TypeAlias = Callable[[Any, str], Any]  # It is given a JSON value, and the name of its field.


def _wrong(value: object, name: str) -> NoReturn:
    raise WrongShape(f"{name} cannot be {reprlib.repr(value)}")


@cache
def _reader(kind: Any) -> _Reader:
    """A type is examined only once, since a reply may have many thousand values of it."""
    container, inner = get_origin(kind), get_args(kind)
    if container in (Union, UnionType):
        return partial(_first_that_fits, [_reader(each) for each in inner if each is not NoneType], NoneType in inner)
    if container is Literal:
        return lambda value, name: value if value in inner else _wrong(value, name)
    if container is tuple:
        return partial(_tuple, _reader(inner[0]), _plain_types(inner[0]))
    if issubclass(kind, Enum):
        members = {member.value: member for member in kind}
        return lambda value, name: members[value] if type(value) is str and value in members else _wrong(value, name)
    if hasattr(kind, "__dataclass_fields__"):
        readers = {name: _reader(each) for name, each in _field_types(kind).items()}
        required = [field.name for field in dataclasses.fields(kind) if field.default is dataclasses.MISSING]
        return partial(_record, kind, readers, required)
    types = (float, int) if kind is float else (kind,)
    return lambda value, name: value if type(value) in types else _wrong(value, name)


def _plain_types(kind: Any) -> set[type]:
    """Those of a type's alternatives that JSON has too, so that their values need no conversion."""
    alternatives = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
    return {str, int, float, NoneType}.intersection(alternatives)


def _tuple(read: _Reader, plain_types: set[type], value: object, name: str) -> tuple[Any, ...]:
    """A list whose values are all of `plain_types` is checked at one go, since it may be long."""
    if type(value) is not list:
        _wrong(value, name)
    if plain_types.issuperset(map(type, value)):
        return tuple(value)
    return tuple(read(each, name) for each in value)


def _first_that_fits(readers: list[_Reader], may_be_none: bool, value: object, name: str) -> Any:
    if value is None and may_be_none:
        return None
    for read in readers[:-1]:
        try:
            return read(value, name)
        except WrongShape:
            continue
    return readers[-1](value, name)


def _record(kind: Any, readers: dict[str, _Reader], required: list[str], value: object, name: str) -> Any:
    if not isinstance(value, dict):
        _wrong(value, name)
    fields = {key: read(value[key], key) for key, read in readers.items() if key in value}
    if len(fields) < len(readers) and (missing := [key for key in required if key not in fields]):
        raise WrongShape(f"{missing[0]} is missing")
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


as_json = json.JSONEncoder(default=to_json).encode


def encode_line(**fields: object) -> bytes:
    return as_json(fields).encode() + b"\n"
