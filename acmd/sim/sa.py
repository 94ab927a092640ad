"""The simulated Subnet Administrator, with the faults of real ones on demand, and the host that it runs on.

`Timeline` and `SmHost` do no I/O and read no clock, so a model of thousands of nodes can drive them without trio.
The costs here describe OpenSM and Linux. None may come from the daemon, whose assumptions they are meant to test.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import trio

from acmd.sim.model import SUBNET_PREFIX, SUBNET_TIMEOUT, SimPaths, SimPort, node_name
from acmd.wire.ib import EXACTLY, FULL_MEMBER, UNICAST_LIDS, Gid
from acmd.wire.node_record import NODE_RECORD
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
from acmd.wire.switch import LINK_RECORD, SWITCH_INFO_RECORD

# OpenSM's CPU time for a query and for each path of a table, as measured with one thread.
QUERY_S = 38e-6
TABLE_PATH_S = 1.2e-6
# With several threads it shares out the tables, but queries contend for locks and take this long between them.
THREADED_QUERY_S = 20e-6
# OpenSM drops what arrives while its queue is longer than this, which is its max_msg_fifo_timeout.
LONGEST_QUEUE_S = 10.0
# The kernel's time to send or receive one packet is a guess, since it has not been measured on hardware.
PACKET_S = 2e-6
RECEIVE_BUFFERS = 512
# The kernel sends a table in segments (RMPP), and waits for an acknowledgement after each window of them.
SEGMENT_BYTES = 200
SEGMENT_MEMORY_BYTES = 256
WINDOW_SEGMENTS = 64
# A window is sent again if its acknowledgement is lost. The receiver aborts a transfer that takes too long.
STALL_S = 2.0
WINDOW_RESENDS = 3
LONGEST_TRANSFER_S = 40.0

_NO_RESOURCES = 0x100
_UNSUPPORTED = 0x0C
_BY_LID = 1 << 0
_BY_PORT_GUID = 1 << 8
_FIRST_SWITCH_LID = UNICAST_LIDS[-1]  # Switches count down from here, and are otherwise left out of the subnet.

# Sends a reply. It is given a function that makes the reply, and the seconds until that arrives.
Send = Callable[[Callable[[], SaMad], float], None]


class Timeline:
    """Calls that are due at given times."""

    def __init__(self) -> None:
        self.now = 0.0
        self._calls: list[tuple[float, int, Callable[..., object], tuple[object, ...]]] = []
        self._order = itertools.count()

    @property
    def next_at(self) -> float:
        return self._calls[0][0] if self._calls else math.inf

    def at(self, time: float, function: Callable[..., object], *args: object) -> None:
        heapq.heappush(self._calls, (time, next(self._order), function, args))

    def run_until(self, time: float) -> None:
        while self._calls and self._calls[0][0] <= time:
            self.now, _, function, args = heapq.heappop(self._calls)
            function(*args)
        self.now = time


@dataclass(slots=True)
class _Transfer:
    unsent: int  # segments
    memory_bytes: float
    weight: float
    begun_at: float
    on_reply: Callable[[], object]
    resends: int = 0


class SmHost:
    """The time that the SM's host takes over requests, and the ways in which it loses them.

    OpenSM serves one queue in order. One worker in the kernel sends and receives every packet, and it serves sends
    first, as mlx5 does. So the receive ring overflows while many tables stream, and tables take turns by the window.
    A reply arrives `delay_s` after it has been sent.
    """

    def __init__(self, timeline: Timeline, packet_s: float = PACKET_S, threads: int = 1, delay_s: float = 0) -> None:
        self._timeline = timeline
        self._delay_s = delay_s
        self.packet_s = packet_s
        self.query_s = QUERY_S if threads == 1 else THREADED_QUERY_S
        self.table_path_s = TABLE_PATH_S / threads
        self.busy_s = 0.0  # This is all the time that OpenSM has spent on requests.
        self.free_at = 0.0  # OpenSM's queue will be empty then.
        self.longest_queue_s = 0.0
        self.dropped = 0  # The requests that OpenSM dropped because its queue was too long.
        self.overruns = 0  # The packets that found the receive ring full.
        self.aborted = 0  # The transfers that were given up.
        self.memory_bytes = 0.0
        self.most_memory_bytes = 0.0
        self._ring: deque[tuple[float, Callable[..., None], tuple[object, ...]]] = deque()
        self._worker_free_at = 0.0

    def cost_s(self, paths: int = 0) -> float:
        """OpenSM's time for a table of so many paths, or for any other request."""
        return self.query_s + paths * self.table_path_s

    def ask(self, on_reply: Callable[[], object], paths: int = 0, weight: float = 1) -> bool:
        """Take a request, and call `on_reply` when all of the reply has arrived. A lost request gets no call.

        `paths` is the size of the table, or 0 for any other request. The request takes the time and memory of
        `weight` requests, but only one receive buffer. Returns whether there was one for it.
        """
        return self._receive(weight, self._queue, on_reply, paths, weight)

    def _receive(self, weight: float, handle: Callable[..., None], *args: object) -> bool:
        if len(self._ring) >= RECEIVE_BUFFERS:
            self.overruns += 1
            return False
        self._ring.append((weight, handle, args))
        if len(self._ring) == 1:
            self._read_ring()
        return True

    def _read_ring(self) -> None:
        if self._worker_free_at <= self._timeline.now:
            weight, handle, args = self._ring.popleft()
            self._work(weight)
            handle(*args)
        if self._ring:
            self._timeline.at(self._worker_free_at, self._read_ring)

    def _work(self, packets: float) -> float:
        """Give the kernel's worker that many packets, and return the time at which it will be done."""
        self._worker_free_at = max(self._timeline.now, self._worker_free_at) + packets * self.packet_s
        return self._worker_free_at

    def _queue(self, on_reply: Callable[[], object], paths: int, weight: float) -> None:
        now = self._timeline.now
        if self.free_at - now > LONGEST_QUEUE_S:
            self.dropped += 1
            return
        cost_s = self.cost_s(paths) * weight
        self.busy_s += cost_s
        self.free_at = max(now, self.free_at) + cost_s
        self.longest_queue_s = max(self.longest_queue_s, self.free_at - now)
        self._timeline.at(self.free_at, self._reply, on_reply, paths, weight)

    def _reply(self, on_reply: Callable[[], object], paths: int, weight: float) -> None:
        if not paths:
            self._timeline.at(self._work(weight) + self._delay_s, on_reply)
            return
        segments = math.ceil(paths * RECORD.size / SEGMENT_BYTES)
        transfer = _Transfer(segments, segments * SEGMENT_MEMORY_BYTES * weight, weight, self._timeline.now, on_reply)
        self.memory_bytes += transfer.memory_bytes
        self.most_memory_bytes = max(self.most_memory_bytes, self.memory_bytes)
        self._send_window(transfer)

    def _send_window(self, transfer: _Transfer) -> None:
        sent_at = self._work(min(WINDOW_SEGMENTS, transfer.unsent) * transfer.weight)
        self._timeline.at(sent_at, self._window_sent, transfer)

    def _window_sent(self, transfer: _Transfer) -> None:
        now = self._timeline.now
        if now - transfer.begun_at > LONGEST_TRANSFER_S or transfer.resends > WINDOW_RESENDS:
            self.aborted += 1
            self.memory_bytes -= transfer.memory_bytes
        elif transfer.unsent <= WINDOW_SEGMENTS:
            self.memory_bytes -= transfer.memory_bytes
            self._timeline.at(now + self._delay_s, transfer.on_reply)
        elif not self._receive(transfer.weight, self._acknowledged, transfer):
            transfer.resends += 1
            self._timeline.at(now + STALL_S, self._send_window, transfer)

    def _acknowledged(self, transfer: _Transfer) -> None:
        transfer.unsent -= WINDOW_SEGMENTS
        transfer.resends = 0
        self._send_window(transfer)


