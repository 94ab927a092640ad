"""One read, or one write, on each of many sockets."""

from __future__ import annotations

import os
from itertools import repeat

READ_SIZE = 479  # the most that CPython's small-object allocator holds, and above any stock client's request


def read_each(fds: list[int]) -> list[bytes | None]:
    """What each socket has: empty at its end, and None after an error. `map` keeps the loop in C."""
    found: list[bytes | None] = []
    while len(found) < len(fds):
        try:
            found += map(os.read, fds[len(found) :], repeat(READ_SIZE))
        except OSError:
            found.append(None)
    return found


def write_each(fds: list[int], replies: list[bytes]) -> list[int]:
    """How many bytes each socket took."""
    sent: list[int] = []
    while len(sent) < len(fds):
        try:
            sent += map(os.write, fds[len(sent) :], replies[len(sent) :])
        except OSError:
            sent.append(0)
    return sent
