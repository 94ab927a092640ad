"""The kinds of value that an option takes. Each knows how to describe and to read itself."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from acmd.wire.ib import MTU_BYTES, RATE_GBPS

_MILLISECONDS_IN = {
    **dict.fromkeys(("ms", "msec", "msecs", "millisecond", "milliseconds"), 1),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1000),
    **dict.fromkeys(("min", "mins", "minute", "minutes"), 60_000),
    **dict.fromkeys(("h", "hour", "hours"), 3_600_000),
}
# At most two decimals, since 3.000 may be meant as three thousand.
_DURATION = re.compile(r"\+?(?P<amount>[0-9]+(\.[0-9]{1,2})?) ?(?P<unit>[a-z]*)")
_SWITCH_WORDS = {"yes": True, "true": True, "on": True, "no": False, "false": False, "off": False}


class BadValue(ValueError):
    """Its text says more than the list of valid values would."""


@dataclass(frozen=True)
class Kind:
    """A kind of value: its description for the manual, and a reader of the text after the option's name."""

    valid: str
    read: Callable[[str], Any]  # raises ValueError or KeyError
    is_keyword: bool = False  # only its first word is read, since later words cannot change what it means


def keyword(*words: str) -> Kind:
    return one_of({word: word for word in words})


def one_of(values: Mapping[str, Any], also: Mapping[str, Any] | None = None) -> Kind:
    """`also` holds further spellings that real files use, which are not advertised."""
    known = {**values, **(also or {})}
    return Kind(", ".join(values), lambda text: known[text.lower()], is_keyword=True)


def number(low: int, high: int) -> Kind:
    def read(text: str) -> int:
        if not low <= int(text) <= high:
            raise ValueError(text)
        return int(text)

    return Kind(f"{low} to {high}", read)


def _read_seconds(text: str, usual_unit: str, low: int, high: int) -> float:
    """A number with its unit, or a whole number of the usual one. The limits are in that unit too."""
    found = _DURATION.fullmatch(text.lower())
    if not found or ("." in text and not found["unit"]):
        raise ValueError(text)
    milliseconds = float(found["amount"]) * _MILLISECONDS_IN[found["unit"] or usual_unit]
    if not low <= milliseconds / _MILLISECONDS_IN[usual_unit] <= high:
        raise ValueError(text)
    return round(milliseconds, 2) / 1000


def _read_lifetime(text: str) -> float:
    return math.inf if text == "-1" else _read_seconds(text, "min", 0, 2**31 - 1)


def _code(codes: Mapping[str, int], units: str, also: Mapping[str, int] | None = None) -> Kind:
    """One of the sizes that InfiniBand has a code for, with or without its unit."""
    sizes = one_of(codes, also)
    return Kind(sizes.valid, lambda text: sizes.read(re.sub(rf" ?({units})$", "", text.lower())))


def _read_switch(text: str) -> bool:
    if text.lower() in _SWITCH_WORDS:
        return _SWITCH_WORDS[text.lower()]
    return int(text) != 0


def _read_switch_or_always(text: str) -> str:
    if text.lower() == "always":
        return "always"
    return "yes" if _read_switch(text) else "no"


def _read_path(text: str) -> Path:
    # Quotes, variables and separators mean something to a shell, but here they would become part of the name.
    if not text or re.search(r"""^[=~]|[ "'$]|[,;]$""", text):
        raise ValueError(text)
    if text.lower() in ("none", "-", *_SWITCH_WORDS):  # it would become a file in /
        raise ValueError(text)
    if text.rpartition("/")[2] in ("", ".", "..") or os.path.isdir(Path("/", text)):
        raise BadValue("that is a directory; name a file")
    return Path("/", text)  # ibacm changes to / before it reads any file


def _read_log_target(text: str) -> str:
    if text.lower() in ("stdout", "stderr"):
        return text.lower()
    if text.isalpha():  # such as syslog or none, which would become a file in /
        raise ValueError(text)
    return str(_read_path(text))


def _read_provider(text: str) -> str:
    if not re.fullmatch(r"[\w.-]+( default| (0x)?[0-9a-f]+)?", text.lower()):
        raise ValueError(text)
    return text


_RATE_CODES = {str(int(gbps)): code for code, gbps in sorted(RATE_GBPS.items(), key=lambda item: item[1])}

SWITCH = Kind("yes, no", _read_switch, is_keyword=True)
SWITCH_OR_ALWAYS = Kind("yes, no, always", _read_switch_or_always, is_keyword=True)
FILE = Kind("a path, without quotes or spaces", _read_path)
LOG_TARGET = Kind("a path, stdout, stderr", _read_log_target)
IP_ADDRESS = Kind("an IP address", lambda text: str(ip_address(text)))
PROVIDER = Kind("a name, and then default or a subnet prefix", _read_provider)
MILLISECONDS = Kind("1 to 600000 ms, or a time such as 2 s", lambda text: _read_seconds(text, "ms", 1, 600_000))
MINUTES = Kind("minutes, a time such as 30 s, or -1", _read_lifetime)
MTU = _code({str(size): code for code, size in MTU_BYTES.items()}, "b|bytes")
RATE = _code(_RATE_CODES, "g|gb/s|gbit/s|gbps", also={"2.5": _RATE_CODES["2"]})
