"""A copy of the kernel's neighbour table, and a way to start ARP or ND that never fills that table.

The kernel cannot reclaim an entry for about 30 s after it was resolved, and once gc_thresh3 such entries exist, the
host can reach no new neighbour on any interface. So when the table is crowded we take our own entries out of it again,
and remember their answers here.
"""

from __future__ import annotations

import errno
import math
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple, TypeAlias

import trio

from acmd.base.containers import Bounded, batches
from acmd.host.interfaces import Neighbour, NeighbourCallback, NotSolicited, TableFull
from acmd.host.net.rtnetlink import RtnetlinkThread
from acmd.wire import rtnetlink
from acmd.wire.address import IPV4, IPV6, Address
from acmd.wire.rtnetlink import NeighbourChange, NeighbourState, NeighbourTable

Key: TypeAlias = tuple[int, Address]

# Shares of gc_thresh3, counting the entries that the kernel cannot reclaim.
_CROWDED = 5 / 8  # above this, we take one of our own entries out for each that we add
_FULL = 7 / 8  # above this we add none, which leaves the rest for the host's own traffic

CHANGES_PER_TURN = 64  # Clients are served between so many.
_RECOUNT_S = 0.1  # how often, at most, the kernel is asked how full the table is
_MOST_REMEMBERED = 65536
_IN_USE = (NeighbourState.INCOMPLETE, NeighbourState.REACHABLE, NeighbourState.DELAY, NeighbourState.PROBE)


class _Entry(NamedTuple):
    state: NeighbourState
    neighbour: Neighbour | None
    takes_room: bool = True  # the kernel counts it against its limit, and cannot reclaim it
    static: bool = False
    managed: bool = False


class _Room:
    """One address family's table: how much of it is taken, and which entries take room only because we asked."""

    def __init__(self) -> None:
        self.limit = math.inf
        self.others = 0  # entries that take room, and that we did not cause
        self.counted_at = -math.inf
        self.asked: set[Key] = set()  # ours, whose neighbour has not answered yet
        self.answered: dict[Key, None] = {}  # ours, oldest first

    def is_over(self, share: float) -> bool:
        return self.others + len(self.asked) + len(self.answered) >= share * self.limit

    def disown(self, key: Key) -> None:
        self.asked.discard(key)
        self.answered.pop(key, None)


