"""The kernel's path queries. Each gets a reply in good time: an error sends the kernel to the SA at once."""

from __future__ import annotations

import errno
import logging
import socket
from collections import Counter

import trio

from acmd.host.os.askers import KERNEL
from acmd.lookup.errors import ResolveError
from acmd.lookup.pending import Wait
from acmd.lookup.terms import KERNEL_WAIT_S
from acmd.node.inquiry import Inquiry
from acmd.node.resolver import Resolver
from acmd.wire import kernel
from acmd.wire.format import Malformed
from acmd.wire.netlink import Message, messages

log = logging.getLogger(__name__)

MAX_WAITING = 4096
_KERNEL_ADDRESS = (0, 0)
_DATAGRAM_SIZE = 8192
_DATAGRAMS_PER_TURN = 64


class KernelClients:
    """The door for the kernel. It owns the netlink socket's traffic, and the requests that wait."""

    def __init__(self, resolver: Resolver, netlink: socket.socket) -> None:
        self._resolver = resolver
        self._socket = netlink
        self._waiting = 0
        self.counts: Counter[str] = Counter(answered=0, refused=0, overflows=0)

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            while True:
                await trio.lowlevel.wait_readable(self._socket)
                try:
                    for _ in range(_DATAGRAMS_PER_TURN):
                        datagram, sender = self._socket.recvfrom(_DATAGRAM_SIZE)
                        await self._resolver.catch_up()  # IPoIB asks again on the very events that we get
                        for message in filter(kernel.is_request, messages(datagram) if sender[0] == 0 else ()):
                            self._answer(message, nursery)
                except (BlockingIOError, Malformed):
                    pass
                except OSError as error:
                    if error.errno != errno.ENOBUFS:
                        raise
                    self.counts["overflows"] += 1

    def _answer(self, message: Message, nursery: trio.Nursery) -> None:
        reply = None
        try:
            wanted = kernel.decode_kernel_request(message)
            if isinstance(wanted, kernel.GidWanted):
                gid = self._resolver.gid_behind_gateway(*wanted)
                reply = gid and kernel.kernel_gid_reply(message, gid)
            else:
                inquiry = Inquiry(
                    wanted.question,
                    asker=KERNEL,
                    may_wait=self._waiting < MAX_WAITING,
                    deadline=trio.current_time() + KERNEL_WAIT_S,
                )
                outcome = self._resolver.begin(inquiry)
                if isinstance(outcome, Wait):
                    self._waiting += 1
                    nursery.start_soon(self._finish, message, wanted.flags, inquiry, outcome)
                    return
                reply = kernel.kernel_path_reply(message, wanted.flags, outcome.path)
        except (Malformed, ResolveError):
            pass
        self._send(message, reply)

    async def _finish(self, message: Message, flags: int, inquiry: Inquiry, wait: Wait) -> None:
        reply = None
        try:
            answer = await self._resolver.finish(inquiry, wait)
            reply = kernel.kernel_path_reply(message, flags, answer.path)
        except ResolveError:
            pass
        finally:
            self._waiting -= 1
            self._send(message, reply)

    def _send(self, request: Message, reply: bytes | None) -> None:
        self.counts["answered" if reply else "refused"] += 1
        try:
            self._socket.sendto(reply or kernel.kernel_error_reply(request), _KERNEL_ADDRESS)
        except OSError as error:
            log.warning("cannot reply to the kernel: %s", error.strerror)
