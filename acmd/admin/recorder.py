"""Fills the history, its part of the log, the accounts and the histogram of waits. Cache hits never come here."""

from __future__ import annotations

import bisect
import logging
import time
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import trio

from acmd.admin.history import Accounts, History
from acmd.admin.names import Names
from acmd.base.containers import TokenBucket
from acmd.base.tasks import Backlog
from acmd.host.os.askers import DAEMON, Identifier, Identity, Process
from acmd.host.os.logs import NOTICE
from acmd.lookup.context import Observer
from acmd.lookup.errors import PassedOn, PortUnfit, ResolveError
from acmd.node.inquiry import Inquiry, LookupObserver
from acmd.wire.control.history import SLOW_S, PastEvent, PastLookup
from acmd.wire.control.status import Waits
from acmd.wire.ib import NO_GID, Gid, gid_text, parse_gid
from acmd.wire.question import Step, local_port_text
from acmd.wire.text import Trouble

log = logging.getLogger(__name__)

# From an echo's round trip to the longest wait for a table.
WAIT_BOUNDS_S = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0)
_WAITED_FOR = {
    Step.ENDPOINT: "it waited for a port to start",
    Step.ADDRESS: "it waited to learn who has the address",
    Step.PATH: "it waited for the SA",
}
# A search for names goes through every known address. It is made no more often than the log would take its lines.
_SEARCHES_AT_ONCE = 20
_SEARCHES_PER_S = 1 / 30
_BETWEEN_SEARCHES_S = 0.5


class _Line(NamedTuple):
    kind: str  # the format, since the log limits the rate of each
    text: str
    gid: str | None  # of the peer whose name is to follow it in the text


class Recorder(Observer, LookupObserver):
    """The observer of ports and lookups. `run` must be running, since it finds out who the askers are."""

    def __init__(self) -> None:
        self.history = History()
        self.accounts = Accounts()
        self.started = time.time()
        self._identifier = Identifier()
        self._lines: Backlog[_Line] = Backlog()
        self._wait_counts = [0] * (len(WAIT_BOUNDS_S) + 1)
        self._waited_s = 0.0

    async def run(self, names: Names) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._identifier.run)
            nursery.start_soon(self._write_log, names)

    def waits(self) -> Waits:
        return Waits(WAIT_BOUNDS_S, tuple(self._wait_counts), self._waited_s)

    def port_event(self, label: str, text: str) -> None:
        self.event(f"{label}: {text}", topic=label)

    def path_changed(self, label: str, peer: Gid, text: str) -> None:
        self.event(f"{label}: {text}", gid=gid_text(peer), topic="changed paths")
        self._lines.add(_Line("%s", f"{label}: {text}", gid_text(peer)))

    def event(self, text: str, at: float | None = None, gid: str | None = None, topic: str = "") -> None:
        """Remember an event. `at` is in seconds since 1970, and by default it is now."""
        at = at or time.time()
        self.history.add(PastEvent(number=0, time=at, last_time=at, count=1, kind="event", text=text, gid=gid), topic)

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
        entry = replace(lookup, pid=who.pid, command=who.command, uid=who.uid, user=who.user, job=who.job)
        is_new = self.history.add(entry)
        if entry.wait_s > SLOW_S:
            kind = "slow lookup: %s"
        elif is_new:  # A program that asks again and again must not use up the log's rate.
            kind = "failed lookup: %s"
        else:
            return
        outcome = f"{'failed' if entry.failed else 'was answered'} after {entry.wait_s:.1f} s, for {_described(who)}"
        step = f"{entry.step.value} step" + (f" on {local_port_text(entry.device, entry.port)}" if entry.device else "")
        text = f"{entry.dest} {outcome}; {step}: {Trouble(entry.cause, entry.remedy)}"
        self._lines.add(_Line(kind, text, entry.gid if entry.gid == entry.dest else None))

    async def _write_log(self, names: Names) -> None:
        """The history is lost at a restart, so the log gets its failures too. Names cost the SA nothing here."""
        searches = TokenBucket(_SEARCHES_AT_ONCE, _SEARCHES_PER_S)
        lines: list[_Line] = []
        try:
            while True:
                lines = await self._lines.take()
                gids = [parse_gid(line.gid) for line in lines if line.gid]
                found = (
                    await names.find(gids, DAEMON, ask_sa=False) if gids and searches.take(trio.current_time()) else []
                )
                _log(lines, {peer.gid: peer.name for peer in found})
                lines = []
                await trio.sleep(_BETWEEN_SEARCHES_S)
        finally:
            _log(lines + self._lines.take_nowait(), {})


def _log(lines: list[_Line], names: dict[str, str]) -> None:
    for kind, text, gid in lines:
        log.log(NOTICE, kind, text.replace(gid, f"{gid} ({names[gid]})", 1) if gid and gid in names else text)


def _is_everyday(inquiry: Inquiry, error: ResolveError) -> bool:
    """Whether it is a refusal that harms nobody, such as that of an Ethernet address. The history leaves those out."""
    if error.step is Step.ENDPOINT:
        return not isinstance(error, PortUnfit)
    return isinstance(error, PassedOn) or not inquiry.terms.may_wait


def _described(who: Identity) -> str:
    """The command is quoted, since a process chooses its own name and could pass for other facts."""
    facts = {"command": who.command and repr(who.command), "pid": who.pid, "user": who.user or who.uid, "job": who.job}
    return ", ".join(f"{name} {value}" for name, value in facts.items() if value is not None)
