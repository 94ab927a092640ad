"""The commands `ping`, `doctor`, `top` and `config`, and those that change the settings, with their replies.

Field names are the keys of `acmctl --json`: add, but never rename.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum

from acmd.wire.control.protocol import Command, Destinations
from acmd.wire.control.status import StatusReport
from acmd.wire.text import Trouble


@dataclass(frozen=True)
class RunningOption:
    name: str
    value: str | None  # as it was written; None if it is unset
    source: str
    after_restart: str | None = None  # what the file says now, if that is not in force yet


@dataclass(frozen=True)
class Reloaded:
    problems: tuple[str, ...]
    bad_lines: int = 0  # those problems that are not just a change which awaits a restart


@dataclass(frozen=True)
class LogLevel:
    level: int


class GetConfig(Command[tuple[RunningOption, ...], None]):
    name = "config"


class Reload(Command[Reloaded, None]):
    name = "reload"
    root_only = True


@dataclass(frozen=True)
class SetLogLevel(Command[LogLevel, None]):
    name = "log-level"
    root_only = True
    level: int


MOST_PROCESSES = 32  # `top` is told of only this many connected processes, the busiest


@dataclass(frozen=True)
class ProcessRequests:
    pid: int
    name: str
    requests: int


@dataclass(frozen=True)
class SaAccount:
    """The SA requests of all processes with one command, user and job. Each is None if it is not known."""

    command: str | None
    uid: int | None
    user: str | None
    job: str | None
    requests: int


@dataclass(frozen=True)
class Activity:
    status: StatusReport
    processes: tuple[ProcessRequests, ...]
    sa_accounts: tuple[SaAccount, ...]


class GetActivity(Command[Activity, None]):
    name = "activity"


NODE = "node"  # the subject of findings that concern no one port


@dataclass(frozen=True)
class EchoReport:
    """An echo from one local port, in one partition. It has either a round trip or a failure."""

    device: str
    port: int
    pkey: int
    dlid: int | None  # None: there is no path to echo on
    round_trip_s: float | None
    failure: str | None
    remedy: str = ""
    dgid: str | None = None  # of the path


@dataclass(frozen=True)
class PingReport:
    dest: str
    gid: str | None
    failure: str | None  # why nothing could be tried, or why the address is of no use though its port answers
    echoes: tuple[EchoReport, ...]
    remedy: str = ""
    resolved_as: str = ""  # which of a host name's addresses this is
    on_infiniband: bool = True  # False: this node does not route that address over InfiniBand
    name: str | None = None  # the peer's, which acmctl fills in

    @property
    def peer_gid(self) -> str | None:
        """A LID may be a different port in each fabric, and then it has no one GID."""
        gids = {self.gid, *(echo.dgid for echo in self.echoes)} - {None}
        return gids.pop() if len(gids) == 1 else None

    @property
    def answered(self) -> bool:
        return not self.failure and any(echo.round_trip_s is not None for echo in self.echoes)

    def failed_for(self, trouble: Trouble) -> PingReport:
        return replace(self, failure=trouble.cause, remedy=trouble.remedy)


def only_on_ethernet(name: str, addresses: list[str]) -> Trouble:
    """For a host name that has addresses, none of them on InfiniBand, and that is no ACM name either."""
    listed = ", ".join(address.removeprefix("ip:") for address in addresses)
    cause = f"{name} stands for {listed}, which this node does not route over InfiniBand"
    return Trouble(cause, "give the name or address of its IPoIB interface, or check ip route")


class Outcome(Enum):
    OK = "ok"
    SKIPPED = "skipped"
    WARNING = "warning"  # lookups work, but less well than they could
    BROKEN = "broken"

    @property
    def is_bad(self) -> bool:
        return self in (Outcome.WARNING, Outcome.BROKEN)


@dataclass(frozen=True)
class Finding:
    subject: str  # a local port, a peer, or NODE
    check: str  # the name of the test
    outcome: Outcome
    text: str
    remedy: str | None = None
    port: str | None = None  # the local port from which a peer was tried
    pkey: int | None = None  # if the finding is about one partition


@dataclass(frozen=True)
class AdapterFacts:
    device: str
    model: str | None
    board_id: str | None
    firmware: str | None
    driver: str | None


@dataclass(frozen=True)
class SystemFacts:
    """acmctl adds the kernel and Python, since it must name them even when there is no daemon."""

    machine: str
    distribution: str | None
    rdma_core: str | None
    adapters: tuple[AdapterFacts, ...]


@dataclass(frozen=True)
class Diagnosis:
    findings: tuple[Finding, ...]
    sa_requests: int  # what it cost
    status: StatusReport
    options: tuple[RunningOption, ...]
    system: SystemFacts | None = None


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
    addresses: tuple[tuple[str, ...], ...] = ()  # for each peer in turn, what the system's resolver has for its name
