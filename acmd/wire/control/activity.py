"""Who asks most. Field names are the keys of `acmctl top --json`: never rename one."""

from __future__ import annotations

from dataclasses import dataclass

from acmd.wire.control.protocol import Command
from acmd.wire.control.status import StatusReport

MOST_PROCESSES = 32  # of those connected, the busiest


@dataclass(frozen=True)
class ProcessRequests:
    pid: int
    name: str
    requests: int


@dataclass(frozen=True)
class SaAccount:
    """The SA requests of all processes that have these in common. None: it is not known."""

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
