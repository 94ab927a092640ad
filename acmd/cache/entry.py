"""A cached path, which is kept as its 64 bytes, and what it means for two paths to agree."""

from __future__ import annotations

from typing import NamedTuple

from acmd.wire.origins import Origin
from acmd.wire.path import PathRecord


class CachedPath(NamedTuple):
    path: bytes
    given_at: float  # when its origin last gave it
    origin: Origin


def same_route(old: bytes, new: bytes, *, any_sl: bool = False) -> bool:
    """A preloaded path has no selector bits and only a guess at the lifetime, and is none the worse for that."""
    if old == new:
        return True
    one = PathRecord.decode(old)
    other = PathRecord.decode(new)
    return _route(one) == _route(other) and (any_sl or one.sl == other.sl)


def _route(record: PathRecord) -> tuple[object, ...]:
    return record.dgid, record.dlid, record.slid, record.mtu_bytes, record.rate_gbps, record.hop_limit
