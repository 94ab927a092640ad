"""Handling the sockets that the daemon and the keeper both hold.

librdmacm dies of SIGPIPE when it writes to a closed connection. On a half-closed one it reads an end of file at
once and goes on to the kernel, for as long as somebody takes away what it writes.
"""

from __future__ import annotations

import select
import socket
from contextlib import suppress

_DRAIN_SIZE = 65536


def has_newcomer(listener: socket.socket) -> bool:
    waiting = select.poll()
    waiting.register(listener, select.POLLIN)
    return bool(waiting.poll(0))


def half_close(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_WR)


def is_half_closed(connection: socket.socket) -> bool:
    """Or otherwise past replying to."""
    try:
        connection.send(b"", socket.MSG_DONTWAIT)
    except BlockingIOError:
        return False
    except OSError:
        return True
    return False


def drain(connection: socket.socket) -> bool:
    """Throw away what has come. Returns whether the client is still there."""
    try:
        return bool(connection.recv(_DRAIN_SIZE, socket.MSG_DONTWAIT))
    except BlockingIOError:
        return True
    except OSError:
        return False


def hang_up(connection: socket.socket) -> None:
    """Close it for everybody: `close` alone would leave it open in the other process."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
