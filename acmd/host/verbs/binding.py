"""The interface of the two verbs bindings (pyverbs and ctypes), and the buffers that their queue pairs use."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Sequence
from typing import Any, Protocol

from acmd.host.interfaces import Remote
from acmd.host.verbs.libibverbs import Context, Pointer

GRH_SIZE = 40
# A packet that does not fit can fail the queue pair, so the excess of any receive goes to one shared area.
SPILL_SIZE = 4096
SEND_DEPTH = 256
POLL_BATCH = 32


class Buffers:
    """One queue pair's registered memory: slots for receives, then slots for sends, then the spill area."""

    def __init__(self, receive_depth: int, packet_size: int) -> None:
        self.packet_size = packet_size
        self.slot_size = GRH_SIZE + packet_size
        self.receive_depth = receive_depth
        self.size = (receive_depth + SEND_DEPTH) * self.slot_size + SPILL_SIZE
        self.memory = mmap.mmap(-1, self.size)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self.spill_address = self.address + self.size - SPILL_SIZE


class Completion(Protocol):
    wr_id: int
    status: int
    byte_len: int
    wc_flags: int
    slid: int
    src_qp: int
    sl: int


class RawQueuePair(Protocol):
    """A UD queue pair that is ready to send, with its queues. Only `close` waits for the firmware."""

    pointer: Pointer
    event_fd: int

    def create_handle(self, to: Remote) -> Any: ...

    def destroy_handle(self, handle: Any) -> None: ...

    def post_send(self, slot: int, size: int, flags: int, handle: Any, to: Remote) -> None: ...

    def post_receive(self, slot: int) -> None:
        """Post a receive into this slot. Its completion has the slot as `wr_id`."""

    def poll_sends(self) -> Sequence[Completion]:
        """Return at most POLL_BATCH completions, which stay valid until the next poll of this queue."""

    def poll_receives(self) -> Sequence[Completion]: ...

    def request_event(self) -> None:
        """Make `event_fd` readable at the next receive."""

    def take_event(self) -> None:
        """Read and acknowledge the event. This blocks unless `event_fd` is readable."""

    def close(self) -> None: ...


class Binding(Protocol):
    """An open adapter."""

    context: Context

    def create_queue_pair(self, port: int, pkey_index: int, buffers: Buffers) -> RawQueuePair: ...

    def close(self) -> None: ...
