"""The paths of the simulated subnet, as OpenSM would give them."""

from __future__ import annotations

import random
from dataclasses import dataclass, field

from acmd.sim.model import SUBNET_TIMEOUT, SimPort
from acmd.sim.topology import Topology
from acmd.wire.ib import DEFAULT_PARTITION, EXACTLY, NO_GID, partition
from acmd.wire.path import DGID, DLID, MASK_BITS, PathRecord


@dataclass
class SimPaths:
    topology: Topology
    sl_by_service: dict[int, int] | None = None  # None: QoS is off
    sl_by_class: dict[int, int] = field(default_factory=dict)  # matches only a query that has a QoS class
    default_sl: int = 0
    drawn_sls: int = 1  # more: each answer has one of them at random, as under dfsssp
    errors: int = 0  # that OpenSM would log: one for each visible port that a table's partition lacks
    chance: random.Random = field(default_factory=lambda: random.Random(1))

    def path(self, port: SimPort, asked: PathRecord, mask: int = 0) -> bytes | None:
        """The true answer at this moment."""
        topology = self.topology
        dest = topology.port_at(asked.dlid) if asked.dgid == NO_GID else topology.port_with(asked.dgid)
        if dest is None or (asked.dlid and topology.port_at(asked.dlid) is not dest):
            return None
        pkey = asked.pkey or _first_common(port, dest)
        if not port.reaches(dest, pkey):
            return None
        return PathRecord(
            dgid=dest.gid if asked.dgid == NO_GID else asked.dgid,
            sgid=port.gid,
            dlid=asked.dlid or dest.lid,
            slid=asked.slid or port.lid,
            pkey=pkey,
            sl=self._sl(asked, mask),
            mtu=EXACTLY | min(port.mtu_code, dest.mtu_code),
            rate=EXACTLY | dest.rate_code,
            lifetime=EXACTLY | (0 if dest is port else SUBNET_TIMEOUT),
            reversible=True,
        ).encode()

    def _sl(self, asked: PathRecord, mask: int) -> int:
        if self.drawn_sls > 1:
            return self.chance.randrange(self.drawn_sls)
        if mask & MASK_BITS["qos_class"] and asked.qos_class in self.sl_by_class:
            return self.sl_by_class[asked.qos_class]
        return (self.sl_by_service or {}).get(asked.service_id, self.default_sl)

    def table(self, port: SimPort, asked: PathRecord, mask: int) -> bytes:
        """Ports of one kind differ only in their GID and LID, so the path is worked out once for each kind."""
        ends = [(each.gid, each) for each in self.topology.ports]
        aliases = self.topology.aliases.items()
        ends += [(gid, self.topology.ports[number]) for gid, number in aliases if gid[:8] == port.gid[:8]]
        models: dict[object, tuple[bytes | None, bool]] = {}
        paths = []
        for gid, dest in ends:
            kind = gid if self.drawn_sls > 1 else (dest is port, dest.up, dest.pkeys, dest.mtu_code, dest.rate_code)
            if kind not in models:
                models[kind] = self.path(port, asked._replace(dgid=gid), mask), bool(_first_common(port, dest))
            model, visible = models[kind]
            if model:
                lid = dest.lid.to_bytes(2, "big")
                paths.append(model[: DGID.start] + gid + model[DGID.stop : DLID.start] + lid + model[DLID.stop :])
            else:
                self.errors += visible
        return b"".join(paths)


def _first_common(port: SimPort, dest: SimPort) -> int:
    """The default partition comes last. 0 if they share none."""
    pkeys = sorted(filter(partition, port.pkeys), key=lambda pkey: partition(pkey) == DEFAULT_PARTITION)
    return next((pkey for pkey in pkeys if port.reaches(dest, pkey)), 0)
