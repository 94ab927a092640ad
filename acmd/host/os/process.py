"""The daemon as a process: ibacm's lock, detaching, the descriptor limit, and when garbage is collected."""

from __future__ import annotations

import fcntl
import gc
import os
import resource
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import trio

from acmd.host.os import logs

_COLLECTION_GAP_S = 60.0
_QUIET_S = 1.0  # The daemon is quiet if it has used less than _QUIET_CPU_S in this time.
_QUIET_CPU_S = 0.01
_NEVER = (1 << 31) - 1


class CannotStart(Exception):
    """Its text names the cause and the next step."""


@contextmanager
def single_instance(path: Path) -> Iterator[None]:
    """Hold ibacm's own POSIX lock. The file stays: to remove it would let two daemons lock two files."""
    try:
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o640)
    except OSError as error:
        raise CannotStart(
            f"cannot open the lock file {path}: {error.strerror}; run as root, or try --simulate"
        ) from None
    with open(fd, "r+", errors="replace") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            holder = file.readline(16).strip()
            raise CannotStart(f"ibacm or acmd is already running (pid {holder} holds {path}); stop it first") from None
        file.truncate()
        print(os.getpid(), file=file, flush=True)
        try:
            yield
        finally:
            file.truncate(0)


def detach() -> Callable[[], None]:
    """Go on in a background process, and return the function that it calls once it has started.

    The foreground process exits with 0 at that call, or with the background one's status if that ends first.
    """
    ours, theirs = os.pipe()
    if child := os.fork():
        os.close(theirs)
        os._exit(0 if os.read(ours, 1) else os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os.close(ours)
    os.setsid()
    os.chdir("/")

    def started() -> None:
        logs.flush()
        with open(os.devnull, "r+") as null:
            for fd in range(3):
                os.dup2(null.fileno(), fd)
        os.write(theirs, b"\1")
        os.close(theirs)

    return started


def raise_descriptor_limit() -> None:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))


async def collect_garbage_when_quiet() -> None:
    """Take the timing of full garbage collections over from Python, which still makes its small ones.

    A full collection stops all clients, for 20 ms with large caches. Python would make them while the caches grow,
    which is in a launch. Here one is made at most once a minute, and waits up to another minute for a quiet second.
    """
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    try:
        while True:
            await trio.sleep(_COLLECTION_GAP_S)
            if gc.get_count()[2] > old:  # Python too makes no full collection until this count passes its threshold.
                with trio.move_on_after(_COLLECTION_GAP_S):
                    await _quiet()
                gc.collect()
    finally:
        gc.set_threshold(young, middle, old)


async def _quiet() -> None:
    while True:
        used_s = time.process_time()
        await trio.sleep(_QUIET_S)
        if time.process_time() - used_s < _QUIET_CPU_S:
            return
