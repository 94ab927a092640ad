"""What the daemon counts. Counters outlive ports and adapters, so that they never run backwards."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from acmd.wire.acm import PerfCounters, Status


@dataclass(slots=True)
class RequestCounters:
    """Of one endpoint."""

    hits: int = 0  # answered at once
    others: int = 0  # all other requests, whatever became of them
    no_data: int = 0
    errors: int = 0
    passed_on: int = 0  # refused on purpose, since the kernel can do better; no failure
    address_queries: int = 0
    address_hits: int = 0  # the GID was known, but not the path
    path_queries: int = 0

    def count_failure(self, status: Status) -> None:
        if status is Status.ENODATA:
            self.no_data += 1
        else:
            self.errors += 1


@dataclass(slots=True)
class SaCounters:
    requests: int = 0
    resends: int = 0
    timeouts: int = 0
    busy: int = 0
    redirects: int = 0
    tables: int = 0
    table_failures: int = 0
    rechecks: int = 0  # samples
    changes: int = 0
    reports: int = 0


@dataclass(slots=True)
class EchoCounters:
    sent: int = 0  # packets, repeats included
    answered: int = 0
    unanswered: int = 0


@dataclass(slots=True)
class LookupCounters:
    pending: int = 0
    shed: int = 0


@dataclass
class PortCounters:
    lookups: LookupCounters  # the whole node's
    sa: SaCounters = field(default_factory=SaCounters)
    echoes: EchoCounters = field(default_factory=EchoCounters)
    by_partition: defaultdict[int, RequestCounters] = field(default_factory=lambda: defaultdict(RequestCounters))


class Counters:
    """Of the whole node."""

    def __init__(self) -> None:
        self.lookups = LookupCounters()
        self.unrouted = RequestCounters()  # requests that reached no endpoint
        self.faults = 0  # of our own making
        self._ports: dict[tuple[str, int], PortCounters] = {}

    def count_fault(self) -> None:
        self.faults += 1

    def of_port(self, device: str, number: int) -> PortCounters:
        if (device, number) not in self._ports:
            self._ports[device, number] = PortCounters(self.lookups)
        return self._ports[device, number]

    @property
    def all_requests(self) -> list[RequestCounters]:
        return [self.unrouted, *(each for port in self._ports.values() for each in port.by_partition.values())]


def perf_counters(counted: Collection[RequestCounters]) -> PerfCounters:
    """Their sum, as ibacm has it."""
    return PerfCounters(
        errors=sum(each.errors for each in counted),
        resolves=sum(each.hits + each.others for each in counted),
        no_data=sum(each.no_data for each in counted),
        address_queries=sum(each.address_queries for each in counted),
        address_cache_hits=sum(each.address_hits for each in counted),
        route_queries=sum(each.path_queries for each in counted),
        route_cache_hits=sum(each.hits for each in counted),
    )
