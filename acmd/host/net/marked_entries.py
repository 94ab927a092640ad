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
from acmd.host.interfaces import DUMMY_ADDRESS
from acmd.host.net.rtnetlink import Rtnetlink
from acmd.wire import rtnetlink
from acmd.wire.address import Address
from acmd.wire.netlink import Message
from acmd.wire.rtnetlink import NeighbourChange, NeighbourState

# Linux cannot delete on a condition, and to delete an entry that is being sought fails the packets that wait for it.
# So each state is read again just before the deletion, this many at a time.
_WITHDRAWN_AT_ONCE = 16
_TAKEN_OVER = (NeighbourState.REACHABLE, NeighbourState.INCOMPLETE)


def add_empty(kernel: Rtnetlink, ifindex: int, addresses: Sequence[Address]) -> int:
    """Returns how many entries were added. The other addresses had one already."""
    refusals = kernel.ask_each([rtnetlink.marked_request(ifindex, each) for each in addresses], [errno.EEXIST])
    return len(addresses) - len(refusals)


def announce(kernel: Rtnetlink, ifindex: int) -> None:
    """Have the kernel ask for the dummy address. It broadcasts three requests, a second apart, that name this host."""
    # Linux before 5.0 refuses this first request. It would also drop our mark, and so must get no entry.
    kernel.ask_each([rtnetlink.neighbour_request(ifindex, DUMMY_ADDRESS)], [errno.ENOENT])
    kernel.ask_each([rtnetlink.marked_request(ifindex, DUMMY_ADDRESS, solicit=True)], [errno.EEXIST, errno.ENOBUFS])


def _ours(replies: Iterable[Message]) -> list[NeighbourChange]:
    entries = (rtnetlink.decode_neighbour(each) for each in replies if each.kind == rtnetlink.NEW_NEIGHBOUR)
    return [entry for entry in entries if entry and entry.marked and not (entry.static or entry.managed)]


def _withdrawal(entry: NeighbourChange) -> Message:
    if entry.state in _TAKEN_OVER and entry.address != DUMMY_ADDRESS:
        return rtnetlink.unmark_request(entry.ifindex, entry.address)
    return rtnetlink.delete_request(entry.ifindex, entry.address)


def withdraw(kernel: Rtnetlink, entries: Iterable[tuple[int, Address]]) -> None:
    """Withdraw those of these entries that are ours. Each is given by its interface's index and its address."""
    for batch in batches(entries, _WITHDRAWN_AT_ONCE):
        replies = kernel.ask_each([rtnetlink.neighbour_request(*each) for each in batch], rtnetlink.GONE)
        kernel.ask_each([_withdrawal(entry) for entry in _ours(replies)], rtnetlink.GONE)


def withdraw_all(kernel: Rtnetlink) -> None:
    """Withdraw every entry that has our mark, whichever process added it."""
    withdraw(kernel, [(entry.ifindex, entry.address) for entry in _ours(kernel.ask(rtnetlink.DUMP_NEIGHBOURS))])
