"""How whoever keeps the history and the accounts is told: of lookups here, and of the fabric by `Observer`."""

from __future__ import annotations

from acmd.fabric.observer import Happening, Observer
from acmd.resolve.inquiry import Inquiry, ResolveError
from acmd.wire.origins import Step

__all__ = ["Happening", "LookupObserver", "Observer"]


class LookupObserver:
    """Is told of each request that is no hit, and does nothing. A subclass must neither wait nor raise."""

    def waiting(self, inquiry: Inquiry) -> None:
        """It begins to wait."""

    def ended(self, inquiry: Inquiry, error: ResolveError | None) -> None:
        """It has failed, or got its answer after a wait."""

    def abandoned(self, inquiry: Inquiry, step: Step) -> None:
        """Its client has left, or the daemon is stopping, while it waited at that step."""
