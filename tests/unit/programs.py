"""Programs as they really ask for paths: through the kernel, which asks the SA itself if acmd refuses or is absent."""

import itertools
import random
from functools import partial

import trio

from acmd.host.interfaces import Remote
from acmd.sim.channel import SimChannel
from acmd.sim.model import node_gid
from acmd.wire.ib import GSI_QPN
from acmd.wire.path import PathRecord
from acmd.wire.question import Qos, Question
from acmd.wire.sa import SaMad, path_query
from tests.unit.rig import gather

# How long the kernel waits for the SA. MPI libraries give rdma_resolve_route 2 s, and IPoIB always takes 1 s.
ROUTE_TIMEOUT_S = 2.0
IPOIB_TIMEOUT_S = 1.0
TCP_PORT_SPACE = 0x0106 << 16
EPHEMERAL_PORTS = range(32768, 61000)
IPOIB = Qos(traffic_class=0)


def tcp_port(port):
    """What rdma_cm adds to its question for a connection to this port."""
    return Qos(service_id=TCP_PORT_SPACE + port, qos_class=0)


def ephemeral_port():
    return tcp_port(random.choice(EPHEMERAL_PORTS))


class Kernel:
    """One node's kernel. It offers each path query to the daemon in `rig`, if there is one."""

    def __init__(self, subnet, number, rig=None):
        self.subnet = subnet
        self.port = subnet.ports[number]
        self._rig = rig
        self._tids = itertools.count(1)
        self.own_queries = 0
        self.failed_routes = 0

    async def route(self, peer, qos):
        """Return the path, or None if the route has failed."""
        question = Question(sgid=self.port.gid, dgid=node_gid(peer), pkey=0xFFFF, qos=qos)
        if self._rig and isinstance(path := await self._rig.as_kernel(question, ipoib=qos == IPOIB), PathRecord):
            return path
        with trio.move_on_after(IPOIB_TIMEOUT_S if qos == IPOIB else ROUTE_TIMEOUT_S):
            reply = await self._ask_sa(question)
            if not reply.status:
                return PathRecord.decode(reply.data)
        self.failed_routes += 1
        return None

    async def _ask_sa(self, question):
        self.own_queries += 1
        request = path_query(PathRecord(question.dgid, question.sgid, pkey=question.pkey), question.qos)
        channel = SimChannel(self.subnet, self.port, question.pkey, GSI_QPN)
        try:
            channel.send(request._replace(tid=next(self._tids)).encode(), Remote(self.subnet.sm_lid, GSI_QPN))
            return SaMad.decode((await channel.receive()).data)
        finally:
            channel.close()


async def run_rank(kernel, peers, service):
    """Ask for each peer in turn, and hold every path against the simulator's truth."""
    for peer in peers:
        qos = service()
        if path := await kernel.route(peer, qos):
            asked = path_query(PathRecord(node_gid(peer), pkey=0xFFFF), qos)
            true = PathRecord.decode(kernel.subnet.sa.path(kernel.port, PathRecord.decode(asked.data), asked.mask))
            assert path._replace(service_id=0) == true._replace(service_id=0)


async def run_program(kernel, peers, ranks=16, service=ephemeral_port):
    """The ranks split the peers between them. `service` gives the QoS fields of each question."""
    share = -(-len(peers) // ranks)
    await gather(*(partial(run_rank, kernel, peers[at : at + share], service) for at in range(0, len(peers), share)))
