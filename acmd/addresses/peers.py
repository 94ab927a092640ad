"""One endpoint's part in ibacm's multicast protocol, by which nodes find the owner of a name or an IP address.

Every daemon in a partition joins one multicast group. A node sends WhoHas to the group, and the address's owner sends
IHave back by unicast. That reply's source gives the owner's GID, LID and queue pair, so answering needs no SA query,
and the owner can later be asked directly whether it still has the address.

Only a reply with the random ID of one of our own queries is believed. ibacm also learns from the queries that it
overhears, which lets any member of the partition plant a wrong address in it.

Any datagram may be lost, so queries are repeated, and one that cannot even be sent counts as lost.
"""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

import trio

from acmd.fabric.groups import ask_until_agreed, group_address
from acmd.fabric.sa import SaClient
from acmd.fabric.transactions import random_bits
from acmd.host.interfaces import DeviceError, QueuePair, Remote
from acmd.lookup.context import PortContext
from acmd.wire.address import Address
from acmd.wire.format import Malformed
from acmd.wire.ib import NO_GID, UNICAST_LIDS, Gid, gid_text
from acmd.wire.peer import IHave, WhoHas, decode_peer_message
from acmd.wire.sa import INVALID_GID, status_text
from acmd.wire.sa_records import Group, acm_mgid, join_request
from acmd.wire.text import Trouble

log = logging.getLogger(__name__)

# ibacm sends its first reply to the queue pair that it last overheard, so one attempt is never enough.
_FEWEST_ATTEMPTS = 3
_FIRST_RESEND_S = 0.25
_UNICAST_WAITS_S = (0.02, 0.06, 0.12)  # a client may be waiting, and a repeat wakes only one node
_ATTACH_RETRY_S = 30.0


class PeerReply(NamedTuple):
    sender: Remote
    group: Group | None  # None while our own join is still under way


