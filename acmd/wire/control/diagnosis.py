"""What `ping` and `doctor` report. Field names are the keys of `acmctl --json`: never rename one."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from acmd.wire.control.protocol import Command, Destinations
from acmd.wire.control.settings import RunningOption
from acmd.wire.control.status import StatusReport

NODE = "node"  # the subject of findings that concern no one port


@dataclass(frozen=True)
class EchoReport:
    """From one local port, in one partition. It has a round trip or a failure."""

    device: str
    port: int
    pkey: int
    dlid: int | None  # None: there is no path to echo on
    round_trip_s: float | None
    failure: str | None


@dataclass(frozen=True)
class PingReport:
    dest: str
    gid: str | None
    failure: str | None  # why nothing could be tried
    echoes: tuple[EchoReport, ...]

    @property
    def answered(self) -> bool:
        return any(echo.round_trip_s is not None for echo in self.echoes)


class Outcome(Enum):
    OK = "ok"
    SKIPPED = "skipped"
    WARNING = "warning"  # lookups work, but less well than they could
    BROKEN = "broken"


@dataclass(frozen=True)
class Finding:
    subject: str  # a port, or NODE
    check: str
    outcome: Outcome
    text: str
    remedy: str | None = None


@dataclass(frozen=True)
class Diagnosis:
    findings: tuple[Finding, ...]
    sa_requests: int  # what it cost
    status: StatusReport
    options: tuple[RunningOption, ...]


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
