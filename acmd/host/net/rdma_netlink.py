"""The netlink socket on which the kernel offers its path queries, and checks that the kernel will use it."""

from __future__ import annotations

import os
import socket
import time
from contextlib import suppress
from pathlib import Path

from acmd.host.os.sockets import force_receive_buffer
from acmd.wire import netlink
from acmd.wire.kernel import DEFAULT_TIMEOUT_MS, FAILED, GROUP_MASK, NETLINK_RDMA, RESOLVE, timeout_request

_CLOCK_MONOTONIC_COARSE = 6
# A request that overflows the buffer costs its sender the kernel's whole wait. The kernel doubles this figure and
# charges about 1 KiB for each unread request, so there is room for some 30,000.
_RECEIVE_BUFFER = 16 << 20


def open_kernel_socket(inherited: socket.socket | None) -> socket.socket:
    kernel = inherited or socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_RDMA)
    try:
        # This needs CAP_NET_ADMIN, as each reply does. To listen without it would stall every query on the node.
        force_receive_buffer(kernel, _RECEIVE_BUFFER)
        if not inherited:
            kernel.bind((0, GROUP_MASK))
    except OSError:
        with suppress(OSError):
            kernel.close()
        raise
    kernel.setblocking(False)
    return kernel


def restore_kernel_timeout() -> None:
    """Put back the kernel's wait for a reply, which a daemon that crashed may have left raised.

    The socket joins no group, so the kernel offers it no query. The kernel ignores a sender without CAP_NET_ADMIN.
    Raises OSError on a kernel without RDMA netlink.
    """
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_RDMA) as kernel:
        kernel.sendto(timeout_request(DEFAULT_TIMEOUT_MS), (0, 0))


def kernel_hz() -> int:
    """The kernel's ticks in a second. The coarse clock advances once a tick."""
    return round(1 / time.clock_getres(_CLOCK_MONOTONIC_COARSE))


def listening_inodes() -> set[int]:
    """The inodes of all sockets to which the kernel offers its queries."""
    rows = [line.split() for line in Path("/proc/net/netlink").read_text().splitlines()[1:]]
    return {int(row[9]) for row in rows if int(row[1]) == NETLINK_RDMA and int(row[3], 16) & GROUP_MASK}


def try_a_reply() -> None:
    """Send a reply that matches no query, and raise OSError if the kernel refuses to take replies from us."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, NETLINK_RDMA) as trial:
        trial.sendto(netlink.Message(RESOLVE, FAILED | netlink.ACKNOWLEDGE, 0, b"").encode(), (0, 0))
        acknowledgement = netlink.message_at(trial.recv(4096))  # the kernel wrote it during the send
    if (code := netlink.ERROR_CODE.parse(acknowledgement.payload).code) < 0:
        raise OSError(-code, os.strerror(-code))
