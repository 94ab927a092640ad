"""What a service gets from systemd and tells it, for both the keeper and the daemon.

systemd passes a socket unit's sockets as the descriptors from 3 on. A service reports its state in datagrams of
`NAME=value` lines (sd_notify), one of which feeds the watchdog. Outside systemd there are no descriptors, and
nothing is sent.
"""

from __future__ import annotations

import os
import socket

_FIRST_FD = 3


def inherited_sockets() -> list[socket.socket]:
    if os.environ.get("LISTEN_PID") != str(os.getpid()):
        return []
    return [socket.socket(fileno=_FIRST_FD + n) for n in range(int(os.environ["LISTEN_FDS"]))]


class NotifySocket:
    """The socket to systemd. `watchdog_s` is how long systemd waits for WATCHDOG=1, or 0 if it does not."""

    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        # The socket is made now, while descriptors are plentiful.
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self.listening = bool(address)
        self.watchdog_s = int(os.environ.get("WATCHDOG_USEC", 0)) / 1e6

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, *lines: str) -> None:
        """Send without blocking, or raise OSError. After BlockingIOError, `fileno` is writable once there is room."""
        if self.listening:
            self._socket.connect(self._address)  # each time, since systemd has a new socket after a re-exec
            self._socket.send("\n".join(lines).encode())
