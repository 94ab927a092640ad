"""The addresses that this node has in one partition of one port."""

from __future__ import annotations

from typing import NamedTuple

from acmd.host.interfaces import Interface
from acmd.wire.address import Address
from acmd.wire.ib import Gid


class OwnAddress(NamedTuple):
    spelling: str
    gid: Gid
    interface: Interface | None  # None: it comes from the address file


class OwnAddresses:
    def __init__(self) -> None:
        self.addresses: dict[Address, OwnAddress] = {}
        self.ifindexes: tuple[int, ...] = ()

    def __contains__(self, address: Address) -> bool:
        return address in self.addresses

    def assign(self, addresses: dict[Address, OwnAddress]) -> None:
        self.addresses = addresses
        self.ifindexes = tuple({own.interface.ifindex: None for own in addresses.values() if own.interface})

    def source_for(self, dest: Address) -> Address:
        """The address of ours that peers see a question come from."""
        alike = (own for own in self.addresses if own.kind == dest.kind and not own.is_link_local)
        return next(alike, next(iter(self.addresses)))
