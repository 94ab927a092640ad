"""What every part of the resolver shares: the host, the settings and the counters."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from acmd.config.options import Options
from acmd.config.settings import Settings
from acmd.fabric.sa import SaCounters
from acmd.host.interfaces import Host
from acmd.wire.acm import PerfCounters, Status


@dataclass(slots=True)
class Counters:
    hits: int = 0  # answered at once
    others: int = 0  # all other requests, whatever became of them
    no_data: int = 0
    errors: int = 0
    address_queries: int = 0
    address_hits: int = 0  # the GID was known, but not the path
    path_queries: int = 0

    def count_failure(self, status: Status) -> None:
        if status is Status.ENODATA:
            self.no_data += 1
        else:
            self.errors += 1


def perf_counters(all_counters: Iterable[Counters]) -> PerfCounters:
    rows = [
        (c.errors, c.hits + c.others, c.no_data, c.address_queries, c.address_hits, c.path_queries, c.hits)
        for c in all_counters
    ]
    return PerfCounters(*map(sum, zip(*rows, strict=True)))


@dataclass
class Context:
    host: Host
    settings: Settings
    # Called at once whenever an answer that was given may no longer hold.
    on_invalidation: Callable[[], None] = lambda: None
    lookups_pending: int = 0
    lookups_shed: int = 0
    # Counters outlive ports and endpoints, so that they never run backwards.
    unrouted: Counters = field(default_factory=Counters)  # requests that reached no endpoint
    endpoint_counters: defaultdict[tuple[str, int, int], Counters] = field(
        default_factory=lambda: defaultdict(Counters)
    )
    sa_counters: defaultdict[tuple[str, int], SaCounters] = field(default_factory=lambda: defaultdict(SaCounters))

    @property
    def options(self) -> Options:
        return self.settings.options

    @property
    def totals(self) -> PerfCounters:
        return perf_counters([self.unrouted, *self.endpoint_counters.values()])
