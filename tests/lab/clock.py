"""The steady clock of every lab host, which tests can move forward. fabric/clock.c is the hosts' side of it."""

import functools
import mmap
import os
import signal
import subprocess
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

FILE_SIZE = 8  # the nanoseconds skipped
TICK_S = 0.05
HURRIED_SPEED = 5  # a round trip on a busy machine must still be far shorter than any timeout


class Clock:
    """Real time, plus all that has been skipped. It owns the file in which the hosts read that."""

    def __init__(self) -> None:
        self.sleepers: weakref.WeakSet[subprocess.Popen] = weakref.WeakSet()
        self._file = tempfile.NamedTemporaryFile(prefix="lab-clock-")  # noqa: SIM115  it lasts as long as the process
        self._file.truncate(FILE_SIZE)
        self._skipped = memoryview(mmap.mmap(self._file.fileno(), FILE_SIZE)).cast("q")
        self.path = self._file.name
        os.chmod(self.path, 0o644)

    def now(self) -> float:
        return time.monotonic() + self._skipped[0] / 1e9

    def skip(self, seconds: float) -> None:
        self._skipped[0] += round(seconds * 1e9)
        for process in list(self.sleepers):
            process.send_signal(signal.SIGURG)


@functools.cache
def lab_clock() -> Clock:
    return Clock()


def now() -> float:
    return lab_clock().now()


def skip_time(seconds: float) -> None:
    """In one leap. Whatever a host is waiting for times out, so let it finish first."""
    lab_clock().skip(seconds)


@contextmanager
def hurried() -> Iterator[None]:
    """Run the clock fast, for a wait that a daemon's timers decide. The kernel's and the wire's do not follow."""
    done = threading.Event()

    def tick() -> None:
        while not done.wait(TICK_S):
            skip_time(TICK_S * (HURRIED_SPEED - 1))

    ticker = threading.Thread(target=tick)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()


def pass_time(seconds: float) -> None:
    """As a sleep, with each timer running in its turn."""
    end = now() + seconds
    with hurried():
        while now() < end:
            time.sleep(TICK_S)
