"""The largest cases, which only the simulated subnet can give: eight ports, and every LID or many partitions."""

import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tests.bench.full_subnet_daemon import LIDS, OWN_NODES, PKEYS
from tests.bench.load import ON_DAEMON_CPU, all_right, run_load
from tests.bench.report import Table
from tests.lab.client import ACME_SOCKET, Reply, dst, resolve, src
from tests.lab.daemons import BIN, address_lines, memory_mib
from tests.lab.fabric.nodes import node_gid, node_ip
from tests.lab.fabric.subnet import CHECKOUT
from tests.lab.waiting import timed

RANKS = 16
PEERS = range(16, LIDS)
PAUSE_S = 0.001
LOADING_S = 0.5  # This covers a table's loading and what follows from it, such as comparing it with the cache.


def launch_on_every_port(door: Path) -> None:
    share = len(PEERS) // RANKS
    for node in OWN_NODES:
        all_right(run_load(door, RANKS, share, source=node_ip(node), first=PEERS[0], dests=len(PEERS), stride=share))


class Probe(NamedTuple):
    at: float
    wait_s: float  # for the reply
    overslept_s: float  # in the pause after it, which shows what the machine itself adds


def bystander(door: Path, finished: Callable[[], bool]) -> list[Probe]:
    """A client asks for its own address again and again."""
    request = resolve(src(node_ip(1)), dst(node_ip(1)))
    probes = []
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(door))
        while not finished():
            at = time.monotonic()
            reply, wait_s = timed(lambda: client.send(request) and client.recv(592))
            assert Reply(reply).path
            probes.append(Probe(at, wait_s, timed(lambda: time.sleep(PAUSE_S))[1] - PAUSE_S))
    return probes


@contextmanager
def simulated_daemon(layout: str, files: dict[str, str]) -> Iterator[tuple[subprocess.Popen, Path, float]]:
    """Gives the process, its directory, and the MiB that its simulator takes. `{run_dir}` in a file is filled in."""
    with tempfile.TemporaryDirectory() as directory:
        run_dir = Path(directory)
        for name, text in files.items():
            (run_dir / name).write_text(text.format(run_dir=run_dir))
        argv = [*ON_DAEMON_CPU, sys.executable, "-m", "tests.bench.full_subnet_daemon", run_dir, layout]
        with subprocess.Popen(argv, cwd=CHECKOUT, stdout=subprocess.PIPE, text=True) as daemon:
            try:
                yield daemon, run_dir, float(daemon.stdout.readline())
            finally:
                daemon.kill()


def partitions() -> Table:
    """Memory after a table for each of 128 partitions on each of 8 ports."""
    addresses = "".join(
        address_lines(f"name-{adapter}-{pkey:x}", device=f"sim{adapter}", pkey=f"{pkey:#x}")
        for adapter in range(len(OWN_NODES))
        for pkey in PKEYS
    )
    with simulated_daemon("partitions", {"ibacm_addr.cfg": addresses}) as (daemon, run_dir, simulator_mib):
        warmed = json.loads(subprocess.check_output([BIN / "acmctl", "warm", "--json", "--run-dir", run_dir]))
        peak_mib = memory_mib(daemon.pid, "VmHWM")
    rows = [
        ("Tables loaded", len(warmed)),
        ("Paths in them", sum(table["paths"] for table in warmed)),
        ("Peak memory, less the simulator's (MiB)", peak_mib - simulator_mib),
    ]
    return Table(("Measure", "acmd"), rows)


def full() -> Table:
    """A launch on each of 8 ports of a simulated subnet with 48,000 LIDs."""
    files = {
        "hosts": "".join(f"{node_ip(node)} {node_gid(node)}\n" for node in PEERS),
        "ibacm_opts.cfg": "addr_preload acm_hosts\naddr_data_file {run_dir}/hosts\n",
    }
    with simulated_daemon("full", files) as (daemon, run_dir, simulator_mib):
        with ThreadPoolExecutor(1) as thread:
            launch = thread.submit(timed, lambda: launch_on_every_port(run_dir / ACME_SOCKET))
            probes = bystander(run_dir / ACME_SOCKET, launch.done)
        peak_mib = memory_mib(daemon.pid, "VmHWM")
        daemon.kill()
        tables_at = [float(line) for line in daemon.stdout]
    waits = sorted(probe.wait_s for probe in probes)
    while_loading = [probe.wait_s for probe in probes if any(0 <= probe.at - at < LOADING_S for at in tables_at)]
    rows = [
        ("Paths resolved", len(PEERS) * len(OWN_NODES)),
        ("Time for all of them (s)", launch.result()[1]),
        ("Tables loaded", len(tables_at)),
        ("Peak memory, less the simulator's (MiB)", peak_mib - simulator_mib),
        ("The simulator's memory (MiB)", simulator_mib),
        ("Another client's wait, 99th percentile (ms)", waits[len(waits) * 99 // 100] * 1000),
        ("Its longest wait while a table loads (ms)", max(while_loading) * 1000),
        ("Its longest wait at any time (ms)", waits[-1] * 1000),
        ("The longest that it overslept between requests (ms)", max(probe.overslept_s for probe in probes) * 1000),
    ]
    return Table(("Measure", "acmd"), rows)
