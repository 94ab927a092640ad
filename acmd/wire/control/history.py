"""What the daemon remembers of its past. Field names are the keys of `acmctl history --json`: never rename one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

from acmd.wire.control.protocol import Command, Destinations
from acmd.wire.question import Step

SLOW_S = 1.0  # a lookup that waited longer is remembered even if it succeeded


@dataclass(frozen=True)
class _Entry:
    """Repeats in close succession are one entry, with a count."""

    number: int  # identifies it for as long as the daemon runs
    time: float  # seconds since 1970
    last_time: float
    count: int


@dataclass(frozen=True)
class PastLookup(_Entry):
    """Its times are those at which the waits ended. Of several repeats, it has the longest wait and that one's pid."""

    kind: Literal["lookup"]
    dest: str
    gid: str | None  # the destination's, if the lookup got that far
    wait_s: float
    step: Step
    failed: bool
    cause: str
    # None where it is not known, or not the reader's to see:
    pid: int | None = None
    command: str | None = None
    uid: int | None = None
    user: str | None = None
    job: str | None = None
    remedy: str = ""
    # The local port, if the lookup got as far as choosing one:
    device: str | None = None
    port: int | None = None


@dataclass(frozen=True)
class PastEvent(_Entry):
    kind: Literal["event"]
    text: str
    gid: str | None = None  # of the peer that the text is about


HistoryEntry: TypeAlias = PastLookup | PastEvent


@dataclass(frozen=True)
class HistoryExtent:
    started: float  # when the daemon started
    dropped: int  # entries that have made way for newer ones
    unknown: tuple[str, ...] = ()  # the destinations that are names which neither the history nor a cache has


@dataclass(frozen=True)
class GetHistory(Command[HistoryExtent, HistoryEntry]):
    name = "history"
    dest: Destinations = None
