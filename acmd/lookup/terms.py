"""Who asks, and on what terms."""

from __future__ import annotations

import math
from dataclasses import dataclass

from acmd.host.os.askers import DAEMON, Process

# The promise is 10 s. The rest covers the way of the SA's reply, which is taken to be as young as its arrival.
CONFIRMED_FOR_S = 9.9
# route_timeout and addr_timeout may be 0, and an entry must outlive the lookup that it ends.
SHORTEST_LIFE_S = 5.0


def life_s(configured_s: float) -> float:
    return max(SHORTEST_LIFE_S, configured_s)


@dataclass(slots=True, kw_only=True)
class Terms:
    """Who asks, and how long they can wait. The path lookup notes here what the request has cost."""

    asker: Process = DAEMON
    may_wait: bool = True  # False: a miss is refused, and looked up for next time
    cached_only: bool = False  # a miss is refused and not looked up, since the kernel will ask for it at once
    librdmacm: bool = False  # the question may lack the service ID and the P_Key that the connection will use
    urgent: bool = False  # it goes to the SA before all others, as IPoIB's do: a peer's ARP is waiting for them
    not_before: float = -math.inf  # a path that the SA gave earlier does not count
    deadline: float = math.inf  # only the kernel's requests have one, and it asks the SA itself when they are refused

    waited_for_sa: bool = False
    own_query: bool = False  # a query went to the SA for this very request

    @property
    def falls_back_on_sa(self) -> bool:
        return self.deadline < math.inf
