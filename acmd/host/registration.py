"""Whether the kernel offers its path queries to our netlink socket, and would take our replies."""

from __future__ import annotations

import os
import socket
from pathlib import Path

from acmd.wire import netlink
from acmd.wire.kernel import FAILED, GROUP_MASK, NETLINK_RDMA, RESOLVE

_ACKNOWLEDGE = 0x04


def listening_inodes() -> set[int]:
    """Of the sockets to which the kernel offers its queries."""
    rows = [line.split() for line in Path("/proc/net/netlink").read_text().splitlines()[1:]]
    return {int(row[9]) for row in rows if int(row[1]) == NETLINK_RDMA and int(row[3], 16) & GROUP_MASK}


def try_a_reply() -> None:
    """Raises OSError if the kernel refuses it. It answers no query, since the kernel numbers those from 1."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, NETLINK_RDMA) as trial:
        trial.sendto(netlink.Message(RESOLVE, FAILED | _ACKNOWLEDGE, 0, b"").encode(), (0, 0))
        acknowledgement = next(netlink.messages(trial.recv(4096)))  # the kernel wrote it during the send
    if (code := netlink.ERROR_CODE.parse(acknowledgement.payload).code) < 0:
        raise OSError(-code, os.strerror(-code))
