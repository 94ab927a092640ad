"""Renewing the memo's replies that are in use, after the burst of hits that showed it, so that no hit pays for that."""

from __future__ import annotations

import math
from collections.abc import Iterable

import trio

from acmd.lookup.timing import AHEAD_DELAY_S
from acmd.node.inquiry import Inquiry
from acmd.node.resolver import Resolver
from acmd.serve.memo import Asked, Memo
from acmd.serve.requests import is_librdmacm
from acmd.wire import acm

# By then those echoes are back, also from thousands of peers.
RENEW_AGAIN_S = 1.25

_PER_TURN = 32


class Renewals:
    """Each request is attempted twice: that sets its confirmation going, and then finds it done."""

    def __init__(self, resolver: Resolver, memo: Memo) -> None:
        self._resolver = resolver
        self._memo = memo

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            while True:
                nursery.start_soon(self._renew_twice, await self._memo.due(AHEAD_DELAY_S))

    async def _renew_twice(self, due: Iterable[Asked]) -> None:
        unconfirmed = await self._renew_all(due)
        await trio.sleep(RENEW_AGAIN_S)
        await self._renew_all(unconfirmed)

    async def _renew_all(self, due: Iterable[Asked]) -> list[Asked]:
        """Returns those whose confirmation is still to come."""
        unconfirmed = []
        for count, asked in enumerate(due, 1):
            if self._renew(asked):
                unconfirmed.append(asked)
            if count % _PER_TURN == 0:
                await trio.lowlevel.checkpoint()
        return unconfirmed

    def _renew(self, asked: Asked) -> bool:
        now = trio.current_time()
        self._memo.expire(now)
        request = acm.decode_request(asked.request)
        if asked not in self._memo or not isinstance(request, acm.Resolve):
            return False
        answer = self._resolver.peek(Inquiry(request.question, librdmacm=is_librdmacm(request, asked.audience)))
        if answer is None:
            self._memo.forget(asked)
            return False
        unconfirmed = answer.renew_at <= now
        reply = acm.path_reply(asked.request, answer.path, answer.chosen_source)
        self._memo.remember(asked, reply, answer._replace(renew_at=math.inf) if unconfirmed else answer, now)
        return unconfirmed
