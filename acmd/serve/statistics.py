"""What the programs' doors report to the operators'."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from acmd.serve.admission import MAX_CLIENTS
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
            limit=MAX_CLIENTS,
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
