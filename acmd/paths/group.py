"""acmd's multicast group in one partition, in which ports announce their tables.

There is one group for all switches, because each further group makes every later join dearer for the SM. A port joins
it once, when it starts, so that a launch need not. But it attaches a queue pair only while one of its bursts listens,
so a node that is in no job is not woken. The same queue pair carries the tables themselves, by unicast.

The SA keeps one membership for a whole port, whichever programs asked for it. So `acmd --doctor` tries a group of its
own, which differs only in its MGID, and can leave that without taking a daemon out of this one.
"""

from __future__ import annotations

import logging
import random
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial

import trio

from acmd.base.containers import TokenBucket
from acmd.base.tasks import Signal
from acmd.fabric.groups import ask_until_agreed, group_address
from acmd.fabric.sa import SaClient
from acmd.host.interfaces import DeviceError, QueuePair, Remote
from acmd.lookup.context import PortContext
from acmd.wire.format import Malformed
from acmd.wire.ib import UNICAST_LIDS, gid_text
from acmd.wire.sa_records import Group, acm_mgid, join_request
from acmd.wire.sharing import TOPIC, Kind, Message, sharing_mgid, topic_in
from acmd.wire.text import Trouble

log = logging.getLogger(__name__)

# A launch on a full subnet brings about 5,000 packets. More than this many at once, or a second, is a flood.
MAX_PACKETS = 32768
_MAX_PACKETS_PER_S = 1000
_CLOSED_FOR_S = 60.0  # after a flood, or a queue pair that failed
_TRIAL_S = 2.0


class SharingGroup:
    """The port's membership of the group, and the queue pair that exists while somebody listens."""

    def __init__(
        self, context: PortContext, sa: SaClient, pkey: int, open_queue_pair: Callable[[int], Awaitable[QueuePair]]
    ) -> None:
        self._context = context
        self._sa = sa
        self._pkey = pkey
        self._open_queue_pair = open_queue_pair
        options = context.options
        self._codes = options.min_rate_code, options.min_mtu_code
        mgid = sharing_mgid(acm_mgid(pkey, *self._codes))
        self.mgid = mgid[:-1] + bytes([mgid[-1] ^ 1]) if options.on_trial else mgid
        self._running = trio.CancelScope()
        self._sender: tuple[QueuePair, Remote] | None = None
        self._listeners_changed = Signal()
        self.listeners: dict[bytes, Callable[[Message, Remote], None]] = {}  # by topic
        self.trouble: Trouble | None = None
        context.lifetime.spawn(self._run)

    @contextmanager
    def listening(self, topic: bytes, receive: Callable[[Message, Remote], None]) -> Iterator[None]:
        self.listeners[topic] = receive
        self._listeners_changed.notify()
        try:
            yield
        finally:
            if self.listeners.get(topic) is receive:
                del self.listeners[topic]
            self._listeners_changed.notify()

    def send(self, message: Message, to: Remote | None = None) -> None:
        """Send to one port, or else to the whole group."""
        if self._sender:
            queue_pair, everyone = self._sender
            try:
                queue_pair.send(message.encode(), to or everyone)
            except DeviceError as error:  # Any packet may be lost, so this is no reason to restart the port.
                log.info("cannot send a packet for sharing a table: %s", error)

    async def try_out(self) -> Trouble | None:
        """Send to the group under a topic that nobody else has, and wait for the adapter to deliver it back."""
        message = Message(Kind.FETCHING, bytes(2) + random.randbytes(TOPIC.size - 2))  # No switch has LID 0.
        heard = trio.Event()
        with self.listening(message.topic, lambda *_: heard.set()), trio.move_on_after(_TRIAL_S):
            await self._sa.known()
            while not heard.is_set():
                self.send(message)
                await trio.sleep(_TRIAL_S / 20)
        if heard.is_set():
            return None
        return self.trouble or Trouble("a packet to the group did not come back", "see the subnet manager's log")

    def stop(self) -> None:
        """Neither ask to join nor listen any more. The port stays a member, if it has become one."""
        self._running.cancel()

    async def _run(self) -> None:
        with self._running:
            await self._serve(await self._join())

    async def _serve(self, group: Group) -> None:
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
        def refused(why: str) -> None:
            cause = f"the SA refuses to join {gid_text(self.mgid)}: {why}"
            self.trouble = Trouble(cause, "see the subnet manager's log")

        request = join_request(self._context.info.gids[0], self._pkey, *self._codes, mgid=self.mgid)
        return Group.decode((await ask_until_agreed(self._sa, request, refused)).data)

    async def _listen(self, group: Group) -> None:
        """Return when nobody listens any more, or after a flood."""
        allowance = TokenBucket(MAX_PACKETS, _MAX_PACKETS_PER_S)
        with closing(await self._open_queue_pair(self._pkey)) as queue_pair:
            await queue_pair.attach(group.mgid, group.mlid)
            self._sender = queue_pair, group_address(group)
            try:
                with trio.CancelScope() as receiving:
                    self._context.lifetime.spawn(partial(self._cancel_when_unused, receiving))
                    while allowance.take(trio.current_time()):
                        data, sender = await queue_pair.receive()
                        self._deliver(bytes(data), sender)
                    self.trouble = Trouble("the group is flooded", "look for a port that sends to it")
            finally:
                self._sender = None

    async def _cancel_when_unused(self, scope: trio.CancelScope) -> None:
        await self._listeners_changed.wait_for(lambda: not self.listeners)
        scope.cancel()

    def _deliver(self, packet: bytes, sender: Remote) -> None:
        if sender.lid in UNICAST_LIDS and (receive := self.listeners.get(topic_in(packet))):
            with suppress(Malformed):
                receive(Message.decode(packet), sender)
