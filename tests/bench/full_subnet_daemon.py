"""acmd with eight ports on a simulated subnet. Usage: python -m tests.bench.full_subnet_daemon RUN_DIR full|partitions

Once it serves, it prints the MiB that the simulator takes; then the time of each table of the full subnet.
"""

import os
import sys
import time
from pathlib import Path
from typing import NamedTuple

import trio

from acmd.config.settings import Files
from acmd.daemon import Daemon, Resources
from acmd.host.os.process import collect_garbage_when_quiet
from acmd.serve.listeners import open_listeners
from acmd.sim.model import SimPort
from acmd.sim.sa import Send, SimSa
from acmd.sim.subnet import Subnet
from acmd.wire.path import RECORD, PathRecord
from acmd.wire.sa import HEADER, Method, SaMad
from tests.lab.daemons import memory_mib

LIDS = 48_000
OWN_NODES = range(1, 9)
PARTITIONED_NODES = 2048
PKEYS = (0xFFFF, *range(0x8001, 0x8080))


class PreparedReply(NamedTuple):
    request: SaMad
    mad: bytearray  # a whole table, after room for the header

    def encode(self) -> memoryview:
        header = self.request._replace(method=Method.GET_TABLE.response, stride=RECORD.size).encode()
        self.mad[: HEADER.size] = header
        return memoryview(self.mad)


class PreparedSa(SimSa):
    """It shares the daemon's thread, so it makes its tables beforehand.

    A real SA computes a table on another machine, and acmd reads it from the kernel in another thread.
    """

    def prepare(self, ports: list[SimPort]) -> None:
        whole = PathRecord(pkey=0xFFFF)
        self._prepared = {port.number: bytearray(HEADER.size) + self.table(port, whole, 0) for port in ports}

    def _answer(self, port: SimPort, request: SaMad, send: Send, latency_s: float) -> None:
        if request.method != Method.GET_TABLE:
            super()._answer(port, request, send, latency_s)
            return
        print(time.monotonic(), flush=True)
        send(lambda: PreparedReply(request, self._prepared[port.number]), latency_s)


def full() -> Subnet:
    subnet = Subnet(LIDS - 1)
    subnet.sa = PreparedSa(subnet, lid=subnet.sa.lid)
    subnet.sa.prepare([subnet.ports[number] for number in OWN_NODES])
    return subnet


def partitions() -> Subnet:
    subnet = Subnet(PARTITIONED_NODES)
    for port in subnet.ports:
        port.pkeys = PKEYS
    return subnet


async def serve(run_dir: Path, layout: str) -> None:
    before_mib = memory_mib(os.getpid())
    subnet = {"full": full, "partitions": partitions}[layout]()
    simulator_mib = memory_mib(os.getpid()) - before_mib
    files = Files(directory=run_dir)
    settings = files.read()
    with open_listeners(run_dir, settings.options, [], private=True) as listeners:
        resources = Resources(listeners, files.read_without_hosts, simulated=True)
        async with trio.open_nursery() as nursery:
            await nursery.start(Daemon(subnet.host(*OWN_NODES), settings, resources).run)
            nursery.start_soon(collect_garbage_when_quiet)
            print(simulator_mib, flush=True)


if __name__ == "__main__":
    trio.run(serve, Path(sys.argv[1]), sys.argv[2])
