"""librdmacm's requests that we have just refused, so that the kernel would ask in their place.

The kernel does not say for which process it asks. Its next request for the same destination is taken to be the same
lookup, which is then counted once and is put down to that process.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import trio

from acmd.host.os.askers import Process
from acmd.node.inquiry import Inquiry
from acmd.wire.ib import NO_GID, Gid

# rdma_resolve_route turns to the kernel within the same call. This allows for a node that is overloaded.
CLAIM_WITHIN_S = 1.0
MAX_REFERRALS = 16384


class _Referral(NamedTuple):
    at: float
    inquiry: Inquiry


class Referrals:
    """Owns each referral until the kernel's request claims it. `count` gets those that no request has claimed."""

    def __init__(self, count: Callable[[Inquiry], None]) -> None:
        self._count = count
        self._new: list[_Referral] = []
        self._by_dgid: dict[Gid, deque[_Referral]] = {}
        self._some = trio.Event()
        self.expected = 0  # how many requests the kernel has yet to send

    def add(self, inquiry: Inquiry) -> None:
        if self.expected >= MAX_REFERRALS:
            self._count(inquiry)
            return
        self._new.append(_Referral(trio.current_time(), inquiry))
        self.expected += 1
        self._some.set()

    def claim(self, dgid: Gid) -> Process | None:
        """The process that has waited longest for the kernel to ask about this destination, if there is one."""
        self._file_new()
        if waiting := self._by_dgid.get(dgid):
            self.expected -= 1
            return waiting.popleft().inquiry.terms.asker
        return None

    def _file_new(self) -> None:
        """Index the new referrals by GID. `add` cannot, since we may not yet have read the neighbour that has it."""
        for referral in self._new:
            self._by_dgid.setdefault(_dgid_of(referral.inquiry), deque()).append(referral)
        self._new.clear()

    async def run(self) -> None:
        while True:
            await self._some.wait()
            await trio.sleep(CLAIM_WITHIN_S)
            self._file_new()
            too_old = trio.current_time() - CLAIM_WITHIN_S
            for dgid, waiting in list(self._by_dgid.items()):
                while waiting and waiting[0].at <= too_old:
                    self.expected -= 1
                    self._count(waiting.popleft().inquiry)
                if not waiting:
                    del self._by_dgid[dgid]
            if not self.expected:
                self._some = trio.Event()


def _dgid_of(inquiry: Inquiry) -> Gid:
    dest = inquiry.question.dest
    if dest is None:
        return inquiry.question.dgid
    owner = inquiry.owner or (inquiry.source and inquiry.source.endpoint.finder.known(dest, inquiry.source.outlet))
    return owner.gid if owner else NO_GID
