"""What one port has found out about the SA's QoS policy, which the SA does not reveal."""

from __future__ import annotations

from acmd.base.containers import Bounded
from acmd.wire.ib import Gid
from acmd.wire.path import DGID, treatment_of
from acmd.wire.question import Qos

_MOST_PEERS = 256


class PolicyFindings:
    def __init__(self) -> None:
        self.compared = 0  # pairs of answers for one destination, and two services or classes
        self.differed = 0
        self.contradiction: str | None = None  # of `qos_refuse_librdmacm no`
        self._latest: Bounded[tuple[Gid, int], tuple[Qos, bytes]] = Bounded(_MOST_PEERS)

    def note(self, pkey: int, qos: Qos, path: bytes) -> None:
        earlier = self._latest.get((path[DGID], pkey))
        if earlier and earlier[0] != qos:
            self.compared += 1
            self.differed += earlier[1] != treatment_of(path)
        self._latest.put((path[DGID], pkey), (qos, treatment_of(path)))
