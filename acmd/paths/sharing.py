"""Sharing tables with the other ports of a launch, by multicast.

A port joins the group once, but receives from it only during a burst that finds the SA crowded, so a node that is in
no job is not woken. Nobody is elected and nothing is acknowledged: a port that misses packets fetches its own table.
"""

from __future__ import annotations

import logging
import math
import random
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial

import trio

from acmd.base.tasks import Signal
from acmd.fabric.groups import ask_until_agreed, group_address
from acmd.fabric.sa import SaClient
from acmd.host.interfaces import DeviceError, QueuePair, Remote
from acmd.lookup.context import PortContext
from acmd.lookup.errors import ResolveError
from acmd.paths.burst import Burst
from acmd.paths.keys import TableKey
from acmd.paths.table import PATHS_AT_A_TIME, Table
from acmd.paths.votes import Entry, TableToShare, Votes, is_at_full_speed, sl_and_lifetime
from acmd.wire.format import Malformed
from acmd.wire.ib import GUID, MTU_BYTES, UNICAST_LIDS, Gid, gid_text
from acmd.wire.path import dlid_of, slid_of
from acmd.wire.sa_records import Group, acm_mgid, join_request
from acmd.wire.sharing import TOPIC, Kind, Message, lids_in_part, sharing_mgid, topic_of
from acmd.wire.text import Trouble

log = logging.getLogger(__name__)

MAX_LISTENERS = 4  # bursts of one port and partition
MAX_PACKETS = 32768  # in one spell of listening; twice what a hundred tables of a full subnet take
_CLOSED_FOR_S = 60.0  # after a flood, or a queue pair that failed
_LAST_PARTS = 3  # A table counts as shared when one of these has come, since any one may be lost.
_LONGEST_OBJECTION_DELAY_S = 0.2
_TRIAL_S = 2.0
# In a torus, about half of all pairs of ports have a second SL. So 16 fetchers that try two each rarely miss it.
_PAIRS_DRAWN = 2
# Each group of disputed entries costs a query, so only the largest are tried. The other peers are left to the SA.
_MOST_DISPUTES = 4
_SMALLEST_DISPUTE = 5


class _Membership:
    """The port's membership of one partition's group, and the queue pair that exists while somebody listens."""

    def __init__(
        self, context: PortContext, sa: SaClient, pkey: int, open_queue_pair: Callable[[int], Awaitable[QueuePair]]
    ) -> None:
        self._context = context
        self._sa = sa
        self._pkey = pkey
        self._open_queue_pair = open_queue_pair
        self._sender: tuple[QueuePair, Remote] | None = None
        self._listeners_changed = Signal()
        self.lids_per_part = lids_in_part(MTU_BYTES[context.options.min_mtu_code])
        self.listeners: dict[bytes, Callable[[int, Message], None]] = {}  # by topic
        self.trouble: Trouble | None = None
        context.lifetime.spawn(self._run)

    @contextmanager
    def listening(self, topic: bytes, receive: Callable[[int, Message], None]) -> Iterator[None]:
        self.listeners[topic] = receive
        self._listeners_changed.notify()
        try:
            yield
        finally:
            if self.listeners.get(topic) is receive:
                del self.listeners[topic]
            self._listeners_changed.notify()

    def send(self, message: Message) -> None:
        if self._sender:
            queue_pair, group = self._sender
            try:
                queue_pair.send(message.encode(), group)
            except DeviceError as error:  # Any packet may be lost, so this is no reason to restart the port.
                log.info("cannot send to the sharing group: %s", error)

    async def _run(self) -> None:
        group = await self._join()
        while True:
            self.trouble = None
            await self._listeners_changed.wait_for(lambda: self.listeners)
            try:
                await self._listen(group)
            except DeviceError as error:
                self.trouble = Trouble(str(error), "see dmesg")
            if self.trouble:
                self._context.report(f"tables are not shared for a minute: {self.trouble}")
                await trio.sleep(_CLOSED_FOR_S)

    async def _join(self) -> Group:
        options = self._context.options
        codes = options.min_rate_code, options.min_mtu_code
        mgid = sharing_mgid(acm_mgid(self._pkey, *codes))

        def refused(why: str) -> None:
            self.trouble = Trouble(f"the SA refuses to join {gid_text(mgid)}: {why}", "see the subnet manager's log")

        request = join_request(self._context.info.gids[0], self._pkey, *codes, mgid=mgid)
        return Group.decode((await ask_until_agreed(self._sa, request, refused)).data)

    async def _listen(self, group: Group) -> None:
        """Return when nobody listens any more, or after a flood."""
        with closing(await self._open_queue_pair(self._pkey)) as queue_pair:
            await queue_pair.attach(group.mgid, group.mlid)
            self._sender = queue_pair, group_address(group)
            try:
                with trio.CancelScope() as receiving:
                    self._context.lifetime.spawn(partial(self._cancel_when_unused, receiving))
                    for _ in range(MAX_PACKETS):
                        self._deliver(*await queue_pair.receive())
                    self.trouble = Trouble("the group is flooded", "look for a port that sends to it")
            finally:
                self._sender = None

    async def _cancel_when_unused(self, scope: trio.CancelScope) -> None:
        await self._listeners_changed.wait_for(lambda: not self.listeners)
        scope.cancel()

    def _deliver(self, packet: bytes, sender: Remote) -> None:
        try:
            message = Message.decode(packet, self.lids_per_part)
        except Malformed:
            return
        if sender.lid in UNICAST_LIDS and (receive := self.listeners.get(message.topic)):
            receive(sender.lid >> self._context.info.lmc, message)


