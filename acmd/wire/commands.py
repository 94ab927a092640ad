"""The requests of the control protocol. Each names the type of its result, and of the items that come before it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, TypeAlias, TypeVar, get_args

from acmd.wire.diagnosis import Diagnosis, PingReport
from acmd.wire.entries import CacheEntry, Difference, Flushed, Listed, LookupReport, Verified, Warmed
from acmd.wire.history import HistoryEntry, HistoryExtent
from acmd.wire.origins import Origin
from acmd.wire.status import Activity, LogLevel, Probed, Reloaded, RunningOption, StatusReport

Result = TypeVar("Result")
Item = TypeVar("Item")
Destinations: TypeAlias = str | tuple[str, ...] | None  # None: all


@dataclass(frozen=True)
class Command(Generic[Result, Item]):
    name: ClassVar[str]
    root_only: ClassVar[bool] = False

    @classmethod
    def reply_types(cls) -> tuple[Any, ...]:
        """Those of the result and of an item."""
        return get_args(cls.__orig_bases__[0])  # type: ignore[attr-defined]


class GetStatus(Command[StatusReport, None]):
    name = "status"


class GetActivity(Command[Activity, None]):
    name = "activity"


class GetMetrics(Command[str, None]):
    name = "metrics"


class GetConfig(Command[tuple[RunningOption, ...], None]):
    name = "config"


@dataclass(frozen=True)
class GetHistory(Command[HistoryExtent, HistoryEntry]):
    name = "history"
    dest: Destinations = None


class Probe(Command[Probed, None]):
    name = "probe"


@dataclass(frozen=True)
class Resolve(Command[LookupReport, None]):
    name = "resolve"
    dest: str
    source: str | None = None
    pkey: int | None = None
    service_id: int | None = None
    no_cache: bool = False
    suggest: bool = False  # after a failure, look for a partition that the two ports share


@dataclass(frozen=True)
class Ping(Command[PingReport, None]):
    name = "ping"
    dest: str
    source: str | None = None
    pkey: int | None = None


@dataclass(frozen=True)
class Diagnose(Command[Diagnosis, None]):
    name = "doctor"
    root_only = True
    dest: Destinations = None  # the peers to echo
    table: bool = False


@dataclass(frozen=True)
class ListCache(Command[Listed, CacheEntry]):
    name = "cache"
    dest: Destinations = None
    kind: Literal["address", "path"] | None = None
    device: str | None = None
    pkey: int | None = None
    origin: Origin | None = None


class Verify(Command[Verified, Difference]):
    name = "verify"


@dataclass(frozen=True)
class Flush(Command[Flushed, None]):
    name = "flush"
    root_only = True
    dest: Destinations = None


class Warm(Command[tuple[Warmed, ...], None]):
    name = "warm"
    root_only = True


class Reload(Command[Reloaded, None]):
    name = "reload"
    root_only = True


@dataclass(frozen=True)
class SetLogLevel(Command[LogLevel, None]):
    name = "log-level"
    root_only = True
    level: int
