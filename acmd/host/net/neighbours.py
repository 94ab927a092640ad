"""A copy of the kernel's neighbour table, and a way to start ARP or ND that never fills that table.

The copy is fed with the kernel's events. A launch brings tens of thousands, and so does their ageing in the middle of
the job. So an event does little more than replace one value in a dictionary, and a `Neighbour` is made only when it
is asked for or is news.

The kernel cannot reclaim an entry for about 30 s after it was resolved, and once gc_thresh3 such entries exist, the
host can reach no new neighbour on any interface. With Linux's default of 1,024, one command that resolves a list of
peers would cause that. So when the table is crowded, we take the entries that our own lookups caused out of it again,
and remember their answers here. The package's own limits are seldom reached, but a pip install has Linux's.
"""

from __future__ import annotations

import errno
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TypeAlias

import trio

from acmd.base.containers import Bounded, batches
from acmd.host.interfaces import Neighbour, NeighbourCallback, NotSolicited, TableFull
from acmd.host.net.rtnetlink import Rtnetlink, RtnetlinkThread
from acmd.wire import rtnetlink
from acmd.wire.address import IP_SIZES, Address
from acmd.wire.rtnetlink import NeighbourEntry, NeighbourState, NeighbourTable

Key: TypeAlias = tuple[int, bytes]  # the interface's index and the IP address

# Shares of gc_thresh3, counting the entries that the kernel cannot reclaim.
_CROWDED = 5 / 8  # above this, we take one of our own entries out for each that we add
_FULL = 7 / 8  # above this we add none, which leaves the rest for the host's own traffic

ENTRIES_PER_TURN = 64  # Clients are served between so many.
_RECOUNT_S = 0.1  # how often, at most, the kernel is asked how full the table is
_MOST_REMEMBERED = 65536
_REACHABLE = NeighbourState.REACHABLE
_IN_USE = (_REACHABLE, NeighbourState.INCOMPLETE, NeighbourState.DELAY, NeighbourState.PROBE)


def read_entries(kernel: Rtnetlink, keys: Iterable[Key], now: float = 0) -> list[NeighbourEntry]:
    """Those of these entries that the kernel has. This blocks, and raises OSError."""
    replies = kernel.ask_each([rtnetlink.encoded(rtnetlink.neighbour_request, *key) for key in keys], rtnetlink.GONE)
    return [entry for reply in replies if (entry := rtnetlink.decode_neighbour(reply, now))]


def _takes_room(entry: NeighbourEntry) -> bool:
    return entry.state in _IN_USE and not entry.static


def _is_overheard(entry: NeighbourEntry) -> bool:
    return entry.marked and entry.state is not _REACHABLE and not (entry.static or entry.managed)


def _neighbour(entry: NeighbourEntry | None) -> Neighbour | None:
    if entry is None or entry.gid is None:
        return None
    return Neighbour(entry.gid, None if entry.static else entry.confirmed_at, True, _is_overheard(entry))


