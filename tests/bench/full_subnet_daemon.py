"""acmd with eight ports on a simulated subnet. Usage: python -m tests.bench.full_subnet_daemon RUN_DIR full|partitions

Once it serves, it prints the MiB that the simulator takes; then a line for each table of the full subnet.
"""

import os
import sys
from pathlib import Path

import trio

from acmd.config.settings import Files
from acmd.daemon import Daemon, Resources
from acmd.host.os.process import collect_garbage_when_quiet
from acmd.serve.listeners import open_listeners
from acmd.sim.model import SimPort
from acmd.sim.sa import SimSa
from acmd.sim.subnet import Subnet
from acmd.wire.path import PathRecord
from tests.lab.daemons import memory_mib

LIDS = 48_000
OWN_NODES = range(1, 9)
PARTITIONED_NODES = 2048
PKEYS = (0xFFFF, *range(0x8001, 0x8080))


class PreparedSa(SimSa):
    """It shares the daemon's thread, so it computes its tables beforehand: a real SA does that on another machine."""

    def prepare(self, ports: list[SimPort]) -> None:
        self._prepared = {port.number: SimSa.table(self, port, PathRecord(pkey=0xFFFF), 0) for port in ports}

    def table(self, port: SimPort, asked: PathRecord, mask: int) -> bytes:
        print("table", flush=True)
        return self._prepared[port.number]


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
