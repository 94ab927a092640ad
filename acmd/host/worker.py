"""One adapter's thread. Whatever may wait for its firmware runs here, so that a hung adapter stalls nothing else."""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

import trio

from acmd.host.interfaces import DeviceError
from acmd.host.threads import start_thread

log = logging.getLogger(__name__)

T = TypeVar("T")

PATIENCE_S = 10  # a firmware command takes milliseconds, and the reading of a whole port a few hundred of them


class Worker:
    """Runs jobs one at a time and in order, so nothing is freed under a call that uses it.

    It has a thread only while it has jobs. While one hangs, the queue holds only the jobs that a task still waits for,
    and the closing of what was open.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.Lock()
        self._jobs: deque[Callable[[], object]] = deque()
        self.busy = False

    def submit(self, job: Callable[[], object]) -> None:
        """Have it done, without waiting."""
        with self._lock:
            self._jobs.append(job)
            if not self.busy:
                with suppress(RuntimeError):  # no thread is to be had: the next job tries again
                    start_thread(self._name, self._work)
                    self.busy = True

    def _next_job(self) -> Callable[[], object] | None:
        with self._lock:
            self.busy = bool(self._jobs)
            return self._jobs.popleft() if self._jobs else None

    def _work(self) -> None:
        while job := self._next_job():
            try:
                job()
            except Exception:
                log.exception("%s: internal error in the adapter's thread", self._name)

    async def run(self, work: Callable[[], T], undo: Callable[[T], object] = lambda result: None) -> T:
        """If the wait is cancelled or times out, `work` either never starts or has its result given to `undo`."""
        future: Future[T] = Future()
        done = trio.Event()
        token = trio.lowlevel.current_trio_token()

        def job() -> None:
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(done.set)

        def discard() -> None:
            if not future.exception():
                undo(future.result())

        self.submit(job)
        try:
            with trio.move_on_after(PATIENCE_S) as patience:
                await done.wait()
            if patience.cancelled_caught and not future.done():
                raise DeviceError(f"the adapter has not answered for {PATIENCE_S} s; see the kernel's log")
        except BaseException:
            if not self._withdraw(job):
                self.submit(discard)
            raise
        return future.result()

    def _withdraw(self, job: Callable[[], object]) -> bool:
        with self._lock:
            waiting = job in self._jobs
            if waiting:
                self._jobs.remove(job)
            return waiting
