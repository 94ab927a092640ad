"""Fills the history, the accounts and the histogram of waits. Cache hits never come here."""

from __future__ import annotations

import bisect
import logging
import time
from dataclasses import replace
from functools import partial

import trio

from acmd.admin.history import Accounts, History
from acmd.host.os.askers import Identifier, Identity, Process
from acmd.host.os.logs import NOTICE
from acmd.lookup.context import Observer
from acmd.lookup.errors import PassedOn, PortUnfit, ResolveError
from acmd.node.inquiry import Inquiry, LookupObserver
from acmd.wire.control.history import SLOW_S, PastEvent, PastLookup
from acmd.wire.control.status import Waits
from acmd.wire.ib import NO_GID, gid_text
from acmd.wire.question import Step
from acmd.wire.text import Trouble

log = logging.getLogger(__name__)

# From an echo's round trip to the longest wait for a table.
WAIT_BOUNDS_S = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0)
_WAITED_FOR = {
    Step.ENDPOINT: "it waited for a port to start",
    Step.ADDRESS: "it waited to learn who has the address",
    Step.PATH: "it waited for the SA",
}


class Recorder(Observer, LookupObserver):
    """The observer of ports and lookups. `run` must be running, since it finds out who the askers are."""

    def __init__(self) -> None:
        self.history = History()
        self.accounts = Accounts()
        self.started = time.time()
        self._identifier = Identifier()
        self._wait_counts = [0] * (len(WAIT_BOUNDS_S) + 1)
        self._waited_s = 0.0

    async def run(self) -> None:
        await self._identifier.run()

    def waits(self) -> Waits:
        return Waits(WAIT_BOUNDS_S, tuple(self._wait_counts), self._waited_s)

    def port_event(self, label: str, text: str) -> None:
        self.event(f"{label}: {text}")

    def event(self, text: str, at: float | None = None) -> None:
        """Remember an event. `at` is in seconds since 1970, and by default it is now."""
        at = at or time.time()
        self.history.add(PastEvent(number=0, time=at, last_time=at, count=1, kind="event", text=text))

    def sa_request(self, asker: Process) -> None:
        asker.sa_requests += 1
        self._identifier.when_known(asker, lambda identity: self.accounts.charge(identity, trio.current_time()))

    def waiting(self, inquiry: Inquiry) -> None:
        self._identifier.identify(inquiry.terms.asker)  # now, since a job that hangs may be killed before its wait ends

    def ended(self, inquiry: Inquiry, error: ResolveError | None) -> None:
        is_slow = self._count_wait(inquiry)
        if error and (is_slow or not _is_everyday(inquiry, error)):
            self._remember(inquiry, error.step, error.trouble, failed=True)
        elif is_slow:
            step = max(inquiry.waited_s, key=inquiry.waited_s.__getitem__)
            self._remember(inquiry, step, Trouble(_WAITED_FOR[step]), failed=False)

    def abandoned(self, inquiry: Inquiry, step: Step) -> None:
        if self._count_wait(inquiry):
            cause = f"{_WAITED_FOR[step]}, until the client left or acmd stopped"
            self._remember(inquiry, step, Trouble(cause), failed=True)

    def _count_wait(self, inquiry: Inquiry) -> bool:
        """Put the lookup's wait in the histogram, and return whether it was slow."""
        if not inquiry.waited_s:
            return False
        wait_s = sum(inquiry.waited_s.values())
        self._wait_counts[bisect.bisect_left(WAIT_BOUNDS_S, wait_s)] += 1
        self._waited_s += wait_s
        return wait_s > SLOW_S

    def _remember(self, inquiry: Inquiry, step: Step, trouble: Trouble, *, failed: bool) -> None:
        now = time.time()
        gid = inquiry.owner.gid if inquiry.owner else inquiry.question.dgid
        lookup = PastLookup(
            number=0,
            time=now,
            last_time=now,
            count=1,
            kind="lookup",
            dest=inquiry.question.dest_text,
            gid=None if gid == NO_GID else gid_text(gid),
            wait_s=sum(inquiry.waited_s.values()),
            step=step,
            failed=failed,
            cause=trouble.cause,
            remedy=trouble.remedy,
        )
        if source := inquiry.source:
            info = source.port.info
            lookup = replace(lookup, device=info.device, port=info.number)
        self._identifier.when_known(inquiry.terms.asker, partial(self._enter, lookup))

    def _enter(self, lookup: PastLookup, who: Identity) -> None:
        self.history.add(replace(lookup, pid=who.pid, command=who.command, uid=who.uid, user=who.user, job=who.job))
        if lookup.wait_s > SLOW_S:
            log.log(
                NOTICE,
                "slow lookup: %s %s after %.1f s, for %s; %s step%s: %s",
                lookup.dest,
                "failed" if lookup.failed else "was answered",
                lookup.wait_s,
                _described(who),
                lookup.step.value,
                f" on {lookup.device}/{lookup.port}" if lookup.device else "",
                Trouble(lookup.cause, lookup.remedy),
            )


def _is_everyday(inquiry: Inquiry, error: ResolveError) -> bool:
    """Whether it is a refusal that harms nobody, such as that of an Ethernet address. The history leaves those out."""
    if error.step is Step.ENDPOINT:
        return not isinstance(error, PortUnfit)
    return isinstance(error, PassedOn) or not inquiry.terms.may_wait


def _described(who: Identity) -> str:
    """The command is quoted, since a process chooses its own name and could pass for other facts."""
    facts = {"command": who.command and repr(who.command), "pid": who.pid, "user": who.user or who.uid, "job": who.job}
    return ", ".join(f"{name} {value}" for name, value in facts.items() if value is not None)
