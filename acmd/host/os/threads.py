"""Threads for calls that may never return. They take no signal, and do not delay the process's exit.

A firmware command, a directory server or a file system can hang, and Python cannot interrupt a thread. So each such
resource gets a `Worker` of its own, and a hang costs one thread and only those who need that resource. A caller may
give up waiting. Its job is then withdrawn if it has not begun, or else undone once it ends.
"""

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

log = logging.getLogger(__name__)

T = TypeVar("T")


def _start_thread(name: str, work: Callable[[], None]) -> None:
    thread = threading.Thread(target=work, name=name, daemon=True)
    # The thread inherits this mask. Without it, a signal that the main thread has blocked could end the process here.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGHUP, signal.SIGINT, signal.SIGTERM))
    try:
        thread.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class Worker:
    """The bridge from trio to a thread. Jobs run one at a time and in order, so nothing is freed while in use.

    Its thread ends `linger_s` after its last job. A cancelled `run` withdraws its job, so jobs do not pile up behind
    one that hangs.
    """

    def __init__(self, name: str, patience_s: float = math.inf, *, linger_s: float = 0) -> None:
        self._linger_s = linger_s
        self._patience_s = patience_s
        self._name = name
        self._lock = threading.Condition()
        self._jobs: deque[Callable[[], object]] = deque()
        self.busy = False

    def submit(self, job: Callable[[], object]) -> None:
        """Queue the job, and return at once."""
        with self._lock:
            self._jobs.append(job)
            self._lock.notify()
            if not self.busy:
                with suppress(RuntimeError):  # no thread can be started now; the next job tries again
                    _start_thread(self._name, self._work)
                    self.busy = True

    def _next_job(self) -> Callable[[], object] | None:
        with self._lock:
            self.busy = bool(self._lock.wait_for(lambda: self._jobs, self._linger_s))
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
