"""The daemon as a process: ibacm's lock, detaching, and the descriptor limit."""

from __future__ import annotations

import fcntl
import os
import resource
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from acmd.host.os import logs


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
