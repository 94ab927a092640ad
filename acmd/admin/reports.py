"""The daemon's state as one report, from which acmctl, the metrics and systemd's status line draw."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import dataclass, field
from typing import Protocol

import trio

from acmd import __version__
from acmd.admin.health import Health
from acmd.admin.recorder import Recorder
from acmd.admin.statistics import Statistics
from acmd.host.os import logs
from acmd.wire.control.status import ClientCounts, KernelCounts, Problem, Severity, StatusReport


class Servers(Protocol):
    """What is needed of the servers for programs and for the kernel, which lie above this package."""

    def client_counts(self) -> ClientCounts: ...
    def kernel_counts(self) -> KernelCounts | None: ...
    def requests_by_process(self) -> Counter[tuple[int, int]]: ...  # by pid and uid


@dataclass
class Reporter:
    """Puts together what the node, the servers and the process each know of themselves."""

    statistics: Statistics
    health: Health
    servers: Servers
    recorder: Recorder
    listeners: list[str]
    simulated: bool = False
    started_at: float = field(default_factory=trio.current_time)

    def problems(self) -> list[Problem]:
        """All that is wrong just now, with the critical problems first."""
        found = (fault.as_problem() for fault in self.health.faults())
        return sorted(found, key=lambda problem: problem.severity is not Severity.CRITICAL)

    async def fresh_status(self) -> StatusReport:
        await self.health.look()
        return self.status()

    def status(self) -> StatusReport:
        return StatusReport(
            version=__version__,
            pid=os.getpid(),
            simulated=self.simulated,
            uptime_s=trio.current_time() - self.started_at,
            log_level=logs.current_level(),
            listeners=tuple(self.listeners),
            clients=self.servers.client_counts(),
            kernel=self.servers.kernel_counts(),
            requests=self.statistics.requests(),
            hosts_file_entries=self.statistics.hosts_file_entries(),
            ports=self.statistics.ports(),
            problems=tuple(self.problems()),
            faults=self.statistics.faults(),
            log_lines_lost=logs.lost_lines(),
            waits=self.recorder.waits(),
            overhearing=self.statistics.overhearing(),
        )
