"""The keeper's loop. It never blocks on the daemon or on a client, and understands nothing of their requests.

It accepts in the daemon's place: there is then no moment at which the daemon alone holds a connection.
"""

from __future__ import annotations

import math
import resource
import select
import socket
import time
from contextlib import suppress

from acmd.keeper import protocol
from acmd.keeper.connections import Connections
from acmd.keeper.sockets import has_newcomer
from acmd.keeper.watchdog import Watchdog

PATIENCE_S = 5.0  # how long a program waits for a daemon to start, before it is sent to the kernel
_ABANDONED_S = 900.0  # with no daemon for longer than systemd tries, the listeners may be another service's
_RETRY_S = 0.02  # after running out of descriptors
_RESERVED_DESCRIPTORS = 32  # for the link and the listeners
_PER_TURN = 64
_NEVER = math.inf


def _next_newcomer(listener: socket.socket) -> socket.socket:
    """Whenever systemd starts a daemon it makes the listeners blocking, for every process that holds them."""
    if not has_newcomer(listener):
        raise BlockingIOError
    return listener.accept()[0]


class Keeper:
    """Owns the link to one daemon at a time, copies of its listeners, and the connections."""

    def __init__(self, door: socket.socket) -> None:
        self._door = door  # where daemons connect
        self._epoll = select.epoll()
        self._connections = Connections(self._epoll)
        self._room = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _RESERVED_DESCRIPTORS
        self._listeners: dict[int, socket.socket] = {}
        self._link: socket.socket | None = None
        self._link_is_full = False
        self._serving = False  # whether the daemon takes connections: from READY until it parks one
        self._has_lent = False  # from the first COPY, or READY, until GOODBYE
        self._unclean_stop = b""
        self._accept_at = _NEVER  # while this is set, the listeners are not watched
        self._refuse_at = _NEVER
        self._abandon_at = _NEVER
        self._watchdog = Watchdog()
        self._epoll.register(door, select.EPOLLIN)

    def run(self) -> None:
        """Return when there is nothing left to hold. systemd starts a keeper again for the next daemon."""
        self._take_turn()
        while self._link or self._listeners or self._connections:
            self._take_turn()

    def _take_turn(self) -> None:
        due = min(self._accept_at, self._refuse_at, self._abandon_at, self._watchdog.due_at)
        timeout_s = None if due == _NEVER else max(0, due - time.monotonic())
        events = dict(self._epoll.poll(timeout_s, _PER_TURN))
        at_door = events.pop(self._door.fileno(), 0)
        on_link = events.pop(self._link.fileno(), 0) if self._link else 0
        newcomers = [events.pop(fd) for fd in self._listeners if fd in events]
        # Connections come first, since all that follows can reuse a descriptor's number.
        for fd, mask in events.items():
            self._connections.attend(fd, mask, serving=self._serving)
        if on_link:
            self._read_link()
        if at_door:
            self._open_link()
        if newcomers and self._serving:
            self._accept()
        elif newcomers:
            self._accept_later(PATIENCE_S)  # they are what makes systemd start the daemon
        self._meet_deadlines()
        if self._link:
            self._lend(self._link)

    def _meet_deadlines(self) -> None:
        now = time.monotonic()
        self._watchdog.feed(now)
        if now >= self._accept_at:
            self._watch_listeners()
            self._accept()
        if now >= self._refuse_at:
            self._refuse_at = _NEVER
            self._connections.refuse_parked()
        if now >= self._abandon_at:
            self._set_listeners([])

    # ---- The daemon ----

    def _open_link(self) -> None:
        self._link = self._door.accept()[0]
        self._link.setblocking(False)
        self._link_is_full = False
        self._abandon_at = _NEVER
        self._epoll.register(self._link, select.EPOLLIN)
        self._epoll.unregister(self._door)  # the next one waits until all that this one sent has been read

    def _close_link(self, link: socket.socket) -> None:
        if self._has_lent:
            self._end_service(unread=False, clean=False)
        self._link = None
        self._abandon_at = time.monotonic() + _ABANDONED_S
        self._epoll.unregister(link)
        self._epoll.register(self._door, select.EPOLLIN)
        link.close()

    def _stop_serving(self) -> None:
        if self._serving:
            self._serving = False
            self._watch_listeners()  # a pause for a retry must not end in a refusal
        self._refuse_at = time.monotonic() + PATIENCE_S

    def _end_service(self, *, unread: bool, clean: bool) -> None:
        self._stop_serving()
        self._has_lent = False
        self._unclean_stop = b"" if clean else f"{time.time():.3f}".encode()
        self._connections.take_back(unread=unread)

    def _read_link(self) -> None:
        with suppress(BlockingIOError):
            for _ in range(_PER_TURN):
                if self._link:
                    self._obey(self._link, *protocol.receive(self._link))

    def _obey(self, link: socket.socket, kind: bytes, body: bytes, sockets: list[socket.socket]) -> None:
        if not kind:
            self._close_link(link)
        elif kind == protocol.LISTENERS:
            self._set_listeners(sockets)
            with suppress(OSError):
                protocol.send(link, protocol.WELCOME, self._unclean_stop)
        elif kind == protocol.COPY and sockets:
            self._has_lent = True
            self._connections.add_lent(sockets[0])
        elif kind == protocol.READY:
            self._serving = True
            self._has_lent = True
            self._refuse_at = _NEVER
            self._watch_listeners()
        elif kind == protocol.TAKEN:
            self._connections.mark_taken(body)
        elif kind == protocol.LOST:
            self._connections.refuse_lost(body)
        elif kind == protocol.PARK and sockets:
            self._stop_serving()
            self._connections.park(sockets[0], body)
        elif kind == protocol.GOODBYE and self._has_lent:
            self._end_service(unread=True, clean=body != protocol.FAILED)
        elif kind == protocol.RELEASE:
            self._release_listeners()
            self._close_link(link)

    def _lend(self, link: socket.socket) -> None:
        is_full = False
        try:
            if self._serving:
                self._connections.lend(link)
        except BlockingIOError:
            is_full = True
        except OSError:  # the daemon has gone, or the kernel is short of memory
            self._accept_later(_RETRY_S)
        if is_full != self._link_is_full:
            self._link_is_full = is_full
            self._epoll.modify(link, select.EPOLLIN | select.EPOLLOUT if is_full else select.EPOLLIN)

    # ---- The listeners ----

    def _set_listeners(self, listeners: list[socket.socket]) -> None:
        watched = self._accept_at == _NEVER  # a start that fails must not prolong the newcomers' wait
        for old in self._listeners.values():
            if watched:
                self._epoll.unregister(old)
            old.close()
        self._listeners = {listener.fileno(): listener for listener in listeners}
        self._abandon_at = _NEVER
        for listener in listeners:
            listener.setblocking(False)
            if watched:
                self._epoll.register(listener, select.EPOLLIN)

    def _watch_listeners(self) -> None:
        if self._accept_at != _NEVER:
            self._accept_at = _NEVER
            for listener in self._listeners.values():
                self._epoll.register(listener, select.EPOLLIN)

    def _accept_later(self, delay_s: float) -> None:
        if self._accept_at == _NEVER:
            self._accept_at = time.monotonic() + delay_s
            for listener in self._listeners.values():
                self._epoll.unregister(listener)

    def _accept(self) -> None:
        for listener in self._listeners.values():
            if self._serving:
                self._accept_for_daemon(listener)
            else:
                self._accept_to_refuse(listener)

    def _accept_for_daemon(self, listener: socket.socket) -> None:
        for _ in range(_PER_TURN):
            if len(self._connections) >= self._room:
                self._accept_later(_RETRY_S)  # the daemon makes room, at the cost of whoever holds too many
                return
            try:
                self._connections.park(_next_newcomer(listener))
            except BlockingIOError:
                return
            except OSError:
                self._accept_later(_RETRY_S)
                return

    def _accept_to_refuse(self, listener: socket.socket) -> None:
        with suppress(OSError):
            for _ in range(self._room):
                newcomer = _next_newcomer(listener)
                if len(self._connections) < self._room:
                    self._connections.add_refusing(newcomer)
                else:
                    newcomer.close()

    def _release_listeners(self) -> None:
        """systemd is about to close them, which would close every connection that is still in their queues."""
        for listener in self._listeners.values():
            if listener.family == socket.AF_UNIX:
                listener.shutdown(socket.SHUT_RD)  # this bars newcomers and keeps the queue; TCP would drop it
            self._accept_to_refuse(listener)
        self._set_listeners([])
