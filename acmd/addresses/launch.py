"""The rule for overhearing ARP in a launch. It does no I/O and is told the time; `overhearing.py` carries it out.

Before a program can ask for a path, the kernel broadcasts an ARP request for the peer. In a launch of N nodes that
makes N x N broadcasts, and every node receives them all. But each request names its sender, and Linux fills an
existing neighbour entry from any request that it overhears, even an empty entry. So a node that has empty entries for
its peers learns them from their first broadcasts, and need not ask.

An interface is in one of two states:

    QUIET        Nothing of ours is in the table. It ends when the interface gains LAUNCH_NEIGHBOURS new IPv4
                 neighbours within LAUNCH_WITHIN_S, by asking or by being asked. A node in no job gains none.
    OVERHEARING  The new neighbours' blocks, which are their /24s, get empty entries, and the node announces itself.
                 After OVERHEAR_S the entries are swept out, and the interface is QUIET again. A launch that lasts
                 longer is then detected anew.

The sweep is needed because RDMA uses an overheard entry without ever confirming it. If the address moved, its old
owner would get the connections for as long as the entry lasted.

Most jobs are small, and a file server gains neighbours all day. Entries and announcements are of no use to either, so
their cost is kept in proportion to the neighbours that really come:

- Until the launch has brought a few dozen neighbours, only a block that has several of them gets entries.
- In a small launch, the node announces itself only while new neighbours keep coming.
- After a launch that stayed small, the next takes twice as many neighbours to begin, until they stop coming.
"""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Iterable
from enum import Enum, auto

from acmd.wire.address import Address
from acmd.wire.rtnetlink import InterfaceAddress, NeighbourTable

# A higher threshold would notice too late a launch whose nodes start over several seconds. A lower one gains nothing.
LAUNCH_NEIGHBOURS = 8
LAUNCH_WITHIN_S = 3.0
# Nothing overheard may be used after 10 s, and the sweep itself takes time.
OVERHEAR_S = 9.0
# The least and the most time between two announcements. A peer that waits for this node then hears several within its
# timeout of 2 s. With a fixed gap, the announcements that a full receive ring has dropped would collide again.
ANNOUNCE_GAP_S = 0.25, 0.5
# A peer that waits for this node's reply has made itself a new neighbour by asking, and gives up after so long.
ANNOUNCE_FOR_S = 2.0
BLOCK_SIZE = 256
# A block gets its entries once it has so many of the launch's neighbours, or once the launch has so many in all.
NEIGHBOURS_FOR_A_BLOCK = 4
NEIGHBOURS_FOR_ALL_BLOCKS = 32
# A launch is small if it brings fewer neighbours than one block has entries. The threshold then rises, up to this.
HIGHEST_THRESHOLD = BLOCK_SIZE // 2
ARRIVALS_END_AFTER_S = 5.0
_LINUX_DEFAULT_LIMIT = 1024


class State(Enum):
    QUIET = auto()
    OVERHEARING = auto()


class LaunchRule:
    """One interface's state. An address is an IPv4 address as a number, and a block is named by its first address."""

    def __init__(self) -> None:
        self.state = State.QUIET
        self.sweep_at = math.inf
        self._threshold = LAUNCH_NEIGHBOURS
        self._latest_at = -math.inf  # when the interface last gained a neighbour, overheard or not
        self._recent: deque[tuple[float, int]] = deque(maxlen=HIGHEST_THRESHOLD)
        # These are about the present launch.
        self._neighbours = 0
        self._by_block: Counter[int] = Counter()
        self._waiting_blocks: set[int] = set()
        self._blocks_with_entries: set[int] = set()

    def should_announce(self, now: float) -> bool:
        """In a large launch, a peer that was overheard long ago may still have to ask for this node."""
        return self._neighbours >= BLOCK_SIZE or now - self._latest_at <= ANNOUNCE_FOR_S

    def gained(self, address: int, now: float) -> list[int]:
        """Note a new neighbour that was not overheard. Returns the blocks that are to get empty entries now."""
        if now - self._latest_at > ARRIVALS_END_AFTER_S:
            self._threshold = LAUNCH_NEIGHBOURS
        self._latest_at = now
        addresses = {address}
        if self.state is State.QUIET:
            self._recent.append((now, address))
            addresses = {each for at, each in self._recent if now - at <= LAUNCH_WITHIN_S}
            if len(addresses) < self._threshold:
                return []
            self.state = State.OVERHEARING
            self.sweep_at = now + OVERHEAR_S
        blocks = [each - each % BLOCK_SIZE for each in addresses]
        self._neighbours += len(blocks)
        self._by_block.update(blocks)
        self._waiting_blocks |= set(blocks) - self._blocks_with_entries
        return self._take_due_blocks()

    def overheard(self, now: float) -> list[int]:
        """Note a neighbour that has filled an empty entry. Returns the blocks that are to get entries now."""
        self._latest_at = now
        self._neighbours += self.state is State.OVERHEARING
        return self._take_due_blocks() if self._waiting_blocks else []

    def _take_due_blocks(self) -> list[int]:
        fewest = 1 if self._neighbours >= NEIGHBOURS_FOR_ALL_BLOCKS else NEIGHBOURS_FOR_A_BLOCK
        due = {block for block in self._waiting_blocks if self._by_block[block] >= fewest}
        self._waiting_blocks -= due
        self._blocks_with_entries |= due
        return sorted(due)

    def end(self) -> None:
        """The sweep begins."""
        is_small = self._neighbours < BLOCK_SIZE
        self._threshold = min(HIGHEST_THRESHOLD, 2 * self._threshold) if is_small else LAUNCH_NEIGHBOURS
        self.state = State.QUIET
        self.sweep_at = math.inf
        self._recent.clear()
        self._neighbours = 0
        self._by_block.clear()
        self._waiting_blocks.clear()
        self._blocks_with_entries.clear()


def number_of(address: Address) -> int:
    return int.from_bytes(address.value, "big")


def room_in(table: NeighbourTable) -> int:
    """How many empty entries may be added. The rest of the table is for the host's own traffic.

    Above gc_thresh2 the kernel evicts entries, and at gc_thresh3 it can reach no new neighbour. A table of Linux's
    default size gets none, since a job that only just fits into it would no longer fit.
    """
    return min(table.soft_limit, (table.limit - _LINUX_DEFAULT_LIMIT) // 2) - table.entries


def peers_in(block: int, ifindex: int, own: Iterable[InterfaceAddress]) -> list[int]:
    """The addresses of the block that a peer on this interface can have. `own` are all the host's IPv4 addresses."""
    within: set[int] = set()
    reserved: set[int] = set()
    for each in own:
        size = 1 << (32 - each.prefix)
        first = number_of(each.address) // size * size
        # An empty entry for a broadcast address would make the kernel send ARP for it, in place of broadcasting.
        reserved |= {number_of(each.address), number_of(each.broadcast or each.address), first, first + size - 1}
        if each.ifindex == ifindex:
            within.update(range(max(block, first), min(block + BLOCK_SIZE, first + size)))
    return sorted(within - reserved)
