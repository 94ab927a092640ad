"""Reading the configuration, at the start and at each reload.

The files are read in a thread and with a timeout, so that one on a hung mount stops neither the daemon nor a later
reload.
"""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from functools import partial

import trio

from acmd.config.hosts import TooManyHosts
from acmd.config.settings import Settings, with_hosts
from acmd.host.os.threads import Worker
from acmd.wire.control.protocol import ControlError, Refusal

log = logging.getLogger(__name__)

FILES_TIMEOUT_S = 5.0  # for the options and address files
HOSTS_TIMEOUT_S = 20.0  # the largest hosts file takes about 6 s. The two must fit in the unit's TimeoutStartSec.
MAX_BLOCKED_READERS = 16  # a thread that is stuck in a read cannot be ended
_GATHER_S = 0.1  # signals that come in a burst are one request


class Unreadable(Exception):
    """The files gave no settings. Its text names the cause and the next step."""


class SettingsReader:
    """Gives each reading a thread of its own, and counts those that have not come back."""

    def __init__(self, read_files: Callable[[], Settings]) -> None:
        """`read_files` gives the settings without the hosts file, which has a timeout of its own."""
        self._read_files = read_files
        self._workers: list[Worker] = []

    async def read(self) -> Settings:
        """Raises Unreadable, unless every file is read in time and is within its limit."""
        return await self._add_hosts(await self._in_thread(self._read_files, FILES_TIMEOUT_S))

    async def read_what_it_can(self) -> Settings:
        """For the start, when there are no old settings to keep and clients are waiting."""
        try:
            settings = await self._in_thread(self._read_files, FILES_TIMEOUT_S)
        except Unreadable as error:
            return Settings(problems=[f"the defaults apply until a reload: {error}"])
        try:
            return await self._add_hosts(settings)
        except Unreadable as error:
            problem = f"{settings.options.addr_data_file} is not used: {error}"
            return replace(settings, problems=[*settings.problems, problem])

    async def _add_hosts(self, settings: Settings) -> Settings:
        return await self._in_thread(partial(with_hosts, settings), HOSTS_TIMEOUT_S)

    async def _in_thread(self, read: Callable[[], Settings], timeout_s: float) -> Settings:
        self._workers = [worker for worker in self._workers if worker.busy]
        if len(self._workers) >= MAX_BLOCKED_READERS:
            raise Unreadable(f"{MAX_BLOCKED_READERS} readings of the files are still blocked; restart acmd")
        worker = Worker("settings")
        self._workers.append(worker)
        try:
            with trio.move_on_after(timeout_s):
                return await worker.run(read)
        except TooManyHosts as error:
            raise Unreadable(error) from None
        except Exception as error:
            log.exception("reading the configuration failed")
            raise Unreadable(f"reading the files failed with {error!r}; the log has the trace") from None
        raise Unreadable(f"reading a file took over {timeout_s:g} s; look for a pipe or a hung mount")


@dataclass
class _Round:
    """One reading, and its outcome for all who asked before it began."""

    wanted: trio.Event = field(default_factory=trio.Event)
    done: trio.Event = field(default_factory=trio.Event)
    problems: list[str] = field(default_factory=list)
    failure: str | None = None


class Reloads:
    """Owns the task that reloads. Requests that come while it reads share the next reading."""

    def __init__(self, read: Callable[[], Settings], apply: Callable[[Settings], Awaitable[list[str]]]) -> None:
        self._reader = SettingsReader(read)
        self._apply = apply
        self._next = _Round()

    def request(self) -> None:
        self._next.wanted.set()

    async def reload(self) -> list[str]:
        """Return once the files have taken effect, with what is wrong in them."""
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
                settings = await self._reader.read()
            except Unreadable as error:
                current.failure = f"the old settings stay: {error}"
                log.warning("%s", current.failure)
            else:
                current.problems = await self._apply(settings)
            current.done.set()