@dataclass
class SimSa(SimPaths):
    """The SA on trio's clock. It works out a path when the reply arrives, so the answer is true at that moment."""

    lid: int = 1
    latency_s: float = 0.001  # This is added to the time that the SM's host takes.
    crowd: float = 0  # Each request costs the SM's host as much as this many. At 0 it takes no time.
    silent: bool = False
    loss: float = 0.0
    busy: float = 0.0
    redirect_to: int = 0  # a LID
    always_redirects: bool = False
    answers_queue_pairs: bool = True  # Some SAs answer only QP 1.
    tables: str = "yes"  # or "refuse", "ignore", "cut"
    ignored: set[int] = field(default_factory=set)  # Requests for these attributes are silently dropped.
    cut_to: int = 200  # bytes
    requests: Counter[tuple[int, int]] = field(default_factory=Counter)  # by method and attribute
    members: set[tuple[Gid, int]] = field(default_factory=set)  # MGID and port number
    subscribers: set[tuple[int, int]] = field(default_factory=set)  # port number and trap
    services: dict[Registration, bytes] = field(default_factory=dict)
    group_pkeys: dict[Gid, int] = field(default_factory=dict)
    mlids: dict[Gid, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._timeline = Timeline()
        self._sleep: trio.CancelScope | None = None
        self.host = SmHost(self._timeline)

    @property
    def free_at(self) -> float:
        """The time at which the queue will be empty. Setting it stands for other nodes' requests."""
        return self.host.free_at

    @free_at.setter
    def free_at(self, time: float) -> None:
        self.host.free_at = time

    @property
    def dropped(self) -> int:
        return self.host.dropped

    def take(self, port: SimPort, lid: int, data: bytes, *, from_qp1: bool) -> Callable[[Send], None] | None:
        """Take a request that was sent to `lid`. Return the function that serves it, or None if it is lost."""
        request = SaMad.decode(data)
        if request.method == Method.REPORT.response:
            return None
        self.requests[request.method, request.attribute] += 1
        if self.silent or lid not in (self.lid, self.redirect_to) or not (from_qp1 or self.answers_queue_pairs):
            return None
        if request.attribute in self.ignored:
            return None
        if self.chance.random() < self.loss or (request.method == Method.GET_TABLE and self.tables == "ignore"):
            return None
        return partial(self._admit, port, lid, request)

    def _admit(self, port: SimPort, lid: int, request: SaMad, send: Send) -> None:
        if self.chance.random() < self.busy:
            send(partial(_reply, request, BUSY), self.latency_s)
        elif self.always_redirects or (self.redirect_to and lid != self.redirect_to):
            elsewhere = CLASS_PORT_INFO.build(lid=self.redirect_to, qpn=1)
            send(partial(_reply(request, REDIRECT)._replace, data=elsewhere), self.latency_s)
        else:
            sends_table = request.method == Method.GET_TABLE and self.tables != "refuse"
            paths = len(self.topology.ports) if sends_table else 0
            self._queue(partial(self._answer, port, request, send, self.latency_s), paths)

    def _queue(self, on_reply: Callable[[], None], paths: int) -> None:
        now = trio.current_time()
        self._timeline.run_until(now)
        self.host.ask(on_reply, paths, self.crowd)
        self._timeline.run_until(now)
        if self._sleep:
            self._sleep.deadline = self._timeline.next_at
        elif self._timeline.next_at < math.inf:
            self._sleep = trio.CancelScope()
            trio.lowlevel.spawn_system_task(self._run_host)

    async def _run_host(self) -> None:
        """Keep the host's timeline in step with trio's clock, for as long as it has work."""
        while self._timeline.next_at < math.inf:
            with trio.move_on_at(self._timeline.next_at) as self._sleep:
                await trio.sleep_forever()
            self._timeline.run_until(trio.current_time())
        self._sleep = None

    def _answer(self, port: SimPort, request: SaMad, send: Send, latency_s: float) -> None:
        if request.attribute == Attribute.PATH_RECORD:
            send(lambda: _reply(request, self._paths(port, request)), latency_s)
        else:
            send(partial(_reply, request, self._serve(port, request)), latency_s)

    def _paths(self, port: SimPort, request: SaMad) -> bytes | int:
        """Return the reply's data, or its status if it has none."""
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
        if request.attribute == Attribute.NODE_RECORD and request.method == Method.GET:
            return self._node(request)
        if request.attribute == Attribute.LINK_RECORD:
            near = self.topology.port_at(LINK_RECORD.parse(request.data).from_lid)
            return LINK_RECORD.build(from_lid=near.lid, to_lid=_FIRST_SWITCH_LID - near.switch) if near else NO_RECORDS
        if request.attribute == Attribute.SWITCH_INFO_RECORD:
            highest_lid = max(each.lid for each in self.topology.ports if each.up or each is port)
            return SWITCH_INFO_RECORD.build(linear_fdb_top=highest_lid + (1 << self.topology.lmc) - 1)
        if request.attribute == Attribute.INFORM_INFO:
            wish = INFORM_INFO.parse(request.data)
            (self.subscribers.add if wish.subscribe else self.subscribers.discard)((port.number, wish.trap))
            return request.data
        return self._service(request) if request.attribute == Attribute.SERVICE_RECORD else _UNSUPPORTED

    def _node(self, request: SaMad) -> bytes | int:
        asked = NODE_RECORD.parse(request.data)
        if request.mask & _BY_PORT_GUID:
            port = self.topology.port_with(SUBNET_PREFIX + asked.port_guid)
        elif request.mask & _BY_LID:
            port = self.topology.port_at(asked.lid)
        else:
            return TOO_MANY_RECORDS
        if port is None or not port.up:
            return NO_RECORDS
        description = node_name(port.number).value + b" sim0" if port.description is None else port.description
        return NODE_RECORD.build(
            lid=port.lid,
            node_type=1,  # a channel adapter
            port_count=1,
            node_guid=(port.guid - 1).to_bytes(8, "big"),
            port_guid=port.gid[8:],
            description=description.ljust(64, b"\0"),
        )

    def _join(self, port: SimPort, request: SaMad) -> bytes | int:
        record = dict(MEMBER_RECORD.parse(request.data))
        mgid = record["mgid"]
        if request.method == Method.GET:
            return request.data if (mgid, port.number) in self.members else NO_RECORDS
        if request.method == Method.DELETE:
            self.members.discard((mgid, port.number))
            return request.data
        if mgid in self.group_pkeys and not (self.group_pkeys[mgid] | record["pkey"]) & FULL_MEMBER:
            return INVALID_REQUEST
        self.group_pkeys.setdefault(mgid, record["pkey"])
        self.members.add((mgid, port.number))
        mlid = self.mlids.setdefault(mgid, UNICAST_LIDS.stop + len(self.mlids))
        return MEMBER_RECORD.build(**record | {"mlid": mlid, "lifetime": EXACTLY | SUBNET_TIMEOUT})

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
    if request.method == Method.GET_TABLE:
        return reply._replace(table=memoryview(data_or_status), stride=RECORD.size)
    return reply._replace(data=data_or_status)
