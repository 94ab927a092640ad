"""What the daemon gets from systemd and tells it: inherited descriptors, and notifications."""

from __future__ import annotations

import logging
import os
import select
import socket
from collections.abc import Sequence

import trio

log = logging.getLogger(__name__)

_FIRST_FD = 3
_PATIENCE_S = 5.0


def inherited_descriptors() -> list[tuple[int, str]]:
    """Each descriptor that systemd passed, with its name."""
    if os.environ.get("LISTEN_PID") != str(os.getpid()):
        return []
    count = int(os.environ["LISTEN_FDS"])
    names = os.environ.get("LISTEN_FDNAMES", "").split(":")
    return [(_FIRST_FD + n, names[n] if n < len(names) else "") for n in range(count)]


class Notifier:
    """Owns the socket to systemd, and does nothing unless systemd is listening."""

    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)  # now, while descriptors are plentiful
        self.listening = bool(address)
        self.watchdog_s = int(os.environ.get("WATCHDOG_USEC", 0)) / 1e6

    def _send(self, lines: Sequence[str], fds: Sequence[int] = (), timeout_s: float = _PATIENCE_S) -> bool:
        """Returns False if systemd's queue is full, and the message should be sent again when it has room."""
        if not self.listening:
            return True
        try:
            self._socket.settimeout(timeout_s)
            self._socket.connect(self._address)  # each time, since systemd has a new socket after a re-exec
            socket.send_fds(self._socket, ["\n".join(lines).encode()], fds)
        except BlockingIOError:
            return False
        except OSError as error:
            log.warning("cannot notify systemd: %s", error)
        return True

    async def notify(self, *lines: str) -> None:
        """Send, waiting for room in systemd's queue if need be. Only one task at a time may call this."""
        while not self._send(lines, timeout_s=0):
            await trio.lowlevel.wait_writable(self._socket)

    def notify_nowait(self, *lines: str) -> None:
        """Send, or drop the message if systemd's queue is full."""
        self._send(lines, timeout_s=0)

    def remove_from_store(self, *names: str) -> None:
        """Have systemd close its stored descriptors of these names, and block until it has."""
        for name in names:
            self._send(["FDSTOREREMOVE=1", f"FDNAME={name}"])
        # systemd closes a barrier's pipe once it has acted on all earlier messages.
        ours, theirs = os.pipe()
        self._send(["BARRIER=1"], [theirs])
        os.close(theirs)
        closed = select.poll()
        closed.register(ours)
        closed.poll(_PATIENCE_S * 1000)
        os.close(ours)
