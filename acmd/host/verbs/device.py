"""A real adapter: its ports, its events, and channels on it. Nothing here waits for it on the serving thread.

Whatever may need the firmware runs in the adapter's own thread, one job at a time and in order. That order is what
makes closing safe: the job that frees a channel or the adapter runs only after every earlier job that uses it.
"""

from __future__ import annotations

import os
import select
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import trio

from acmd.host.interfaces import Channel, DeviceError, EventKind, PortEvent, PortInfo, QueuePair
from acmd.host.os.threads import Worker
from acmd.host.verbs import abi
from acmd.host.verbs.binding import Binding
from acmd.host.verbs.channel import AdapterChannel
from acmd.host.verbs.port_facts import PortReader
from acmd.host.verbs.queue_pair import UdQueuePair
from acmd.host.verbs.umad import CM_REPLIES, SA_REPLIES, SA_REPORTS, UmadChannel
from acmd.wire.sa import MAD_SIZE

C = TypeVar("C", bound=AdapterChannel)

_PORT_EVENTS = frozenset(EventKind)


class VerbsDevice:
    """Owns an open binding and the channels made on it. The channels are freed before the binding."""

    def __init__(self, name: str, binding: Binding, worker: Worker, waiting_events: select.epoll) -> None:
        self._binding = binding
        self._worker = worker
        self._waiting_events = waiting_events
        self._reader = PortReader(name, binding.context)
        self._channels: list[AdapterChannel] = []  # the serving thread's list, of those that were handed out
        self._made: list[AdapterChannel] = []  # the worker's list, which includes those not yet handed out
        self._closed = False
        self._event_fd = binding.context.fields.async_fd
        os.set_blocking(self._event_fd, False)
        waiting_events.register(self._event_fd, select.EPOLLIN)

    def _check_open(self) -> None:
        if self._closed:
            raise DeviceError("the adapter is closed")

    async def ports(self) -> list[PortInfo]:
        self._check_open()
        return await self._worker.run(self._reader.read)

    async def events(self) -> list[PortEvent]:
        self._check_open()
        with suppress(trio.ClosedResourceError):
            await trio.lowlevel.wait_readable(self._event_fd)
        self._check_open()
        events = []
        while event := self._binding.context.read_event():
            if event.event_type == abi.EVENT_DEVICE_FATAL:
                raise DeviceError("the adapter was removed, or has failed")
            if event.event_type in _PORT_EVENTS:
                events.append(PortEvent(event.element, EventKind(event.event_type)))
        return events

    def _make(self, make: Callable[[], C]) -> C:
        channel = make()
        self._made = [each for each in self._made if not each.freed] + [channel]
        return channel

    async def _open(self, make: Callable[[], C]) -> C:
        self._check_open()
        channel = await self._worker.run(partial(self._make, make), AdapterChannel.free)
        self._check_open()
        self._channels = [each for each in self._channels if not each.freed] + [channel]
        return channel

    async def open_queue_pair(
        self, port: PortInfo, pkey_index: int, depth: int, packet_size: int = MAD_SIZE
    ) -> QueuePair:
        return await self._open(
            partial(UdQueuePair, self._worker, self._binding, port.number, pkey_index, depth, packet_size)
        )

    async def open_umad(self, port: PortInfo, *, reports: bool = False) -> Channel:
        agent = SA_REPORTS if reports else SA_REPLIES
        return await self._open(partial(UmadChannel, self._worker, port, port.sa_pkey_index, agent))

    async def open_echo_umad(self, port: PortInfo, pkey_index: int) -> Channel:
        return await self._open(partial(UmadChannel, self._worker, port, pkey_index, CM_REPLIES))

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        for channel in self._channels:
            channel.close()
        self._waiting_events.unregister(self._event_fd)
        trio.lowlevel.notify_closing(self._event_fd)
        self._worker.submit(self._free)

    def _free(self) -> None:
        for channel in self._made:
            channel.free()
        self._binding.close()
