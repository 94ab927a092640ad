"""The netlink socket on which the kernel offers its path queries."""

from __future__ import annotations

import socket
from contextlib import suppress

from acmd.wire.kernel import GROUP_MASK, NETLINK_RDMA

_SO_RCVBUFFORCE = 33
_RECEIVE_BUFFER = 4 << 20  # a request that overflows it costs its sender the kernel's whole 2 s wait


def open_kernel_socket(inherited: socket.socket | None) -> socket.socket:
    kernel = inherited or socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_RDMA)
    try:
        # This needs CAP_NET_ADMIN, as each reply does. To listen without it would stall every query on the node.
        kernel.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _RECEIVE_BUFFER)
        if not inherited:
            kernel.bind((0, GROUP_MASK))
    except OSError:
        with suppress(OSError):
            kernel.close()
        raise
    kernel.setblocking(False)
    return kernel
