"""A daemon under load on a lab host. ibacm and acmd get the same files, and the same clients from load.c."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tests.bench.load import ON_DAEMON_CPU, Result, all_right, run_load
from tests.lab.client import ACME_SOCKET, dst, lookup, src
from tests.lab.daemons import ACMD, IBACM, Daemon, address_lines, write_files
from tests.lab.fabric.host import Host
from tests.lab.fabric.nodes import hosts_file, node_ip
from tests.lab.fabric.subnet import Fabric
from tests.lab.waiting import timed

NODES = 2048
SA_DELAY_S = 0.001


class Launch(NamedTuple):
    seconds: float
    sa_requests: float
    memory_mib: float
    start_seconds: float


@contextmanager
def slow_sa(fabric: Fabric) -> Iterator[None]:
    fabric.set_faults(delay_s=SA_DELAY_S)
    yield
    fabric.set_faults()


class Contender:
    """`with contender:` starts the daemon afresh. Its options are the defaults, apart from the address preload."""

    def __init__(self, host: Host, command: Sequence[object], first_peer: int = 3) -> None:
        self.host = host
        self.command = command
        self.fabric = host.fabric
        self.first_peer = first_peer
        self.peers = host.fabric.nodes - first_peer + 1
        hosts = hosts_file(range(1, self.fabric.nodes + 1))
        write_files(host, "support_ips_in_addr_cfg 1", address_lines(host.name, host.ip), hosts)

    def __enter__(self) -> Contender:
        def answers(host: Host) -> object:
            return lookup(host, src(host.ip), dst(node_ip(self.first_peer)))

        self.daemon, self.start_seconds = timed(lambda: Daemon(self.host, self.command).wait_until(answers))
        return self

    def __exit__(self, *error: object) -> None:
        self.daemon.kill()

    def try_load(self, clients: int, each: int, *, dests: int, stride: int = 7, source: bool = True) -> Result:
        door = self.host.run_dir / ACME_SOCKET
        ip = self.host.ip if source else None
        return run_load(door, clients, each, source=ip, first=self.first_peer, dests=dests, stride=stride)

    def load(self, clients: int, each: int, **options: int) -> Result:
        return all_right(self.try_load(clients, each, **options))

    def resolve_every_peer(self, ranks: int) -> float:
        """Each rank begins at another peer. Gives the seconds until the last has finished."""
        return self.load(ranks, self.peers, dests=self.peers, stride=self.peers // ranks)["seconds"]

    def sa_requests(self, *kinds: str) -> int:
        return self.fabric.sent(self.host.number, *kinds)

    def cold_launch(self, ranks: int) -> Launch:
        before = self.sa_requests()
        with self, slow_sa(self.fabric):
            seconds = self.resolve_every_peer(ranks)
            return Launch(seconds, self.sa_requests() - before, self.daemon.memory_mib(), self.start_seconds)


@contextmanager
def stock_and_ours(nodes: int = NODES) -> Iterator[tuple[Contender, Contender]]:
    """ibacm and acmd, each on a host of its own in one fresh subnet."""
    with Fabric(nodes) as fabric:
        yield Contender(fabric.host(1), (*ON_DAEMON_CPU, *IBACM)), Contender(fabric.host(2), (*ON_DAEMON_CPU, *ACMD))