class Listener:
    """One burst's part in sharing. `on_objection` is told why no shared table may be used in this launch."""

    def __init__(
        self,
        context: PortContext,
        membership: _Membership,
        topic: bytes,
        burst: Burst,
        on_objection: Callable[[Kind, str], None],
    ) -> None:
        self._context = context
        self._membership = membership
        self._topic = topic
        self._burst = burst
        self._on_objection = on_objection
        self._votes = Votes()
        self._sl_and_lifetime: tuple[int, int] | None = None
        self._objections: set[Kind] = set()  # those that this port has made or heard
        self._heard_objections: set[Kind] = set()
        self.begun_at = trio.current_time()
        burst.listen()

    @property
    def has_objections(self) -> bool:
        return bool(self._objections)

    async def listen_while(self, wait: Callable[[], Awaitable[None]]) -> None:
        with self._membership.listening(self._topic, self._receive):
            await wait()
        self._take_votes()

    async def take_entries(self, ask: Callable[[bytes], Awaitable[bytes | None]]) -> list[Entry]:
        """What the tables heard so far say of other ports. `ask` gets the SA's path from this port to a GUID.

        Disputed entries are grouped by which tables lack them. A group is taken if this port reaches one of its
        peers, drawn at random, at full speed.
        """
        port = self._context.info
        own_guids = {gid[GUID] for gid in port.gids}  # No echo would show that their LID is wrong.
        groups: defaultdict[frozenset[int], list[Entry]] = defaultdict(list)
        for part in self._take_votes().entries_by_part(port.lmc):
            for lacking, group in part.items():
                groups[lacking] += [(lid, guid) for lid, guid in group if guid not in own_guids]
            await trio.lowlevel.checkpoint()
        entries = groups.pop(frozenset(), [])
        for disputed in sorted(groups.values(), key=len)[-_MOST_DISPUTES:]:
            path = await ask(random.choice(disputed)[1]) if len(disputed) >= _SMALLEST_DISPUTE else None
            if path and is_at_full_speed(path, port):
                entries += disputed
        return entries

    def _take_votes(self) -> Votes:
        """From here on the port neither announces nor shares, and listens only for objections."""
        votes = self._votes
        self._votes = Votes()
        self._burst.stop_listening()
        return votes

    def _receive(self, sender: int, message: Message) -> None:
        port = self._context.info
        if sender == port.lid >> port.lmc:
            return
        if message.kind in (Kind.SECOND_SL, Kind.PORTS_DIFFER):
            self._heard_objections.add(message.kind)
            what = "a second SL or packet lifetime" if message.kind is Kind.SECOND_SL else "ephemeral ports differ"
            self.object(message.kind, f"LID {sender << port.lmc} has seen {what}")
            return
        if message.kind is Kind.TABLE:
            self._compare((message.sl, message.lifetime), f"the table of LID {sender << port.lmc}")
        if self._burst.is_listening:
            if message.kind is Kind.TABLE:
                self._votes.add(sender, message)
            is_whole = message.kind is Kind.TABLE and message.part >= message.parts - _LAST_PARTS
            self._burst.heard(sender, trio.current_time(), table=is_whole)

    def compare_answer(self, path: bytes) -> None:
        self._compare(sl_and_lifetime(path), "an answer of the SA")

    def _compare(self, seen: tuple[int, int], where: str) -> None:
        """Object if this SL and packet lifetime are not those of all the launch's paths so far."""
        self._sl_and_lifetime = self._sl_and_lifetime or seen
        if seen != self._sl_and_lifetime:
            self.object(Kind.SECOND_SL, f"{where} has a second SL or packet lifetime")

    def object(self, kind: Kind, why: str) -> None:
        if kind not in self._objections:
            self._objections.add(kind)
            self._take_votes()
            self._on_objection(kind, why)
            self._context.lifetime.spawn(partial(self._tell_others, kind))

    async def _tell_others(self, kind: Kind) -> None:
        """Thousands of ports may object at once. Short delays are exponentially rare, so only a few get to send."""
        earliness = math.log(1 - random.random()) / -math.log(len(UNICAST_LIDS))
        await trio.sleep(_LONGEST_OBJECTION_DELAY_S * max(0, 1 - earliness))
        if kind not in self._heard_objections:
            self._membership.send(Message(kind, self._topic))

    def announce(self) -> None:
        if self._burst.is_listening:
            self._membership.send(Message(Kind.ANNOUNCEMENT, self._topic))

    async def share(self, table: Table, ask_between: Callable[[Gid, Gid], Awaitable[bytes | None]]) -> None:
        """Send the port's own table to the group, or object if it has a second SL or packet lifetime.

        Ports in the centre of a torus see only one SL. So the port then asks for paths between other ports, and objects
        if one of those has a second.
        """
        is_wanted = self._burst.is_listening
        self._take_votes()  # The port has no more use for the tables of others.
        port = self._context.info
        to_share = TableToShare(port)
        for count, path in enumerate(table, 1):
            if dlid_of(path) != port.lid:  # The path from a port to itself has no lifetime.
                self._compare(sl_and_lifetime(path), "this port's table")
                if is_wanted:
                    to_share.add(path)
            if count % PATHS_AT_A_TIME == 0:
                await trio.lowlevel.checkpoint()
        if is_wanted and not self._objections:
            await self._send_parts(to_share.parts(self._membership.lids_per_part))
            with suppress(ResolveError):
                for _ in range(_PAIRS_DRAWN):
                    between = await ask_between(table.draw(), table.draw()) if table and not self._objections else None
                    if between and dlid_of(between) != slid_of(between):
                        self._compare(sl_and_lifetime(between), "a path between two other ports")
        if Kind.SECOND_SL in self._objections - self._heard_objections:
            self._membership.send(Message(Kind.SECOND_SL, self._topic))  # There are few fetchers, so none delays.

    async def _send_parts(self, parts: list[bytes]) -> None:
        assert self._sl_and_lifetime, "a port listens only after the SA has answered it"
        self._context.counters.sa.tables_shared += 1
        for number, guids in enumerate(parts):
            self._membership.send(Message(Kind.TABLE, self._topic, *self._sl_and_lifetime, number, len(parts), guids))
            await trio.lowlevel.checkpoint()


