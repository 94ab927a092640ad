"""Reading the configuration again: one reading at a time, none of which can hang the daemon or a later one."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field

import trio

from acmd.config.settings import Settings
from acmd.host.os.memory import free_bytes
from acmd.host.os.threads import start_thread
from acmd.wire.control.protocol import ControlError, Refusal

log = logging.getLogger(__name__)

BLOCKED_S = 5.0  # a reader that has done no work for so long is given up
MAX_BLOCKED_READERS = 16  # a thread cannot be made to return
_WORK_S = 0.001  # of processor time
_HOSTS_SHARE = 0.5  # of the free memory; the rest is for serving
_GATHER_S = 0.1  # signals that come in a burst are one request
_THREAD = "settings"


class Unreadable(Exception):
    """The files gave no settings. Its text names the cause and the next step."""


def read_unless_blocked(read: Callable[..., Settings]) -> Settings:
    """Blocks for as long as the reader works, since a large file on a busy node is slow and yet good."""
    if sum(thread.name == _THREAD for thread in threading.enumerate()) >= MAX_BLOCKED_READERS:
        raise Unreadable(f"{MAX_BLOCKED_READERS} readings of the files are still blocked; restart acmd")
    outcome: Future[Settings] = Future()
    clocks = []

    def work() -> None:
        clocks.append(time.pthread_getcpuclockid(threading.get_ident()))
        try:
            outcome.set_result(read(_HOSTS_SHARE * free_bytes()))
        except Exception as error:
            outcome.set_exception(error)

    reader = start_thread(_THREAD, work)
    worked_s = 0.0
    idle_s = 0.0
    while idle_s < BLOCKED_S:
        reader.join(BLOCKED_S / 10)
        if outcome.done():
            return outcome.result()
        idle_s += BLOCKED_S / 10
        with suppress(OSError):  # the thread has just ended
            if clocks and time.clock_gettime(clocks[0]) > worked_s + _WORK_S:
                worked_s = time.clock_gettime(clocks[0])
                idle_s = 0
    raise Unreadable(f"a configuration file gave nothing for {BLOCKED_S:g} s; look for a pipe or a hung mount")


@dataclass
class _Round:
    """One reading, and its outcome for all who asked before it began."""

    wanted: trio.Event = field(default_factory=trio.Event)
    done: trio.Event = field(default_factory=trio.Event)
    problems: list[str] = field(default_factory=list)
    failure: str | None = None


class Reloads:
    """Owns the task that reloads. Requests that come while it reads share the next reading."""

    def __init__(self, read: Callable[..., Settings], apply: Callable[[Settings], Awaitable[list[str]]]) -> None:
        self._read = read
        self._apply = apply
        self._next = _Round()

    def request(self) -> None:
        self._next.wanted.set()

    async def reload(self) -> list[str]:
        """What is wrong with the files, once they have taken effect."""
        ours = self._next
        ours.wanted.set()
        await ours.done.wait()
        if ours.failure:
            raise ControlError(Refusal.FAILED, ours.failure)
        return ours.problems

    async def run(self) -> None:
        while True:
            await self._next.wanted.wait()
            await trio.sleep(_GATHER_S)
            current = self._next
            self._next = _Round()
            try:
                settings = await self._read_settings()
            except Unreadable as error:
                current.failure = f"the old settings stay: {error}"
                log.warning("%s", current.failure)
            else:
                current.problems = await self._apply(settings)
            current.done.set()

    async def _read_settings(self) -> Settings:
        try:
            settings = await trio.to_thread.run_sync(read_unless_blocked, self._read, abandon_on_cancel=True)
        except Unreadable:
            raise
        except Exception as error:
            log.exception("reading the configuration failed")
            raise Unreadable(f"reading the files failed with {error!r}; the log has the trace") from None
        if settings.too_large:
            raise Unreadable(settings.too_large)
        return settings
