"""What the servers give the resolver, what they get back, and the hooks by which its work is observed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Final

from acmd.addresses.owners import Owner
from acmd.lookup.context import Tally
from acmd.lookup.errors import ResolveError
from acmd.lookup.pending import PendingLookup
from acmd.lookup.terms import Terms
from acmd.node.directory import Source
from acmd.paths.finder import Found
from acmd.wire.address import Address
from acmd.wire.path import PathRecord
from acmd.wire.question import Question, Step
from acmd.wire.sa import SaMad


class Inquiry:
    """One request on its way to an answer: what the client has asked, which never changes, and what has been found."""

    __slots__ = (
        "had_own_query", "kernel_would_ask", "owner", "question", "service_matters", "source", "terms", "verbatim",
        "verbatim_lookup", "waited_for_sa", "waited_s",
    )  # fmt: skip

    def __init__(self, question: Question, terms: Terms, verbatim: PathRecord | None = None) -> None:
        self.question: Final = question
        self.terms: Final = terms
        self.verbatim: Final = verbatim  # The client wants this very record put to the SA, past the cache.

        # The latest attempt has found these.
        self.source: Source | None = None
        self.owner: Owner | None = None
        self.kernel_would_ask = False  # If we refuse, the kernel takes the question over.
        self.service_matters = True  # This is False once it is known that every service gets the same path.
        self.verbatim_lookup: PendingLookup[SaMad] | None = None

        # The request has cost this so far.
        self.waited_s: dict[Step, float] = {}
        self.waited_for_sa = False
        self.had_own_query = False


@dataclass(slots=True)
class Answer:
    path: bytes
    chosen_source: Address | None  # if the question gave none
    repeat_until: float  # until then a server may give it again by itself, unless it is told of an invalidation
    tally: Tally
    dlid: int  # under which its uses are counted, or 0
    found: Found  # where it came from


class LookupObserver:
    """Base class for hooks on requests that wait or fail. Each does nothing by default, and must not wait or raise."""

    def waiting(self, inquiry: Inquiry) -> None:
        """The request begins to wait."""

    def ended(self, inquiry: Inquiry, error: ResolveError | None) -> None:
        """The request has failed, or has got its answer after a wait."""

    def abandoned(self, inquiry: Inquiry, step: Step) -> None:
        """The client has left, or the daemon is stopping, while the request waited at that step."""
