"""The control socket. Anyone may read; only root, or the daemon's own user, may change anything.

A fault of ours in a command costs only that command.
"""

from __future__ import annotations

import json
import logging
import socket
from collections import Counter
from collections.abc import Callable
from typing import Any

from acmd.admin.call import Call
from acmd.admin.commands import Handler
from acmd.admin.streams import Hangup, LineStream, LineTooLong, serve_lines
from acmd.host.os.askers import Process
from acmd.host.os.sockets import credentials
from acmd.wire.control.protocol import MAX_REQUEST_LINE, ControlError, Refusal, WrongShape, encode_line, from_json

log = logging.getLogger(__name__)

# Connections. Root's are not limited, so that no user can keep the health check out.
MAX_PER_USER = 16
MAX_UNPRIVILEGED = 64


class ControlServer:
    """Owns the control connections, and turns each line into a typed command and its outcome into a line."""

    def __init__(self, handlers: list[Handler], on_fault: Callable[[], None]) -> None:
        self._handlers = {handler.kind.name: handler for handler in handlers}
        self._on_fault = on_fault
        self._held: Counter[int] = Counter()  # by uid

    async def serve(self, listener: socket.socket) -> None:
        await serve_lines(listener, MAX_REQUEST_LINE, self._converse)

    async def _converse(self, stream: LineStream) -> None:
        caller = Process(*credentials(stream.socket))
        unprivileged = self._held.total() - self._held[0]
        if caller.uid and (self._held[caller.uid] >= MAX_PER_USER or unprivileged >= MAX_UNPRIVILEGED):
            await stream.send(_error(Refusal.FAILED, "you have too many connections to acmd; close some"))
            return
        self._held[caller.uid] += 1
        try:
            while line := await stream.read_line():
                await stream.send(await self._reply(Call(stream, caller), line))
        except LineTooLong:
            await stream.send(_error(Refusal.USAGE, f"a request is at most {MAX_REQUEST_LINE} bytes"))
        finally:
            self._held -= Counter([caller.uid])

    async def _reply(self, call: Call[Any], line: bytes) -> bytes:
        try:
            return encode_line(result=await self._execute(call, _parse(line)))
        except ControlError as error:
            return _error(error.kind, str(error))
        except Hangup:
            raise
        except Exception:
            log.exception("a control command failed on an internal error")
            self._on_fault()
            return _error(Refusal.FAILED, "acmd met an internal error; please report the trace in its log")

    async def _execute(self, call: Call[Any], request: dict[str, Any]) -> object:
        name = request["command"]
        if not (handler := self._handlers.get(name)):
            raise ControlError(Refusal.USAGE, f"there is no command {name!r}")
        if handler.kind.root_only and not call.is_privileged:
            raise ControlError(Refusal.DENIED, f"only root may use {name}; try again with sudo")
        try:
            command = from_json(handler.kind, request)
        except WrongShape as error:
            raise ControlError(Refusal.USAGE, f"{name}: {error}") from None
        return await handler.run(command, call)


def _error(kind: Refusal, text: str) -> bytes:
    return encode_line(error=text, kind=kind)


def _parse(line: bytes) -> dict[str, Any]:
    try:
        request = json.loads(line)
    except (ValueError, RecursionError):
        request = None
    if not isinstance(request, dict) or not isinstance(request.get("command"), str):
        raise ControlError(Refusal.USAGE, 'a request is a JSON object, such as {"command": "status"}')
    return request
