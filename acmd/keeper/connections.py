"""The connections that the keeper holds, and how it and the daemon refuse a client without harming it.

librdmacm dies of SIGPIPE when it writes to a closed connection. On a half-closed one it reads an end of file at
once and goes on to the kernel, for as long as somebody reads and discards what it writes.

A connection is in one of three states, which are told apart by what epoll watches it for:

- Lent: the daemon has it too, and does all the reading and writing.
- Waiting: it is parked until a daemon can take it. Nobody reads it, so its requests stay in the socket.
- Refusing: it is half-closed at its next request. Until then a daemon can still take it, so an idle program loses
  nothing by an outage of any length. Once half-closed it is never served again.
"""

from __future__ import annotations

import select
import socket
from collections import OrderedDict
from contextlib import suppress

from acmd.keeper import protocol

_DRAIN_SIZE = 65536

# What epoll watches a connection for, in each of its states.
_LENT = select.EPOLLRDHUP  # a client that has stopped sending cannot meet SIGPIPE, so the keeper then drops its copy
_WAITING = 0  # its requests stay in the socket for the next daemon
_REFUSING = select.EPOLLIN  # at its next request it is half-closed, and from then on drained
_GONE = select.EPOLLHUP | select.EPOLLERR | select.EPOLLRDHUP


def is_ready(sock: socket.socket, events: int) -> bool:
    poll = select.poll()
    poll.register(sock, events)
    return bool(poll.poll(0))


def has_newcomer(listener: socket.socket) -> bool:
    return is_ready(listener, select.POLLIN)


def half_close(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_WR)


def is_half_closed(connection: socket.socket) -> bool:
    """Whether no reply can be sent any more, because of `half_close` or because the client has gone."""
    try:
        connection.send(b"", socket.MSG_DONTWAIT)
    except BlockingIOError:
        return False
    except OSError:
        return True
    return False


def drain(connection: socket.socket) -> bool:
    """Throw away what has come. Returns whether the client is still there."""
    try:
        return bool(connection.recv(_DRAIN_SIZE, socket.MSG_DONTWAIT))
    except BlockingIOError:
        return True
    except OSError:
        return False


def hang_up(connection: socket.socket) -> None:
    """End the connection. `close` alone would leave it open, since both the keeper and the daemon hold it."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()


class Connections:
    """Owns a copy of each connection until its client leaves.

    A connection is either lent, which means that the daemon has it too, or parked until a daemon can take it.
    """

    def __init__(self, epoll: select.epoll) -> None:
        self._epoll = epoll
        self._sockets: dict[int, socket.socket] = {}
        self._fds: dict[bytes, int] = {}  # by identity
        self._parked: OrderedDict[int, None] = OrderedDict()  # oldest first
        # The unfinished request and reply with which each was parked. They are kept after lending too, since the
        # daemon may stop before it has read them.
        self._states: dict[int, bytes] = {}
        self._not_taken: set[int] = set()  # lent, but the daemon has not yet said that it will read them

    def __len__(self) -> int:
        return len(self._sockets)

    def _hold(self, connection: socket.socket, events: int) -> int:
        fd = self._fds.setdefault(protocol.identity(connection), connection.fileno())
        if fd in self._sockets:
            connection.close()
            self._epoll.modify(fd, events)
        else:
            self._sockets[fd] = connection
            self._epoll.register(fd, events)
        return fd

    def add_lent(self, connection: socket.socket) -> None:
        fd = self._hold(connection, _LENT)
        self._parked.pop(fd, None)
        self._not_taken.discard(fd)

    def park(self, connection: socket.socket, state: bytes = b"") -> None:
        fd = self._hold(connection, _WAITING)
        self._parked[fd] = None
        self._states[fd] = state

    def add_refusing(self, connection: socket.socket) -> None:
        self._parked[self._hold(connection, _REFUSING)] = None

    def lend(self, link: socket.socket) -> None:
        """Send every parked connection. Those that the link does not take stay parked."""
        while self._parked:
            fd = next(iter(self._parked))
            connection = self._sockets[fd]
            protocol.send(link, protocol.LEND, protocol.identity(connection) + self._states.get(fd, b""), [connection])
            del self._parked[fd]
            self._not_taken.add(fd)
            self._epoll.modify(fd, _LENT)

    def mark_taken(self, identities: bytes) -> None:
        for at in range(0, len(identities), protocol.IDENTITY_SIZE):
            self._not_taken.discard(self._fds.get(identities[at : at + protocol.IDENTITY_SIZE], -1))

    def take_back(self, *, unread: bool) -> None:
        """Park the lent connections, because the daemon has gone. Half-close each that it may have read from.

        Every request has transaction ID 0, so one reply too many would give each later lookup the path of the one
        before, and one too few would leave the program waiting for ever.
        """
        for fd, connection in self._sockets.items():
            if fd not in self._parked:
                self._parked[fd] = None
                if not (unread or fd in self._not_taken):
                    half_close(connection)
                self._epoll.modify(fd, _REFUSING if is_half_closed(connection) else _WAITING)
        self._not_taken.clear()

    def refuse_parked(self) -> None:
        """No daemon has come in time, so send each parked client to the kernel when it next asks."""
        for fd in self._parked:
            if self._states.get(fd):  # it is in the middle of a lookup, and may never write again
                half_close(self._sockets[fd])
            self._epoll.modify(fd, _REFUSING)

    def refuse_lost(self, identity: bytes) -> None:
        """The daemon had no descriptor for this connection, so send its client to the kernel."""
        if identity in self._fds:
            self._epoll.modify(self._fds[identity], _REFUSING)

    def attend(self, fd: int, events: int, *, serving: bool) -> None:
        connection = self._sockets[fd]
        if events & _GONE:
            self._close(fd)
        elif serving and fd in self._parked:
            self._epoll.modify(fd, _WAITING)  # it is about to be lent
        else:
            half_close(connection)
            if not drain(connection):
                self._close(fd)

    def _close(self, fd: int) -> None:
        connection = self._sockets.pop(fd)
        del self._fds[protocol.identity(connection)]
        self._parked.pop(fd, None)
        self._states.pop(fd, None)
        self._not_taken.discard(fd)
        self._epoll.unregister(fd)
        connection.close()
