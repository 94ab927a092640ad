"""The simulated Subnet Administrator, with its queue, and with the faults of real ones on demand."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import trio

from acmd.sim.model import SUBNET_TIMEOUT, SimPort
from acmd.sim.paths import SimPaths
from acmd.wire.ib import EXACTLY, FULL_MEMBER, Gid
from acmd.wire.path import RECORD, PathRecord
from acmd.wire.sa import (
    BUSY,
    CLASS_PORT_INFO,
    INVALID_REQUEST,
    NO_RECORDS,
    QOS_SUPPORTED,
    REDIRECT,
    TOO_MANY_RECORDS,
    Attribute,
    Method,
    SaMad,
)
from acmd.wire.sa_records import INFORM_INFO, MEMBER_RECORD, SERVICE_RECORD, Registration

# OpenSM's CPU time, and its max_msg_fifo_timeout.
QUERY_S = 38e-6
TABLE_PATH_S = 1.2e-6
LONGEST_QUEUE_S = 10.0
_NO_RESOURCES = 0x100
_UNSUPPORTED = 0x0C


@dataclass
class SimSa(SimPaths):
    """It serves one queue, in order, and works out a path when the request gets to its head."""

    lid: int = 1
    latency_s: float = 0.001
    crowd: float = 0  # how many nodes each request stands for, in the queue
    silent: bool = False
    loss: float = 0.0
    busy: float = 0.0
    redirect_to: int = 0  # a LID
    always_redirects: bool = False
    answers_queue_pairs: bool = True  # some answer QP 1 only
    tables: str = "yes"  # or "refuse", "ignore", "cut"
    cut_to: int = 200  # bytes
    free_at: float = 0.0  # when its queue will be empty
    dropped: int = 0  # for a queue that was too long
    requests: Counter[tuple[int, int]] = field(default_factory=Counter)  # by method and attribute
    members: set[tuple[Gid, int]] = field(default_factory=set)  # MGID and port number
    subscribers: set[tuple[int, int]] = field(default_factory=set)  # port number and trap
    services: dict[Registration, bytes] = field(default_factory=dict)
    group_pkeys: dict[Gid, int] = field(default_factory=dict)

    def take(self, port: SimPort, lid: int, data: bytes, *, from_qp1: bool) -> tuple[float, Callable[[], SaMad]] | None:
        """How long the reply takes, and what makes it then; None if there will be none."""
        request = SaMad.decode(data)
        if request.method == Method.REPORT.response:
            return None
        self.requests[request.method, request.attribute] += 1
        if self.silent or lid not in (self.lid, self.redirect_to) or not (from_qp1 or self.answers_queue_pairs):
            return None
        if self.chance.random() < self.loss or (request.method == Method.GET_TABLE and self.tables == "ignore"):
            return None
        if self.chance.random() < self.busy:
            return self.latency_s, partial(_reply, request, BUSY)
        if self.always_redirects or (self.redirect_to and lid != self.redirect_to):
            elsewhere = CLASS_PORT_INFO.build(lid=self.redirect_to, qpn=1)
            return self.latency_s, partial(_reply(request, REDIRECT)._replace, data=elsewhere)
        queued_s = self._queue(request)
        if queued_s is None:
            return None
        if request.attribute == Attribute.PATH_RECORD:
            return self.latency_s + queued_s, lambda: _reply(request, self._paths(port, request))
        return self.latency_s + queued_s, partial(_reply, request, self._serve(port, request))

    def _queue(self, request: SaMad) -> float | None:
        now = trio.current_time()
        if self.free_at - now > LONGEST_QUEUE_S:
            self.dropped += 1
            return None
        cost_s = QUERY_S
        if request.method == Method.GET_TABLE:
            cost_s += TABLE_PATH_S * len(self.topology.ports)
        self.free_at = max(now, self.free_at) + cost_s * self.crowd
        return self.free_at - now

    def _paths(self, port: SimPort, request: SaMad) -> bytes | int:
        """The reply's data, or its status."""
        asked = PathRecord.decode(request.data)
        if request.method != Method.GET_TABLE:
            return self.path(port, asked, request.mask) or NO_RECORDS
        if self.tables == "refuse":
            return _NO_RESOURCES
        table = self.table(port, asked, request.mask)
        return table[: self.cut_to] if self.tables == "cut" else table

    def _serve(self, port: SimPort, request: SaMad) -> bytes | int:
        if request.attribute == Attribute.CLASS_PORT_INFO:
            return CLASS_PORT_INFO.build(capabilities2_and_time=0 if self.sl_by_service is None else QOS_SUPPORTED)
        if request.attribute == Attribute.MEMBER_RECORD:
            return self._join(port, request)
        if request.attribute == Attribute.INFORM_INFO:
            wish = INFORM_INFO.parse(request.data)
            (self.subscribers.add if wish.subscribe else self.subscribers.discard)((port.number, wish.trap))
            return request.data
        return self._service(request) if request.attribute == Attribute.SERVICE_RECORD else _UNSUPPORTED

    def _join(self, port: SimPort, request: SaMad) -> bytes | int:
        record = dict(MEMBER_RECORD.parse(request.data))
        mgid = record["mgid"]
        if request.method == Method.GET:
            return request.data if (mgid, port.number) in self.members else NO_RECORDS
        if mgid in self.group_pkeys and not (self.group_pkeys[mgid] | record["pkey"]) & FULL_MEMBER:
            return INVALID_REQUEST
        self.group_pkeys.setdefault(mgid, record["pkey"])
        self.members.add((mgid, port.number))
        return MEMBER_RECORD.build(**record | {"mlid": 0xC000, "lifetime": EXACTLY | SUBNET_TIMEOUT})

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
        if len(found) == 1:
            return found[0]
        return TOO_MANY_RECORDS if found else NO_RECORDS


def _reply(request: SaMad, data_or_status: bytes | int) -> SaMad:
    reply = request._replace(method=Method(request.method).response)
    if isinstance(data_or_status, int):
        return reply._replace(status=data_or_status)
    return reply._replace(data=data_or_status, stride=RECORD.size)
