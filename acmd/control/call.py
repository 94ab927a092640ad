"""One call on the control socket: who makes it, and the way to send items back before the result."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Generic

from acmd.control.streams import LineStream
from acmd.host.credentials import Credentials
from acmd.wire.commands import Item
from acmd.wire.control import encode_line


class Call(Generic[Item]):
    def __init__(self, stream: LineStream, caller: Credentials) -> None:
        self._stream = stream
        self.caller = caller

    @property
    def is_privileged(self) -> bool:
        return self.caller.uid in (0, os.geteuid())

    async def send_items(self, items: Iterable[Item]) -> None:
        await self._stream.send(b"".join(encode_line(item=item) for item in items))

    async def send_progress(self, done: int, total: int) -> None:
        await self._stream.send(encode_line(progress=[done, total]))
