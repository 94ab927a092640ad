"""Finding out who a process is, once, without ever making the serving thread wait."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeAlias
from weakref import WeakKeyDictionary

import trio

from acmd.host.os.askers import Identity, Process, glance_at, with_job, with_user

Use: TypeAlias = Callable[[Identity], None]

READ_TIMEOUT_S = 1.0
MAX_WAITING_USES = 16384  # further ones get what is known so far


@dataclass
class _Case:
    identity: Identity
    waiting: list[Use] | None = field(default_factory=list)  # None once the identity is as whole as it will get


class _Reader:
    """One thread's worth of a call that may hang. While it does, identities go without its part."""

    def __init__(self, complete: Callable[[Identity], Identity]) -> None:
        self._complete = complete
        self._thread = trio.CapacityLimiter(1)

    async def read(self, cases: list[_Case]) -> None:
        def work() -> None:
            for case in cases:
                case.identity = self._complete(case.identity)

        if self._thread.available_tokens:
            with trio.move_on_after(READ_TIMEOUT_S), suppress(RuntimeError):  # no thread could be started
                await trio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=self._thread)


class Identifier:
    """Owns each process's identity, for as long as a connection or a lookup still refers to that process."""

    def __init__(self) -> None:
        self._cases: WeakKeyDictionary[Process, _Case] = WeakKeyDictionary()
        self._new: list[_Case] = []
        self._some_new = trio.Event()
        self._waiting_uses = 0

    def meet(self, process: Process) -> None:
        if process in self._cases:
            return
        case = self._cases[process] = _Case(glance_at(process))
        if case.identity.uid is None:
            case.waiting = None
        else:
            self._new.append(case)
            self._some_new.set()

    def when_known(self, process: Process, use: Use) -> None:
        self.meet(process)
        case = self._cases[process]
        if case.waiting is None or self._waiting_uses >= MAX_WAITING_USES:
            use(case.identity)
        else:
            case.waiting.append(use)
            self._waiting_uses += 1

    async def run(self) -> None:
        readers = [_Reader(with_job), _Reader(with_user)]
        while True:
            await self._some_new.wait()
            self._some_new = trio.Event()
            cases = self._new
            self._new = []
            try:
                for reader in readers:
                    await reader.read(cases)
            finally:  # at a stop too, so that the log gets its lines
                for case in cases:
                    self._close(case)

    def _close(self, case: _Case) -> None:
        uses = case.waiting or []
        case.waiting = None
        self._waiting_uses -= len(uses)
        for use in uses:
            use(case.identity)
