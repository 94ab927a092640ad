"""What one endpoint has learned about the owners of addresses."""

from __future__ import annotations

from typing import NamedTuple

from acmd.cache.bounded import Bounded
from acmd.wire.address import Address
from acmd.wire.ib import Gid
from acmd.wire.origins import Origin

MAX_ADDRESSES = 65536


class Owner(NamedTuple):
    gid: Gid
    origin: Origin
    confirmed_at: float | None = None  # None: it does not age
    lid: int = 0  # of a peer that answered, with its queue pair: where to ask again
    qpn: int = 0
    group_path: bytes | None = None  # under route_prot acm


class AddressCache(Bounded[Address, Owner]):
    def __init__(self) -> None:
        super().__init__(MAX_ADDRESSES)
