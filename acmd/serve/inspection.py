"""Walking the caches for acmctl, a little at a time, so that clients are served meanwhile."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

import trio

from acmd.cache.addresses import HOSTS_FILE
from acmd.cache.keys import PathKey
from acmd.cache.paths import CachedPath, same_route
from acmd.resolve.active import ActivePort
from acmd.resolve.errors import ResolveError
from acmd.resolve.node import Node
from acmd.serve.call import Call
from acmd.serve.reports import Json, path_report, place_report
from acmd.wire.control import FAILED, ControlError
from acmd.wire.ib import gid_text
from acmd.wire.path import dlid_of
from acmd.wire.question import port_text
from acmd.wire.sa import path_query

T = TypeVar("T")

VERIFY_PER_S = 200
_ENTRIES_PER_TURN = 32


def batches(items: Iterable[T]) -> Iterator[list[T]]:
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, _ENTRIES_PER_TURN)), [])


def _path_entry(port: ActivePort, key: PathKey, entry: CachedPath) -> Json:
    return {
        "kind": "path",
        "device": port.info.device,
        "port": port.info.number,
        "pkey": key.pkey,
        "dest": port_text(key.dgid, key.dlid),
        "service_id": key.qos.service_id,
        "origin": entry.origin,
        "age_s": trio.current_time() - entry.confirmed_at,
        "uses": port.paths.cache.uses[dlid_of(entry.path)],
        "path": path_report(entry.path),
    }


def cache_entries(node: Node) -> Iterator[Json]:
    for port in node.directory.active:
        for endpoint in port.endpoints.values():
            for address, owner in endpoint.finder.entries():
                age_s = None if owner.confirmed_at is None else trio.current_time() - owner.confirmed_at
                found = {"dest": str(address), "gid": gid_text(owner.gid), "origin": owner.origin, "age_s": age_s}
                yield {"kind": "address", **place_report(endpoint), **found}
        for key, entry in port.paths.cache.entries():
            yield _path_entry(port, key, entry)
    everywhere = {"kind": "address", "device": None, "port": None, "pkey": None}
    for address, gid in node.context.settings.hosts.items():
        yield {**everywhere, "dest": str(address), "gid": gid_text(gid), "origin": HOSTS_FILE, "age_s": None}


async def verify(node: Node, call: Call) -> Json:
    """Ask the SA for each cached path, one at a time. What differs is reported, and put right."""
    total, checked, different = sum(len(port.paths.cache) for port in node.directory.active), 0, 0
    for port in node.directory.active:
        cached = []  # taken first: one correction drops the entries that it casts doubt on
        for batch in batches(port.paths.cache.entries()):
            cached += batch
            await trio.lowlevel.checkpoint()
        for key, entry in cached:
            next_at, mark = trio.current_time() + 1 / VERIFY_PER_S, port.paths.cache.invalidations
            try:
                actual = port.paths.path_in(await port.paths.ask(path_query(key.record)), key)
            except ResolveError as error:
                raise ControlError(FAILED, f"{port.info.label}: {error.reason}") from None
            checked += 1
            if actual is None or not same_route(entry.path, actual):
                different += 1
                if not port.paths.cache.in_doubt_since(mark, key, actual):
                    port.paths.confirm(key, actual)
                await call.send_items([_path_entry(port, key, entry) | {"sa_path": actual and path_report(actual)}])
            await call.send_progress(checked, max(checked, total))
            await trio.sleep_until(next_at)
    return {"checked": checked, "different": different}