class Peers:
    """Joins the endpoint's multicast groups, and asks and answers peers there. It sends nothing before `start`."""

    def __init__(self, context: PortContext, pkey: int, sa: SaClient, owns: Callable[[Address], bool]) -> None:
        self._sa = sa
        self._port = context.info
        self._pkey = pkey
        self._options = options = context.options
        self._owns = owns
        self._queue_pair: QueuePair | None = None
        self._base = acm_mgid(pkey, options.min_rate_code, options.min_mtu_code)
        self._groups: dict[Gid, Group | None] = {self._base: None}  # least preferred first
        self._waiters: dict[int, trio.MemorySendChannel[PeerReply]] = {}
        self.joined = trio.Event()
        self.refusal: Trouble | None = None  # why the group cannot be used at present
        self.off = False  # no queue pair could be opened, and none will be before the next port event

    async def start(self, open_queue_pair: Callable[[], Awaitable[QueuePair]]) -> QueuePair | None:
        """Open the queue pair for `receive` and `join`. Returns None if that fails."""
        try:
            self._queue_pair = await open_queue_pair()
        except DeviceError as error:
            self.refusal = Trouble(str(error))
            self.off = True
            log.warning(
                "%s partition %#06x: the ACM multicast protocol is off: %s", self._port.label, self._pkey, error
            )
        return self._queue_pair

    async def join(self, queue_pair: QueuePair) -> None:
        base = await self._join(self._options.min_rate_code, self._options.min_mtu_code)
        while not await self._attach(queue_pair, base):
            await trio.sleep(_ATTACH_RETRY_S)
        self.joined.set()
        log.info("%s: joined %s", self._port.label, gid_text(base.mgid))
        fastest = self._port.rate_code, self._port.mtu_code
        if self._options.route_prot == "acm" and acm_mgid(self._pkey, *fastest) != self._base:
            await self._join(*fastest)  # it is never attached, and only supplies the rate and MTU of paths

    async def _attach(self, queue_pair: QueuePair, group: Group) -> bool:
        """Return whether it worked. An adapter has room for only so many groups, and the port must go on without."""
        try:
            await queue_pair.attach(group.mgid, group.mlid)
            self.refusal = None
        except DeviceError as error:
            self.refusal = Trouble(str(error))
            log.warning("%s: cannot receive the multicast group: %s", self._port.label, error)
        return self.refusal is None

    def _send(self, message: WhoHas | IHave, to: Remote) -> None:
        if self._queue_pair:
            try:
                self._queue_pair.send(message.encode(), to)
            except DeviceError as error:  # Any packet may be lost, and whoever asks will ask again.
                log.info("%s: cannot send to LID %d: %s", self._port.label, to.lid, error)

    async def _join(self, rate_code: int, mtu_code: int) -> Group:
        mgid = acm_mgid(self._pkey, rate_code, mtu_code)

        def refused(why: str) -> None:
            remedy = "check the link's rate with iblinkinfo, then min_rate, min_mtu and the partition"
            if why == status_text(INVALID_GID):
                remedy = f"check that the port's GID, {gid_text(self._port.gids[0])}, has the SM's subnet prefix"
            self.refusal = Trouble(f"the SA refuses to join {gid_text(mgid)}: {why}", remedy)
            log.warning("%s: %s", self._port.label, self.refusal)

        reply = await ask_until_agreed(
            self._sa, join_request(self._port.gids[0], self._pkey, rate_code, mtu_code), refused
        )
        self.refusal = None
        group = self._groups[mgid] = Group.decode(reply.data)
        return group

    async def receive(self, queue_pair: QueuePair) -> None:
        while True:
            data, sender = await queue_pair.receive()
            try:
                message = decode_peer_message(bytes(data))
            except Malformed:
                continue
            if sender.gid == NO_GID or sender.gid in self._port.gids or sender.lid not in UNICAST_LIDS:
                continue
            if isinstance(message, WhoHas):
                common = [mgid for mgid in message.groups if mgid in self._groups]
                if common and self._owns(message.dest):
                    self._send(IHave(message.tid, common[-1]), sender)
            elif message.group in self._groups and (waiter := self._waiters.pop(message.tid, None)):
                waiter.send_nowait(PeerReply(sender, self._groups[message.group]))

    async def ask_by_multicast(self, source: Address, dest: Address) -> PeerReply | None:
        """Ask the whole group by multicast, which wakes every node."""
        timeout_s = self._options.timeout_s
        attempts = max(_FEWEST_ATTEMPTS, self._options.retries + 1)
        with trio.move_on_after(timeout_s):
            await self._sa.known()
            await self.joined.wait()
        waits_s = [min(timeout_s, _FIRST_RESEND_S * 3**attempt) for attempt in range(attempts - 1)]
        group = self._multicast_address()
        return await self._ask(source, dest, group, [*waits_s, timeout_s]) if group else None

    async def ask_by_unicast(self, source: Address, dest: Address, gid: Gid, lid: int, qpn: int) -> PeerReply | None:
        """Ask the last known owner, which wakes no other node."""
        base = self._groups[self._base]
        return await self._ask(source, dest, Remote(lid, qpn, base.sl if base else 0, gid), _UNICAST_WAITS_S)

    def announce(self, address: Address) -> None:
        """Ask for our own address. ibacm overhears that from a new queue pair, and replaces what it has cached."""
        if group := self._multicast_address():
            self._send(WhoHas(0, address, address, tuple(self._groups)), group)

    def _multicast_address(self) -> Remote | None:
        group = self._groups[self._base]
        return group and group_address(group)

    async def _ask(self, source: Address, dest: Address, to: Remote, waits_s: Sequence[float]) -> PeerReply | None:
        tid = random_bits(64)
        self._waiters[tid], replies = trio.open_memory_channel[PeerReply](1)
        try:
            for wait_s in waits_s:
                self._send(WhoHas(tid, dest, source, tuple(self._groups)), to)
                with trio.move_on_after(wait_s):
                    return await replies.receive()
            return None
        finally:
            self._waiters.pop(tid, None)
