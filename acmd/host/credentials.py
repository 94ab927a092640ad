"""Who is at the other end of a connection, as the kernel vouches."""

from __future__ import annotations

import socket
import struct
from typing import NamedTuple

import trio

_CREDENTIALS = struct.Struct("iII")


class Credentials(NamedTuple):
    pid: int  # 0 over TCP
    uid: int


def credentials(connected: socket.socket | trio.socket.SocketType) -> Credentials:
    pid, uid, _ = _CREDENTIALS.unpack(connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return Credentials(pid, uid)
