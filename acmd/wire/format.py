"""A construct format of fixed size, which is compiled for speed once it has been used often.

construct's compiled code is about five times quicker than its interpreter, but leaves out the length checks: it parses
a message that is cut short, and builds a short one from a short field. So the lengths are checked here, and a format
behaves the same before and after it is compiled.
"""

from __future__ import annotations

import struct
from functools import cached_property
from typing import Any

from construct import FormatField, Struct

# To compile a format takes as long as this many uses without, and the daemon uses most formats only a few times.
_USES_BEFORE_COMPILING = 64


class Malformed(ValueError):
    """The sender's bytes do not fit the format."""


def _code(field: Any) -> str:
    number = field.subcon
    return number.fmtstr.removeprefix(">") if isinstance(number, FormatField) else f"{field.sizeof()}s"


class Format:
    """A structure of fixed size. Fields left out of `build` are zero.

    A format that every lookup uses is compiled at once, so that no job's first lookups have to wait for that.
    """

    def __init__(self, *fields: Any, in_every_lookup: bool = False) -> None:
        self.declared = Struct(*fields)
        self.size: int = self.declared.sizeof()
        self.names: list[str] = [field.name for field in fields]
        self._uses = 0
        self._compiled: Any = self.declared.compile() if in_every_lookup else None

    def _codec(self) -> Any:
        if self._compiled is None:
            self._uses += 1
            if self._uses < _USES_BEFORE_COMPILING:
                return self.declared
            self._compiled = self.declared.compile()
        return self._compiled

    @cached_property
    def _zeros(self) -> dict[str, Any]:
        return {name: value for name, value in self.declared.parse(bytes(self.size)).items() if name != "_io"}

    def parse(self, data: bytes, offset: int = 0) -> Any:
        if len(data) - offset < self.size:
            raise Malformed(f"{len(data) - offset} bytes where {self.size} are needed")
        return self._codec().parse(data[offset : offset + self.size])

    def parse_all(self, data: bytes, offset: int = 0) -> list[Any]:
        """Parse one structure after another, and ignore an incomplete one at the end."""
        parse, size = self._codec().parse, self.size
        return [parse(data[at : at + size]) for at in range(offset, len(data) - size + 1, size)]

    def build(self, **fields: Any) -> bytes:
        data: bytes = self._codec().build(self._zeros | fields)
        if len(data) != self.size:
            raise ValueError(f"fields of the wrong size: {fields}")
        return data

    def only(self, *names: str) -> struct.Struct:
        """A codec of these big-endian fields, in their declared order, for the few formats that every lookup uses.

        It skips the other fields when it parses, and zeroes them when it builds.
        """
        codes = (_code(field) if field.name in names else f"{field.sizeof()}x" for field in self.declared.subcons)
        return struct.Struct(">" + "".join(codes))

    def span(self, name: str) -> slice:
        """The bytes that a field occupies, for code that runs too often to parse the whole structure."""
        start = 0
        for field in self.declared.subcons:
            if field.name == name:
                return slice(start, start + field.sizeof())
            start += field.sizeof()
        raise KeyError(name)
