"""The neighbour entries that acmd adds in order to overhear ARP. `addresses/launch.py` says why it does.

Each is created empty, only where there is no entry yet, and with our mark. The kernel keeps the mark with the entry,
so a later process can find what a killed one has left. `ip neigh show proto 197 nud all` lists them.

To withdraw an entry is to leave the table as if acmd had never added it:

    empty, overheard or failed   It is deleted.
    confirmed, or being sought   The host's own traffic has taken it over, and it only loses our mark.
    static or managed            An administrator has replaced it, and it is left alone.

These functions block on the kernel's RTNL lock, and raise OSError.
"""

from __future__ import annotations

import errno
from collections.abc import Iterable, Sequence

from acmd.base.containers import batches
from acmd.host.interfaces import DUMMY_IP
from acmd.host.net.neighbours import Key, read_entries
from acmd.host.net.rtnetlink import Rtnetlink
from acmd.wire.rtnetlink import (
    DUMP_NEIGHBOURS,
    GONE,
    NeighbourEntry,
    NeighbourState,
    decode_neighbour,
    delete_request,
    encoded,
    marked_request,
    unmark_request,
)

# Linux cannot delete on a condition, and to delete an entry that is being sought fails the packets that wait for it.
# So each state is read again just before the deletion, this many at a time.
_WITHDRAWN_AT_ONCE = 16
_TAKEN_OVER = (NeighbourState.REACHABLE, NeighbourState.INCOMPLETE)
# An entry that TCP has confirmed stays in DELAY for up to this long. One that was only overheard reads as far older.
_DELAY_S = 5.0


def add_empty(kernel: Rtnetlink, ifindex: int, ips: Sequence[bytes]) -> int:
    """Returns how many entries were added. The other addresses had one already."""
    return len(ips) - len(kernel.ask_each([encoded(marked_request, ifindex, ip) for ip in ips], [errno.EEXIST]))


def announce(kernel: Rtnetlink, ifindex: int) -> None:
    """Have the kernel ask for the dummy address. A new entry's first request, which names this host, goes at once."""
    # The last announcement's entry is deleted first. That also fails on Linux before 5.0, which would not keep our
    # mark, and so must get no entry.
    withdraw(kernel, [(ifindex, DUMMY_IP)])
    kernel.ask_each([marked_request(ifindex, DUMMY_IP, solicit=True).encode()], [errno.EEXIST, errno.ENOBUFS])


def _withdrawal(entry: NeighbourEntry) -> bytes:
    """`entry` was read with the present moment as time 0."""
    is_confirmed = entry.state is NeighbourState.DELAY and entry.confirmed_at > -_DELAY_S
    is_taken_over = (entry.state in _TAKEN_OVER or is_confirmed) and entry.ip != DUMMY_IP
    return encoded(unmark_request if is_taken_over else delete_request, entry.ifindex, entry.ip)


def withdraw(kernel: Rtnetlink, keys: Iterable[Key]) -> None:
    """Withdraw those of these entries that are ours."""
    for batch in batches(keys, _WITHDRAWN_AT_ONCE):
        ours = [each for each in read_entries(kernel, batch) if each.marked and not (each.static or each.managed)]
        kernel.ask_each(map(_withdrawal, ours), GONE)


def withdraw_all(kernel: Rtnetlink) -> None:
    """Withdraw every entry that has our mark, whichever process added it."""
    entries = (decode_neighbour(reply.encode()) for reply in kernel.ask(DUMP_NEIGHBOURS))
    withdraw(kernel, [(entry.ifindex, entry.ip) for entry in entries if entry and entry.marked])
