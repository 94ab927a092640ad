"""The keeper's loop. It never blocks on the daemon or on a client, and understands nothing of their requests.

It accepts clients in the daemon's place, so that the daemon is never the only holder of a connection. It accepts one
only when it can lend it at once, so that the keeper is not the only holder either. Others wait in the listener's queue.

What it does depends on how far the daemon has got:

- While no daemon serves, a new client stays in the listener's queue, which makes systemd start one. After PATIENCE_S
  the keeper refuses the queued clients, and each parked one that asks, so that their programs go on through the kernel.
- From READY on, the daemon serves. The keeper lends it every parked connection, and each client that it accepts.
- A daemon that stops parks its connections and says GOODBYE. They then wait, unharmed, for the next daemon.
- If the link closes with no GOODBYE, the daemon has crashed, and the connections that it had taken are half-closed.

The keeper lets go of the listeners when the socket unit stops, or when no daemon has come for a long time. It exits
once it holds nothing.
"""

from __future__ import annotations

import math
import resource
import select
import socket
import time
from contextlib import suppress

from acmd.keeper import protocol
from acmd.keeper.connections import Connections, has_newcomer, is_ready
from acmd.keeper.systemd import NotifySocket

PATIENCE_S = 5.0  # how long a program waits for a daemon to start, before it is sent to the kernel
_ABANDONED_S = 900.0  # by then systemd has given up on the daemon, and another service may need the addresses
_RETRY_S = 0.02  # after running out of descriptors
_RESERVED_DESCRIPTORS = 32  # for the link and the listeners
_PER_TURN = 64
_FEEDS_PER_PERIOD = 4  # of the watchdog
_NEVER = math.inf


def _next_newcomer(listener: socket.socket) -> socket.socket:
    """Accept without blocking. The listener's own flag will not do: systemd clears it whenever it starts a daemon."""
    if not has_newcomer(listener):
        raise BlockingIOError
    return listener.accept()[0]


class Watchdog:
    """Tells systemd that the keeper is alive. One that hung would never pass its connections to the next daemon."""

    def __init__(self) -> None:
        self._systemd = NotifySocket()
        self._interval_s = self._systemd.watchdog_s / _FEEDS_PER_PERIOD
        self.due_at = 0.0 if self._interval_s else _NEVER

    def feed(self, now: float) -> None:
        if now >= self.due_at:
            self.due_at = now + self._interval_s
            with suppress(OSError):  # systemd is busy, and gets the next one
                self._systemd.send("WATCHDOG=1")


class Keeper:
    """Owns the link to one daemon at a time, copies of its listeners, and the connections."""

    def __init__(self, link_listener: socket.socket) -> None:
        self._link_listener = link_listener  # where daemons connect
        self._epoll = select.epoll()
        self._connections = Connections(self._epoll)
        self._room = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _RESERVED_DESCRIPTORS
        self._listeners: dict[int, socket.socket] = {}
        self._link: socket.socket | None = None
        self._link_is_full = False  # while it is, the keeper waits for room on the link and accepts nobody
        self._serving = False  # whether the daemon takes connections: from READY until it parks one
        self._has_lent = False  # whether the daemon may hold connections: from COPY or READY until GOODBYE
        self._unclean_stop = b""
        self._accept_at = _NEVER  # while this is set, the listeners are not watched
        self._refuse_at = _NEVER
        self._abandon_at = _NEVER
        self._watchdog = Watchdog()
        self._epoll.register(link_listener, select.EPOLLIN)

    def run(self) -> None:
        """Return when there is nothing left to hold. systemd starts a keeper again for the next daemon."""
        self._take_turn()
        while self._link or self._listeners or self._connections:
            self._take_turn()

    def _take_turn(self) -> None:
        due = min(self._accept_at, self._refuse_at, self._abandon_at, self._watchdog.due_at)
        timeout_s = None if due == _NEVER else max(0, due - time.monotonic())
        events = dict(self._epoll.poll(timeout_s, _PER_TURN))
        new_link = events.pop(self._link_listener.fileno(), 0)
        on_link = events.pop(self._link.fileno(), 0) if self._link else 0
        newcomers = [events.pop(fd) for fd in self._listeners if fd in events]
        # Connections come first. The later steps open and close descriptors, after which a number may mean another one.
        for fd, mask in events.items():
            self._connections.attend(fd, mask, serving=self._serving)
        if on_link:
            self._read_link()
        if new_link:
            self._open_link()
        if newcomers and self._serving:
            self._accept()
        elif newcomers:
            self._accept_later(PATIENCE_S)  # left in the queue, they make systemd start the daemon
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
        self._link = self._link_listener.accept()[0]
        self._link.setblocking(False)
        self._link_is_full = False
        self._abandon_at = _NEVER
        self._epoll.register(self._link, select.EPOLLIN)
        self._epoll.unregister(self._link_listener)  # the next daemon waits until this one's packets are all read

    def _close_link(self, link: socket.socket) -> None:
        if self._has_lent:
            self._end_service(unread=False, clean=False)
        self._link = None
        self._abandon_at = time.monotonic() + _ABANDONED_S
        self._epoll.unregister(link)
        self._epoll.register(self._link_listener, select.EPOLLIN)
        link.close()

    def _stop_serving(self) -> None:
        if self._serving:
            self._serving = False
            self._watch_listeners()  # otherwise a short pause in accepting would end by refusing the newcomers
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

    def _lend(self, link: socket.socket) -> bool:
        """Lend the parked connections. Returns whether the link could take one more."""
        is_full = False
        try:
            if self._serving:
                self._connections.lend(link)
                is_full = not is_ready(link, select.POLLOUT)
        except BlockingIOError:
            is_full = True
        except OSError:  # the daemon has gone, or the kernel is short of memory
            self._accept_later(_RETRY_S)
            return False
        if is_full != self._link_is_full:
            self._link_is_full = is_full
            self._epoll.modify(link, select.EPOLLIN | select.EPOLLOUT if is_full else select.EPOLLIN)
            if not is_full and self._serving:
                self._watch_listeners()
        return not is_full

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
            if self._link and self._serving:
                self._accept_for_daemon(listener, self._link)
            else:
                self._accept_to_refuse(listener)

    def _accept_for_daemon(self, listener: socket.socket, link: socket.socket) -> None:
        for _ in range(_PER_TURN):
            if not self._lend(link):
                self._accept_later(PATIENCE_S)  # or sooner, when the link has room again
                return
            if len(self._connections) >= self._room:
                self._accept_later(_RETRY_S)  # the daemon will close those of a user who holds too many
                return
            try:
                self._connections.park(_next_newcomer(listener))
            except BlockingIOError:
                return
            except OSError:
                self._accept_later(_RETRY_S)
                return
        self._lend(link)

    def _accept_to_refuse(self, listener: socket.socket) -> None:
        with suppress(OSError):
            for _ in range(self._room):
                newcomer = _next_newcomer(listener)
                if len(self._connections) < self._room:
                    self._connections.add_refusing(newcomer)
                else:
                    newcomer.close()

    def _release_listeners(self) -> None:
        """Accept all who are queued, and let go. systemd is about to close the listeners, which would close those."""
        for listener in self._listeners.values():
            if listener.family == socket.AF_UNIX:
                listener.shutdown(socket.SHUT_RD)  # no more can connect; on TCP this would drop the queue too
            self._accept_to_refuse(listener)
        self._set_listeners([])
