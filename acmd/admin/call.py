"""One call on the control socket: who makes it, and the way to send items back before the result."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Generic

from acmd.admin.streams import LineStream
from acmd.host.os.askers import Process
from acmd.wire.control.protocol import Item, encode_line


class Call(Generic[Item]):
    def __init__(self, stream: LineStream, caller: Process) -> None:
        self._stream = stream
        self.caller = caller

    @property
    def is_privileged(self) -> bool:
        return self.caller.uid in (0, os.geteuid())

    @property
    def restricted_to(self) -> int | None:
        """The user whose processes alone the caller may see, if not everybody's."""
        return None if self.is_privileged else self.caller.uid

    async def send_items(self, items: Iterable[Item]) -> None:
        await self._stream.send(b"".join(encode_line(item=item) for item in items))

    async def send_progress(self, done: int, total: int) -> None:
        await self._stream.send(encode_line(progress=[done, total]))
