"""All ACM clients, served by one task over one epoll set.

Each request gets one reply, in one write and in order: stock clients all send transaction ID 0. A client is read
only while nothing of its own is waiting or unsent, so none can make the daemon hold more than one read's worth.
"""

from __future__ import annotations

import logging
import os
import resource
import select
import socket
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from time import monotonic

import trio

from acmd.resolve.context import Context
from acmd.serve.connection import Connection, may_be_librdmacm
from acmd.serve.requests import Deferred, Requests
from acmd.wire import acm
from acmd.wire.format import Malformed

log = logging.getLogger(__name__)

MAX_CLIENTS = 16384
PARTIAL_REQUEST_S = 10.0  # how long the rest of a request may take to arrive
_RESERVED_DESCRIPTORS = 192  # for adapters, files and acmctl, however many clients come
_READ_SIZE = 479  # the most that CPython's small-object allocator holds, and above any stock client's request
_TURN_S = 0.002  # then other tasks run
_SPIN_S = 0.0001  # to wake a sleeping core takes longer than to answer
_LINGER_S = 0.001  # waiting in epoll itself saves a trip through trio between one request and the next
_EVENTS_PER_POLL, _ACCEPTS_PER_TURN = 128, 64
_GONE = select.EPOLLHUP | select.EPOLLERR


