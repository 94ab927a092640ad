"""The values of acmctl's options. Each reader raises ValueError, saying what it takes."""

from __future__ import annotations

import datetime
import pwd
import re
import time
from contextlib import suppress

from acmd.ctl.ranges import expand
from acmd.wire.question import parse_local_port

_AGE = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?) ?(s|m|min|h|d)")
_UNIT_S = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def service_id(text: str) -> int:
    with suppress(ValueError):
        if 0 <= (number := int(text, 0)) < 1 << 64:
            return number
    raise ValueError(f"{text!r} is not a 64-bit number")


def interval(text: str) -> float:
    with suppress(ValueError):
        if 0.1 <= (seconds := float(text)) <= 30:
            return seconds
    raise ValueError(f"{text!r} is not from 0.1 to 30 seconds")


def ports(text: str) -> list[str]:
    names = expand(text)
    for name in names:
        if not parse_local_port(name):
            raise ValueError(f"{name!r} is not a port, such as mlx5_0/1")
    return names


def uid(text: str) -> int:
    """Not by the name in an entry, which lacks one if the directory server was slow at the time."""
    with suppress(KeyError, ValueError):
        return int(text) if text.isdecimal() else pwd.getpwnam(text).pw_uid
    raise ValueError(f"{text!r} is neither a user nor a uid")


def moment(text: str) -> float:
    """Seconds since 1970. A time of day is the latest that has passed."""
    if age := _AGE.fullmatch(text):
        return time.time() - float(age[1]) * _UNIT_S[age[2]]
    with suppress(ValueError):
        return datetime.datetime.fromisoformat(text).timestamp()
    if ":" in text:
        with suppress(ValueError):
            of_day = datetime.time.fromisoformat(f"0{text}" if text.index(":") == 1 else text)
            today = datetime.datetime.combine(datetime.date.today(), of_day)
            return (today if today.timestamp() <= time.time() else today - datetime.timedelta(days=1)).timestamp()
    raise ValueError(f"{text!r} is neither an age, such as 15m or 2h, nor a time, such as 14:30 or '2025-06-01 14:30'")
