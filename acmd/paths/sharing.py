"""Sharing a table among the ports of one switch.

Switches forward by destination, so two ports on one switch, with like links and partitions, have the same path to every
third port. One table therefore serves them all, and no port further away. Only a QoS policy can tell them apart.

1. A port that is about to fetch its table says so in the multicast group, under a topic that names its switch, link and
   partitions. The ports with the same topic put off their own fetch, and go on with queries.
2. When the table has come, the port offers it in the group. It offers it once more, for ports that lost the first
   packet or have only now begun their burst.
3. Each port that wants the table asks for it by unicast, a few parts at a time, and asks again for a part that is lost.
   Multicast would bring every port the tables of all switches.

The table that arrives is an inferred one (see `table.py`). Each peer's GUID and LID are confirmed by an echo, and all
else in a path comes from the SA's own answer to this port.

Nobody is elected, and nobody waits for another port. So whatever is lost, a port ends by fetching its own table. A port
that lies or floods costs a bounded amount: a burst takes only a few offers, and sends each part only a few times to
each of a limited number of ports.
"""

from __future__ import annotations

import math
import random
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, starmap
from typing import NamedTuple

import trio

from acmd.base.containers import batches
from acmd.base.tasks import Signal
from acmd.fabric.sa import SaClient
from acmd.fabric.switch import Switch
from acmd.host.interfaces import QueuePair, Remote
from acmd.lookup.context import PortContext
from acmd.paths.burst import Burst
from acmd.paths.group import SharingGroup
from acmd.paths.keys import TableKey
from acmd.paths.table import PATHS_AT_A_TIME, Table
from acmd.wire import sharing as wire
from acmd.wire.format import Malformed
from acmd.wire.ib import FULL_MEMBER, GUID, MTU_BYTES, NO_GID
from acmd.wire.question import Origin
from acmd.wire.sharing import ENTRY, PART_NUMBER, Kind, Message

MAX_EXCHANGES = 4  # at once, for one port and partition
SECOND_OFFER_AFTER_S = 0.2

MAX_OFFERS_TAKEN = 3
PARTS_AT_A_TIME = 32
_FIRST_WAIT_FOR_PARTS_S = 0.05  # It doubles whenever none has come.
_LONGEST_TRANSFER_S = 3.0

MAX_RECEIVERS = 256  # No switch has so many ports.
MAX_COPIES = 4  # of the table, to one port


@dataclass
class _Offer:
    """The table that this port offers, and how many parts each port has had of it."""

    given_at: float
    parts: list[bytes]
    serial: int = field(default_factory=lambda: random.getrandbits(16))
    sent_to: Counter[int] = field(default_factory=Counter)


@dataclass
class _Transfer:
    """The table that this port is taking from another."""

    sender: Remote
    offer: Message
    parts: dict[int, bytes] = field(default_factory=dict)
    age_s: float = math.inf
    arrival: Signal = field(default_factory=Signal)

    @property
    def next_parts(self) -> list[int]:
        missing = (number for number in range(self.offer.number) if number not in self.parts)
        return list(islice(missing, PARTS_AT_A_TIME))

    def has(self, numbers: list[int]) -> bool:
        return all(number in self.parts for number in numbers)


class Taker(NamedTuple):
    """Whoever a table is taken for."""

    wants_table: Callable[[], bool]
    use: Callable[[Table], None]


