"""The channels of an active port: to the SA, for echoes, for sharing tables, and to peers."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable
from functools import partial

import trio

from acmd.fabric.echoes import MAX_IN_FLIGHT
from acmd.host.interfaces import Channel, Device, DeviceError, QueuePair
from acmd.lookup.context import PortContext
from acmd.node.memory import PortMemory
from acmd.wire.sharing import LARGEST_PACKET

log = logging.getLogger(__name__)

_SA_RECEIVE_DEPTH = 128
_ECHO_RECEIVE_DEPTH = 2 * MAX_IN_FLIGHT  # It holds a reply to each echo, and a late one to its try before.
_SHARING_RECEIVE_DEPTH = 256  # It holds the parts that were asked for, and many announcements beside them.


class Channels:
    """Opens an active port's channels, and notes why any could not be opened. Most close with the active port."""

    def __init__(self, device: Device, context: PortContext, memory: PortMemory) -> None:
        self._device = device
        self._port = context.info
        self._options = context.options
        self._lifetime = context.lifetime
        self._memory = memory
        self.for_sa: dict[str, Channel] = {}  # those that may carry single requests, by name, best first
        self.umad: Channel | None = None
        self.hears_reports = False
        self.troubles: dict[str, str] = {}  # by what the port has to do without

    def note_trouble(self, lacking: str, cause: object) -> None:
        self.troubles[lacking] = f"no {lacking}: {cause}"
        log.info("%s: %s", self._port.label, self.troubles[lacking])

    async def _open(self, purpose: str, open_channel: Callable[[], Awaitable[Channel]]) -> Channel | None:
        try:
            channel = await open_channel()
        except DeviceError as error:
            self.note_trouble(purpose, error)
            return None
        self.troubles.pop(purpose, None)
        self._lifetime.at_end(channel.close)
        await trio.lowlevel.checkpoint_if_cancelled()
        return channel

    async def open_for_sa(self) -> None:
        port = self._port
        wanted = self._options.sa_transport
        if self._options.subscribe_traps:
            self.umad = await self._open("traps", partial(self._device.open_umad, port, reports=True))
            self.hears_reports = self.umad is not None
        self.umad = self.umad or await self._open("path tables", partial(self._device.open_umad, port))
        if wanted != "umad":
            depth = max(_SA_RECEIVE_DEPTH, 2 * self._options.sa_depth)
            open_queue_pair = partial(self._device.open_queue_pair, port, port.sa_pkey_index, depth)
            if queue_pair := await self._open("verbs transport", open_queue_pair):
                self.for_sa["verbs"] = queue_pair
        if wanted != "verbs" and self.umad:
            self.for_sa["umad"] = self.umad
        if not self.for_sa:
            raise DeviceError("no way to reach the SA: " + "; ".join(self.troubles.values()))

    async def open_for_echoes(self, number: int, transport: str) -> Channel | None:
        """Open a channel in that partition. It uses the transport that reaches the SA, which is known to work."""
        port = self._port
        if number not in port.partitions:
            return None
        index = port.pkeys.index(port.partitions[number])
        if transport == "verbs":
            return await self._open("echoes", partial(self._device.open_queue_pair, port, index, _ECHO_RECEIVE_DEPTH))
        return await self._open("echoes", partial(self._device.open_echo_umad, port, index))

    async def open_for_sharing(self, pkey: int) -> QueuePair:
        """Open a queue pair for shared tables. The caller must close it."""
        index = self._port.pkeys.index(pkey)
        return await self._device.open_queue_pair(self._port, index, _SHARING_RECEIVE_DEPTH, LARGEST_PACKET)

    async def open_for_peers(self, pkey: int) -> QueuePair:
        """Return the queue pair for the peer protocol. It belongs to the port's memory, and outlives an event."""
        kept = self._memory.peer_queue_pairs
        if pkey not in kept:
            index = self._port.pkeys.index(pkey)
            queue_pair = await self._device.open_queue_pair(self._port, index, self._options.recv_depth)
            if self._lifetime.ended:
                queue_pair.close()
                await trio.lowlevel.checkpoint()
            kept[pkey] = queue_pair
        return kept[pkey]
