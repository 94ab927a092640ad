"""Passing client connections from one acmd process to the next, through the keeper.

librdmacm never reconnects, and dies of SIGPIPE if its connection closes. So the keeper or systemd holds each inherited
connection until it is served, and a start-up may fail at any point without harm.

acmd 0.1.0 had no keeper, and leaves its connections in systemd's descriptor store. That store is read for the sake of
upgrades, and never written.
"""

from __future__ import annotations

import json
import logging
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field

from acmd.host.os.systemd import Notifier, inherited_descriptors
from acmd.serve.clients import Clients
from acmd.serve.connection import Parked
from acmd.serve.keeper_link import KeeperLink

log = logging.getLogger(__name__)

# The names of the descriptors in the store.
_CONNECTION = "conn"
_BUFFERS = "buffers"  # a JSON file: by each connection's inode number, its unfinished request and reply in hexadecimal


@dataclass
class Inheritance:
    """What systemd passed: the socket unit's sockets, and the store's connections."""

    listeners: list[socket.socket] = field(default_factory=list)
    netlink: socket.socket | None = None
    connections: list[Parked] = field(default_factory=list)
    stored: bool = False  # whether anything is in the store


def inherit() -> Inheritance:
    """Take what systemd passed. The store keeps its own copies until `Handover.claim`."""
    inheritance = Inheritance()
    connections = []
    buffers = {}
    for fd, name in inherited_descriptors():
        inheritance.stored |= name in (_BUFFERS, _CONNECTION)
        if name == _BUFFERS:
            with open(fd, "rb") as file:
                file.seek(0)
                buffers = json.load(file)
            continue
        inherited = socket.socket(fileno=fd)
        if inherited.family == socket.AF_NETLINK:
            inheritance.netlink = inherited
        elif inherited.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            inheritance.listeners.append(inherited)
        else:
            connections.append(inherited)
    for connected in connections:
        inbox, outbox = map(bytes.fromhex, buffers.get(str(os.fstat(connected.fileno()).st_ino), ("", "")))
        inheritance.connections.append(Parked(connected, inbox, outbox))
    return inheritance


@dataclass(frozen=True, slots=True)
class UncleanStop:
    """The previous process was killed, crashed, or ended on an error."""

    at: float | None  # seconds since 1970; only the keeper knows


class Handover:
    """Owns the connections before the daemon serves them and after, and the link to the keeper."""

    def __init__(
        self, notifier: Notifier | None = None, inherited: Inheritance | None = None, keeper: KeeperLink | None = None
    ) -> None:
        self._notifier = notifier or Notifier()
        self._inherited = inherited or Inheritance()
        self._keeper = keeper
        self.unclean_stop: UncleanStop | None = None

    @property
    def lacks_keeper(self) -> bool:
        """Whether the daemon runs under its systemd units, and yet no keeper answers."""
        return bool(self._keeper and not self._keeper.attached)

    def begin(self) -> None:
        """The first step of a start-up: give the keeper, if there is one, all that systemd passed."""
        if not self._keeper:
            return
        try:
            unclean_at = self._keeper.attach(self._inherited.listeners, self._inherited.connections)
        except OSError:
            return
        if unclean_at:
            self.unclean_stop = UncleanStop(unclean_at)
        for parked in self.claim():
            parked.socket.close()

    def claim(self) -> list[Parked]:
        """Empty systemd's store, and return the inherited connections that the keeper has not taken. It blocks.

        A connection that stayed in the store through a crash could hold a request that will never be answered.
        """
        if self._inherited.stored:
            self._notifier.remove_from_store(_CONNECTION, _BUFFERS)
        connections = self._inherited.connections
        self._inherited = Inheritance()
        return connections

    async def run(self, clients: Clients) -> None:
        if self.lacks_keeper:
            log.warning("there is no keeper, so connected programs die when acmd ends; see acmd-keeper.socket")
        clients.start_accepting()
        if self._keeper:
            await self._keeper.run(clients)

    def end(self, connections: Sequence[Parked], *, failed: bool) -> None:
        """The last step of a stop: leave the connections with the keeper, for the next process."""
        try:
            if self._keeper:
                self._keeper.leave(connections, failed=failed)
        except OSError as error:
            log.warning("no keeper took the %d connection(s), so they are closed: %s", len(connections), error)
        for parked in connections:
            parked.socket.close()
