"""All ACM clients, served by one task over one epoll set.

Each request gets one reply, in one write and in order, because stock clients all send transaction ID 0. A client is
read only while it has no lookup under way and no unsent reply, so it cannot make the daemon buffer more than one read.

The hit path is `_take_turn` and `_serve_idle`: read every ready client, look each request up in the memo, and write the
replies, all without going through trio. A trio stream for each client, or decoding each request, is several times
slower than ibacm. Any other request goes to `Requests`, and its reply comes back at once or through `_send_late`.
"""

from __future__ import annotations

import logging
import os
import select
import socket
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import compress
from time import monotonic

import trio

from acmd.base.tasks import Signal
from acmd.keeper.connections import hang_up
from acmd.node.resolver import Resolver
from acmd.serve.admission import Admission, owner_of
from acmd.serve.connection import READ_SIZE, Connection, Parked, read_each, write_each
from acmd.serve.requests import Requests
from acmd.wire import acm
from acmd.wire.format import Malformed

log = logging.getLogger(__name__)

PARTIAL_REQUEST_S = 10.0  # how long the rest of a request may take to arrive
# One poll takes half of the clients, within these bounds. With more, too many wait idle for the whole batch.
MIN_BATCH = 32
MAX_BATCH = 256
_TURN_S = 0.003  # how long clients are served before other tasks get to run
_SETTLE_S = 0.05  # how far the counters may lag while requests keep coming
_SPIN_S = 0.0001  # how long to poll before sleeping, since to wake a core takes longer than to answer
_LINGER_S = 0.001  # waiting in epoll itself saves a trip through trio between one request and the next
_GONE = select.EPOLLHUP | select.EPOLLERR


