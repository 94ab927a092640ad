"""Why a lookup failed, in words for an operator and as a status for a client."""

from __future__ import annotations

from acmd.wire.acm import Status
from acmd.wire.origins import Step


class ResolveError(Exception):
    """`reason` names the cause and, after a semicolon, what to check."""

    def __init__(self, status: Status, step: Step, reason: str) -> None:
        super().__init__(reason)
        self.status, self.step, self.reason = status, step, reason

    def copy(self) -> ResolveError:
        """To raise one instance for many clients would chain all their tracebacks to it."""
        return ResolveError(self.status, self.step, self.reason)
