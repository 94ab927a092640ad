"""The control socket. Anyone may read, but only root or the daemon's own user may change anything.

What other users can cost the SA through it is bounded. An internal error in a command costs only that command.
"""

from __future__ import annotations

import json
import logging
import os
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any, Generic

import trio

from acmd.host.os.askers import Process
from acmd.host.os.sockets import credentials
from acmd.wire.control.protocol import (
    MAX_REQUEST_LINE,
    Command,
    ControlError,
    Item,
    Refusal,
    Result,
    WrongShape,
    encode_line,
    from_json,
)
from acmd.wire.text import Trouble

log = logging.getLogger(__name__)

IO_TIMEOUT_S = 60.0
# These limit connections. Root's are not limited, so that no user can keep the health check out.
MAX_PER_USER = 16
MAX_UNPRIVILEGED = 64
# The budget of SA requests for each user other than root. It covers a ping of a few racks without any wait.
USER_BURST = 256
USER_REQUESTS_PER_S = 10


class Hangup(Exception):
    """The other end has gone, or has kept us waiting too long."""


class LineTooLong(Exception):
    pass


class LineStream:
    """A connection that is read in lines of bounded length."""

    def __init__(self, connected: trio.socket.SocketType, limit: int) -> None:
        self._stream = trio.SocketStream(connected)
        self._limit = limit
        self._buffer = b""

    async def read_line(self) -> bytes:
        """The next line, or nothing at the end of the stream."""
        with trio.move_on_after(IO_TIMEOUT_S), suppress(trio.BrokenResourceError):
            await trio.lowlevel.checkpoint()
            while b"\n" not in self._buffer[: self._limit]:
                if len(self._buffer) >= self._limit:
                    raise LineTooLong
                if not (data := await self._stream.receive_some(self._limit)):
                    return b""
                self._buffer += data
            line, _, self._buffer = self._buffer.partition(b"\n")
            return line + b"\n"
        raise Hangup

    async def send(self, data: bytes) -> None:
        with trio.move_on_after(IO_TIMEOUT_S), suppress(trio.BrokenResourceError):
            await self._stream.send_all(data)
            return
        raise Hangup


class SaBudgets:
    """What each user's commands have cost the SA. A command is charged when it ends, so a budget can be overdrawn."""

    def __init__(self) -> None:
        self._full_at: dict[int, float] = {}  # by uid, for the budgets that are not full now

    def charge(self, uid: int, requests: int) -> None:
        now = trio.current_time()
        self._full_at = {user: at for user, at in self._full_at.items() if at > now}
        self._full_at[uid] = self._full_at.get(uid, now) + requests / USER_REQUESTS_PER_S

    def wait_s(self, uid: int) -> float:
        """How long it is until the user has some budget again."""
        now = trio.current_time()
        return max(0, self._full_at.get(uid, now) - now - USER_BURST / USER_REQUESTS_PER_S)


class Call(Generic[Item]):
    """One command in progress: who sent it, and the way to send items and progress back before the result."""

    def __init__(self, stream: LineStream, caller: Process, budgets: SaBudgets) -> None:
        self._stream = stream
        self._budgets = budgets
        self.caller = caller
        self.is_privileged = caller.uid in (0, os.geteuid())

    @property
    def has_budget(self) -> bool:
        """Whether the command may query the SA without going through the cache."""
        return self.is_privileged or not self._budgets.wait_s(self.caller.uid)

    async def wait_for_budget(self) -> None:
        while not self.has_budget:
            await trio.sleep(self._budgets.wait_s(self.caller.uid) + 1 / USER_REQUESTS_PER_S)

    async def send_items(self, items: Iterable[Item]) -> None:
        await self._stream.send(b"".join(encode_line(item=item) for item in items))

    async def send_progress(self, done: int, total: int) -> None:
        await self._stream.send(encode_line(progress=[done, total]))


class Handler:
    """A command with the function that carries it out. The type checker holds that function to the command's reply."""

    def __init__(self, kind: type[Command[Result, Item]], run: Callable[[Any, Call[Item]], Awaitable[Result]]) -> None:
        self.kind: type[Command[Any, Any]] = kind
        self.run: Callable[[Any, Call[Any]], Awaitable[object]] = run


class ControlServer:
    """Turns each line of a control connection into a typed command, and the command's outcome into a line."""

    def __init__(self, handlers: list[Handler], on_fault: Callable[[], None]) -> None:
        self._handlers = {handler.kind.name: handler for handler in handlers}
        self._on_fault = on_fault
        self._connections: Counter[int] = Counter()  # by uid
        self._budgets = SaBudgets()

    async def serve(self, connected: trio.socket.SocketType) -> None:
        with suppress(Hangup):
            await self._converse(LineStream(connected, MAX_REQUEST_LINE), Process(*credentials(connected)))

    async def _converse(self, stream: LineStream, caller: Process) -> None:
        unprivileged = self._connections.total() - self._connections[0]
        if caller.uid and (self._connections[caller.uid] >= MAX_PER_USER or unprivileged >= MAX_UNPRIVILEGED):
            await stream.send(_error(Refusal.FAILED, "you have too many connections to acmd", "close some"))
            return
        self._connections[caller.uid] += 1
        try:
            while line := await stream.read_line():
                await stream.send(await self._reply(Call(stream, caller, self._budgets), line))
        except LineTooLong:
            await stream.send(_error(Refusal.USAGE, f"a request is at most {MAX_REQUEST_LINE} bytes"))
        finally:
            self._connections -= Counter([caller.uid])

    async def _reply(self, call: Call[Any], line: bytes) -> bytes:
        requests_before = call.caller.sa_requests
        try:
            return encode_line(result=await self._execute(call, _parse(line)))
        except ControlError as error:
            return _error(error.kind, *error.trouble)
        except Hangup:
            raise
        except Exception:
            log.exception("a control command failed on an internal error")
            self._on_fault()
            return _error(Refusal.FAILED, "acmd met an internal error", "please report the trace in its log")
        finally:
            self._budgets.charge(call.caller.uid, call.caller.sa_requests - requests_before)

    async def _execute(self, call: Call[Any], request: dict[str, Any]) -> object:
        name = request["command"]
        if not (handler := self._handlers.get(name)):
            raise ControlError(Refusal.USAGE, f"there is no command {name!r}")
        if handler.kind.root_only and not call.is_privileged:
            raise ControlError(Refusal.DENIED, f"only root may use {name}", "try again with sudo")
        try:
            command = from_json(handler.kind, request)
        except WrongShape as error:
            raise ControlError(Refusal.USAGE, f"{name}: {error}") from None
        return await handler.run(command, call)


def _error(kind: Refusal, cause: str, remedy: str = "") -> bytes:
    return encode_line(error=str(Trouble(cause, remedy)), kind=kind, cause=cause, remedy=remedy)


def _parse(line: bytes) -> dict[str, Any]:
    try:
        request = json.loads(line)
    except (ValueError, RecursionError):
        request = None
    if not isinstance(request, dict) or not isinstance(request.get("command"), str):
        raise ControlError(Refusal.USAGE, 'a request is a JSON object, such as {"command": "status"}')
    return request
