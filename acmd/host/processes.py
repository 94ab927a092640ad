"""Who asks: a client's process, the kernel, or the daemon for its own purposes."""

from __future__ import annotations


class Process:
    """What it asks of the SA is put down to it, and its user has one share of every window and budget."""

    def __init__(self, pid: int, uid: int) -> None:
        self.pid = pid  # 0 if it is not known, as over TCP
        self.uid = uid
        self.sa_requests = 0


# Each has a share of its own, under a number that no user has.
KERNEL = Process(0, -2)
DAEMON = Process(0, -3)
