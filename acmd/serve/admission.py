"""Letting clients in. Each user has a share of the connections, so that a leak harms only its owner.

A connection beyond the share is half-closed and drained, which sends librdmacm to the kernel unharmed. That takes a
descriptor too, so there is a second share, and only beyond that is a connection closed.
"""

from __future__ import annotations

import logging
import os
import resource
import select
import socket
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import trio

from acmd.host.os.sockets import Credentials, credentials, tcp_owner
from acmd.keeper.sockets import drain, half_close, hang_up, is_half_closed

log = logging.getLogger(__name__)

MAX_CLIENTS = 16384  # served, for each user
MAX_HELD = 2 * MAX_CLIENTS  # served or half-closed, for each user
MAX_DESCRIPTORS = 65536  # for everybody
# Nor may a user have more than so many times what is still free. However low the limit, the next user finds room.
_SERVED_PER_FREE = 7
_HELD_PER_FREE = 15
_RESERVED_DESCRIPTORS = 192  # for adapters, files and acmctl, however many clients come
_PER_TURN = 64
_STRANGERS = 0xFFFFFFFF  # the share of all TCP clients that are not ours


def owner_of(connected: socket.socket) -> Credentials:
    if connected.family == socket.AF_UNIX:
        return credentials(connected)
    uid = tcp_owner(connected)
    return Credentials(0, _STRANGERS if uid is None else uid)


def _room() -> int:
    limit = min(MAX_DESCRIPTORS, resource.getrlimit(resource.RLIMIT_NOFILE)[0])
    return limit - min(_RESERVED_DESCRIPTORS, limit // 4)


class _HalfClosed(NamedTuple):
    socket: socket.socket
    owner: Credentials


class _Share:
    """What one user holds."""

    def __init__(self) -> None:
        self.served = 0
        self.held = 0
        self.half_closed_by_pid: Counter[int] = Counter()
        # librdmacm makes one connection for each process. A process's further ones are the first to be closed.
        self.surplus: OrderedDict[int, None] = OrderedDict()


class Admission:
    """Owns the users' shares, and the connections that are half-closed."""

    def __init__(self) -> None:
        self._spare = os.open(os.devnull, os.O_RDONLY)
        self._epoll = select.epoll()
        self._shares: dict[int, _Share] = {}
        self._held = 0
        self.half_closed: dict[int, _HalfClosed] = {}
        self.accepted = 0
        self.refused = 0

    def accept(self, listener: socket.socket) -> Iterator[socket.socket]:
        """Some of the clients that are waiting."""
        for _ in range(_PER_TURN):
            try:
                newcomer = listener.accept()[0]
            except BlockingIOError:
                return
            except OSError:  # out of descriptors: a client left in the queue would wait for ever
                os.close(self._spare)
                with suppress(OSError):
                    listener.accept()[0].close()
                    self.count_lost()
                self._spare = os.open(os.devnull, os.O_RDONLY)
                return
            yield newcomer

    def count_lost(self) -> None:
        self.refused += 1
        log.warning("a client was refused: acmd has no descriptor left; check LimitNOFILE")

    def admit(self, connected: socket.socket, owner: Credentials) -> bool:
        """Whether to serve it, and to call `leave` afterwards. If not, it has been dealt with."""
        share = self._shares.setdefault(owner.uid, _Share())
        free = _room() - self._held
        share.held += 1
        self._held += 1
        if not is_half_closed(connected):  # as it is after a crash
            if share.served < min(MAX_CLIENTS, _SERVED_PER_FREE * free) and self._make_room(share, free):
                share.served += 1
                self.accepted += 1
                return True
            self.refused += 1
            log.warning(
                "a client of user %d was refused, since that user holds %d connections; acmctl top shows who leaks",
                owner.uid,
                share.held - 1,
            )
        if self._make_room(share, free):
            self._keep_half_closed(connected, owner)
        else:
            hang_up(connected)
            self._forget(owner.uid)
        return False

    def leave(self, uid: int) -> None:
        self._shares[uid].served -= 1
        self._forget(uid)

    def _make_room(self, share: _Share, free: int) -> bool:
        if share.held <= min(MAX_HELD, _HELD_PER_FREE * free):
            return True
        if not share.surplus:
            return False
        self._close(next(iter(share.surplus)))
        return True

    def _forget(self, uid: int) -> None:
        self._held -= 1
        self._shares[uid].held -= 1
        if not self._shares[uid].held:
            del self._shares[uid]

    def _keep_half_closed(self, connected: socket.socket, owner: Credentials) -> None:
        half_close(connected)
        share = self._shares[owner.uid]
        if share.half_closed_by_pid[owner.pid]:
            share.surplus[connected.fileno()] = None
        share.half_closed_by_pid[owner.pid] += 1
        self.half_closed[connected.fileno()] = _HalfClosed(connected, owner)
        self._epoll.register(connected, select.EPOLLIN)

    def _close(self, fd: int) -> None:
        connected, owner = self.half_closed.pop(fd)
        share = self._shares[owner.uid]
        share.surplus.pop(fd, None)
        share.half_closed_by_pid[owner.pid] -= 1
        if not share.half_closed_by_pid[owner.pid]:
            del share.half_closed_by_pid[owner.pid]
        self._epoll.unregister(fd)
        hang_up(connected)
        self._forget(owner.uid)

    async def run(self) -> None:
        while True:
            await trio.lowlevel.wait_readable(self._epoll.fileno())
            for fd, _ in self._epoll.poll(0, _PER_TURN):
                if not drain(self.half_closed[fd].socket):
                    self._close(fd)

    def release(self) -> list[socket.socket]:
        """After `run` has ended: give up the half-closed connections."""
        os.close(self._spare)
        self._epoll.close()
        return [each.socket for each in self.half_closed.values()]
