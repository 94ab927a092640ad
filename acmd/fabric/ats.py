"""Keeping one port's IP addresses in the SA's service records, and finding other ports' there."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable
from contextlib import suppress

import trio

from acmd.fabric.sa import SaClient, SaUnavailable
from acmd.fabric.standing import insist
from acmd.wire import ats
from acmd.wire.address import Address
from acmd.wire.ats import Registration
from acmd.wire.ib import FULL_MEMBER, Gid

log = logging.getLogger(__name__)

LEASE_S = 1800  # OpenSM keeps a record after its port has gone


async def find_registration(sa: SaClient, address: Address, pkey: int) -> Registration | None:
    """None if no port claims the address, or several do."""
    reply = await sa.ask(ats.find_request(address, pkey))
    return None if reply.status else Registration.decode(reply.data)


class Publisher:
    def __init__(self, sa: SaClient, pkey: int) -> None:
        self._sa, self._pkey = sa, pkey | FULL_MEMBER
        self._wanted: dict[Address, Gid] = {}
        self._published: dict[Address, Registration] = {}
        self._changed = trio.Event()
        self._publishing = trio.CancelScope()

    def want(self, addresses: Iterable[tuple[Address, Gid]]) -> None:
        self._wanted = dict(list(addresses)[: len(ats.SERVICE_IDS)])
        self._changed.set()

    async def run(self) -> None:
        with self._publishing:
            await self._keep_published()

    async def _keep_published(self) -> None:
        renew_at = -math.inf
        while True:
            self._changed = trio.Event()
            if renewing := trio.current_time() >= renew_at:
                renew_at = trio.current_time() + LEASE_S / 3
            await self._sa.up()
            for address, entry in list(self._published.items()):
                if self._wanted.get(address) != entry.gid:
                    with suppress(SaUnavailable):  # its lease will run out
                        await self._sa.ask(ats.withdraw_request(address, self._published.pop(address)))
            for address, gid in self._wanted.items():
                if renewing or address not in self._published:
                    await self._publish(address, gid)
            with trio.move_on_at(renew_at):
                await self._changed.wait()

    async def _publish(self, address: Address, gid: Gid) -> None:
        if address not in self._published:
            taken = {entry.service_id for entry in self._published.values()}
            entry = Registration(next(each for each in ats.SERVICE_IDS if each not in taken), gid, self._pkey)
            with suppress(SaUnavailable):
                # The address may have come here from a node that could not withdraw it.
                former = await find_registration(self._sa, address, self._pkey)
                if former and former != entry:
                    await self._sa.ask(ats.withdraw_request(address, former))
            self._published[address] = entry
        request = ats.publish_request(address, self._published[address], LEASE_S)
        await insist(self._sa, request, lambda why: log.warning("the SA will not register %s: %s", address, why))

    async def withdraw(self) -> None:
        self._publishing.cancel()
        for address, entry in list(self._published.items()):
            await self._sa.ask(ats.withdraw_request(address, entry))
