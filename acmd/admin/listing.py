"""What the caches hold, as frozen reports."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

import trio

from acmd.addresses.neighbours import Outlet
from acmd.node.active import ActivePort
from acmd.node.node import Node
from acmd.paths.keys import CachedPath, PathKey
from acmd.wire.control.entries import AddressEntry, CacheEntry, PathEntry, PathReport
from acmd.wire.ib import NO_GID, Gid, gid_text
from acmd.wire.path import PathRecord, dlid_of, pkey_of
from acmd.wire.question import Origin, Target, port_text

T = TypeVar("T")

_ENTRIES_PER_TURN = 32


class Listing:
    """Reads the caches, and changes nothing."""

    def __init__(self, node: Node) -> None:
        self._node = node

    def gids_of(self, target: Target) -> set[Gid]:
        """Those that are known, without asking anybody."""
        if not target.address:
            return {target.gid} - {NO_GID}
        endpoints = [endpoint for port in self._node.directory.active for endpoint in port.endpoints.values()]
        owners = [endpoint.finder.known(target.address, Outlet(endpoint.own.ifindexes)) for endpoint in endpoints]
        return {owner.gid for owner in owners if owner}

    def entries(self) -> Iterator[CacheEntry]:
        """The caches may change between one entry and the next."""
        for port in self._node.directory.active:
            for endpoint in port.endpoints.values():
                for address, owner in endpoint.finder.entries(endpoint.own.ifindexes):
                    yield AddressEntry(
                        kind="address",
                        device=port.info.device,
                        port=port.info.number,
                        pkey=endpoint.pkey,
                        dest=str(address),
                        gid=gid_text(owner.gid),
                        origin=owner.origin,
                        age_s=age_s(owner.confirmed_at),
                    )
            for key, entry in port.paths.cache.entries():
                yield path_entry(port, key, entry)
        for pkey, address, gid in self._node.settings.hosts.entries():
            yield AddressEntry("address", None, None, pkey, str(address), gid_text(gid), Origin.HOSTS_FILE, None)


def batches(items: Iterable[T]) -> Iterator[list[T]]:
    """So few at a time that clients can be served in between."""
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, _ENTRIES_PER_TURN)), [])


def age_s(confirmed_at: float | None) -> float | None:
    return None if confirmed_at is None else trio.current_time() - confirmed_at


def path_entry(port: ActivePort, key: PathKey, entry: CachedPath) -> PathEntry:
    now = trio.current_time()
    confirmation = port.paths.confirmations.latest(entry)
    confirmed = confirmation.by is not Origin.PRELOAD
    return PathEntry(
        kind="path",
        device=port.info.device,
        port=port.info.number,
        pkey=key.pkey or pkey_of(entry.path),
        dest=port_text(key.dgid, key.dlid),
        service_id=key.qos.service_id or 0,
        origin=entry.origin,
        confirmed_by=confirmation.by if confirmed else None,
        age_s=now - (confirmation.at if confirmed else entry.given_at),
        uses=port.paths.cache.uses[dlid_of(entry.path)],
        path=path_report(entry.path),
    )


def path_report(path: bytes) -> PathReport:
    record = PathRecord.decode(path)
    return PathReport(
        sgid=gid_text(record.sgid),
        dgid=gid_text(record.dgid),
        slid=record.slid,
        dlid=record.dlid,
        pkey=record.pkey,
        sl=record.sl,
        mtu_bytes=record.mtu_bytes,
        rate_gbps=record.rate_gbps,
        lifetime_s=record.lifetime_s,
        reversible=record.reversible,
        hop_limit=record.hop_limit,
        traffic_class=record.traffic_class,
        flow_label=record.flow_label,
        record=path.hex(),
    )