class Sharing:
    """Owns the port's memberships of the sharing groups, one for each partition that has needed one."""

    def __init__(
        self, context: PortContext, sa: SaClient, open_queue_pair: Callable[[int], Awaitable[QueuePair]]
    ) -> None:
        self._context = context
        self._sa = sa
        self._open_queue_pair = open_queue_pair
        self._memberships: dict[int, _Membership] = {}  # by P_Key

    def join(self, pkey: int) -> _Membership:
        if pkey not in self._memberships:
            self._memberships[pkey] = _Membership(self._context, self._sa, pkey, self._open_queue_pair)
        return self._memberships[pkey]

    def listener(self, name: TableKey, burst: Burst, on_objection: Callable[[Kind, str], None]) -> Listener | None:
        port = self._context.info
        membership = self.join(name.pkey)
        if len(membership.listeners) >= MAX_LISTENERS:
            return None
        topic = topic_of(name.pkey, name.qos, port.mtu_code, port.rate_code, port.lmc)
        return Listener(self._context, membership, topic, burst, on_objection)

    async def try_group(self, pkey: int) -> Trouble | None:
        """Send to the group under a topic that nobody else has, and wait for the adapter to deliver it back."""
        membership = self.join(pkey)
        message = Message(Kind.ANNOUNCEMENT, bytes(2) + random.randbytes(TOPIC.size - 2))
        heard = trio.Event()
        with membership.listening(message.topic, lambda *_: heard.set()), trio.move_on_after(_TRIAL_S):
            await self._sa.known()
            while not heard.is_set():
                membership.send(message)
                await trio.sleep(_TRIAL_S / 20)
        if heard.is_set():
            return None
        return membership.trouble or Trouble("a packet to the group did not come back", "see the subnet manager's log")
