"""Threads for calls that may never return. They take no signal, and do not delay the process's exit."""

from __future__ import annotations

import logging
import math
import signal
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

import trio

from acmd.host.interfaces import DeviceError


def start_thread(name: str, work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name=name, daemon=True)
    # A thread inherits the mask. While the daemon holds signals back, none may end it by way of this thread.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGHUP, signal.SIGINT, signal.SIGTERM))
    try:
        thread.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return thread


log = logging.getLogger(__name__)

T = TypeVar("T")


class Worker:
    """Runs jobs one at a time and in order, so nothing is freed under a call that uses it.

    It has a thread only while it has jobs. While one hangs, the queue holds only the jobs that a task still waits for,
    and the closing of what was open.
    """

    def __init__(self, name: str, patience_s: float = math.inf) -> None:
        self._patience_s = patience_s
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
                log.exception("%s: internal error in its thread", self._name)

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
            with trio.move_on_after(self._patience_s) as patience:
                await done.wait()
            if patience.cancelled_caught and not future.done():
                raise DeviceError(f"the adapter has not answered for {self._patience_s:g} s; see the kernel's log")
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
