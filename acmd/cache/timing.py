"""Every age, rate and wait of the caches, each with its reason. A subnet's size is its number of ports.

The waits of a single conversation, such as the gap between two tries, stand with that conversation in `fabric/`.
"""

from __future__ import annotations

import math

# ---- Confirmation: that the peer is still there ----

# The promise is 10 s. The rest covers the way of the SA's reply, which is taken to be as young as its arrival.
CONFIRMED_FOR_S = 9.9
# A hit on an older entry has it confirmed in the background, so that the hits of steady use never wait.
CONFIRM_AHEAD_S = 5.0
# Renewals of the memo and echoes that nobody waits for start this late, which lets a burst of hits be served first.
AHEAD_DELAY_S = 0.5
# By then those echoes are back, also from thousands of peers.
RENEW_AGAIN_S = 1.25
# With neither echoes nor the SA, an old path is more use than none: the kernel would get no answer either.
UNCONFIRMED_FOR_S = 15 * 60.0
# A lookup that failed is not repeated for this long, however often it is asked for.
FAILURE_MEMORY_S = 1.5

# A port stops sending echoes after this many in a row went unanswered on paths that the SA then confirmed.
# At 0.1 s each they cost one rank under a second, and random loss does not come near it.
UNANSWERED_ECHOES = 8
# The SA must confirm the path this soon. Later, the peer may well have been down in between.
BLAME_WITHIN_S = 10.0
# It then tries one now and again, in the background.
FIRST_ECHO_RETRY_S = 60.0
LONGEST_ECHO_RETRY_S = 3600.0

# ---- The SA's word: that the SL, MTU and rate still hold, which no echo shows ----

SA_WORD_S = 15 * 60.0
# route_timeout and addr_timeout may be 0, and an entry must outlive the lookup that it ends.
SHORTEST_LIFE_S = 5.0
# An entry is in use for as long as a memoized reply can hide its hits. Only such entries are sampled.
IN_USE_S = CONFIRM_AHEAD_S
# QoS can be switched on without any event. A port in use asks in good time; one that was idle waits for the answer.
QOS_ASK_AGE_S = 240.0
QOS_WAIT_AGE_S = 300.0
# How long a port that was idle waits for the SA. That covers a crowd of 10,000 nodes that each ask one thing,
# and it is all that a dead SA costs a launch.
WAKE_WAIT_S = 0.5


def samples_per_s(subnet_size: int) -> float:
    """All ports together then send the SA at most 2,000 a second."""
    return min(2.0, 2000 / max(1, subnet_size))


def life_s(configured_s: float) -> float:
    return max(SHORTEST_LIFE_S, configured_s)


# ---- Tables: rent, then buy ----

# OpenSM's CPU time, as measured.
QUERY_COST_S = 38e-6
TABLE_PATH_COST_S = 1.2e-6
# A node with a handful of peers fetches no table, however small the subnet looks.
FEWEST_MISSES = 8
# Misses count for as long as their answers last. After that, the same misses come again.
RENT_MEMORY_S = SA_WORD_S
# After a table that was refused, ignored or cut short. It doubles with each further one.
FIRST_BACK_OFF_S = 30.0
LONGEST_BACK_OFF_S = 3600.0
# An SA that has not been heard for this long is probed before it is asked for a table.
HEARD_LATELY_S = 1.0
SHORTEST_TABLE_WAIT_S = 15.0
LONGEST_TABLE_WAIT_S = 300.0


def table_price(subnet_size: int) -> int:
    """What one port's table costs the SA, in single queries."""
    return max(FEWEST_MISSES, math.floor(subnet_size * TABLE_PATH_COST_S / QUERY_COST_S))


def launch_s(subnet_size: float) -> float:
    """What a table for every port costs the SA, and so the longest queue that a launch makes."""
    return subnet_size * subnet_size * TABLE_PATH_COST_S


def table_wait_s(subnet_size: float) -> float:
    """How long a table, and each miss with it, may take while the SA works through a queue."""
    return min(LONGEST_TABLE_WAIT_S, max(SHORTEST_TABLE_WAIT_S, 3 * launch_s(subnet_size)))


# ---- Waiting clients ----

# The promise to the kernel is 500 ms, which must cover a busy daemon's own queue too.
KERNEL_WAIT_S = 0.4
# Any other request may wait for an address and then for a path, each for `timeout` x (`retries` + 1), and this more.
SLACK_S = 3.0
# A request that finds no port waits this long for one that is being read, as after an event.
PORT_WAIT_S = 1.0
# A miss waits this long for the route preload, which takes minutes on a large subnet.
PRELOAD_WAIT_S = 0.2

# ---- Addresses ----

# Every multicast query wakes every node, so ARP or ND goes first.
ARP_HEAD_START_S = 0.15
# Over IPoIB, where the kernel can find an address itself. The promise is 300 ms, and covers the head start and the
# multicast query after it.
LIBRDMACM_WAIT_S = 0.28
# The kernel would use an old neighbour as it is, so librdmacm waits only as long as a live one takes to answer:
# a tick of the kernel's clock, and a round trip.
LIBRDMACM_PROBE_WAIT_S = 0.04
# The kernel's own: three tries, a second apart.
ARP_WAIT_S = 3.0
NEIGHBOUR_PROBE_WAIT_S = 4.0
# A neighbour table that stays full for this long is not full of our own questions.
NEIGHBOUR_ROOM_WAIT_S = 1.0
NEIGHBOUR_ROOM_POLL_S = 0.05
# A lookup that succeeds gets its token back, so these bound only what a flood of unknown addresses can cause.
UNANSWERED_BURST = 256
UNANSWERED_ARPS_PER_S = 4
UNANSWERED_MULTICASTS_PER_S = 10
# A process with no token left waits for one, as long as its lookups have had an answer within this time.
REPAYMENT_WAIT_S = 0.5
