"""What the doors give the resolver, and what they get back."""

from __future__ import annotations

from collections.abc import MutableSequence
from dataclasses import dataclass, field
from typing import NamedTuple

from acmd.cache.addresses import Owner
from acmd.cache.counters import RequestCounters
from acmd.lookup.errors import PassedOn, PortUnfit, ResolveError
from acmd.lookup.flights import Wait
from acmd.lookup.paths import Found
from acmd.lookup.terms import Terms
from acmd.node.directory import Source
from acmd.wire.address import Address
from acmd.wire.origins import Step
from acmd.wire.question import Question

__all__ = ["Answer", "Inquiry", "PassedOn", "PortUnfit", "ResolveError", "Tally", "Wait"]


@dataclass(slots=True)
class Inquiry(Terms):
    """One client's question on its terms, and what each step has found so far."""

    question: Question
    source: Source | None = None
    owner: Owner | None = None
    waited_s: dict[Step, float] = field(default_factory=dict)


class Tally(NamedTuple):
    """Where the hits on one answer are counted."""

    counters: RequestCounters
    uses: MutableSequence[int]
    dlid: int

    def add(self, hits: int) -> None:
        self.counters.hits += hits
        self.uses[self.dlid] += hits


class Answer(NamedTuple):
    path: bytes
    chosen_source: Address | None  # if the question gave none
    repeat_until: float  # until then a door may give it again by itself, unless it is told of an invalidation
    renew_at: float  # a door that gives it after that should `peek`, which has it confirmed ahead
    tally: Tally
    found: Found  # where it came from
