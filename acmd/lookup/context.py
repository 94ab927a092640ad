"""What all the parts of an active port share: its facts, options, counters, lifetime and observer."""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import trio

from acmd.base.tasks import Lifetime
from acmd.config.options import Options
from acmd.host.interfaces import PortInfo
from acmd.host.os.askers import Process
from acmd.wire.acm import PerfCounters
from acmd.wire.control.status import EchoCounts, RequestCounts, SaCounts
from acmd.wire.ib import Gid

log = logging.getLogger(__name__)


@dataclass(slots=True)
class LookupCounters:
    pending: int = 0
    shed: int = 0  # refused, because a limit was reached


@dataclass
class PortCounters:
    lookups: LookupCounters  # the whole node's
    sa: SaCounts = field(default_factory=SaCounts)
    echoes: EchoCounts = field(default_factory=EchoCounts)
    by_partition: defaultdict[int, RequestCounts] = field(default_factory=lambda: defaultdict(RequestCounts))


@dataclass(slots=True)
class Tally:
    """Where one endpoint's answers are counted: either those to the kernel, or those to programs."""

    counters: RequestCounts
    uses: memoryview  # by DLID
    for_kernel: bool

    def add_hits(self, dlid: int, hits: int) -> None:
        """Count answers that did not wait for the SA."""
        self.counters.hits += hits
        self._add_spared(hits)
        self.uses[dlid] += hits

    def add_miss(self, dlid: int, *, own_query: bool) -> None:
        """Count an answer that waited for the SA. It may have come with a table, or with another request's query."""
        self.counters.others += 1
        self._add_spared(0 if own_query else 1)
        self.uses[dlid] += 1

    def _add_spared(self, queries: int) -> None:
        if self.for_kernel:
            self.counters.spared_kernel += queries
        else:
            self.counters.spared_programs += queries


class Counters:
    """The counters of the whole node. They outlive ports and adapters, so that they never run backwards."""

    def __init__(self) -> None:
        self.lookups = LookupCounters()
        self.unrouted = RequestCounts()  # requests that reached no endpoint
        self.faults = 0  # the daemon's own errors
        self.last_fault_at = -math.inf
        self._ports: dict[tuple[str, int], PortCounters] = {}

    def count_fault(self) -> None:
        self.faults += 1
        self.last_fault_at = trio.current_time()

    def of_port(self, device: str, number: int) -> PortCounters:
        if (device, number) not in self._ports:
            self._ports[device, number] = PortCounters(self.lookups)
        return self._ports[device, number]

    @property
    def all_requests(self) -> list[RequestCounts]:
        return [self.unrouted, *(each for port in self._ports.values() for each in port.by_partition.values())]


def perf_counters(counted: Collection[RequestCounts]) -> PerfCounters:
    """The sum of these counts, under the names that ibacm gives them."""
    return PerfCounters(
        errors=sum(each.errors for each in counted),
        resolves=sum(each.hits + each.others for each in counted),
        no_data=sum(each.no_data for each in counted),
        address_queries=sum(each.address_queries for each in counted),
        address_cache_hits=sum(each.address_hits for each in counted),
        route_queries=sum(each.path_queries for each in counted),
        route_cache_hits=sum(each.hits for each in counted),
    )


class Observer:
    """Base class for event hooks, all of which do nothing by default. A hook must neither wait nor raise."""

    def sa_request(self, asker: Process) -> None:
        """One request has gone to the SA. Each resend counts."""

    def port_event(self, label: str, text: str) -> None:
        """Something that belongs in the history has happened on the port with this label."""

    def path_changed(self, label: str, peer: Gid, text: str) -> None:
        """The same for a changed path, which belongs in the log too. `text` has the peer's GID, but not its name."""


@dataclass(frozen=True)
class PortContext:
    """One active port, as its parts see it. A port event ends `lifetime`, and the next active port gets a new one."""

    info: PortInfo
    options: Options
    counters: PortCounters
    lifetime: Lifetime
    observer: Observer
    invalidate: Callable[[], None]  # to be called at once when an answer that was given may no longer hold

    def report(self, text: object, level: int = logging.INFO) -> None:
        """Put an event of this port in the log and in the history."""
        log.log(level, "%s: %s", self.info.label, text, stacklevel=2)  # The log limits the rate of each caller.
        self.observer.port_event(self.info.label, str(text))
