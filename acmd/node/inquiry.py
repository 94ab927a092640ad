"""What the servers give the resolver, what they get back, and the hooks by which its work is observed."""

from __future__ import annotations

from collections.abc import MutableSequence
from dataclasses import dataclass, field
from typing import NamedTuple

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
    waited_s: dict[Step, float] = field(default_factory=dict)


class Tally(NamedTuple):
    """Where the hits on one answer are counted."""

    counters: RequestCounts
    uses: MutableSequence[int]
    dlid: int

    def add(self, hits: int) -> None:
        self.counters.hits += hits
        self.uses[self.dlid] += hits


class Answer(NamedTuple):
    path: bytes
    chosen_source: Address | None  # if the question gave none
    repeat_until: float  # until then a door may give it again by itself, unless it is told of an invalidation
    tally: Tally
    found: Found  # where it came from


class LookupObserver:
    """Is told of each request that is no hit, and does nothing. A subclass must neither wait nor raise."""

    def waiting(self, inquiry: Inquiry) -> None:
        """It begins to wait."""

    def ended(self, inquiry: Inquiry, error: ResolveError | None) -> None:
        """It has failed, or got its answer after a wait."""

    def abandoned(self, inquiry: Inquiry, step: Step) -> None:
        """Its client has left, or the daemon is stopping, while it waited at that step."""
