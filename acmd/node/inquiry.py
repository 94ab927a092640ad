"""What the servers give the resolver, what they get back, and the hooks by which its work is observed."""

from __future__ import annotations

from dataclasses import dataclass, field

from acmd.addresses.owners import Owner
from acmd.lookup.errors import ResolveError
from acmd.lookup.terms import Terms
from acmd.node.directory import Source
from acmd.paths.finder import Found
from acmd.wire.address import Address
from acmd.wire.control.status import RequestCounts
from acmd.wire.question import Question, Step


@dataclass(slots=True)
class Inquiry(Terms):
    """One client's question on its terms, and what each step has found so far."""

    question: Question
    source: Source | None = None
    owner: Owner | None = None
    service_matters: bool = True  # False once it is known that every service gets the same path
    # The answer that lacks only an echo, and the node's count of invalidations when it was found.
    if_echoed: tuple[Answer, int] | None = None
    waited_s: dict[Step, float] = field(default_factory=dict)


@dataclass(slots=True)
class Tally:
    """Where the uses of one answer are counted."""

    counters: RequestCounts
    uses: memoryview
    dlid: int
    for_kernel: bool

    def add_hits(self, hits: int) -> None:
        """Count answers that did not wait for the SA."""
        self.counters.hits += hits
        self._add_spared(hits)
        self.uses[self.dlid] += hits

    def add_miss(self, *, own_query: bool) -> None:
        """Count an answer that waited for the SA. It may have come with a table, or with another request's query."""
        self.counters.others += 1
        self._add_spared(0 if own_query else 1)
        self.uses[self.dlid] += 1

    def _add_spared(self, queries: int) -> None:
        if self.for_kernel:
            self.counters.spared_kernel += queries
        else:
            self.counters.spared_programs += queries


@dataclass(slots=True)
class Answer:
    path: bytes
    chosen_source: Address | None  # if the question gave none
    repeat_until: float  # until then a server may give it again by itself, unless it is told of an invalidation
    tally: Tally
    found: Found  # where it came from


class LookupObserver:
    """Base class for hooks on requests that wait or fail. Each does nothing by default, and must not wait or raise."""

    def waiting(self, inquiry: Inquiry) -> None:
        """The request begins to wait."""

    def ended(self, inquiry: Inquiry, error: ResolveError | None) -> None:
        """The request has failed, or has got its answer after a wait."""

    def abandoned(self, inquiry: Inquiry, step: Step) -> None:
        """The client has left, or the daemon is stopping, while the request waited at that step."""
