"""The counts of ACM clients and kernel requests, for `acmctl status` and the metrics."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from acmd.serve.admission import user_budget
from acmd.serve.clients import Clients
from acmd.serve.kernel import KernelClients
from acmd.wire.control.status import ClientCounts, KernelCounts


@dataclass(frozen=True)
class ServingStatistics:
    clients: Clients
    kernel: KernelClients | None

    def client_counts(self) -> ClientCounts:
        return ClientCounts(
            connected=len(self.clients.connections),
            limit=user_budget().served,
            accepted=self.clients.admission.accepted,
            refused=self.clients.admission.refused,
            dropped=self.clients.dropped,
        )

    def kernel_counts(self) -> KernelCounts | None:
        return KernelCounts(**self.kernel.counts) if self.kernel else None

    def requests_by_process(self) -> Counter[tuple[int, int]]:
        requests: Counter[tuple[int, int]] = Counter()
        for client in self.clients.connections.values():
            requests[client.pid, client.uid] += self.clients.requests_by_fd[client.fd]
        return requests
