"""A compiled construct format, with the length checks that compiling drops."""

from __future__ import annotations

from typing import Any

from construct import Struct


class Malformed(ValueError):
    """The sender's bytes do not fit the format."""


class Format:
    """A structure of fixed size. Fields left out of `build` are zero."""

    def __init__(self, *fields: Any) -> None:
        self.declared = Struct(*fields)
        self.size: int = self.declared.sizeof()
        self._compiled = self.declared.compile()
        self._zeros = dict(self._compiled.parse(bytes(self.size)))

    def parse(self, data: bytes, offset: int = 0) -> Any:
        if len(data) - offset < self.size:
            raise Malformed(f"{len(data) - offset} bytes where {self.size} are needed")
        return self._compiled.parse(data[offset : offset + self.size])

    def build(self, **fields: Any) -> bytes:
        data = self._compiled.build(self._zeros | fields)
        if len(data) != self.size:
            raise ValueError(f"fields of the wrong size: {fields}")
        return data

    def span(self, name: str) -> slice:
        """Where a field lies, for loops too hot to parse the whole structure."""
        start = 0
        for field in self.declared.subcons:
            if field.name == name:
                return slice(start, start + field.sizeof())
            start += field.sizeof()
        raise KeyError(name)
