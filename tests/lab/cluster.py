"""Many ports launch one job on one OpenSM, and every answer is compared with the SA's own for that port.

Each port shares tables on its own, so two daemons with many adapters stand for a cluster: one runs on pyverbs, and one
on the ctypes binding. Their clocks run slowly, so that a busy machine does not look like a pause or a lost echo.
"""

from __future__ import annotations

import random
import re
import socket
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from acmd.ctl import connection as control
from acmd.wire.control.history import GetHistory
from tests.lab.agreement.configurations import TCP_SERVICES
from tests.lab.agreement.questions import PATH_RECORD, Question, Record, from_rdma_cm
from tests.lab.client import PATH, Client, entry, resolve
from tests.lab.daemons import ACMD, PATIENCE_S, WITHOUT_PYVERBS, Daemon, listens
from tests.lab.fabric import frames
from tests.lab.fabric.faults import GET
from tests.lab.fabric.frames import DATAGRAM_HEADER, GSI_QKEY, MULTICAST_QPN
from tests.lab.fabric.kernels import FULL_MEMBER
from tests.lab.fabric.nodes import node_name
from tests.lab.fabric.port import PORTS_PER_ADAPTER
from tests.lab.fabric.subnet import Fabric
from tests.lab.waiting import wait_for

SLOWER = 10
CROWDED_S = 0.021 * SLOWER  # acmd takes an SA that needs over 20 ms for a crowded one.
ANSWERS_TO_LISTEN = 3  # The first may go to the QoS verdict.
# Within so many further answers some port of each switch fetches. They are slowed a little, so that its table comes.
ANSWERS_TO_FETCH = 14
SLOWED_S = 0.03
EPHEMERAL_PORTS = range(32768, 61000)
BINDINGS = (), WITHOUT_PYVERBS
MAGIC = b"acmd"
DRAWS = 200


class Answer(NamedTuple):
    node: int
    peer: int
    question: Question
    path: Record | None


class Difference(NamedTuple):
    node: int
    peer: int
    fields: dict[str, tuple[object, object]]  # acmd's value, and the SA's


