"""Which switch a port is cabled to, and from that switch how large the subnet is.

A port shares its table only with the ports of its own switch. The SA's LinkRecord names that switch, and the switch's
SwitchInfoRecord has the subnet's highest LID. Both are asked for when the port starts, so that a launch need not.

Some SAs refuse or silently drop these requests: NVIDIA's under `sa_enhanced_trust_model`, and OpenSM for a port that is
a limited member of every partition. An idle node must send nothing, so they are repeated only after a lookup,
and ever more rarely.
"""

from __future__ import annotations

import math
from contextlib import suppress

import trio

from acmd.base.tasks import Latch
from acmd.fabric.pace import SubnetSize
from acmd.fabric.sa import SaClient
from acmd.lookup.context import PortContext
from acmd.lookup.errors import SaUnavailable
from acmd.wire.ib import UNICAST_LIDS
from acmd.wire.switch import far_lid_in, highest_lid_in, link_query, switch_query

_FIRST_GAP_S = 60.0
_GAP_GROWTH = 8
_LONGEST_GAP_S = 86400.0


class Switch:
    """The switch at the other end of an active port's link."""

    def __init__(self, context: PortContext, sa: SaClient, size: SubnetSize) -> None:
        self._context = context
        self._sa = sa
        self._size = size
        self._may_ask_at = math.inf
        self._gap_s = 0.0
        self.lid: int | None = None
        self.first_try = Latch()  # It is set once the SA has answered, refused or ignored the first request.
        context.lifetime.spawn(self._ask)

    def note_peer(self, lid: int) -> None:
        """The SA has given a path to this LID. Ask again if the switch is unknown, or the subnet has since grown."""
        is_outdated = self.lid is None or lid > (self._size.highest_lid or 0)
        if is_outdated and trio.current_time() >= self._may_ask_at:
            self._may_ask_at = math.inf
            self._context.lifetime.spawn(self._ask)

    async def _ask(self) -> None:
        port = self._context.info
        await self._sa.up()
        had_highest_lid = self._size.highest_lid
        with suppress(SaUnavailable):
            if self.lid is None:
                link = await self._sa.ask(link_query(port.lid))
                if not link.status and far_lid_in(link) in UNICAST_LIDS:
                    self.lid = far_lid_in(link)
            if self.lid is not None:
                switch = await self._sa.ask(switch_query(self.lid))
                if not switch.status and highest_lid_in(switch) >= port.lid:
                    self._size.note_highest_lid(highest_lid_in(switch), port.lmc)
        has_learned = self._size.highest_lid != had_highest_lid
        self._gap_s = 0 if has_learned else min(_LONGEST_GAP_S, max(_FIRST_GAP_S, _GAP_GROWTH * self._gap_s))
        self._may_ask_at = trio.current_time() + self._gap_s
        self.first_try.set()
