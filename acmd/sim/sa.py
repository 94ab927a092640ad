"""The simulated Subnet Administrator, with the faults of real ones on demand."""

from __future__ import annotations

import random
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from acmd.sim.model import MTU_CODE, RATE_CODE, SUBNET_TIMEOUT, SimPort
from acmd.wire.ats import SERVICE_RECORD, Registration
from acmd.wire.ib import EXACTLY, NO_GID, Gid
from acmd.wire.multicast import MEMBER_RECORD
from acmd.wire.path import DGID, DLID, RECORD, PathRecord
from acmd.wire.sa import (
    BUSY,
    CLASS_PORT_INFO,
    NO_RECORDS,
    QOS_SUPPORTED,
    REDIRECT,
    TOO_MANY_RECORDS,
    Attribute,
    Method,
    SaMad,
)
from acmd.wire.traps import INFORM_INFO

if TYPE_CHECKING:
    from acmd.sim.subnet import Subnet

_NO_RESOURCES, _UNSUPPORTED = 0x100, 0x0C


@dataclass
class SimSa:
    subnet: Subnet
    lid: int = 1
    latency_s: float = 0.001
    silent: bool = False
    loss: float = 0.0
    busy: float = 0.0
    redirect_to: int = 0  # a LID
    answers_queue_pairs: bool = True  # some answer QP 1 only
    tables: str = "yes"  # or "refuse", "ignore", "cut"
    sl_by_service: dict[int, int] | None = None  # None: QoS is off
    chance: random.Random = field(default_factory=lambda: random.Random(1))
    requests: Counter[tuple[int, int]] = field(default_factory=Counter)  # by method and attribute
    members: set[tuple[Gid, int]] = field(default_factory=set)  # MGID and port number
    subscribers: set[tuple[int, int]] = field(default_factory=set)  # port number and trap
    services: dict[Registration, bytes] = field(default_factory=dict)

    def answer(self, port: SimPort, lid: int, data: bytes, *, from_qp1: bool) -> SaMad | None:
        request = SaMad.decode(data)
        if request.method == Method.REPORT.response:
            return None
        self.requests[request.method, request.attribute] += 1
        if self.silent or lid not in (self.lid, self.redirect_to) or not (from_qp1 or self.answers_queue_pairs):
            return None
        if self.chance.random() < self.loss or (request.method == Method.GET_TABLE and self.tables == "ignore"):
            return None
        reply = request._replace(method=Method(request.method).response)
        if self.chance.random() < self.busy:
            return reply._replace(status=BUSY)
        if self.redirect_to and lid != self.redirect_to:
            return reply._replace(status=REDIRECT, data=CLASS_PORT_INFO.build(lid=self.redirect_to, qpn=1))
        found = self._serve(port, request)
        return (
            reply._replace(status=found) if isinstance(found, int) else reply._replace(data=found, stride=RECORD.size)
        )

    def _serve(self, port: SimPort, request: SaMad) -> bytes | int:
        """The reply's data, or its status."""
        if request.attribute == Attribute.CLASS_PORT_INFO:
            return CLASS_PORT_INFO.build(capabilities2_and_time=QOS_SUPPORTED * (self.sl_by_service is not None))
        if request.attribute == Attribute.PATH_RECORD:
            asked = PathRecord.decode(request.data)
            return (
                self._table(port, asked) if request.method == Method.GET_TABLE else self.path(port, asked) or NO_RECORDS
            )
        if request.attribute == Attribute.MEMBER_RECORD:
            record = dict(MEMBER_RECORD.parse(request.data))
            self.members.add((record["mgid"], port.number))
            return MEMBER_RECORD.build(**record | {"mlid": 0xC000, "lifetime": EXACTLY | SUBNET_TIMEOUT})
        if request.attribute == Attribute.INFORM_INFO:
            wish = INFORM_INFO.parse(request.data)
            (self.subscribers.add if wish.subscribe else self.subscribers.discard)((port.number, wish.trap))
            return request.data
        return self._service(request) if request.attribute == Attribute.SERVICE_RECORD else _UNSUPPORTED

    def path(self, port: SimPort, asked: PathRecord) -> bytes | None:
        """The true answer at this moment."""
        dest = self.subnet.port_at(asked.dlid) if asked.dgid == NO_GID else self.subnet.port_with(asked.dgid)
        pkey = asked.pkey or 0xFFFF
        if dest is None or not port.reaches(dest, pkey) or (asked.dlid and self.subnet.port_at(asked.dlid) is not dest):
            return None
        sl = (self.sl_by_service or {}).get(asked.service_id, 0)
        codes = EXACTLY | MTU_CODE, EXACTLY | RATE_CODE, EXACTLY | SUBNET_TIMEOUT * (dest is not port)
        return PathRecord(
            dest.gid, port.gid, asked.dlid or dest.lid, asked.slid or port.lid, pkey, sl, *codes, True
        ).encode()

    def _table(self, port: SimPort, asked: PathRecord) -> bytes | int:
        if self.tables == "refuse":
            return _NO_RESOURCES
        reachable = {
            pkeys: port.reaches(SimPort(-1, 0, pkeys=pkeys), asked.pkey) for pkeys in self.subnet.pkey_tables()
        }
        others = [each for each in self.subnet.ports if each.up and reachable[each.pkeys] and each is not port]
        paths = [self.path(port, asked._replace(dgid=port.gid)) or b""]
        if others and (model := self.path(port, asked._replace(dgid=others[0].gid))):  # they differ only in their ends
            head, middle, tail = model[: DGID.start], model[DGID.stop : DLID.start], model[DLID.stop :]
            paths += [head + each.gid + middle + each.lid.to_bytes(2, "big") + tail for each in others]
        table = b"".join(paths)
        return table[:200] if self.tables == "cut" else table

    def _service(self, request: SaMad) -> bytes | int:
        entry = Registration.decode(request.data)
        if request.method == Method.SET:
            self.services[entry] = request.data
            return request.data
        if request.method == Method.DELETE:
            return self.services.pop(entry, NO_RECORDS)
        address = SERVICE_RECORD.span("data8")
        found = [
            data
            for key, data in self.services.items()
            if (key.pkey, data[address]) == (entry.pkey, request.data[address])
        ]
        return found[0] if len(found) == 1 else TOO_MANY_RECORDS if found else NO_RECORDS
