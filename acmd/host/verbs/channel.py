"""The base class of queue pairs and umad channels, which reads in batches and closes without waiting.

A channel is open, then closed, then freed. Freeing it is a firmware command, which a hung adapter may never finish.
So `close` only wakes whoever waits and makes all later use fail, and leaves the freeing to the adapter's thread.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from contextlib import suppress

import trio

from acmd.host.interfaces import DeviceError, Packet, Remote
from acmd.host.os.threads import Worker


class AdapterChannel(ABC):
    """A channel is made and freed in the adapter's thread. In between, the serving thread sends and receives."""

    def __init__(self, worker: Worker, fd: int) -> None:
        self._worker = worker
        self._fd = fd
        self._arrived: deque[Packet] = deque()
        self._why_closed: str | None = None
        self.freed = False

    @abstractmethod
    def send(self, data: bytes, to: Remote, reply_within_s: float = 0) -> None: ...

    @abstractmethod
    def _collect(self) -> bool:
        """Add a batch to `_arrived`. Return True if nothing is left, so that it is safe to wait on the fd."""

    @abstractmethod
    def _note_readable(self) -> None: ...

    @abstractmethod
    def _free(self) -> None: ...

    async def _collect_large(self) -> None:
        """Add to `_arrived` a packet that `_collect` left as too large. Only a umad channel gets such packets."""
        return

    def _check_open(self) -> None:
        """A task that was already awake may get here after `close`, and must not touch what is being freed."""
        if self._why_closed:
            raise DeviceError(self._why_closed)

    async def receive(self) -> Packet:
        self._check_open()
        while not self._arrived:
            if self._collect() and not self._arrived:
                with suppress(trio.ClosedResourceError):
                    await trio.lowlevel.wait_readable(self._fd)
                self._check_open()
                self._note_readable()
                self._collect()
            else:
                await trio.lowlevel.checkpoint()  # Other tasks run between batches, so that a flood starves no one.
                self._check_open()
                if not self._arrived:
                    await self._collect_large()
                    self._check_open()
        return self._arrived.popleft()

    def close(self, reason: str = "the channel is closed") -> None:
        if not self._why_closed:
            self._why_closed = reason
            trio.lowlevel.notify_closing(self._fd)
            self._worker.submit(self.free)

    def free(self) -> None:
        """Free the channel. Call this in the adapter's thread, once nothing else uses the channel."""
        if not self.freed:
            self.freed = True
            self._free()
