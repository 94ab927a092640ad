"""The links of the lab fabric, and the kernel's MAD layer on each host. Usage: python -m tests.lab.fabric.wire SOCKET

Routes MADs and datagrams by LID, stamps transaction ids, resends and times out requests, answers echoes, counts
traffic and applies faults. An observer (the tests' own query) is neither counted nor faulted.
"""

from __future__ import annotations

import asyncio
import itertools
import json
import struct
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass
from errno import ETIMEDOUT

from tests.lab.fabric import frames
from tests.lab.fabric.faults import DELETE, MAD_SIZE, REDIRECT_QPN, REPORT, RESPONSE, SA_CLASS, SET, Faults, kind_of
from tests.lab.fabric.frames import (
    DATAGRAM_HEADER,
    FRAME,
    GSI_QKEY,
    MULTICAST_QPN,
    UMAD_ADDRESS,
    UMAD_CONTROL,
    UMAD_ROUTE,
    UMAD_SIZE,
)
from tests.lab.fabric.kernels import Kernel, admits, is_echo, reply_to

NO_ROUTE = UMAD_ROUTE.pack(0, 0, b"", 0)


@dataclass(frozen=True)
class Packet:
    """A management datagram on its way from a node's queue pair to one behind a LID."""

    source: str
    source_qpn: int
    lid: int
    qpn: int
    mad: bytes


def later(seconds: float, function, *args) -> asyncio.TimerHandle:
    return asyncio.get_running_loop().call_later(seconds, function, *args)


