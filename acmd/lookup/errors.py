"""Why a lookup failed, in words for an operator and as a status for a client."""

from __future__ import annotations

from acmd.wire.acm import Status
from acmd.wire.question import Step
from acmd.wire.text import Trouble


class ResolveError(Exception):
    """A lookup gave no answer. The client gets `status`, and the operator sees `trouble`."""

    def __init__(self, status: Status, step: Step, cause: str, remedy: str = "") -> None:
        super().__init__(cause)
        self.status = status
        self.step = step
        self.trouble = Trouble(cause, remedy)

    @property
    def reason(self) -> str:
        return str(self.trouble)

    def copy(self) -> ResolveError:
        """Each waiting client gets a copy, since raising one instance for all would chain their tracebacks to it."""
        return type(self)(self.status, self.step, *self.trouble)


class PassedOn(ResolveError):
    """A refusal on purpose, and no failure: the kernel can do better with this question than we can."""


class PortUnfit(ResolveError):
    """The question is for one of our own ports, but that port is down or is not in the partition."""


class PortChanged(ResolveError):
    """A port event has ended the lookup. There may well be an answer once the port is active again."""


class SaUnavailable(ResolveError):
    """The SA gave no answer. That says nothing about the thing that was asked for."""


def passed_on(cause: str) -> PassedOn:
    return PassedOn(Status.ENODATA, Step.PATH, cause)


def no_answer(trouble: Trouble) -> SaUnavailable:
    return SaUnavailable(Status.ETIMEDOUT, Step.PATH, *trouble)