class NeighbourMirror:
    """The copy of the table, which the caller feeds with the kernel's events. It knows which entries we caused."""

    def __init__(self, kernel: RtnetlinkThread) -> None:
        self._kernel = kernel
        self._soliciting = trio.Lock()
        self._entries: dict[Key, _Entry] = {}
        self._reclaimable: Counter[int] = Counter()  # by kind of address
        self._rooms = {IPV4: _Room(), IPV6: _Room()}
        self._remembered: Bounded[Key, Neighbour] = Bounded(_MOST_REMEMBERED)
        self.on_change: NeighbourCallback = lambda *_: None

    def get(self, key: Key) -> Neighbour | None:
        entry = self._entries.get(key)
        return (entry.neighbour if entry else None) or self._remembered.get(key)

    def on_interface(self, ifindex: int) -> list[tuple[Address, Neighbour]]:
        found = [
            (key[1], each.neighbour) for key, each in self._entries.items() if key[0] == ifindex and each.neighbour
        ]
        return found + [(key[1], each) for key, each in self._remembered.items() if key[0] == ifindex]

    async def table(self, kind: int) -> NeighbourTable | None:
        replies = await self._kernel.ask(rtnetlink.table_request(kind))
        return rtnetlink.decode_table(kind, replies[0]) if replies else None

    async def replace(self, changes: Iterable[NeighbourChange], dumped_at: float) -> None:
        """Start again from a dump of the whole table, as is needed after events were lost."""
        absent = set(self._entries).union(*(room.asked for room in self._rooms.values()))
        for batch in batches(changes, CHANGES_PER_TURN):
            for change in batch:
                absent.discard((change.ifindex, change.address))
                self.apply(change, dumped_at)
            await trio.lowlevel.checkpoint()
        for keys in batches(absent, CHANGES_PER_TURN):
            for key in keys:
                self._update(key, None)
            await trio.lowlevel.checkpoint()

    def apply(self, change: NeighbourChange, as_of: float) -> None:
        """`as_of` is the time from which the change's age counts."""
        ifindex, address, gid, state, age_s, static, managed, marked = change
        entry = neighbour = None
        if gid:
            overheard = marked and not static and state is not NeighbourState.REACHABLE
            neighbour = Neighbour(gid, None if static else as_of - age_s, True, overheard)
        if state is not None:
            entry = _Entry(state, neighbour, state in _IN_USE and not static, static, managed)
        self._update((ifindex, address), entry)

    def _update(self, key: Key, entry: _Entry | None) -> None:
        old = self.get(key)
        self._store(key, entry)
        room = self._rooms[key[1].kind]
        if entry is None or not entry.takes_room or entry.managed:
            room.disown(key)
        elif entry.state is NeighbourState.REACHABLE and key in room.asked:
            room.asked.remove(key)
            room.answered[key] = None
        if entry and entry.neighbour:
            self._remembered.pop(key, None)
        new = self.get(key)
        if old is not new:
            self.on_change(*key, old, new)

    def _store(self, key: Key, entry: _Entry | None) -> None:
        kind = key[1].kind
        old = self._entries.pop(key, None)
        if old and not old.takes_room:
            self._reclaimable[kind] -= 1
        if entry:
            self._entries[key] = entry
            if not entry.takes_room:
                self._reclaimable[kind] += 1

    async def solicit(self, key: Key) -> None:
        async with self._soliciting:
            try:
                if self._needs_room(key):
                    await self._make_room(key[1].kind)
                await self._solicit(key)
            except OSError as error:
                if error.errno == errno.ENOBUFS:
                    raise TableFull(key[1].kind) from None
                raise NotSolicited(f"the kernel cannot look for neighbour {key[1]}: {error.strerror}") from None

    def _needs_room(self, key: Key) -> bool:
        entry = self._entries.get(key)
        return entry is None or not (entry.takes_room or entry.static or entry.managed)

    async def _solicit(self, key: Key) -> None:
        old = self._entries.get(key)
        if old and old.static:  # our request would make it an ordinary entry
            raise NotSolicited(f"the neighbour entry for {key[1]} is static, and names no port; check it with ip neigh")
        room = self._rooms[key[1].kind]
        self._remembered.pop(key, None)
        expected = old
        # Note the entry before asking: the event for the neighbour's answer may be read before the kernel's reply.
        if self._needs_room(key) or key in room.answered:
            neighbour = old.neighbour if old else None
            expected = _Entry(NeighbourState.PROBE if neighbour else NeighbourState.INCOMPLETE, neighbour)
            self._store(key, expected)
            room.disown(key)
            room.asked.add(key)
        try:
            await self._ask(key, old)
        except BaseException:
            if expected is not old and self._entries.get(key) is expected:
                self._store(key, old)
                room.disown(key)
            raise

    async def _ask(self, key: Key, entry: _Entry | None) -> None:
        if entry and entry.managed:
            with trio.CancelScope(shield=True):  # a probe clears that flag, which must then be set again
                if entry.neighbour:
                    await self._kernel.ask(rtnetlink.probe_request(*key))
                await self._kernel.ask(rtnetlink.solicit_request(*key, managed=True))
            return
        if entry and entry.neighbour:
            with suppress(FileNotFoundError):  # the kernel has just reclaimed it
                await self._kernel.ask(rtnetlink.probe_request(*key))
                return
        await self._kernel.ask(rtnetlink.solicit_request(*key))

    async def _make_room(self, kind: int) -> None:
        room = self._rooms[kind]
        if trio.current_time() - room.counted_at > _RECOUNT_S and (table := await self.table(kind)):
            room.limit = table.limit
            room.others = max(0, table.entries - self._reclaimable[kind] - len(room.asked) - len(room.answered))
            room.counted_at = trio.current_time()
        while room.answered and room.is_over(_CROWDED):
            await self._take_out(next(iter(room.answered)))
        if room.is_over(_FULL):
            raise TableFull(kind)

    async def _take_out(self, key: Key) -> None:
        if neighbour := self.get(key):
            self._remembered.put(key, neighbour._replace(in_table=False))
        self._rooms[key[1].kind].disown(key)
        self._store(key, None)
        with suppress(OSError):  # it has gone already, or its interface has
            await self._kernel.ask(rtnetlink.delete_request(*key))
