"""Who asks, and on what terms."""

from __future__ import annotations

import math
from enum import Enum, auto
from typing import NamedTuple

from acmd.host.os.askers import DAEMON, Process

# The promise is 10 s. The rest is a margin for the time that our reply takes to reach the client.
CONFIRMED_FOR_S = 9.9
# route_timeout and addr_timeout may be 0, and an entry must outlive the lookup that it ends.
SHORTEST_LIFE_S = 5.0


def life_s(configured_s: float) -> float:
    return max(SHORTEST_LIFE_S, configured_s)


class Caller(Enum):
    """The kinds of caller. They differ in what they leave out of a question, and in what they do when refused."""

    CONNECTION = auto()  # The kernel asks for a connection's path. If refused, it asks the SA itself.
    IPOIB = auto()  # The kernel asks for IPoIB, likewise. A peer's ARP may be waiting for the path, so it goes first.
    LIBRDMACM = auto()  # Its question lacks the service ID, and may lack the P_Key. If refused, it asks the kernel.
    TOOL = auto()  # This is ib_acme, acmctl or acmd.client, for which a refusal is final.


_KERNEL = (Caller.CONNECTION, Caller.IPOIB)


class Terms(NamedTuple):
    """Everything that a client has said or that is known about it, apart from its question."""

    asker: Process = DAEMON
    caller: Caller = Caller.TOOL
    may_wait: bool = True  # If not, a miss is refused, and looked up for next time.
    prefers_kernel: bool = False  # A miss that the kernel can take over is refused, and not looked up.
    not_before: float = -math.inf  # A path that the SA gave earlier than this does not count.

    @property
    def is_kernel(self) -> bool:
        return self.caller in _KERNEL
