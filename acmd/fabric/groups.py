"""Multicast groups, and the requests that must succeed in the end: joins, subscriptions and registrations."""

from __future__ import annotations

import random
from collections.abc import Callable

import trio

from acmd.fabric.sa import SaClient
from acmd.host.interfaces import Channel, Remote
from acmd.lookup.errors import SaUnavailable
from acmd.wire.ib import CODE_BITS, MULTICAST_QPN
from acmd.wire.sa import SaMad, status_text
from acmd.wire.sa_records import PORT_TRAPS, Group, subscription

_FIRST_PAUSE_S = 0.5
_LONGEST_PAUSE_UNANSWERED_S = 4.0
_LONGEST_PAUSE_REFUSED_S = 300.0


async def ask_until_agreed(
    sa: SaClient, request: SaMad, on_refusal: Callable[[str], None], channel: Channel | None = None
) -> SaMad:
    """Retry with exponential back-off until the SA accepts."""
    pause_s = _FIRST_PAUSE_S
    while True:
        await sa.up()
        try:
            reply = await sa.ask(request, channel=channel)
        except SaUnavailable:
            pause_s = min(pause_s, _LONGEST_PAUSE_UNANSWERED_S)
        else:
            if not reply.status:
                return reply
            on_refusal(status_text(reply.status))
        await trio.sleep(pause_s * random.uniform(0.5, 1))
        pause_s = min(_LONGEST_PAUSE_REFUSED_S, 2 * pause_s)


def group_address(group: Group) -> Remote:
    return Remote(
        group.mlid,
        MULTICAST_QPN,
        group.sl,
        group.mgid,
        rate_code=group.rate & CODE_BITS,
        traffic_class=group.traffic_class,
        flow_label=group.flow_label,
        hop_limit=group.hop_limit,
    )


async def subscribe_to_traps(sa: SaClient, on_refusal: Callable[[str], None]) -> None:
    """Subscribe through QP 1, since a subscription outlives the queue pair that made it."""
    for trap in PORT_TRAPS:
        await ask_until_agreed(sa, subscription(trap, subscribe=True), on_refusal, sa.umad)


async def cancel_traps(sa: SaClient) -> None:
    for trap in PORT_TRAPS:
        await sa.ask(subscription(trap, subscribe=False), channel=sa.umad)