class Cluster:
    """The ports of `nodes`, dealt out to the daemons in turn. Nodes ask as the kernel's rdma_cm does for an MPI job."""

    def __init__(
        self, fabric: Fabric, nodes: Sequence[int], pkey: int = 0xFFFF, bindings: Sequence = BINDINGS, options: str = ""
    ) -> None:
        self.fabric = fabric
        self.nodes = nodes
        self.pkey = pkey
        self.answers: list[Answer] = []
        self.daemons: dict[int, Daemon] = {}  # by node
        self._random = random.Random(1)
        self._stack = ExitStack()
        for index, binding in enumerate(bindings):
            first, *others = own = nodes[index :: len(bindings)]
            host = fabric.host(first)
            for adapter, at in enumerate(range(0, len(others), PORTS_PER_ADAPTER), 1):
                host.plug(adapter, *others[at : at + PORTS_PER_ADAPTER])
            (host.etc / "ibacm_opts.cfg").write_text(options)
            self.daemons |= dict.fromkeys(own, Daemon(host, (f"LAB_SLOWER={SLOWER}", *binding, *ACMD)))
        for daemon in set(self.daemons.values()):
            daemon.wait_until(listens)
        self._ports = {port.node: port for daemon in self.daemons.values() for port in daemon.host.ports}
        for node in nodes:
            wait_for(lambda node=node: fabric.has_joined(node), f"node {node} to find the SA", PATIENCE_S)
        self._clients = {
            node: self._stack.enter_context(Client(self.daemons[node].host, timeout_s=PATIENCE_S)) for node in nodes
        }

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    # ---- Lookups ----

    def ask(self, nodes: Sequence[int], peers: Iterable[int], ports: Sequence[int] = EPHEMERAL_PORTS) -> None:
        """All these nodes ask for one peer after another, in step. Each peer listens on one of these TCP ports."""
        for peer in peers:
            service = TCP_SERVICES + self._random.choice(ports)
            gid = self.fabric.gid(peer).packed
            questions = {node: from_rdma_cm(self.fabric.gid(node).packed, gid, self.pkey, service) for node in nodes}
            for node, question in questions.items():
                self._clients[node].send(resolve(entry(0, PATH, question.record.packed())))
            for node, question in questions.items():
                reply = self._clients[node].receive()
                self.answers.append(Answer(node, peer, question, reply.path and Record.parse(reply.entries[0][2])))

    def launch(
        self,
        nodes: Sequence[int],
        peers: Sequence[int],
        ports: Sequence[int] = EPHEMERAL_PORTS,
        *,
        listens: bool = True,
    ) -> None:
        """The nodes find the SA crowded, as if far more took part. `listens` says whether they should then share."""
        others = [peer for peer in peers if peer not in nodes][:ANSWERS_TO_LISTEN]
        rest = [peer for peer in peers if peer not in others]
        self.fabric.set_faults(delay_s=CROWDED_S)
        self.ask(nodes, others, ports)
        for node in nodes if listens else ():
            wait_for(lambda node=node: self.sharing_group(node), f"node {node} to listen for tables", PATIENCE_S)
        self.fabric.set_faults(delay_s=SLOWED_S)
        self.ask(nodes, rest[:ANSWERS_TO_FETCH], ports)
        self.fabric.set_faults()
        self.ask(nodes, rest[ANSWERS_TO_FETCH:], ports)

    def pause(self, seconds: float) -> None:
        """Let time pass between two jobs."""
        self.fabric.skip_time(seconds)
        wait_for(lambda: not any(map(self.sharing_group, self.nodes)), "the nodes to stop listening", PATIENCE_S)

    # ---- What has happened ----

    def sharing_group(self, node: int) -> bytes | None:
        return next((mgid for mgid in self.fabric.groups(node) if mgid.endswith(MAGIC)), None)

    def reporting(self, pattern: str) -> set[int]:
        """The nodes that have such an event in the history that `acmctl history` shows."""
        events = defaultdict(list)
        for daemon in set(self.daemons.values()):
            control.Daemon(daemon.host.run_dir).call(GetHistory(), timeout_s=PATIENCE_S, on_item=events[daemon].append)
        return {
            node
            for node, port in self._ports.items()
            for event in events[self.daemons[node]]
            if event.kind == "event"
            if re.match(f"{port.device} port {port.number}: .*{pattern}", event.text)
        }

    def users(self) -> set[int]:
        return self.reporting("using .* paths from the table of another port")

    def differences(self, *, any_drawn_sl: bool = False) -> list[Difference]:
        """Put each question since the last call to the SA. With `any_drawn_sl`, any answer that it gives is right."""
        found = []
        with ExitStack() as stack:
            observers = {node: stack.enter_context(self.fabric.observer(node)) for node in self.nodes}
            for node, peer, question, ours in self.answers:
                for _ in range(DRAWS if any_drawn_sl else 1):
                    reply = observers[node].ask(GET, PATH_RECORD, question.mask, question.record.packed())
                    if not (fields := _differing(ours, reply and Record.parse(reply))):
                        break
                else:
                    found.append(Difference(node, peer, fields))
        self.answers.clear()
        return found


def _differing(ours: Record | None, theirs: Record | None) -> dict[str, tuple[object, object]]:
    if not (ours and theirs):
        return {} if ours == theirs else {"path": (ours, theirs)}
    # The kernel ignores the membership bit.
    ours, theirs = (each._replace(pkey=each.pkey | FULL_MEMBER) for each in (ours, theirs))
    return {name: pair for name, *pair in zip(Record._fields, ours, theirs, strict=True) if pair[0] != pair[1]}


class Stranger:
    """Sends packets of a test's own making to a listening node's group, from any LID."""

    NAME = node_name(99999)

    def __init__(self, cluster: Cluster, node: int) -> None:
        self._fabric = cluster.fabric
        self._group = cluster.sharing_group(node)

    def send(self, lid: int, packets: Iterable[bytes]) -> None:
        """Returns once the wire has passed them on."""
        state = {"lid": lid, "lmc": 0, "gid": bytes(16).hex(), "pkeys": [0xFFFF], "up": True}
        self._fabric.control(ports={self.NAME: state})
        header = DATAGRAM_HEADER.pack(MULTICAST_QPN, GSI_QKEY, 0xC001, 0, 0, 1, self._group, b"")
        with socket.socket(socket.AF_UNIX) as wire:
            wire.connect(str(self._fabric.wire_path))
            wire.sendall(frames.frame(frames.HELLO, f"stranger {self.NAME} 2".encode()))
            wire.sendall(b"".join(frames.frame(frames.DATAGRAM, header + packet) for packet in packets))
            wire.sendall(frames.frame(frames.CONTROL, b"{}"))
            frames.receive_payload(wire)
