"""Address Translation Service (ATS): publishes our IP addresses as ServiceRecords at the SA, and finds others'.

It is used only with `addr_prot sa`, in place of the multicast group. Each address is one record, which names the port's
GID and takes one of the service IDs that are reserved for ATS. A record has a lease, which is renewed after a third of
its time. A node that takes over an address first deletes its former owner's record, since an address that two ports
claim has no answer.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

import trio

from acmd.base.tasks import Signal
from acmd.fabric.groups import ask_until_agreed
from acmd.fabric.sa import SaClient
from acmd.host.os.askers import DAEMON, Process
from acmd.lookup.errors import SaUnavailable
from acmd.wire import sa_records
from acmd.wire.address import Address
from acmd.wire.ib import FULL_MEMBER, Gid
from acmd.wire.sa_records import Registration

log = logging.getLogger(__name__)

LEASE_S = 1800  # a record needs a lease, since OpenSM keeps it after its port has gone


async def find_registration(sa: SaClient, address: Address, pkey: int, asker: Process = DAEMON) -> Registration | None:
    """Ask the SA which port has the address. Returns None if no port claims it, or several do."""
    reply = await sa.ask(sa_records.find_request(address, pkey), asker)
    return None if reply.status else Registration.decode(reply.data)


class Publisher:
    """Keeps one endpoint's ServiceRecords at the SA in step with its addresses.

    The addresses may change during any request, so it makes one change at a time and then compares again.
    Withdrawals go first, which keeps a service ID free for each new address.
    """

    def __init__(self, sa: SaClient, pkey: int) -> None:
        self._sa = sa
        self._pkey = pkey | FULL_MEMBER
        self._wanted: dict[Address, Gid] = {}
        self._published: dict[Address, Registration] = {}
        self._renew_at: dict[Address, float] = {}
        self._changes = Signal()
        self._publishing = trio.CancelScope()

    def want(self, addresses: Iterable[tuple[Address, Gid]]) -> None:
        self._wanted = dict(list(addresses)[: len(sa_records.SERVICE_IDS)])
        self._changes.notify()

    async def run(self) -> None:
        with self._publishing:
            while True:
                await self._sa.up()
                await self._step()

    async def _step(self) -> None:
        for address, entry in self._published.items():
            if self._wanted.get(address) != entry.gid:
                await self._withdraw(address)
                return
        for address, gid in self._wanted.items():
            if self._renew_at.get(address, -math.inf) <= trio.current_time():
                await self._publish(address, gid)
                return
        with trio.move_on_at(min(self._renew_at.values(), default=math.inf)):
            await self._changes.next.wait()

    async def _withdraw(self, address: Address) -> None:
        del self._renew_at[address]
        with suppress(SaUnavailable):  # its lease will run out
            await self._sa.ask(sa_records.withdraw_request(address, self._published.pop(address)))

    async def _publish(self, address: Address, gid: Gid) -> None:
        if address not in self._published:
            taken = {entry.service_id for entry in self._published.values()}
            entry = Registration(next(each for each in sa_records.SERVICE_IDS if each not in taken), gid, self._pkey)
            with suppress(SaUnavailable):
                # The address may have come here from a node that could not withdraw it.
                former = await find_registration(self._sa, address, self._pkey)
                if former and former != entry:
                    await self._sa.ask(sa_records.withdraw_request(address, former))
            self._published[address] = entry
        self._renew_at[address] = trio.current_time() + LEASE_S / 3
        request = sa_records.publish_request(address, self._published[address], LEASE_S)
        await ask_until_agreed(self._sa, request, partial(log.warning, "the SA will not register %s: %s", address))

    async def withdraw(self) -> None:
        self._publishing.cancel()
        for address, entry in list(self._published.items()):
            await self._sa.ask(sa_records.withdraw_request(address, entry))
