"""Spares a launch its ARP broadcasts, by having the kernel overhear those of the other nodes.

`launch.py` decides when there is a launch, which addresses get an empty neighbour entry, and when the entries are
swept out. The kernel does the learning: acmd reads no packet, writes no hardware address and overwrites no entry,
and the peers need no daemon. Two more things are done here.

This node announces itself, by asking for an address that nobody has. A node whose own requests have all been spared
would otherwise never be overheard. An announcement also resolves every peer that waits for our ARP reply, which IPoIB
cannot send before it has a path from the SA. In a large launch that takes seconds, so the announcements are repeated.

An overheard entry is withdrawn at once if another address in its partition has the same GID. A host with two rails
can send one rail's address from the other rail's port, and only a broadcast finds the port that answers for it.
"""

from __future__ import annotations

import logging
import math
import random
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import trio

from acmd.addresses.launch import (
    ANNOUNCE_GAP_S,
    BLOCK_SIZE,
    OVERHEAR_S,
    LaunchRule,
    State,
    number_of,
    peers_in,
    room_in,
)
from acmd.base.containers import batches
from acmd.base.tasks import Backlog, Signal
from acmd.host.interfaces import DUMMY_IP, Interface, Neighbour, Network
from acmd.lookup.context import Observer
from acmd.wire.address import IPV4, Address
from acmd.wire.ib import Gid, partition

log = logging.getLogger(__name__)

# How long an exit waits for the sweep. The driver of a hung adapter may hold the kernel's lock for much longer.
_LAST_SWEEP_S = 3.0
_SWEEP_TRIES = 5
_SWEEP_AGAIN_AFTER_S = 0.2


@dataclass(slots=True)
class OverhearingCounts:
    """Since the daemon started, on all interfaces."""

    launches: int = 0
    entries_added: int = 0
    entries_without_room: int = 0  # not added, since the table was too full or too small
    neighbours: int = 0  # entries that the kernel filled from a request that it overheard
    began_at: float | None = None  # when the latest launch was detected, by trio's clock


class _Launch:
    """One interface's overhearing, from the detection of a launch to the end of its sweep."""

    def __init__(self, interface: Interface, rule: LaunchRule) -> None:
        self.interface = interface
        self.partition = partition(interface.pkey)
        self.rule = rule
        self.sweep_at = rule.sweep_at
        self.counts = OverhearingCounts()
        self.blocks: deque[int] = deque()  # those that have yet to get their entries
        self.ips = [DUMMY_IP]  # all the addresses that may have an entry of ours
        self.ambiguous: list[bytes] = []  # those that share a GID, and have yet to be withdrawn
        self.work = Signal()
        self.swept = trio.Event()
        self._ip_by_gid: dict[Gid, bytes | None] = {}  # None: it has several

    def note_gid(self, ip: bytes, gid: Gid) -> None:
        first = self._ip_by_gid.setdefault(gid, ip)
        if first != ip:
            self._ip_by_gid[gid] = None
            self.ambiguous += [first, ip] if first else [ip]
            self.work.notify()

    def end_now(self) -> None:
        self.sweep_at = -math.inf
        self.work.notify()


