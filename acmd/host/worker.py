"""One adapter's thread. Whatever may wait for its firmware runs here, so that a hung adapter stalls nothing else."""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

from acmd.host.threads import start_thread

log = logging.getLogger(__name__)

T = TypeVar("T")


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

    def run(self, work: Callable[[], T]) -> T:
        future: Future[T] = Future()

        def job() -> None:
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

        self.submit(job)
        return future.result()