class Exchange:
    """One burst's part in sharing. It lasts as long as the burst."""

    def __init__(
        self,
        context: PortContext,
        sa: SaClient,
        group: SharingGroup,
        topic: bytes,
        burst: Burst,
        taker: Taker,
    ) -> None:
        self._context = context
        self._pace = sa.pace
        self._group = group
        self._topic = topic
        self._burst = burst
        self._taker = taker
        self._part_size = wire.part_size(MTU_BYTES[context.options.min_mtu_code])
        self._offer: _Offer | None = None
        self._transfer: _Transfer | None = None
        self._offers_left = MAX_OFFERS_TAKEN
        self._taken: tuple[int, int] | None = None  # the sender and serial number of the last table that came whole
        context.lifetime.spawn(self._listen)

    async def _listen(self) -> None:
        with self._group.listening(self._topic, self._receive):
            while (now := trio.current_time()) < (end := self._burst.ends_at(now)):
                await trio.sleep_until(end)

    def _receive(self, message: Message, sender: Remote) -> None:
        if self._context.info.owns_lid(sender.lid):
            return
        if message.kind is Kind.WANT:
            self._send_parts(message, sender)
        elif message.kind is Kind.PART:
            self._take_part(message, sender)
        elif self._is_of_use(message, sender):
            now = trio.current_time()
            self._burst.defer(self._pace.latency_s(now), now)
            if message.kind is Kind.OFFER and 0 < message.number <= math.ceil(wire.MAX_TABLE_BYTES / self._part_size):
                self._offers_left -= 1
                self._transfer = _Transfer(sender._replace(gid=self._gid_for(sender)), message)
                self._context.lifetime.spawn(partial(self._take_table, self._transfer))

    def _is_of_use(self, announcement: Message, sender: Remote) -> bool:
        is_new = (sender.lid, announcement.serial) != self._taken
        return is_new and self._offers_left > 0 and self._transfer is None and self._taker.wants_table()

    def _gid_for(self, sender: Remote) -> bytes:
        """A multicast always has a GRH, but a packet to a port on the same switch needs one only if the ports do."""
        return sender.gid if self._context.info.grh_required else NO_GID

    # ---- Giving ----

    def announce_fetch(self) -> None:
        self._group.send(Message(Kind.FETCHING, self._topic))

    async def offer(self, table: Table) -> None:
        if table.class_count > wire.MAX_CLASSES or len(table) > wire.MAX_ENTRIES:
            return
        pieces = [wire.encode_classes(table.classes)]
        for batch in batches(table.entries(), PATHS_AT_A_TIME):
            pieces.append(b"".join(starmap(ENTRY.pack, batch)))
            await trio.lowlevel.checkpoint()
        data = b"".join(pieces)
        parts = [data[at : at + self._part_size] for at in range(0, len(data), self._part_size)]
        self._offer = _Offer(table.given_at, parts)
        message = Message(Kind.OFFER, self._topic, self._offer.serial, len(parts))
        self._group.send(message)
        await trio.sleep(SECOND_OFFER_AFTER_S)
        self._group.send(message)

    def _send_parts(self, want: Message, to: Remote) -> None:
        offer = self._offer
        if offer is None or want.serial != offer.serial:
            return
        age_s = trio.current_time() - offer.given_at
        if age_s > wire.OLDEST_TABLE_S or (to.lid not in offer.sent_to and len(offer.sent_to) >= MAX_RECEIVERS):
            return
        self._context.counters.sa.tables_shared += not offer.sent_to
        numbers = [number for (number,) in islice(PART_NUMBER.iter_unpack(want.data), PARTS_AT_A_TIME)]
        offer.sent_to[to.lid] += len(numbers)
        if offer.sent_to[to.lid] <= MAX_COPIES * len(offer.parts):
            for number in numbers:
                if number < len(offer.parts):
                    age_ms = math.ceil(age_s * 1000)
                    part = Message(Kind.PART, self._topic, offer.serial, number, age_ms, offer.parts[number])
                    self._group.send(part, to)

    # ---- Taking ----

    def _take_part(self, part: Message, sender: Remote) -> None:
        transfer = self._transfer
        if transfer is None or (sender.lid, part.serial) != (transfer.sender.lid, transfer.offer.serial):
            return
        if part.number < transfer.offer.number and len(part.data) <= self._part_size:
            transfer.parts[part.number] = part.data
            transfer.age_s = min(transfer.age_s, part.age_ms / 1000)
            transfer.arrival.notify()

    async def _take_table(self, transfer: _Transfer) -> None:
        begun = trio.current_time()
        table = None
        with trio.move_on_after(_LONGEST_TRANSFER_S):
            await self._ask_for_parts(transfer)
        if not transfer.next_parts:
            # Each part left its sender after `begun`, so this never makes the table seem younger than it is.
            table = await self._decode(transfer, begun - transfer.age_s)
            self._taken = transfer.sender.lid, transfer.offer.serial
        self._transfer = None
        if table and self._taker.wants_table():  # The port's own table may have come meanwhile.
            self._taker.use(table)

    async def _ask_for_parts(self, transfer: _Transfer) -> None:
        wait_s = _FIRST_WAIT_FOR_PARTS_S
        while numbers := transfer.next_parts:
            parts_before = len(transfer.parts)
            data = b"".join(map(PART_NUMBER.pack, numbers))
            self._group.send(Message(Kind.WANT, self._topic, transfer.offer.serial, data=data), transfer.sender)
            with trio.move_on_after(wait_s):
                await transfer.arrival.wait_for(partial(transfer.has, numbers))
            if len(transfer.parts) == parts_before:
                wait_s *= 2

    async def _decode(self, transfer: _Transfer, given_at: float) -> Table | None:
        table = Table(Origin.SHARED_TABLE, given_at, is_inferred=True)
        try:
            classes, entries = wire.split_table(b"".join(part for _, part in sorted(transfer.parts.items())))
            if [table.add_class(path) for path in classes] != list(range(len(classes))):
                raise Malformed("a table has a class twice")
        except Malformed as error:
            self._context.report(f"the table from LID {transfer.sender.lid} is not used: {error}")
            return None
        for batch in batches(ENTRY.iter_unpack(entries), PATHS_AT_A_TIME):
            table.add_entries(batch)
            await trio.lowlevel.checkpoint()
        table.forget((), [transfer.sender.lid])  # The sender's path to itself is like no other port's path to it.
        return table