class Wire:
    """Every port's state, all that is open on the ports, and what has passed between them."""

    def __init__(self) -> None:
        self.ports: dict[str, dict] = {}  # node -> lid, lmc, gid, pkeys, up
        self.kernels: dict[int, Kernel] = {}  # by LID
        self.unlinked: set[str] = set()
        self.peers: set[Peer] = set()
        self.joined: set[tuple[str, bytes]] = set()  # node, MGID: what the present SM routes
        self.joining: dict[bytes, Packet] = {}  # joins and leaves that the SA is working on, by transaction id
        self.awaiting: dict[bytes, tuple[Peer, int, asyncio.TimerHandle]] = {}  # by transaction id
        self.faults = Faults()
        self.held: list[Packet] = []
        self.counts: Counter[str] = Counter()  # by "node kind transport"
        self.echoed: defaultdict[str, set[int]] = defaultdict(set)  # node -> LIDs
        self.agent_stamps = itertools.count(1)

    def is_up(self, node: str) -> bool:
        return node in self.ports and self.ports[node]["up"]

    def behind(self, lid: int, *roles: str) -> list[Peer]:
        ports = ((peer, self.ports[peer.node]) for peer in self.peers if peer.role in roles and self.is_up(peer.node))
        return [peer for peer, port in ports if 0 <= lid - port["lid"] < 1 << port["lmc"]]

    def send_mad(self, sender: Peer, packet: Packet) -> None:
        mad = packet.mad
        if not self.is_up(packet.source):
            return
        if sender.role == "sm":
            self._from_sa(packet)
        elif mad[1] == SA_CLASS and sender.role != "observer":
            self.counts[f"{packet.source} {kind_of(mad)} {sender.way}"] += 1
            self._to_sa(packet)
        else:
            self._deliver(packet)

    def _to_sa(self, packet: Packet) -> None:
        managers = self.behind(packet.lid, "sm")
        if not managers or self.faults.drops(packet.mad, packet.source_qpn):
            return
        arriving = Packet(packet.source, packet.source_qpn, packet.lid, 1, packet.mad)
        if not packet.mad[3] & RESPONSE and (reply := self.faults.reply_instead(packet.mad, packet.lid, packet.qpn)):
            self._deliver(Packet(managers[0].node, 1, self.ports[packet.source]["lid"], packet.source_qpn, reply))
        elif self.faults.delay_s:
            later(self.faults.delay_s, self._deliver, arriving)
        else:
            self._deliver(arriving)

    def _from_sa(self, packet: Packet) -> None:
        join = self.joining.pop(packet.mad[8:16], None)
        if join and not any(packet.mad[4:6]):
            change = self.joined.add if join.mad[3] == SET else self.joined.discard
            change((join.source, join.mad[56:72]))
        waiter = self.awaiting.get(packet.mad[8:16])
        if packet.mad[3] == REPORT or (waiter and waiter[0].role == "observer"):
            self._deliver(packet)
        elif kind_of(packet.mad) == self.faults.hold:
            self.held.append(packet)
        else:
            source_qpn = REDIRECT_QPN if self.faults.redirect else 1
            self._deliver(Packet(packet.source, source_qpn, packet.lid, packet.qpn, self.faults.damaged(packet.mad)))

    def _deliver(self, packet: Packet) -> None:
        port = self.ports.get(packet.source)
        mad = packet.mad
        if not port:  # it was delayed, and its host has gone
            return
        if packet.qpn != 1:
            gid = bytes.fromhex(port["gid"])
            header = DATAGRAM_HEADER.pack(packet.source_qpn, GSI_QKEY, port["lid"], 0, 0, 0, bytes(16), gid)
            for peer in self.behind(packet.lid, "qp"):
                if peer.number == packet.qpn:
                    peer.send(frames.DATAGRAM, header + mad[:MAD_SIZE].ljust(MAD_SIZE, b"\0"))
        elif mad[3] & RESPONSE:
            if waiter := self.awaiting.pop(mad[8:16], None):
                peer, agent, timer = waiter
                timer.cancel()
                peer.send_mad(agent, 0, packet.source_qpn, port["lid"], mad)
        else:
            for peer in self.behind(packet.lid, "sm", "umad"):
                if (agent := peer.agent_for(mad)) is not None:
                    if kind_of(mad) == "join" and mad[3] in (SET, DELETE):
                        self.joining[mad[8:16]] = packet
                    peer.send_mad(agent, 0, packet.source_qpn, port["lid"], mad)
                    return

    def echo(self, sender: Peer, lid: int, dgid: bytes | None, pkey_index: int) -> bytes | None:
        """The GID from which the kernel at `lid` replies, if it does. `dgid` is None without a GRH."""
        if not self.is_up(sender.node):
            return None
        self.counts[f"{sender.node} echo {sender.way}"] += 1
        self.echoed[sender.node].add(lid)
        kernel = self.kernels.get(lid)
        if not kernel or kernel.node in self.unlinked or self.faults.drops_echo():
            return None
        if kernel.node in self.ports and not self.is_up(kernel.node):
            return None
        if not admits(kernel.pkeys, self.ports[sender.node]["pkeys"][pkey_index]):
            return None
        if dgid and dgid.hex() in kernel.gids:
            return dgid
        return bytes.fromhex(kernel.gids[0]) if dgid is None or self.faults.echo_any_gid else None

    def send_datagram(self, sender: Peer, payload: bytes) -> None:
        qpn, qkey, lid, pkey_index, sl, has_grh, dgid, _ = DATAGRAM_HEADER.unpack_from(payload)
        body = payload[DATAGRAM_HEADER.size :]
        if not self.is_up(sender.node):
            return
        port = self.ports[sender.node]
        own_gid = bytes.fromhex(port["gid"])
        if qpn == 1 and qkey == GSI_QKEY and is_echo(body):
            if gid := self.echo(sender, lid, dgid if has_grh else None, pkey_index):
                header = DATAGRAM_HEADER.pack(1, GSI_QKEY, lid, pkey_index, sl, has_grh, own_gid, gid)
                sender.send(frames.DATAGRAM, header + reply_to(body))
            return
        if qpn in (1, REDIRECT_QPN):
            if qkey == GSI_QKEY:
                self.send_mad(sender, Packet(sender.node, sender.number, lid, qpn, body))
            return
        if qpn == MULTICAST_QPN:
            self.counts[f"{sender.node} multicast verbs"] += 1
            targets = [
                peer for peer in self.peers if peer.hears(dgid) and self._admits(peer, port["pkeys"][pkey_index])
            ]
        else:
            targets = [peer for peer in self.behind(lid, "qp", "tap") if peer.number == qpn]
        header = DATAGRAM_HEADER.pack(sender.number, qkey, port["lid"], 0, sl, has_grh, dgid, own_gid)
        for peer in targets:
            peer.send(frames.DATAGRAM, header + body)

    def _admits(self, receiver: Peer, pkey: int) -> bool:
        """Two limited members do not hear each other, even in a group that both have joined."""
        return receiver.role == "tap" or admits(self.ports[receiver.node]["pkeys"], pkey)

    def clear(self, sm_node: str) -> None:
        """As when no host had yet been made."""
        self.ports = {sm_node: self.ports[sm_node]}
        self.faults = Faults()
        for record in (self.joining, self.held, self.counts, self.echoed):
            record.clear()

    def control(self, order: dict) -> dict:
        if "clear" in order:
            self.clear(order["clear"])
        self.ports.update(order.get("ports", {}))
        self.joined = {member for member in self.joined if self.is_up(member[0])}
        self.unlinked = set(order.get("unlinked", self.unlinked))
        if "kernels" in order:
            kernels = [Kernel(*fields) for fields in order["kernels"]]
            self.kernels = {lid: kernel for kernel in kernels for lid in kernel.lids}
        if "faults" in order:
            self.faults = Faults(**order["faults"])
            released = self.held
            self.held = []
            for packet in released:
                self._deliver(packet)
        for peer in self.peers:
            for adapter, event, port in order.get("events", ()):
                if peer.role == "events" and peer.node == adapter:
                    peer.send(frames.EVENT, struct.pack("=II", event, port))
            if peer.role == "umad" and peer.node in order.get("removed", ()):
                peer.transport.close()
        return {
            "counts": self.counts,
            "echoed": sorted(self.echoed.get(order.get("echoed_by"), ())),
            "held": len(self.held),
            "open": [peer.node for peer in self.peers],
            "listening": [(peer.node, mgid.hex()) for peer in self.peers for mgid in peer.groups if peer.hears(mgid)],
        }


