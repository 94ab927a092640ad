"""Client connections in systemd's descriptor store: where 0.1.0 leaves them, and where they go if there is no keeper.

The format is 0.1.0's. Connections are in the store only between two processes: one that stayed there through a crash
could hold a request that was read and will never be answered.
"""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field

from acmd.host.os.systemd import Notifier, inherited_descriptors
from acmd.serve.connection import Parked

# Short, since LISTEN_FDNAMES repeats it for each client and may not exceed 128 KiB.
_CONNECTION = "conn"
_BUFFERS = "buffers"


@dataclass
class Inheritance:
    """What systemd passed: the socket unit's sockets, and the store's connections."""

    listeners: list[socket.socket] = field(default_factory=list)
    netlink: socket.socket | None = None
    connections: list[Parked] = field(default_factory=list)
    stored: bool = False  # whether anything is in the store


def _identity(connected: socket.socket) -> str:
    return str(os.fstat(connected.fileno()).st_ino)


def inherit() -> Inheritance:
    """It stays in the store too, until `empty_store`."""
    inheritance = Inheritance()
    connections = []
    buffers = {}
    for fd, name in inherited_descriptors():
        inheritance.stored |= name in (_BUFFERS, _CONNECTION)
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
        inbox, outbox = map(bytes.fromhex, buffers.get(_identity(connected), ("", "")))
        inheritance.connections.append(Parked(connected, inbox, outbox))
    return inheritance


def empty_store(notifier: Notifier) -> None:
    notifier.unstore(_CONNECTION)
    notifier.unstore(_BUFFERS)
    notifier.barrier()


def store(notifier: Notifier, connections: Sequence[Parked]) -> None:
    buffers = {
        _identity(connected): (inbox.hex(), outbox.hex()) for connected, inbox, outbox in connections if inbox or outbox
    }
    with open(os.memfd_create(_BUFFERS), "w") as file:
        json.dump(buffers, file)
        file.flush()
        notifier.store(_BUFFERS, [file.fileno()])
    notifier.store(_CONNECTION, [parked.socket.fileno() for parked in connections])
    notifier.barrier()
