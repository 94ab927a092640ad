"""Every age, rate and wait of the caches, each with its reason. A subnet's size is its number of ports.

The waits of a single conversation, such as the gap between two tries, stand with that conversation in `fabric/`.
"""

from __future__ import annotations

import math

# ---- Confirmation: that the peer is still there ----

# Renewals of the memo and echoes that nobody waits for start this late, which lets a burst of hits be served first.
AHEAD_DELAY_S = 0.5
# With neither echoes nor the SA, an old path is more use than none: the kernel would get no answer either.
UNCONFIRMED_FOR_S = 15 * 60.0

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
# An entry is in use for as long as a memoized reply can hide its hits. Only such entries are sampled.
IN_USE_S = 5.0
# QoS can be switched on without any event. A port in use asks in good time; one that was idle waits for the answer.
QOS_ASK_AGE_S = 240.0
QOS_WAIT_AGE_S = 300.0
# How long a port that was idle waits for the SA. That covers a crowd of 10,000 nodes that each ask one thing,
# and it is all that a dead SA costs a launch.
WAKE_WAIT_S = 0.5


def samples_per_s(subnet_size: int) -> float:
    """All ports together then send the SA at most 2,000 a second."""
    return min(2.0, 2000 / max(1, subnet_size))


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

# A miss waits this long for the route preload, which takes minutes on a large subnet.
PRELOAD_WAIT_S = 0.2

# ---- Addresses ----
