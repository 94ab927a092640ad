"""systemd's side of the service: inherited descriptors, notifications and the descriptor store."""

from __future__ import annotations

import logging
import os
import select
import socket
from collections.abc import Sequence

import trio

log = logging.getLogger(__name__)

_FIRST_FD = 3
_MOST_FDS_PER_MESSAGE = 253
_PATIENCE_S = 5.0


def inherited_descriptors() -> list[tuple[int, str]]:
    """Each descriptor that systemd passed, with its name."""
    if os.environ.get("LISTEN_PID") != str(os.getpid()):
        return []
    count = int(os.environ["LISTEN_FDS"])
    names = os.environ.get("LISTEN_FDNAMES", "").split(":")
    return [(_FIRST_FD + n, names[n] if n < len(names) else "") for n in range(count)]


class Notifier:
    """Owns the socket to systemd, and does nothing unless systemd is listening.

    The methods for the store block, and so are for the times before and after clients are served.
    """

    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)  # now, while descriptors are plentiful
        self.listening = bool(address)
        self.watchdog_s = int(os.environ.get("WATCHDOG_USEC", 0)) / 1e6

    def _send(self, lines: Sequence[str], fds: Sequence[int] = (), timeout_s: float = _PATIENCE_S) -> bool:
        """False if the message should be sent again, when systemd's queue has room."""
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
        """For one task at a time."""
        while not self._send(lines, timeout_s=0):
            await trio.lowlevel.wait_writable(self._socket)

    def notify_nowait(self, *lines: str) -> None:
        """For what systemd can do without."""
        self._send(lines, timeout_s=0)

    def store(self, name: str, fds: Sequence[int]) -> None:
        for at in range(0, len(fds), _MOST_FDS_PER_MESSAGE):
            self._send(["FDSTORE=1", f"FDNAME={name}"], fds[at : at + _MOST_FDS_PER_MESSAGE])

    def unstore(self, name: str) -> None:
        self._send(["FDSTOREREMOVE=1", f"FDNAME={name}"])

    def barrier(self) -> None:
        """Wait until systemd has acted on all that was sent: it ignores messages from a process that has gone."""
        ours, theirs = os.pipe()
        self._send(["BARRIER=1"], [theirs])
        os.close(theirs)
        closed = select.poll()
        closed.register(ours)
        closed.poll(_PATIENCE_S * 1000)
        os.close(ours)