class Sharing:
    """Owns the port's memberships of the sharing groups, one for each partition."""

    def __init__(
        self,
        context: PortContext,
        sa: SaClient,
        switch: Switch,
        open_queue_pair: Callable[[int], Awaitable[QueuePair]],
    ) -> None:
        self._context = context
        self._sa = sa
        self._switch = switch
        self._open_queue_pair = open_queue_pair
        self._groups: dict[int, SharingGroup] = {}  # by P_Key

    def group(self, pkey: int) -> SharingGroup:
        """The partition's group. The first call joins it."""
        if pkey not in self._groups:
            self._groups[pkey] = SharingGroup(self._context, self._sa, pkey, self._open_queue_pair)
        return self._groups[pkey]

    def _can_share(self, pkey: int) -> bool:
        """Two limited members of a partition cannot hear each other."""
        return self._switch.lid is not None and bool(pkey & FULL_MEMBER)

    async def join(self, pkey: int) -> None:
        """Join ahead of any launch, in which that would lengthen the SA's queue."""
        await self._switch.first_try.wait()
        if self._can_share(pkey):
            self.group(pkey)

    def exchange(self, name: TableKey, burst: Burst, taker: Taker) -> Exchange | None:
        """Begin to share for this burst, if the port can. An alias GUID's paths need not be those of the port."""
        port = self._context.info
        if self._context.options.on_trial or not self._can_share(name.pkey) or name.sgid[GUID] != port.gids[0][GUID]:
            return None
        group = self.group(name.pkey)
        if len(group.listeners) >= MAX_EXCHANGES:
            return None
        topic = wire.topic_of(
            port.partitions.values(),
            name.qos,
            switch_lid=self._switch.lid or 0,
            pkey=name.pkey,
            mtu_code=port.mtu_code,
            rate_code=port.rate_code,
            lmc=port.lmc,
            grh_required=port.grh_required,
        )
        return Exchange(self._context, self._sa, group, topic, burst, taker)