class _Room:
    """One address family's table: how much of it is taken, and which entries take room only because we asked."""

    def __init__(self, kind: int) -> None:
        self.kind = kind
        self.limit = math.inf
        self.reclaimable = 0  # entries of our copy that take no room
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
        self._entries: dict[Key, NeighbourEntry] = {}
        self._rooms = {size: _Room(kind) for kind, size in IP_SIZES.items()}  # by the size of an address
        self._remembered: Bounded[Key, Neighbour] = Bounded(_MOST_REMEMBERED)
        self.on_change: NeighbourCallback = lambda *_: None

    def get(self, key: Key) -> Neighbour | None:
        return _neighbour(self._entries.get(key)) or self._remembered.get(key)

    def on_interface(self, ifindex: int) -> Iterator[tuple[Address, Neighbour]]:
        for key in [*self._entries, *(key for key in self._remembered if key not in self._entries)]:
            if key[0] == ifindex and (found := self.get(key)):
                yield Address.of_ip(key[1]), found

    async def table(self, kind: int) -> NeighbourTable | None:
        replies = await self._kernel.ask(rtnetlink.table_request(kind))
        return rtnetlink.decode_table(kind, replies[0]) if replies else None

    async def replace(self, entries: Iterable[NeighbourEntry]) -> None:
        """Start again from a dump of the whole table, as is needed after events were lost."""
        absent = set(self._entries).union(*(room.asked for room in self._rooms.values()))
        for batch in batches(entries, ENTRIES_PER_TURN):
            for entry in batch:
                absent.discard((entry.ifindex, entry.ip))
                self.apply(entry)
            await trio.lowlevel.checkpoint()
        for keys in batches(absent, ENTRIES_PER_TURN):
            for key in keys:
                self.apply(NeighbourEntry(*key, None, None))
            await trio.lowlevel.checkpoint()

    def drop_overheard(self, keys: Iterable[Key]) -> None:
        """Stop using overheard entries that are about to be deleted, since the events for that may be read late."""
        for key in keys:
            if (entry := self._entries.get(key)) and _is_overheard(entry):
                self.apply(NeighbourEntry(*key, None, None))

    def apply(self, entry: NeighbourEntry) -> None:
        ifindex, ip, gid, state, _, static, managed, _ = entry
        key = ifindex, ip
        old = self._store(key, entry if state else None)
        old_gid = old.gid if old else None
        room = self._rooms[len(ip)]
        if key in room.asked or key in room.answered:
            if managed or not _takes_room(entry):
                room.disown(key)
            elif state is _REACHABLE and key in room.asked:
                room.asked.remove(key)
                room.answered[key] = None
        if key in self._remembered:
            if gid is None:  # What we remember stands in for the entry that we took out.
                return
            old_gid = self._remembered.pop(key).gid
        if gid != old_gid or (gid and (state is _REACHABLE or static)):
            self.on_change(ifindex, Address(room.kind, ip), old_gid, _neighbour(entry))

    def _store(self, key: Key, entry: NeighbourEntry | None) -> NeighbourEntry | None:
        """Returns the entry that was there."""
        room = self._rooms[len(key[1])]
        old = self._entries.get(key)
        if old and not _takes_room(old):
            room.reclaimable -= 1
        if entry:
            self._entries[key] = entry
            if not _takes_room(entry):
                room.reclaimable += 1
        elif old:
            del self._entries[key]
        return old

    async def solicit(self, key: Key) -> None:
        room = self._rooms[len(key[1])]
        async with self._soliciting:
            try:
                if self._needs_room(key):
                    await self._make_room(room)
                await self._solicit(key, room)
            except OSError as error:
                if error.errno == errno.ENOBUFS:
                    raise TableFull(room.kind) from None
                cause = f"the kernel cannot look for neighbour {Address.of_ip(key[1])}: {error.strerror}"
                raise NotSolicited(cause) from None

    def _needs_room(self, key: Key) -> bool:
        entry = self._entries.get(key)
        return entry is None or not (_takes_room(entry) or entry.static or entry.managed)

    async def _solicit(self, key: Key, room: _Room) -> None:
        old = self._entries.get(key)
        if old and old.static:  # our request would make it an ordinary entry
            cause = f"the neighbour entry for {Address.of_ip(key[1])} is static, and names no port"
            raise NotSolicited(f"{cause}; check it with ip neigh")
        self._remembered.pop(key, None)
        expected = old
        # Note the entry before asking: the event for the neighbour's answer may be read before the kernel's reply.
        if self._needs_room(key) or key in room.answered:
            expected = NeighbourEntry(*key, None, NeighbourState.INCOMPLETE)
            if old and old.gid:
                expected = old._replace(state=NeighbourState.PROBE)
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

    async def _ask(self, key: Key, entry: NeighbourEntry | None) -> None:
        if entry and entry.managed:
            with trio.CancelScope(shield=True):  # a probe clears that flag, which must then be set again
                if entry.gid:
                    await self._kernel.ask(rtnetlink.probe_request(*key))
                await self._kernel.ask(rtnetlink.solicit_request(*key, managed=True))
            return
        if entry and entry.gid:
            with suppress(FileNotFoundError):  # the kernel has just reclaimed it
                await self._kernel.ask(rtnetlink.probe_request(*key))
                return
        await self._kernel.ask(rtnetlink.solicit_request(*key))

    async def _make_room(self, room: _Room) -> None:
        if trio.current_time() - room.counted_at > _RECOUNT_S and (table := await self.table(room.kind)):
            room.limit = table.limit
            room.others = max(0, table.entries - room.reclaimable - len(room.asked) - len(room.answered))
            room.counted_at = trio.current_time()
        while room.answered and room.is_over(_CROWDED):
            await self._take_out(next(iter(room.answered)), room)
        if room.is_over(_FULL):
            raise TableFull(room.kind)

    async def _take_out(self, key: Key, room: _Room) -> None:
        if neighbour := self.get(key):
            self._remembered.put(key, neighbour._replace(in_table=False))
        room.disown(key)
        self._store(key, None)
        with suppress(OSError):  # it has gone already, or its interface has
            await self._kernel.ask(rtnetlink.delete_request(*key))
