"""`doctor` in the daemon: the resolver's findings, and those about the process itself."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from acmd.admin.checkup import Checkup
from acmd.admin.configuration import Configuration
from acmd.admin.reports import Reporter
from acmd.host.net.rdma_netlink import listening_inodes, try_a_reply
from acmd.host.os.askers import Process
from acmd.wire.control.diagnosis import NODE, Diagnosis, Finding, Outcome
from acmd.wire.question import Target


@dataclass(frozen=True)
class Doctor:
    checkup: Checkup
    reporter: Reporter
    configuration: Configuration
    netlink: socket.socket | None  # on which the kernel is served

    async def diagnose(self, peers: list[Target], asker: Process, *, with_table: bool) -> Diagnosis:
        before = asker.sa_requests
        findings = await self.checkup.run(peers, asker, with_table=with_table)
        findings += [self._registration(), *self._complaints()]
        options = tuple(self.configuration.options())
        return Diagnosis(tuple(findings), asker.sa_requests - before, self.reporter.status(), options)

    def _registration(self) -> Finding:
        finding = partial(Finding, NODE, "netlink")
        if self.reporter.simulated:
            return finding(Outcome.SKIPPED, "the subnet is simulated")
        if self.netlink is None:
            text = "the kernel's path queries are not served, so they go straight to the SA"
            return finding(Outcome.WARNING, text, "load ib_core, and restart acmd with CAP_NET_ADMIN")
        try:
            try_a_reply()
            inodes = listening_inodes()
        except OSError as error:
            text = f"the kernel refuses our replies: {error.strerror}"
            return finding(Outcome.BROKEN, text, "run acmd with CAP_NET_ADMIN, in the host's network namespace")
        if os.fstat(self.netlink.fileno()).st_ino not in inodes:
            text = "our socket is not among those that get the kernel's queries"
            return finding(Outcome.BROKEN, text, "check that acmd.socket has ListenNetlink=rdma 4")
        if len(inodes) > 1:
            text = "another program gets the kernel's queries too, and the first reply counts"
            return finding(Outcome.BROKEN, text, "find it with ss -f netlink -ap | grep rdma")
        return finding(Outcome.OK, "the kernel asks acmd alone, and takes its replies")

    def _complaints(self) -> Iterator[Finding]:
        for text in self.configuration.current().problems:
            yield Finding(NODE, "settings", Outcome.WARNING, text, "mend the file and reload, or restart if it says so")
        for cause, remedy in self.reporter.notes:
            yield Finding(NODE, "start-up", Outcome.WARNING, cause, remedy or "mend that, and restart acmd")
        if faults := self.reporter.statistics.faults():
            yield Finding(NODE, "daemon", Outcome.WARNING, f"{faults} internal error(s)", "report the trace in the log")
