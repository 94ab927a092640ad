"""What any client wants to know, whichever door it came through."""

from __future__ import annotations

from typing import NamedTuple

from acmd.wire.address import Address
from acmd.wire.ib import NO_GID, Gid, gid_text


class Qos(NamedTuple):
    """The fields by which a QoS policy may give one destination several paths.

    None: the client left it out. A rule for class 0 matches only a query that has the class.
    """

    service_id: int | None = None
    qos_class: int | None = None
    traffic_class: int | None = None


NO_QOS = Qos()


class Question(NamedTuple):
    """A destination, by address or by GID or LID, and whatever narrows the choice of source. Zero means any."""

    source: Address | None = None
    dest: Address | None = None
    sgid: Gid = NO_GID
    dgid: Gid = NO_GID
    slid: int = 0
    dlid: int = 0
    pkey: int = 0
    qos: Qos = NO_QOS
    port: tuple[str, int] | None = None  # device and number

    @property
    def dest_text(self) -> str:
        return str(self.dest) if self.dest else port_text(self.dgid, self.dlid)


def port_text(gid: Gid, lid: int) -> str:
    return gid_text(gid) if gid != NO_GID else f"lid:{lid}"
