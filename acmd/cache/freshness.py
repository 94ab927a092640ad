"""How old an entry may be, and how much of the SA one port may spend on keeping entries young."""

from __future__ import annotations

RECHECK_AGE_S = 5.0  # a hit on an older entry has it rechecked in the background
CONFIRM_AGE_S = 10.0  # a hit on an older one waits for that recheck, if it can start at once
IDLE_AGE_S = 30.0  # an older one may draw on a reserve for that, unless other rechecks are queued
MAX_AGE_S = 15 * 60.0  # an older one is not used until it is confirmed
FAILURE_MEMORY_S = 1.5
RESERVE, RESERVE_SHARE = 32, 0.25  # it refills at this share of the rate of rechecks

# Measured on OpenSM: a single query costs as much of its CPU as 26 paths in a table.
PATHS_PER_QUERY = 26


def max_age_s(configured_s: float) -> float:
    return min(MAX_AGE_S, max(RECHECK_AGE_S, configured_s))


def rechecks_per_s(subnet_size: int) -> float:
    """All ports together then send the SA at most 2,000 a second."""
    return min(2.0, 2000 / max(1, subnet_size))


def table_cost(subnet_size: int) -> int:
    """What one port's table costs the SA, in single queries."""
    return max(1, subnet_size // PATHS_PER_QUERY)
