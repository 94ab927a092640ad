"""Admitting clients. Each user has a fixed budget of connections, so that a leak harms only the user who causes it.

A connection past the number that a user may have served is half-closed and drained, which sends librdmacm to the
kernel unharmed. That still takes a descriptor, so a second limit counts these too. Past it, connections are closed.
"""

from __future__ import annotations

import logging
import os
import resource
import select
import socket
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import trio

from acmd.host.os.sockets import Credentials, credentials, tcp_owner
from acmd.keeper.connections import drain, half_close, hang_up, is_half_closed

log = logging.getLogger(__name__)

# A user's budget. Three users who all leak at once still leave room under the unit's limit of 65,536 descriptors.
MAX_SERVED = 16384
MAX_CONNECTIONS = 20480  # served or half-closed
_RESERVED_DESCRIPTORS = 192  # for adapters, files and acmctl, however many clients come
_PER_TURN = 64
_STRANGERS = 0xFFFFFFFF  # the user ID under which all TCP clients from other machines or namespaces are counted


def owner_of(connected: socket.socket) -> Credentials:
    if connected.family == socket.AF_UNIX:
        return credentials(connected)
    uid = tcp_owner(connected)
    return Credentials(0, _STRANGERS if uid is None else uid)


class Budget(NamedTuple):
    served: int
    held: int


def _descriptor_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def user_budget() -> Budget:
    return _budget_under(_descriptor_limit())


def _budget_under(descriptor_limit: int) -> Budget:
    """Under a low descriptor limit the budget shrinks in proportion, so that one user holds at most half."""
    held = min(MAX_CONNECTIONS, descriptor_limit // 2)
    return Budget(served=held * MAX_SERVED // MAX_CONNECTIONS, held=held)


class _HalfClosed(NamedTuple):
    socket: socket.socket
    owner: Credentials


class _Holding:
    """What one user holds."""

    def __init__(self) -> None:
        self.served = 0
        self.held = 0
        self.half_closed_by_pid: Counter[int] = Counter()
        # The half-closed connections of processes that already had one, oldest first. librdmacm makes only one for
        # each process, so these are a leak, and are the first to be closed.
        self.surplus: OrderedDict[int, None] = OrderedDict()


class Admission:
    """Counts each user's connections, and owns those that are half-closed."""

    def __init__(self) -> None:
        self._spare = os.open(os.devnull, os.O_RDONLY)
        self._epoll = select.epoll()
        self._holdings: defaultdict[int, _Holding] = defaultdict(_Holding)
        self._held = 0
        self.half_closed: dict[int, _HalfClosed] = {}
        self.accepted = 0
        self.refused = 0

    def accept(self, listener: socket.socket) -> Iterator[socket.socket]:
        """Accept some of the clients in the listener's queue."""
        for _ in range(_PER_TURN):
            try:
                newcomer = listener.accept()[0]
            except BlockingIOError:
                return
            except OSError:  # out of descriptors: use the spare one to close a client that would wait for ever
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
        """Returns True if the caller is to serve it and later call `leave`. Otherwise it is half-closed or closed."""
        holding = self._holdings[owner.uid]
        holding.held += 1
        self._held += 1
        limit = _descriptor_limit()
        budget = _budget_under(limit)
        fits = holding.held <= budget.held and self._held <= limit - _RESERVED_DESCRIPTORS
        has_room = fits or self._make_room(holding)
        if not is_half_closed(connected):  # the keeper half-closes connections after a crash
            if has_room and holding.served < budget.served:
                holding.served += 1
                self.accepted += 1
                return True
            self.refused += 1
            log.warning(
                "a client of user %d was refused, since that user holds %d connections; acmctl top shows who leaks",
                owner.uid,
                holding.held - 1,
            )
        if has_room:
            self._keep_half_closed(connected, owner)
        else:
            hang_up(connected)
            self._forget(owner.uid)
        return False

    def leave(self, uid: int) -> None:
        self._holdings[uid].served -= 1
        self._forget(uid)

    def _make_room(self, holding: _Holding) -> bool:
        """Close one of the user's surplus connections, if there is one."""
        if not holding.surplus:
            return False
        self._close(next(iter(holding.surplus)))
        return True

    def _forget(self, uid: int) -> None:
        self._held -= 1
        self._holdings[uid].held -= 1
        if not self._holdings[uid].held:
            del self._holdings[uid]

    def _keep_half_closed(self, connected: socket.socket, owner: Credentials) -> None:
        half_close(connected)
        holding = self._holdings[owner.uid]
        if holding.half_closed_by_pid[owner.pid]:
            holding.surplus[connected.fileno()] = None
        holding.half_closed_by_pid[owner.pid] += 1
        self.half_closed[connected.fileno()] = _HalfClosed(connected, owner)
        self._epoll.register(connected, select.EPOLLIN)

    def _close(self, fd: int) -> None:
        connected, owner = self.half_closed.pop(fd)
        holding = self._holdings[owner.uid]
        holding.surplus.pop(fd, None)
        holding.half_closed_by_pid[owner.pid] -= 1
        if not holding.half_closed_by_pid[owner.pid]:
            del holding.half_closed_by_pid[owner.pid]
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
