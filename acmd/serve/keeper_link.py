"""The daemon's end of its link to the keeper.

`attach` and `leave` block, and so are for the times before and after clients are served. In between, `run` takes the
connections that the keeper lends, and gives the keeper a copy of each that the daemon had to accept for itself.

Each connection must have two holders, so that either process may die. The keeper normally does the accepting, and the
daemon says TAKEN before it reads from a connection, so that after a crash the keeper knows which ones are untouched.

A keeper that fails must not keep clients waiting. If it has gone, the daemon accepts, and tries to connect again at
growing intervals, which makes systemd start another. If it hangs, the daemon accepts whoever has been queued for
STANDBY_S. Every new link begins with the listeners and a copy of each connection, so no state carries over.
"""

from __future__ import annotations

import logging
import socket
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress

import trio

from acmd.base.tasks import Backlog
from acmd.keeper import protocol
from acmd.keeper.connections import has_newcomer
from acmd.serve.clients import Clients
from acmd.serve.connection import Parked

log = logging.getLogger(__name__)

PATIENCE_S = 5.0  # for the keeper to start, or to take one packet
STANDBY_S = 0.5  # if the keeper sends nothing for so long while clients are queued, the daemon accepts them
_RECONNECT_S = 1.0
_LONGEST_RECONNECT_S = 60.0
_RETRY_S = 0.1
_PER_TURN = 16  # few, since each lent connection takes a descriptor before its user's budget is checked
_LENGTH_SIZE = 2


def _state_of(parked: Parked) -> bytes:
    """Encode the unfinished request and reply. The format is fixed, since a later release may be the reader."""
    if not (parked.inbox or parked.outbox):
        return b""
    return len(parked.inbox).to_bytes(_LENGTH_SIZE, "big") + parked.inbox + parked.outbox


def _with_state(connected: socket.socket, state: bytes) -> Parked:
    end = _LENGTH_SIZE + int.from_bytes(state[:_LENGTH_SIZE], "big")
    return Parked(connected, state[_LENGTH_SIZE:end], state[end:])


def _park(link: socket.socket, connections: Sequence[Parked]) -> None:
    for parked in connections:
        protocol.send(link, protocol.PARK, _state_of(parked), [parked.socket])


def _packets(link: socket.socket) -> list[tuple[bytes, bytes, list[socket.socket]]] | None:
    """The next few packets from the keeper, or None if it has gone and all of its packets have been read."""
    packets: list[tuple[bytes, bytes, list[socket.socket]]] = []
    with suppress(BlockingIOError):
        while len(packets) < _PER_TURN:
            packet = protocol.receive(link)
            if not packet[0]:
                return packets or None
            packets.append(packet)
    return packets


