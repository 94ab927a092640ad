"""The daemon's state as one report, from which acmctl and the metrics both draw."""

from __future__ import annotations

import os
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import trio

from acmd import __version__
from acmd.host import logs
from acmd.resolve.statistics import Statistics
from acmd.wire.status import ClientCounts, KernelCounts, Problem, ProcessRequests, Severity, StatusReport

_MOST_PROCESSES_LISTED = 32


class Doors(Protocol):
    """What is needed of the programs' doors, which lie above this package."""

    def client_counts(self) -> ClientCounts: ...
    def kernel_counts(self) -> KernelCounts | None: ...
    def requests_by_pid(self) -> Counter[int]: ...


def _process_name(pid: int) -> str:
    with suppress(OSError):
        return Path(f"/proc/{pid}/comm").read_text(errors="replace").rstrip("\n")
    return "?" if pid else "(TCP)"


@dataclass
class Reporter:
    """Puts together what the resolver, the doors and the process each know of themselves."""

    statistics: Statistics
    doors: Doors
    listeners: list[str]
    notes: list[str]  # what the daemon as a whole goes without
    simulated: bool = False
    started_at: float = field(default_factory=trio.current_time)

    def problems(self) -> list[Problem]:
        """The critical ones first."""
        found = [*self.statistics.problems(), *(Problem(Severity.WARNING, text) for text in self.notes)]
        return sorted(found, key=lambda problem: problem.severity is not Severity.CRITICAL)

    def status(self) -> StatusReport:
        return StatusReport(
            version=__version__,
            pid=os.getpid(),
            simulated=self.simulated,
            uptime_s=trio.current_time() - self.started_at,
            log_level=logs.current_level(),
            listeners=tuple(self.listeners),
            clients=self.doors.client_counts(),
            kernel=self.doors.kernel_counts(),
            requests=self.statistics.requests(),
            hosts_file_entries=self.statistics.hosts_file_entries(),
            ports=self.statistics.ports(),
            problems=tuple(self.problems()),
            faults=self.statistics.faults(),
            log_lines_lost=logs.lost_lines(),
        )

    def processes(self) -> tuple[ProcessRequests, ...]:
        """The connected processes that have asked most."""
        busiest = self.doors.requests_by_pid().most_common(_MOST_PROCESSES_LISTED)
        return tuple(ProcessRequests(pid, _process_name(pid), count) for pid, count in busiest)