class Peer(asyncio.Protocol):
    """One open umad file, queue pair, event queue, subnet manager, tap or controller."""

    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self.buffer = bytearray()
        self.role = ""
        self.node = ""
        self.number = 0
        self.agents: dict[int, tuple[int, int]] = {}  # id -> class, method mask
        self.stamps: dict[int, bytes] = {}
        self.groups: set[bytes] = set()

    @property
    def way(self) -> str:
        """The transport, as `sa_transport` names it."""
        return "umad" if self.role == "umad" else "verbs"

    def connection_made(self, transport) -> None:
        self.transport = transport

    def connection_lost(self, error) -> None:
        self.wire.peers.discard(self)

    def data_received(self, data: bytes) -> None:
        self.buffer += data
        while len(self.buffer) >= FRAME.size:
            length, kind = FRAME.unpack_from(self.buffer)
            end = FRAME.size + length
            if len(self.buffer) < end:
                return
            payload = bytes(self.buffer[FRAME.size : end])
            del self.buffer[:end]
            self.handle(kind, payload)

    def handle(self, kind: int, payload: bytes) -> None:
        match kind:
            case frames.MAD:
                self.on_mad(payload)
            case frames.DATAGRAM:
                self.wire.send_datagram(self, payload)
            case frames.HELLO:
                self.role, self.node, number = payload.decode().split()
                self.number = int(number)
                self.wire.peers.add(self)
                if self.role == "sm":
                    self.wire.joined.clear()
            case frames.REGISTER:
                agent, mgmt_class = struct.unpack_from("=II", payload)
                self.agents[agent] = mgmt_class, int.from_bytes(payload[8:], "little")
            case frames.UNREGISTER:
                self.agents.pop(struct.unpack("=I", payload)[0], None)
            case frames.ATTACH:
                self.groups.add(payload)
            case frames.DETACH:
                self.groups.discard(payload)
            case frames.CONTROL:
                self.send(frames.CONTROL, json.dumps(self.wire.control(json.loads(payload))).encode())

    def send(self, kind: int, payload: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(frames.frame(kind, payload))

    def send_mad(self, agent: int, status: int, qpn: int, lid: int, mad: bytes, route: bytes = NO_ROUTE) -> None:
        header = UMAD_CONTROL.pack(agent, status, 0, 0, UMAD_SIZE + len(mad)) + UMAD_ADDRESS.pack(qpn, 0, lid)
        self.send(frames.MAD, (header + route).ljust(UMAD_SIZE, b"\0") + mad)

    def hears(self, mgid: bytes) -> bool:
        return self.role == "tap" or (mgid in self.groups and (self.node, mgid) in self.wire.joined)

    def agent_for(self, mad: bytes) -> int | None:
        if self.role == "sm":
            return 0 if mad[1] == SA_CLASS else None
        matches = (a for a, (cls, methods) in self.agents.items() if cls == mad[1] and methods >> mad[3] & 1)
        return next(matches, None)

    def on_mad(self, payload: bytes) -> None:
        agent, _, timeout_ms, retries, _ = UMAD_CONTROL.unpack_from(payload)
        qpn, _, lid = UMAD_ADDRESS.unpack_from(payload, UMAD_CONTROL.size)
        sl, has_grh, dgid, pkey_index = UMAD_ROUTE.unpack_from(payload, UMAD_CONTROL.size + UMAD_ADDRESS.size)
        mad = payload[UMAD_SIZE:]
        awaiting = self.wire.awaiting
        is_request = not mad[3] & RESPONSE
        if is_request:
            mad = mad.ljust(MAD_SIZE, b"\0")
            if self.role != "sm":
                stamp = self.stamps.setdefault(agent, next(self.wire.agent_stamps).to_bytes(4, "big"))
                mad = mad[:8] + stamp + mad[12:]
        tid = mad[8:16]

        def attempt(retries_left: int) -> None:
            if retries_left < 0 or self.transport.is_closing():  # the kernel hands back only the request's header
                del awaiting[tid]
                self.send_mad(agent, ETIMEDOUT, qpn, lid, mad[:24])
                return
            if timeout_ms and is_request:
                if earlier := awaiting.get(tid):  # a reused transaction id takes over the wait
                    earlier[2].cancel()
                awaiting[tid] = self, agent, later(timeout_ms / 1000, attempt, retries_left - 1)
            if not is_echo(mad):
                self.wire.send_mad(self, Packet(self.node, 1, lid, qpn, mad))
                return
            gid = self.wire.echo(self, lid, dgid if has_grh else None, pkey_index)
            if gid and (waiter := awaiting.pop(tid, None)):  # a reply that nothing waits for is dropped
                waiter[2].cancel()
                route = UMAD_ROUTE.pack(sl, has_grh, gid if has_grh else b"", pkey_index)
                self.send_mad(agent, 0, 1, lid, reply_to(mad), route)

        attempt(retries)


async def serve(path: str) -> None:
    wire = Wire()
    server = await asyncio.get_running_loop().create_unix_server(lambda: Peer(wire), path)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1]))