class Clients:
    """Owns the ACM clients' connections, and the epoll set that watches them."""

    def __init__(self, resolver: Resolver, requests: Requests, listeners: Iterable[socket.socket]) -> None:
        self._resolver = resolver
        self._requests = requests
        self._memo = requests.memo
        self._epoll = select.epoll()
        self.admission = Admission()
        self.listeners = list(listeners)
        self._accepting: dict[int, socket.socket] = {}
        self.connections: dict[int, Connection] = {}
        self.requests_by_fd: Counter[int] = Counter()
        self.dropped = 0
        # The clients with nothing buffered or waiting, each with the memo's replies for its audience.
        self._idle: dict[int, dict[bytes, bytes]] = {}
        self._partial_since: dict[Connection, float] = {}
        self._partial_added = Signal()
        self._event_fd = resolver.event_fd
        self._port_events = select.poll()
        if self._event_fd is not None:
            self._epoll.register(self._event_fd, select.EPOLLIN)
            self._port_events.register(self._event_fd, select.POLLIN)

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._expire_partial_requests)
            nursery.start_soon(self.admission.run)
            task_status.started()
            while True:
                await trio.lowlevel.wait_readable(self._epoll.fileno())
                await self._serve_burst()

    def start_accepting(self) -> None:
        """Accept clients here, for as long as there is no keeper to do it."""
        for listener in self.listeners:
            self._accepting[listener.fileno()] = listener
            self._epoll.register(listener, select.EPOLLIN)

    def stop_accepting(self) -> None:
        while self._accepting:
            self._epoll.unregister(self._accepting.popitem()[0])

    def accept(self, listener: socket.socket) -> list[int]:
        """Accept some of the clients in the listener's queue, and return their descriptors."""
        fds = []
        for newcomer in self.admission.accept(listener):
            fds.append(newcomer.fileno())
            self._admit(Parked(newcomer))
        return fds

    def adopt(self, connections: Iterable[Parked]) -> None:
        """Serve these connections. All are registered first, so that a bug met in serving one loses no other."""
        for client in [self._admit(parked) for parked in connections]:
            if client and (client.inbox or client.outbox):
                self._advance(client)

    def descriptors(self) -> list[int]:
        return [*self.connections, *self.admission.half_closed]

    def socket_of(self, fd: int) -> socket.socket | None:
        held = self.connections.get(fd) or self.admission.half_closed.get(fd)
        return held.socket if held else None

    async def _serve_burst(self) -> None:
        """Take turns until no request is left. The memo counts its hits for many turns at once, which is cheaper."""
        settle_at = monotonic() + _SETTLE_S
        while self._take_turn():
            if monotonic() > settle_at:
                self._memo.settle()
                settle_at = monotonic() + _SETTLE_S
            await trio.lowlevel.checkpoint()
        self._memo.settle()

    def _take_turn(self) -> bool:
        """Serve the clients that are ready, without awaiting. Returns whether time ran out with more to do."""
        more = False
        poll = self._epoll.poll
        idle = self._idle.keys()
        end = monotonic() + _TURN_S
        served: list[int] = []
        # A large batch of misses would take many times as long as a turn, and hold up the replies that they wait for.
        largest_batch = MIN_BATCH if self._resolver.expects_replies else MAX_BATCH
        batch = min(largest_batch, max(MIN_BATCH, len(self.connections) // 2))
        while events := dict(poll(0, batch) or self._linger(batch)):
            # A port event must take effect before the next reply. A full batch may have had no room to report it.
            if len(events) == batch and self._port_events.poll(0):
                break
            if not events.keys() <= idle:
                if self._event_fd in events:
                    break
                self.requests_by_fd.update(served)  # before a newcomer can reuse a descriptor's number
                served.clear()
                for fd in events.keys() - idle:
                    self._attend(fd, events.pop(fd))
            if (now := trio.current_time()) >= self._memo.expires_at:
                self._memo.expire(now)
            served += self._serve_idle(list(events))
            if more := monotonic() > end:
                break
        self.requests_by_fd.update(served)
        return more

    def _serve_idle(self, fds: list[int]) -> list[int]:
        """Answer idle clients, and return those that the memo served. Measure any change with the benchmark."""
        requests = read_each(fds)
        # A read that failed gives None, which misses the memo like any unknown request.
        replies: list[bytes] = list(map(dict.get, map(self._idle.__getitem__, fds), requests))  # type: ignore[arg-type]
        misses = []
        if not all(replies):
            for fd, request, reply in zip(fds, requests, replies, strict=True):
                if not reply:  # buffer the request now, so that it reaches the next process if a bug ends this one
                    misses.append(self.connections[fd])
                    misses[-1].inbox = request or b""
            fds = list(compress(fds, replies))
            replies = list(filter(None, replies))
        sent = write_each(fds, replies)
        self._memo.served += replies
        if sum(sent) != sum(map(len, replies)):
            for fd, reply, size in zip(fds, replies, sent, strict=True):
                self.connections[fd].outbox = reply[size:]
                self._advance(self.connections[fd])
        for client in misses:
            if client.inbox:
                self._advance(client)
            else:
                self._read(client)
        return fds

    def _linger(self, batch: int) -> list[tuple[int, int]]:
        """Wait a moment for the next request, unless that would delay a pending lookup."""
        if self._resolver.expects_replies:
            return []
        poll = self._epoll.poll
        until = monotonic() + _SPIN_S
        while monotonic() < until:
            os.sched_yield()  # the client may be waiting for this very core
            if events := poll(0, batch):
                return events
        return poll(_LINGER_S, batch)

    def _attend(self, fd: int, mask: int) -> None:
        """Handle anything but an idle client."""
        if listener := self._accepting.get(fd):
            self.accept(listener)
        elif client := self.connections.get(fd):
            if client.outbox:
                self._advance(client)
            elif not client.waiting:
                self._read(client)
            elif mask & _GONE:
                self._close(client)
            else:
                self._watch(client, 0)  # its next request can wait in the socket

    def _admit(self, parked: Parked) -> Connection | None:
        parked.socket.setblocking(False)
        owner = owner_of(parked.socket)
        if not self.admission.admit(parked.socket, owner):
            return None
        client = Connection(parked, owner)
        self._epoll.register(client.fd, client.events)
        self.connections[client.fd] = client
        self._idle[client.fd] = self._memo.replies(client.audience)
        self.requests_by_fd[client.fd] = 0
        return client

    def _read(self, client: Connection) -> None:
        try:
            data = os.read(client.fd, READ_SIZE)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if data:
            client.inbox += data
            self._advance(client)
        elif client.inbox:
            self._drop(client, "it left in the middle of a request", answerable=True)
        else:
            self._close(client)

    def _advance(self, client: Connection) -> None:
        """Send the unsent reply and answer each complete request, until the client or a lookup must be waited for."""
        try:
            while not client.waiting:
                if client.outbox:
                    client.outbox = client.outbox[os.write(client.fd, client.outbox) :]
                elif client.inbox and (size := acm.request_size(client.inbox)):
                    request = client.inbox[:size]
                    client.inbox = client.inbox[size:]
                    self._partial_since.pop(client, None)
                    self._answer(client, request)
                else:
                    break
        except BlockingIOError:
            pass
        except OSError:
            self._close(client)
            return
        except Malformed as error:
            self._drop(client, str(error), answerable=isinstance(error, acm.BadLength))
            return

        if not (client.waiting or client.outbox or client.inbox):
            self._idle[client.fd] = self._memo.replies(client.audience)
        else:
            self._idle.pop(client.fd, None)
            if not (client.waiting or client.outbox):
                self._partial_since.setdefault(client, trio.current_time())
                self._partial_added.notify()
        self._watch(client, select.EPOLLOUT if client.outbox else select.EPOLLIN)

    def _answer(self, client: Connection, request: bytes) -> None:
        self.requests_by_fd[client.fd] += 1
        client.waiting = request  # if a bug raises below, `release` still finds the request and refuses it
        reply = self._requests.answer(request, client, self._send_late)
        if isinstance(reply, bytes):
            client.waiting = b""
            client.outbox = reply
        else:
            client.lookup = reply

    def _send_late(self, client: Connection, reply: bytes) -> None:
        client.waiting = b""
        client.lookup = None
        client.outbox = reply
        self._advance(client)

    def _watch(self, client: Connection, events: int) -> None:
        if client.events != events:
            client.events = events
            self._epoll.modify(client.fd, events)

    def _drop(self, client: Connection, cause: str, *, answerable: bool) -> None:
        if answerable and len(client.inbox) >= acm.HEADER.size:
            with suppress(OSError):
                os.write(client.fd, acm.error_reply(client.inbox, acm.Status.EINVAL))
        self.dropped += 1
        log.info("dropped the client with pid %d: %s", client.pid, cause)
        self._close(client)

    def _close(self, client: Connection) -> None:
        client.waiting = b""
        if client.lookup:
            self._resolver.abandon(client.lookup)
        del self.connections[client.fd]
        self._idle.pop(client.fd, None)
        self._partial_since.pop(client, None)
        self._epoll.unregister(client.fd)
        self.admission.leave(client.uid)
        hang_up(client.socket)

    async def _expire_partial_requests(self) -> None:
        while True:
            await self._partial_added.wait_for(lambda: self._partial_since)
            await trio.sleep(PARTIAL_REQUEST_S / 10)
            for client, since in list(self._partial_since.items()):
                if trio.current_time() - since > PARTIAL_REQUEST_S:
                    self._drop(client, "the rest of its request did not come", answerable=True)

    def release(self) -> list[Parked]:
        """After `run` has ended: refuse what was waiting, and give up the connections."""
        for client in self.connections.values():
            if client.waiting:
                client.outbox += acm.refusal(client.waiting, acm.Status.ENODATA)
            if client.outbox:
                with suppress(OSError):
                    client.outbox = client.outbox[os.write(client.fd, client.outbox) :]
        self._epoll.close()
        served = [Parked(client.socket, client.inbox, client.outbox) for client in self.connections.values()]
        return served + [Parked(half_closed) for half_closed in self.admission.release()]