class Overhearing:
    """Watches the IPoIB interfaces' new neighbours, and runs a task for each launch."""

    def __init__(self, network: Network, observer: Observer) -> None:
        self._network = network
        self._observer = observer
        self.counts = OverhearingCounts()
        self._interfaces: dict[int, Interface] = {}
        self._rules: defaultdict[int, LaunchRule] = defaultdict(LaunchRule)
        self._launches: dict[int, _Launch] = {}  # the latest of each interface, until it has been swept
        self._detected: Backlog[tuple[_Launch, _Launch | None]] = Backlog()

    @property
    def active_on(self) -> list[str]:
        """The names of the interfaces that are overhearing now."""
        return [launch.interface.name for launch in self._launches.values()]

    def use_interfaces(self, interfaces: Iterable[Interface]) -> None:
        """Overhear on these from now on. A launch on any other is swept at once."""
        self._interfaces = {interface.ifindex: interface for interface in interfaces}
        for ifindex in self._rules.keys() - self._interfaces.keys():
            del self._rules[ifindex]
            if launch := self._launches.get(ifindex):
                launch.end_now()

    def neighbour_found(self, ifindex: int, address: Address, neighbour: Neighbour) -> None:
        interface = self._interfaces.get(ifindex)
        if interface is None or address.kind != IPV4:
            return
        for each in self._launches.values():
            if each.partition == partition(interface.pkey):
                each.note_gid(address.value, neighbour.gid)
        rule = self._rules[ifindex]
        now = trio.current_time()
        was_quiet = rule.state is State.QUIET
        launch = self._launches.get(ifindex)
        blocks = []
        if neighbour.overheard:
            blocks = rule.overheard(now)
            self.counts.neighbours += 1
            if launch:
                launch.counts.neighbours += 1
        elif neighbour.confirmed_at is not None:
            blocks = rule.gained(number_of(address), now)
        if was_quiet and rule.state is State.OVERHEARING:
            previous = launch
            launch = self._launches[ifindex] = _Launch(interface, rule)
            self._detected.add((launch, previous))
        if launch and blocks:
            launch.blocks += blocks
            launch.work.notify()

    async def run(self) -> None:
        """Withdraw what an earlier process has left, and then overhear. However this ends, it leaves no entry."""
        await self._withdraw_all()
        try:
            async with trio.open_nursery() as nursery:
                while True:
                    for launch, previous in await self._detected.take():
                        nursery.start_soon(self._run_launch, launch, previous)
        finally:
            if self._launches:
                with trio.CancelScope(deadline=trio.current_time() + _LAST_SWEEP_S, shield=True):
                    await self._withdraw_all()

    async def _withdraw_all(self) -> None:
        with _logging_failure("withdraw acmd's neighbour entries"):
            await self._network.withdraw_all_entries()

    async def _run_launch(self, launch: _Launch, previous: _Launch | None) -> None:
        name = launch.interface.name
        self.counts.launches += 1
        self.counts.began_at = trio.current_time()
        self._report(launch, f"many new neighbours at once, so ARP is overheard for {OVERHEAR_S:g} s")
        async with trio.open_nursery() as announcer:
            with _logging_failure(f"overhear ARP on {name}"):
                await self._network.announce(launch.interface.ifindex)
                announcer.start_soon(self._keep_announcing, launch)
                await self._overhear(launch, previous)
            announcer.cancel_scope.cancel()
        if trio.current_time() < launch.sweep_at:
            # After a failure nobody withdraws an ambiguous entry, so none may stay. The next attempt has to wait.
            await self._sweep(launch)
            while trio.current_time() < launch.sweep_at:
                await self._wait_for_work(launch)
        launch.rule.end()
        await self._sweep(launch)
        launch.swept.set()
        if self._launches.get(launch.interface.ifindex) is launch:
            del self._launches[launch.interface.ifindex]
        self._report(launch, _outcome(launch.counts))

    async def _keep_announcing(self, launch: _Launch) -> None:
        with _logging_failure(f"announce this node on {launch.interface.name}"):
            while True:
                await trio.sleep(random.uniform(*ANNOUNCE_GAP_S))
                if launch.rule.should_announce(trio.current_time()):
                    await self._network.announce(launch.interface.ifindex)

    async def _sweep(self, launch: _Launch) -> None:
        """An entry that is left could outlive its address, so a sweep that fails is tried again."""
        for _ in range(_SWEEP_TRIES):
            with _logging_failure(f"withdraw acmd's neighbour entries on {launch.interface.name}"):
                await self._withdraw(launch, launch.ips)
                return
            await trio.sleep(_SWEEP_AGAIN_AFTER_S)

    async def _overhear(self, launch: _Launch, previous: _Launch | None) -> None:
        if previous:  # Its sweep would take the new entries too.
            await previous.swept.wait()
        await self._note_known_gids(launch)
        while trio.current_time() < launch.sweep_at:
            if launch.ambiguous:
                ambiguous, launch.ambiguous = launch.ambiguous, []
                await self._withdraw(launch, ambiguous)
            elif launch.blocks:
                await self._add_block(launch, launch.blocks.popleft())
            else:
                await self._wait_for_work(launch)

    async def _wait_for_work(self, launch: _Launch) -> None:
        with trio.move_on_at(launch.sweep_at):
            await launch.work.next.wait()

    async def _note_known_gids(self, launch: _Launch) -> None:
        for ifindex in [each.ifindex for each in self._interfaces.values() if partition(each.pkey) == launch.partition]:
            for batch in batches(self._network.neighbours(ifindex), BLOCK_SIZE):
                for address, neighbour in batch:
                    if address.kind == IPV4:
                        launch.note_gid(address.value, neighbour.gid)
                await trio.lowlevel.checkpoint()

    async def _add_block(self, launch: _Launch, block: int) -> None:
        ifindex = launch.interface.ifindex
        own = [each for each in self._network.interface_addresses() if each.address.kind == IPV4]
        ips = [number.to_bytes(4, "big") for number in peers_in(block, ifindex, own)]
        table = await self._network.neighbour_table(IPV4)
        added = without_room = 0
        if table and room_in(table) >= len(ips):
            launch.ips += ips
            added = await self._network.add_empty_entries(ifindex, ips)
        else:
            without_room = len(ips)
        for counts in (self.counts, launch.counts):
            counts.entries_added += added
            counts.entries_without_room += without_room

    async def _withdraw(self, launch: _Launch, ips: list[bytes]) -> None:
        """A block at a time, so that the kernel's events are read meanwhile, and other requests get their turn."""
        for batch in batches(ips, BLOCK_SIZE):
            await self._network.withdraw_entries(launch.interface.ifindex, batch)

    def _report(self, launch: _Launch, text: str) -> None:
        log.info("%s: %s", launch.interface.name, text)
        self._observer.port_event(launch.interface.name, text)


def _outcome(counts: OverhearingCounts) -> str:
    text = f"overhearing ARP gave {counts.neighbours} neighbour(s), from {counts.entries_added} empty entries"
    if counts.entries_without_room:
        text += f"; the neighbour table had no room for {counts.entries_without_room} more; run acmctl doctor"
    return text


@contextmanager
def _logging_failure(action: str) -> Iterator[None]:
    """Without overhearing, every address is still found, so the kernel's refusal must not stop the daemon."""
    try:
        yield
    except OSError as error:
        log.warning("cannot %s: %s", action, error.strerror)
