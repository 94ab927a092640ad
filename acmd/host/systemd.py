"""systemd's side of the service: inherited descriptors, notifications and the descriptor store."""

from __future__ import annotations

import logging
import os
import select
import socket
from collections.abc import Sequence

log = logging.getLogger(__name__)

_FIRST_FD = 3
_MOST_FDS_PER_MESSAGE = 253
_PATIENCE_S = 5.0


def inherited_descriptors() -> list[tuple[int, str]]:
    """Each descriptor that systemd passed, with its name."""
    if os.environ.get("LISTEN_PID") != str(os.getpid()):
        return []
    count, names = int(os.environ["LISTEN_FDS"]), os.environ.get("LISTEN_FDNAMES", "").split(":")
    return [(_FIRST_FD + n, names[n] if n < len(names) else "") for n in range(count)]


class Notifier:
    """Does nothing unless systemd is listening."""

    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)  # now, while descriptors are plentiful
        self._socket.settimeout(_PATIENCE_S)
        self.listening = bool(address)
        self.watchdog_s = int(os.environ.get("WATCHDOG_USEC", 0)) / 1e6

    def send(self, *lines: str, fds: Sequence[int] = ()) -> None:
        if not self.listening:
            return
        try:
            self._socket.connect(self._address)
            socket.send_fds(self._socket, ["\n".join(lines).encode()], fds)
        except OSError as error:
            log.warning("cannot notify systemd: %s", error)

    def store(self, name: str, fds: Sequence[int]) -> None:
        for at in range(0, len(fds), _MOST_FDS_PER_MESSAGE):
            self.send("FDSTORE=1", f"FDNAME={name}", fds=fds[at : at + _MOST_FDS_PER_MESSAGE])

    def unstore(self, name: str) -> None:
        self.send("FDSTOREREMOVE=1", f"FDNAME={name}")

    def barrier(self) -> None:
        """Wait until systemd has acted on all that was sent: it ignores messages from a process that has gone."""
        ours, theirs = os.pipe()
        self.send("BARRIER=1", fds=[theirs])
        os.close(theirs)
        closed = select.poll()
        closed.register(ours)
        closed.poll(_PATIENCE_S * 1000)
        os.close(ours)