class Clients:
    def __init__(self, context: Context, requests: Requests, listeners: Iterable[socket.socket]) -> None:
        self._context, self._requests = context, requests
        self._epoll = select.epoll()
        self._listeners = {listener.fileno(): listener for listener in listeners}
        self.connections: dict[int, Connection] = {}
        self._idle: dict[int, Connection] = {}  # with nothing buffered and nothing waiting
        self._partial_since: dict[Connection, float] = {}
        self._some_partial = trio.Event()
        self._spare = os.open(os.devnull, os.O_RDONLY)
        self.counts: Counter[str] = Counter(accepted=0, refused=0, dropped=0)
        for fd in (*self._listeners, context.host.event_fd):
            if fd is not None:
                self._epoll.register(fd, select.EPOLLIN)

    async def run(self, inherited: Iterable[tuple[socket.socket, bytes, bytes]] = ()) -> None:
        """`inherited` are the connections of the previous process, with what it had read and not yet sent."""
        async with trio.open_nursery() as self._nursery:
            self._nursery.start_soon(self._expire_partial_requests)
            for connected, inbox, outbox in inherited:
                client = self._adopt(connected, may_be_librdmacm(connected))
                client.inbox, client.outbox = inbox, outbox
                self._advance(client)
            while True:
                await trio.lowlevel.wait_readable(self._epoll.fileno())
                self._take_turn()

    def _take_turn(self) -> None:
        """The hit path. Measure any change to it with the benchmark."""
        poll, idle, read, write = self._epoll.poll, self._idle.get, os.read, os.write
        end = monotonic() + _TURN_S
        while events := poll(0, _EVENTS_PER_POLL) or self._linger():
            for fd, mask in events:
                client = idle(fd)
                if client is None:
                    if not self._attend(fd, mask) or monotonic() > end:
                        return
                    continue
                try:
                    request = read(fd, _READ_SIZE)
                except OSError:
                    self._read(client)
                    continue
                memoized = client.replies.get(request)
                if memoized is None:
                    self._received(client, request)
                    if monotonic() > end:
                        return
                    continue
                reply, counters, uses, dlid = memoized
                try:
                    sent = write(fd, reply)
                except OSError:
                    sent = 0
                counters.hits += 1
                uses[dlid] += 1
                client.requests += 1
                if sent != len(reply):
                    client.outbox = reply[sent:]
                    self._advance(client)
            if monotonic() > end:
                return

    def _linger(self) -> list[tuple[int, int]]:
        """Wait a moment for the next request, unless that would delay the SA's reply to a pending lookup."""
        if self._context.lookups_pending:
            return []
        poll, until = self._epoll.poll, monotonic() + _SPIN_S
        while monotonic() < until:
            os.sched_yield()  # the client may be waiting for this very core
            if events := poll(0, _EVENTS_PER_POLL):
                return events
        return poll(_LINGER_S, _EVENTS_PER_POLL)

    def _attend(self, fd: int, mask: int) -> bool:
        """Handle anything but an idle client. Returns False if other tasks must run before any more is served."""
        if listener := self._listeners.get(fd):
            self._accept(listener)
        elif client := self.connections.get(fd):
            if client.outbox:
                self._advance(client)
            elif not client.waiting:
                self._read(client)
            elif mask & _GONE:
                self._close(client)
            else:
                self._watch(client, 0)  # its next request can wait in the socket
        return fd != self._context.host.event_fd

    def _accept(self, listener: socket.socket) -> None:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        librdmacm, highest_fd = may_be_librdmacm(listener), limit - min(_RESERVED_DESCRIPTORS, limit // 4)
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                connected = listener.accept()[0]
            except BlockingIOError:
                return
            except OSError:  # out of descriptors: a client left in the queue would wait for ever
                os.close(self._spare)
                with suppress(OSError):
                    self._turn_away(listener.accept()[0])
                self._spare = os.open(os.devnull, os.O_RDONLY)
                return
            if len(self.connections) >= MAX_CLIENTS or connected.fileno() >= highest_fd:
                self._turn_away(connected)
            else:
                self.counts["accepted"] += 1
                self._adopt(connected, librdmacm)

    def _turn_away(self, connected: socket.socket) -> None:
        connected.close()
        self.counts["refused"] += 1
        log.warning("a client was refused: %d are connected; check LimitNOFILE", len(self.connections))

    def _adopt(self, connected: socket.socket, librdmacm: bool) -> Connection:
        connected.setblocking(False)
        if connected.family != socket.AF_UNIX:
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        client = Connection(connected, self._requests.memo.replies(librdmacm=librdmacm), librdmacm)
        client.events = select.EPOLLIN
        self._epoll.register(client.fd, client.events)
        self.connections[client.fd] = self._idle[client.fd] = client
        return client

    def _read(self, client: Connection) -> None:
        try:
            data = os.read(client.fd, _READ_SIZE)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._received(client, data)

    def _received(self, client: Connection, data: bytes) -> None:
        if data:
            client.inbox += data
            self._advance(client)
        elif client.inbox:
            self._drop(client, "it left in the middle of a request", answerable=True)
        else:
            self._close(client)

    def _advance(self, client: Connection) -> None:
        """Send what is unsent and answer what is whole, until the client or a lookup has to be waited for."""
        try:
            while not client.waiting:
                if client.outbox:
                    client.outbox = client.outbox[os.write(client.fd, client.outbox) :]
                elif size := acm.request_size(client.inbox):
                    request, client.inbox = client.inbox[:size], client.inbox[size:]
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
            self._idle[client.fd] = client
        else:
            self._idle.pop(client.fd, None)
            if not (client.waiting or client.outbox):
                self._partial_since.setdefault(client, trio.current_time())
                self._some_partial.set()
        self._watch(client, select.EPOLLOUT if client.outbox else select.EPOLLIN)

    def _answer(self, client: Connection, request: bytes) -> None:
        client.requests += 1
        scope = trio.CancelScope()
        client.waiting = request, scope  # so that even a fault of ours leaves it with a reply
        reply = self._requests.answer(request, librdmacm=client.librdmacm)
        if isinstance(reply, bytes):
            client.waiting, client.outbox = None, reply
        else:
            self._nursery.start_soon(self._await_reply, client, reply, scope)

    async def _await_reply(self, client: Connection, deferred: Deferred, scope: trio.CancelScope) -> None:
        with scope:
            reply = await deferred()
        if client.waiting:
            client.waiting, client.outbox = None, reply
            self._advance(client)

    def _watch(self, client: Connection, events: int) -> None:
        if client.events != events:
            client.events = events
            self._epoll.modify(client.fd, events)

    def _drop(self, client: Connection, cause: str, *, answerable: bool) -> None:
        if answerable and len(client.inbox) >= acm.HEADER.size:
            with suppress(OSError):
                os.write(client.fd, acm.error_reply(client.inbox, acm.Status.EINVAL))
        self.counts["dropped"] += 1
        log.info("dropped the client with pid %d: %s", client.pid, cause)
        self._close(client)

    def _close(self, client: Connection) -> None:
        if client.waiting:
            client.waiting[1].cancel()
            client.waiting = None
        del self.connections[client.fd]
        self._idle.pop(client.fd, None)
        self._partial_since.pop(client, None)
        self._epoll.unregister(client.fd)
        client.socket.close()

    async def _expire_partial_requests(self) -> None:
        while True:
            await self._some_partial.wait()
            await trio.sleep(PARTIAL_REQUEST_S / 10)
            for client, since in list(self._partial_since.items()):
                if trio.current_time() - since > PARTIAL_REQUEST_S:
                    self._drop(client, "the rest of its request did not come", answerable=True)
            if not self._partial_since:
                self._some_partial = trio.Event()

    def release(self) -> list[Connection]:
        """After `run` has ended: refuse what was waiting, and give up the connections."""
        for client in self.connections.values():
            if client.waiting:
                client.outbox += acm.refusal(client.waiting[0], acm.Status.ENODATA)
            if client.outbox:
                with suppress(OSError):
                    client.outbox = client.outbox[os.write(client.fd, client.outbox) :]
        self._epoll.close()
        os.close(self._spare)
        return list(self.connections.values())
