"""A TCP port for a server that a test starts."""

import socket
from contextlib import contextmanager


@contextmanager
def reserved_port():
    """Bound but not listening: the kernel hands it to nobody else, and yet a server may name it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
