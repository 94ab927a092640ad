"""Passing client connections from one process to the next: through the keeper, or else through systemd's store.

librdmacm never reconnects, and dies of SIGPIPE if its connection closes. Somebody else holds each inherited
connection until it is served, so a start-up may fail at any point.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from acmd.host.os.systemd import Notifier
from acmd.serve.clients import Clients
from acmd.serve.connection import Parked
from acmd.serve.keeper_link import KeeperLink
from acmd.serve.store import Inheritance, empty_store, store

log = logging.getLogger(__name__)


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
        """Whether there should be one, and is none."""
        return bool(self._keeper and not self._keeper.attached)

    def begin(self) -> None:
        """The first step of a start-up. It gives the keeper all that systemd passed, where there is a keeper."""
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
        """The last step, which blocks: the connections that are from now on this process's alone."""
        if self._inherited.stored:
            empty_store(self._notifier)
        connections = self._inherited.connections
        self._inherited = Inheritance()
        return connections

    async def run(self, clients: Clients) -> None:
        if self.lacks_keeper:
            log.warning("there is no keeper, so a crash of acmd would kill connected programs; see acmd-keeper.socket")
        clients.start_accepting()
        if self._keeper:
            await self._keeper.run(clients)

    def end(self, connections: Sequence[Parked], *, failed: bool) -> None:
        if not self._leave_with_keeper(connections, failed=failed) and connections and self._notifier.listening:
            store(self._notifier, connections)
        for parked in connections:
            parked.socket.close()

    def _leave_with_keeper(self, connections: Sequence[Parked], *, failed: bool) -> bool:
        if not self._keeper:
            return False
        try:
            self._keeper.leave(connections, failed=failed)
        except OSError as error:
            log.warning("the keeper did not take the connections, so they go to systemd: %s", error)
            return False
        return True
