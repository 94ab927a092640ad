"""The questions under which paths are cached, and what is cached under them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from acmd.wire.ib import NO_GID, UNICAST_LIDS, Gid, names_port
from acmd.wire.path import RECORD, PathRecord
from acmd.wire.question import EPHEMERAL_PORTS, NO_QOS, Origin, Qos
from acmd.wire.sa import Method, SaMad, path_query

# The SA must give a path again after this long, since no echo shows a new SL, MTU or rate.
SA_AGE_S = 15 * 60.0
_ENDS = RECORD.only("dgid", "sgid", "dlid", "slid")
# rdma_cm's service ID is a port space (IPoIB, TCP, UDP or IB) and then a port.
_PORT_SPACES = (0x0002, 0x0106, 0x0111, 0x013F)


class TableKey(NamedTuple):
    """All that is put to the SA for a table."""

    sgid: Gid
    slid: int
    pkey: int
    qos: Qos = NO_QOS

    @property
    def query(self) -> SaMad:
        return path_query(PathRecord(sgid=self.sgid, pkey=self.pkey), self.qos, Method.GET_TABLE)

    def for_all_ephemeral_ports(self) -> TableKey:
        """If the service is an ephemeral port, the name that all of those have between them. Otherwise this name."""
        space, port = divmod(self.qos.service_id or 0, 1 << 16)
        if space not in _PORT_SPACES or port not in EPHEMERAL_PORTS:
            return self
        return self._replace(qos=self.qos._replace(service_id=space << 16 | EPHEMERAL_PORTS.start))

    def path_to(self, dgid: Gid) -> PathKey:
        return PathKey(self.sgid, self.slid, self.pkey, dgid, 0, self.qos)


class PathKey(NamedTuple):
    """All that is put to the SA for one path. Of `dgid` and `dlid`, one may be zero. A zero `pkey` lets it choose."""

    sgid: Gid
    slid: int
    pkey: int
    dgid: Gid
    dlid: int = 0
    qos: Qos = NO_QOS

    @property
    def table(self) -> TableKey:
        """The table that would hold the same answer."""
        return TableKey(self.sgid, self.slid, self.pkey, self.qos)

    @property
    def query(self) -> SaMad:
        return path_query(PathRecord(self.dgid, self.sgid, self.dlid, self.slid, self.pkey), self.qos)

    def is_answered_by(self, path: bytes) -> bool:
        """A port may be asked for by its fe80:: GID, and the SA then answers with the subnet's own prefix."""
        dgid, sgid, dlid, slid = _ENDS.unpack_from(path)
        return (
            dlid in UNICAST_LIDS
            and self.dlid in (0, dlid)
            and (self.dgid in (dgid, NO_GID) or names_port(self.dgid, dgid))
            and names_port(self.sgid, sgid)
            and self.slid == slid
        )


@dataclass(slots=True)
class CachedPath:
    path: bytes
    given_at: float  # when its origin was asked for it
    origin: Origin
    needs_echo: bool = False  # Its origin does not confirm that the peer is there.


def same_route(old: bytes, new: bytes, *, any_sl: bool = False) -> bool:
    """Selector bits and the packet lifetime are ignored, since a preloaded path lacks the one and guesses the other."""
    if old == new:
        return True
    one = PathRecord.decode(old)
    other = PathRecord.decode(new)
    return _route(one) == _route(other) and (any_sl or one.sl == other.sl)


def _route(record: PathRecord) -> tuple[object, ...]:
    return record.dgid, record.dlid, record.slid, record.mtu_bytes, record.rate_gbps, record.hop_limit
