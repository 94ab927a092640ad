"""A UD queue pair as a trio channel, over either binding.

All packets pass through one block of registered memory, which is cut into slots. Every receive slot is posted at the
start, and again as soon as its packet has been copied out. Send slots are used in a ring. A send never waits: if the
ring is full, the packet is lost, which every user of a datagram must allow for anyway.

A send needs an address handle for its destination, and the handle must last until the send is complete. The handles of
the last SEND_DEPTH destinations are kept, which covers all sends in flight.

A send that fails leaves the queue pair able to receive, but never to send again. Failures are therefore looked for
before each send, and one closes the channel, so that its owner's `receive` fails and the owner makes a new one.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from acmd.host.interfaces import DeviceError, Packet, Remote
from acmd.host.os.threads import Worker
from acmd.host.verbs import abi
from acmd.host.verbs.binding import (
    GRH_SIZE,
    POLL_BATCH,
    SEND_DEPTH,
    Binding,
    Buffers,
    Completion,
)
from acmd.host.verbs.channel import AdapterChannel
from acmd.host.verbs.libibverbs import call
from acmd.wire.ib import NO_GID, Gid

_GRH_SGID = slice(8, 24)
# Only the last of so many sends asks for a completion, which then stands for all of them.
_SENDS_PER_COMPLETION = 32


class UdQueuePair(AdapterChannel):
    """Owns a binding's queue pair, its buffers, its multicast group, and the address handles of its latest sends."""

    def __init__(
        self, worker: Worker, binding: Binding, port: int, pkey_index: int, depth: int, packet_size: int
    ) -> None:
        self._buffers = Buffers(depth, packet_size)
        self._raw = binding.create_queue_pair(port, pkey_index, self._buffers)
        super().__init__(worker, self._raw.event_fd)
        self._group: tuple[Gid, int] | None = None
        self._handles: OrderedDict[Remote, Any] = OrderedDict()
        self._sent = 0
        self._in_flight = 0
        try:
            for slot in range(depth):
                self._raw.post_receive(slot)
            self._raw.request_event()
        except DeviceError:
            self.free()
            raise

    def _handle(self, to: Remote) -> Any:
        handle = self._handles.pop(to, None)
        if handle is None:
            if len(self._handles) == SEND_DEPTH:
                self._raw.destroy_handle(self._handles.popitem(last=False)[1])
            handle = self._raw.create_handle(to)
        self._handles[to] = handle
        return handle

    def send(self, data: bytes, to: Remote, reply_within_s: float = 0) -> None:
        self._check_open()
        buffers = self._buffers
        size = len(data)
        if size > buffers.packet_size:
            raise ValueError(f"{size} bytes do not fit a datagram")
        if completions := self._raw.poll_sends():
            self._count_sent(completions)
        if self._in_flight == SEND_DEPTH:
            return  # lost, as the link might lose it
        slot = buffers.receive_depth + self._sent % SEND_DEPTH
        start = slot * buffers.slot_size
        buffers.memory[start : start + size] = data
        flags = 0 if (self._sent + 1) % _SENDS_PER_COMPLETION else abi.SEND_SIGNALED
        self._raw.post_send(slot, size, flags, self._handle(to), to)
        self._in_flight += 1
        self._sent += 1

    def _count_sent(self, completions: Sequence[Completion]) -> None:
        for completion in completions:
            if completion.status:
                self.close(f"a send failed with status {completion.status}")
                self._check_open()
        self._in_flight -= _SENDS_PER_COMPLETION * len(completions)

    def _collect(self) -> bool:
        completions = self._raw.poll_receives()
        memory = self._buffers.memory
        slot_size = self._buffers.slot_size
        for done in completions:
            if done.status not in (0, abi.WC_LOC_LEN_ERR):
                raise DeviceError(f"a receive failed with status {done.status}")
            slot = done.wr_id
            if not done.status and done.byte_len <= slot_size:
                start = slot * slot_size
                packet = memory[start : start + done.byte_len]
                gid = packet[_GRH_SGID] if done.wc_flags & abi.WC_GRH else NO_GID
                self._arrived.append(Packet(packet[GRH_SIZE:], Remote(done.slid, done.src_qp, done.sl, gid)))
            self._raw.post_receive(slot)
        return len(completions) < POLL_BATCH

    def _note_readable(self) -> None:
        self._raw.take_event()
        self._raw.request_event()

    async def attach(self, mgid: Gid, mlid: int) -> None:
        self._check_open()
        await self._worker.run(partial(self._attach, mgid, mlid))

    def _attach(self, mgid: Gid, mlid: int) -> None:
        if self._group != (mgid, mlid):
            self._detach()
            call("ibv_attach_mcast", self._raw.pointer, mgid, mlid)
            self._group = (mgid, mlid)

    def _detach(self) -> None:
        if group := self._group:
            self._group = None
            call("ibv_detach_mcast", self._raw.pointer, *group)

    def _free(self) -> None:
        # On a removed adapter these fail, and the kernel has freed everything already.
        with suppress(DeviceError):
            self._detach()
        while self._handles:
            with suppress(DeviceError):
                self._raw.destroy_handle(self._handles.popitem()[1])
        with suppress(DeviceError):
            self._raw.close()
