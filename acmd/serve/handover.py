"""Passing client connections from one acmd process to the next, through the keeper.

librdmacm never reconnects, and dies of SIGPIPE if its connection closes. So the keeper holds a copy of each connection,
and a daemon's life has three steps:

1. `begin` gives the keeper the listeners, before anything that may fail. From then on the keeper can send programs to
   the kernel unharmed, even if this daemon never starts.
2. `run` takes the connections that the keeper lends: first those of the last daemon, and then each new one.
3. `end` gives them back, each with its unfinished request and reply.

A daemon that was started by hand has no keeper. It accepts its own clients, and closes them at the end.
"""

from __future__ import annotations

import logging
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field

from acmd.keeper.systemd import inherited_sockets
from acmd.serve.clients import Clients
from acmd.serve.connection import Parked
from acmd.serve.keeper_link import KeeperLink
from acmd.wire.text import Trouble

log = logging.getLogger(__name__)

NO_KEEPER = Trouble("there is no keeper, so connected programs die when acmd ends", "see acmd-keeper.socket")


@dataclass
class Inheritance:
    """The socket unit's sockets, which systemd passed."""

    listeners: list[socket.socket] = field(default_factory=list)
    netlink: socket.socket | None = None


def inherit() -> Inheritance:
    inheritance = Inheritance()
    for inherited in inherited_sockets():
        if inherited.family == socket.AF_NETLINK:
            inheritance.netlink = inherited
        else:
            inheritance.listeners.append(inherited)
    return inheritance


@dataclass(frozen=True, slots=True)
class UncleanStop:
    """The previous process was killed, crashed, or ended on an error."""

    at: float | None  # seconds since 1970; only the keeper knows


class Handover:
    """Owns the link to the keeper, and the connections once the daemon has stopped serving them."""

    def __init__(self, inherited: Inheritance | None = None, keeper: KeeperLink | None = None) -> None:
        self._inherited = inherited or Inheritance()
        self._keeper = keeper
        self.unclean_stop: UncleanStop | None = None

    @property
    def lacks_keeper(self) -> bool:
        """Whether the daemon runs under its systemd units, and yet no keeper answers."""
        return bool(self._keeper and not self._keeper.attached)

    def begin(self) -> None:
        """The first step of a start-up: give the keeper, if there is one, the listeners."""
        if not self._keeper:
            return
        try:
            unclean_at = self._keeper.attach(self._inherited.listeners)
        except OSError:
            return
        if unclean_at:
            self.unclean_stop = UncleanStop(unclean_at)

    async def run(self, clients: Clients) -> None:
        if self.lacks_keeper:
            log.warning("%s", NO_KEEPER)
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
