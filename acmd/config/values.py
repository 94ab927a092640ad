"""The kinds of value that an option takes. Each knows how to describe and to read itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Kind:
    valid: str
    read: Callable[[str], Any]  # raises ValueError or KeyError


def keyword(*words: str) -> Kind:
    return one_of({word: word for word in words})


def one_of(values: Mapping[str, Any], *also: tuple[str, Any]) -> Kind:
    """`also` holds further spellings that real files use, which are not advertised."""
    return Kind(", ".join(values), lambda text: {**values, **dict(also)}[text.lower()])


def number(low: int, high: int, unit: str = "", convert: Callable[[int], Any] = int) -> Kind:
    def read(text: str) -> Any:
        if not low <= int(text) <= high:
            raise ValueError(text)
        return convert(int(text))

    return Kind(f"{low} to {high} {unit}".strip(), read)


def _read_switch(text: str) -> bool:
    words = {"yes": True, "true": True, "on": True, "no": False, "false": False, "off": False}
    return words[text.lower()] if text.lower() in words else bool(int(text))


def _read_word(text: str) -> str:
    if text.startswith(("=", '"', "'")):
        raise ValueError(text)
    return text


SWITCH = Kind("yes, no", _read_switch)
TEXT = Kind("one word, without quotes", _read_word)
# ibacm changes to / before it reads any file.
FILE = Kind("a path, without quotes", lambda text: Path("/", _read_word(text)))
MINUTES = number(-1, 2**31 - 1, "minutes, -1 for no limit", lambda m: float("inf") if m < 0 else 60.0 * m)