class KeeperLink:
    """Owns the socket to the keeper. Whenever there is no keeper that answers, the daemon accepts for itself."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._link: socket.socket | None = None
        self._listeners: Sequence[socket.socket] = ()
        self.attached = False  # whether a keeper has answered on the link
        self._heard = 0  # packets from the keeper
        self._unshared: Backlog[int] = Backlog()  # descriptors of which the keeper has yet to get a copy
        self._sending = trio.Lock()

    def attach(self, listeners: Sequence[socket.socket], connections: Sequence[Parked] = ()) -> float | None:
        """Connect and hand these over, or raise OSError. Returns the time of the last daemon's crash, if any."""
        self._close()
        self._listeners = listeners
        link = self._link = protocol.connect(self._path, PATIENCE_S)
        try:
            _park(link, connections)
            protocol.send(link, protocol.LISTENERS, sockets=listeners)
            kind, unclean_at, _ = protocol.receive(link)
            if kind != protocol.WELCOME:
                raise ConnectionError("it closed the link")
        except OSError:
            self._close()
            raise
        self.attached = True
        return float(unclean_at) if unclean_at else None

    def leave(self, connections: Sequence[Parked], *, failed: bool) -> None:
        """Give the keeper every connection that was read from, or raise OSError."""
        try:
            if self._link and self.attached:
                with suppress(ConnectionError):  # it has just gone, and systemd will start another
                    self._link.settimeout(PATIENCE_S)
                    _park(self._link, connections)
                    protocol.send(self._link, protocol.GOODBYE, protocol.FAILED if failed else b"")
                    return
            if connections:
                self.attach(self._listeners, connections)
        finally:
            self._close()

    def _close(self) -> None:
        self.attached = False
        if self._link:
            self._link.close()
            self._link = None

    async def run(self, clients: Clients) -> None:
        pause_s = _RECONNECT_S
        while True:
            heard = self._heard
            with suppress(OSError):
                self._link = self._link or protocol.connect(self._path, 0)
            if self._link:
                await self._follow(self._link, clients)
                self._close()
                log.warning("the keeper has gone; until it is back, a crash of acmd would kill connected programs")
            pause_s = _RECONNECT_S if self._heard != heard else min(2 * pause_s, _LONGEST_RECONNECT_S)
            await trio.sleep(pause_s)

    async def _follow(self, link: socket.socket, clients: Clients) -> None:
        """Return when the keeper has gone."""
        link.setblocking(False)
        clients.stop_accepting()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._share, link, clients)
            for listener in clients.listeners:
                nursery.start_soon(self._stand_by, listener, clients)
            await self._borrow(link, clients)
            nursery.cancel_scope.cancel()
        clients.start_accepting()

    async def _send(
        self, link: socket.socket, kind: bytes, body: bytes = b"", sockets: Sequence[socket.socket] = ()
    ) -> None:
        async with self._sending:
            while True:
                try:
                    protocol.send(link, kind, body, sockets)
                    return
                except BlockingIOError:
                    await trio.lowlevel.wait_writable(link)
                except ConnectionError:
                    return  # `_borrow` sees the end
                except OSError:  # the kernel is short of memory
                    await trio.sleep(_RETRY_S)

    async def _share(self, link: socket.socket, clients: Clients) -> None:
        await self._send(link, protocol.LISTENERS, sockets=clients.listeners)
        await self._send_copies(link, clients, clients.descriptors())
        await self._send(link, protocol.READY)
        while True:
            await self._send_copies(link, clients, await self._unshared.take())

    async def _send_copies(self, link: socket.socket, clients: Clients, fds: Iterable[int]) -> None:
        for fd in fds:
            async with self._sending:
                await trio.lowlevel.wait_writable(link)
                if connected := clients.socket_of(fd):  # the client may have left during the wait
                    with suppress(OSError):
                        protocol.send(link, protocol.COPY, sockets=[connected])

    async def _borrow(self, link: socket.socket, clients: Clients) -> None:
        while True:
            await trio.lowlevel.wait_readable(link)
            packets = _packets(link)
            if packets is None:
                return
            with ExitStack() as unadopted:  # closes them, if the daemon is stopped while it waits to send
                lent = {}
                for kind, body, sockets in packets:
                    self._heard += 1
                    self.attached = True
                    identity = body[: protocol.IDENTITY_SIZE]
                    if kind == protocol.LEND and sockets:
                        connected = unadopted.enter_context(sockets[0])
                        lent[identity] = _with_state(connected, body[protocol.IDENTITY_SIZE :])
                    elif kind == protocol.LEND:
                        clients.admission.count_lost()
                        await self._send(link, protocol.LOST, identity)
                await self._send(link, protocol.TAKEN, b"".join(lent))
                unadopted.pop_all()
            clients.adopt(lent.values())

    async def _stand_by(self, listener: socket.socket, clients: Clients) -> None:
        """Accept the clients that a hung keeper leaves in the queue."""
        while True:
            await trio.lowlevel.wait_readable(listener)
            heard = self._heard
            await trio.sleep(STANDBY_S)
            while self._heard == heard and has_newcomer(listener):
                for fd in clients.accept(listener):
                    self._unshared.add(fd)
                await trio.lowlevel.checkpoint()
