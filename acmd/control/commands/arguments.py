"""The commands' destinations and numbers. A bad one is a usage error."""

from __future__ import annotations

from dataclasses import dataclass

import trio

from acmd.resolve.listing import Listing
from acmd.resolve.statistics import Statistics
from acmd.wire.commands import Destinations
from acmd.wire.control import ControlError, Refusal
from acmd.wire.ib import gid_text
from acmd.wire.question import port_text
from acmd.wire.target import Target, parse_target


@dataclass(frozen=True)
class Targets:
    """Reads destinations in the light of this node's subnets and caches."""

    statistics: Statistics
    listing: Listing

    def parse(self, text: str) -> Target:
        try:
            return parse_target(text, self.statistics.subnet_prefixes())
        except ValueError as error:
            raise ControlError(Refusal.USAGE, str(error)) from None

    def parse_all(self, dest: str | tuple[str, ...]) -> list[Target]:
        return [self.parse(text) for text in ([dest] if isinstance(dest, str) else dest)]

    async def names_of(self, dest: Destinations) -> set[str] | None:
        """All that the destinations are known as. None: no destination was given."""
        if dest is None:
            return None
        names = set()
        for target in self.parse_all(dest):
            names.add(str(target.address) if target.address else port_text(target.gid, target.lid))
            names.update(map(gid_text, self.listing.gids_of(target)))
            await trio.lowlevel.checkpoint()
        return names


def below(limit: int, name: str, number: int | None) -> int:
    """0 if it was not given."""
    if number is not None and not 0 <= number < limit:
        raise ControlError(Refusal.USAGE, f"{name} must be a number from 0 to {limit - 1}")
    return number or 0
