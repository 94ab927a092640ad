"""Why a lookup failed, in words for an operator and as a status for a client."""

from __future__ import annotations

from acmd.wire.acm import Status
from acmd.wire.origins import Step


class ResolveError(Exception):
    """`reason` names the cause and, after a semicolon, what to check."""

    def __init__(self, status: Status, step: Step, reason: str) -> None:
        super().__init__(reason)
        self.status = status
        self.step = step
        self.reason = reason

    def copy(self) -> ResolveError:
        """To raise one instance for many clients would chain all their tracebacks to it."""
        return type(self)(self.status, self.step, self.reason)


class PassedOn(ResolveError):
    """A refusal on purpose, and no failure: the kernel can do better with this question than we can."""


class PortUnfit(ResolveError):
    """The question is for one of our ports, which is down or lacks the partition. Other sources are just not ours."""


def passed_on(reason: str) -> PassedOn:
    return PassedOn(Status.ENODATA, Step.PATH, reason)


def no_answer(reason: object) -> ResolveError:
    """From the SA, on the path step."""
    return ResolveError(Status.ETIMEDOUT, Step.PATH, str(reason))
