"""Passing client connections from one process to the next, through systemd's descriptor store.

librdmacm never reconnects, and dies of SIGPIPE if its connection closes. Connections are in the store only between
two processes: one that stayed there through a crash could hold a request that was read and will never be answered.
"""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field

from acmd.host.systemd import Notifier, inherited_descriptors
from acmd.serve.connection import Connection

# Short, since LISTEN_FDNAMES repeats it for each client and may not exceed 128 KiB.
_CONNECTION, _BUFFERS = "conn", "buffers"


@dataclass
class Inheritance:
    listeners: list[socket.socket] = field(default_factory=list)
    netlink: socket.socket | None = None
    connections: list[tuple[socket.socket, bytes, bytes]] = field(default_factory=list)  # with inbox and outbox


def _identity(fd: int) -> str:
    return str(os.fstat(fd).st_ino)


def take_over(notifier: Notifier) -> Inheritance:
    inheritance, connections, buffers = Inheritance(), [], {}
    for fd, name in inherited_descriptors():
        if name == _BUFFERS:
            with open(fd, "rb") as file:
                file.seek(0)
                buffers = json.load(file)
            continue
        inherited = socket.socket(fileno=fd)
        if inherited.family == socket.AF_NETLINK:
            inheritance.netlink = inherited
        elif inherited.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            inheritance.listeners.append(inherited)
        else:
            connections.append(inherited)
    for connected in connections:
        inbox, outbox = map(bytes.fromhex, buffers.get(_identity(connected.fileno()), ("", "")))
        inheritance.connections.append((connected, inbox, outbox))
    notifier.unstore(_CONNECTION)
    notifier.unstore(_BUFFERS)
    return inheritance


def hand_over(notifier: Notifier, connections: Sequence[Connection]) -> None:
    if notifier.listening:
        buffers = {_identity(c.fd): (c.inbox.hex(), c.outbox.hex()) for c in connections if c.inbox or c.outbox}
        with open(os.memfd_create(_BUFFERS), "w") as file:
            json.dump(buffers, file)
            file.flush()
            notifier.store(_BUFFERS, [file.fileno()])
        notifier.store(_CONNECTION, [client.fd for client in connections])
        notifier.barrier()
    for client in connections:
        client.socket.close()
