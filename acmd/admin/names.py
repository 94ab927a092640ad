"""Names for the peers that acmctl shows by GID.

The hosts file comes first, then the kernel's neighbours and learned addresses, and last the SA's node description.
The SA is asked only on request, and a slow or silent SA costs only the names.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import partial

import trio

from acmd.base.containers import Bounded, batches
from acmd.base.tasks import gather
from acmd.fabric.sa import SaState
from acmd.host.os.askers import Process
from acmd.lookup.errors import ResolveError
from acmd.lookup.terms import Terms
from acmd.node.node import Node
from acmd.wire.address import Address
from acmd.wire.control.entries import MOST_DESCRIPTIONS, KnownNames, PeerName
from acmd.wire.ib import Gid, gid_text
from acmd.wire.node_record import NodeRecord, node_query

SA_WAIT_S = 0.5  # for all the descriptions of one request
_ASKED_AT_ONCE = 8
# Some SAs drop every request for a description. After one that gave none in time, commands do not wait for this long.
_IGNORED_FOR_S = 60.0
# A node sets its description when it boots, so one that was given is kept for this long.
DESCRIPTION_LIFE_S = 600.0
_DESCRIPTIONS_KEPT = 4096
# Each of these is a millisecond's work or two, after which clients are served.
_ADDRESSES_PER_TURN = 1024
_NAMES_PER_TURN = 512


class Names:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._records: Bounded[Gid, tuple[float, NodeRecord | None]] = Bounded(_DESCRIPTIONS_KEPT)  # with their expiry
        self._ignored_until = -math.inf

    async def find(self, gids: list[Gid], asker: Process, *, ask_sa: bool) -> list[PeerName]:
        """The names of those of the ports for which one is found."""
        addresses = await self._addresses_of(set(gids))
        unnamed = [gid for gid in dict.fromkeys(gids) if gid not in addresses]
        now = trio.current_time()
        for gid in unnamed:
            if gid in self._records and self._records[gid][0] < now:
                del self._records[gid]
        if ask_sa and now >= self._ignored_until:
            await self._describe([gid for gid in unnamed if gid not in self._records][:MOST_DESCRIPTIONS], asker)
        names = [PeerName(gid_text(gid), str(address)) for gid, address in addresses.items()]
        for gid in unnamed:
            _, record = self._records.get(gid, (0, None))
            if record and record.description:
                names.append(PeerName(gid_text(gid), record.description, record.is_switch))
        return names

    async def all_known(self) -> Iterator[KnownNames]:
        """Every name that this node has, at the cost of one search. That is for a listing of the whole subnet."""
        found = await self._addresses_of(None)
        return (
            KnownNames(tuple(gid.hex() for gid in gids), tuple(str(found[gid]) for gid in gids))
            for gids in batches(found, _NAMES_PER_TURN)
        )

    async def _addresses_of(self, wanted: set[Gid] | None) -> dict[Gid, Address]:
        """For each port, its first name or else its first IP address. A link-local address only repeats the GID."""
        found: dict[Gid, Address] = {}
        for source in self._sources():
            for batch in batches(source, _ADDRESSES_PER_TURN):
                for address, gid in batch:
                    is_wanted = (wanted is None or gid in wanted) and not address.is_link_local
                    if is_wanted and (gid not in found or (found[gid].is_ip and not address.is_ip)):
                        found[gid] = address
                await trio.lowlevel.checkpoint()
            await trio.lowlevel.checkpoint()  # To find that an interface has no neighbours takes a search of them all.
        return found

    def _sources(self) -> Iterator[Iterable[tuple[Address, Gid]]]:
        yield ((address, gid) for _, address, gid in self._node.settings.hosts.entries())
        for port in self._node.directory.active:
            for endpoint in list(port.endpoints.values()):
                yield [(address, own.gid) for address, own in endpoint.own.addresses.items()]
                yield ((address, owner.gid) for address, owner in endpoint.finder.entries(endpoint.own.ifindexes))

    async def _describe(self, gids: list[Gid], asker: Process) -> None:
        with trio.move_on_after(SA_WAIT_S) as wait:
            for batch in batches(gids, _ASKED_AT_ONCE):
                await gather(partial(self._ask_sa, gid, asker) for gid in batch)
        if wait.cancelled_caught and not any(gid in self._records for gid in gids):
            self._ignored_until = trio.current_time() + _IGNORED_FOR_S

    async def _ask_sa(self, gid: Gid, asker: Process) -> None:
        """A GID's prefix does not tell which fabric has it, so each port's SA is asked in turn."""
        for port in self._node.directory.active:
            if port.sa.state is SaState.UP:
                try:
                    reply = await port.paths.ask(node_query(gid), Terms(asker=asker))
                except ResolveError:
                    return
                record = None if reply.status else NodeRecord.decode(reply.data)
                self._records.put(gid, (trio.current_time() + DESCRIPTION_LIFE_S, record))
                if record:
                    return
