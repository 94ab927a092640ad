"""The daemon's state as one report, from which acmctl and the metrics both draw."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

import trio

from acmd import __version__
from acmd.admin.accounts import OTHER_USERS
from acmd.admin.recorder import Recorder
from acmd.admin.statistics import Statistics
from acmd.host.os import logs
from acmd.host.os.askers import command_of
from acmd.wire.control.activity import MOST_PROCESSES, Activity, ProcessRequests
from acmd.wire.control.status import ClientCounts, KernelCounts, Problem, Severity, StatusReport
from acmd.wire.text import Trouble


class Doors(Protocol):
    """What is needed of the programs' doors, which lie above this package."""

    def client_counts(self) -> ClientCounts: ...
    def kernel_counts(self) -> KernelCounts | None: ...
    def requests_by_process(self) -> Counter[tuple[int, int]]: ...  # by pid and uid


@dataclass
class Reporter:
    """Puts together what the resolver, the doors and the process each know of themselves."""

    statistics: Statistics
    doors: Doors
    recorder: Recorder
    listeners: list[str]
    notes: list[Trouble]  # what the daemon as a whole goes without
    simulated: bool = False
    started_at: float = field(default_factory=trio.current_time)

    def problems(self) -> list[Problem]:
        """The critical ones first."""
        found = [*self.statistics.problems(), *(Problem(Severity.WARNING, str(note)) for note in self.notes)]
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
            waits=self.recorder.waits(),
        )

    def activity(self, reader: int | None) -> Activity:
        """With the uid of a `reader`, other users' processes are given as one."""
        accounts = self.recorder.accounts.busiest(trio.current_time(), reader)
        return Activity(self.status(), tuple(self._busiest_processes(reader)), accounts)

    def _busiest_processes(self, reader: int | None) -> Iterator[ProcessRequests]:
        shown: Counter[int] = Counter()
        hidden = 0
        for (pid, uid), count in self.doors.requests_by_process().items():
            if not pid or reader in (None, uid):
                shown[pid] += count
            else:
                hidden += count
        for pid, count in shown.most_common(MOST_PROCESSES):
            name = command_of(pid) if pid else "(TCP)"
            yield ProcessRequests(pid, name or "?", count)
        if hidden:
            yield ProcessRequests(0, OTHER_USERS, hidden)
