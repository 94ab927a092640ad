"""The questions under which paths are cached."""

from __future__ import annotations

from typing import NamedTuple

from acmd.wire.ib import NO_GID, UNICAST_LIDS, Gid
from acmd.wire.path import DGID, SGID, PathRecord, dlid_of, slid_of
from acmd.wire.question import NO_QOS, Qos


class TableKey(NamedTuple):
    sgid: Gid
    slid: int
    pkey: int


class PathKey(NamedTuple):
    """All that is put to the SA. Of `dgid` and `dlid`, one may be zero."""

    sgid: Gid
    slid: int
    pkey: int
    dgid: Gid
    dlid: int = 0
    qos: Qos = NO_QOS

    @property
    def table(self) -> TableKey | None:
        """The table that would hold the same answer."""
        return TableKey(self.sgid, self.slid, self.pkey) if self.qos == NO_QOS else None

    @property
    def record(self) -> PathRecord:
        service_id, qos_class, traffic_class = self.qos
        ends = PathRecord(self.dgid, self.sgid, self.dlid, self.slid, self.pkey)
        return ends._replace(service_id=service_id, qos_class=qos_class, traffic_class=traffic_class)

    def is_answered_by(self, path: bytes) -> bool:
        dlid = dlid_of(path)
        return (
            dlid in UNICAST_LIDS
            and self.dlid in (0, dlid)
            and self.dgid in (NO_GID, path[DGID])
            and self.sgid == path[SGID]
            and self.slid == slid_of(path)
        )
