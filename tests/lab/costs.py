"""Counting what acmd asks the SA, in a way that does not depend on the machine's speed.

acmd resends a request after 0.2 s, and fetches its table sooner where the SA is slow. A busy machine would change every
count, so a test that counts runs the daemon on a slow clock. `skip_time` moves that clock as it does any other.
"""

from tests.lab.client import QUERY_SA, lookup, path
from tests.lab.daemons import ACMD, Daemon, start_acmd
from tests.lab.fabric.host import Host

# A port fetches its table after at least 4 of the SA's answers, and after at most two tables' worth of them.
FEWEST_ANSWERS = 4
PATHS_PER_QUERY = 32
FOR_THE_VERDICT = 3  # With QoS on, up to so many queries find out whether there is a policy.
# At this speed the SA always looks quick, and nothing times out until the test skips time.
ALMOST_STOPPED = 1000


def has_found_the_sa(host: Host) -> bool:
    """A port waits a moment before it looks for the SA, unless a client needs it. On a slow clock that is minutes."""
    return bool(lookup(host, path(QUERY_SA, slid=host.lid, dlid=host.fabric.sm_lid)))


def start_slowed(host: Host, options: str = "", *, times: int = ALMOST_STOPPED, **files) -> Daemon:
    """As `start_acmd`, with a clock that is so many times slower."""
    return start_acmd(host, options, command=(f"LAB_SLOWER={times}", *ACMD), ready=has_found_the_sa, **files)


class Cost:
    """What a host has sent since this object was made, as the wire counts it."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._before = {kind: host.fabric.sent(host.number, kind) for kind in ("path", "table", "echo")}

    def _since(self, kind: str) -> int:
        return self._host.fabric.sent(self._host.number, kind) - self._before[kind]

    @property
    def queries(self) -> int:
        return self._since("path")

    @property
    def tables(self) -> int:
        return self._since("table")

    @property
    def echoes(self) -> int:
        return self._since("echo")

    def assert_one_table(self, further_queries: int = 0) -> None:
        table_cost = self._host.fabric.highest_lid / PATHS_PER_QUERY
        assert self.tables == 1
        assert FEWEST_ANSWERS <= self.queries <= max(FEWEST_ANSWERS, table_cost) + table_cost + 1 + further_queries
