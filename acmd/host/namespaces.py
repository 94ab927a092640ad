"""Whether a client is in our network namespace. It needs no privilege, and no look at the client's process."""

from __future__ import annotations

import socket

_SO_NETNS_COOKIE = 71  # Linux 5.14
_COOKIE_SIZE = 8


def _namespace_of(unix: socket.socket) -> bytes | None:
    try:
        return unix.getsockopt(socket.SOL_SOCKET, _SO_NETNS_COOKIE, _COOKIE_SIZE)
    except OSError:
        return None


def _our_namespace() -> bytes | None:
    with socket.socket(socket.AF_UNIX) as ours:
        return _namespace_of(ours)


_OURS = _our_namespace()  # now, while descriptors are plentiful


def shares_our_network(accepted: socket.socket) -> bool:
    """The kernel makes the accepted end of a unix connection in the client's namespace. An older kernel says yes."""
    return _namespace_of(accepted) == _OURS
