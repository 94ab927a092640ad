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


def launch_on_every_port(door: Path) -> None:
    share = len(PEERS) // RANKS
    for node in OWN_NODES:
        all_right(run_load(door, RANKS, share, source=node_ip(node), first=PEERS[0], dests=len(PEERS), stride=share))


def bystander_waits_s(door: Path, finished: Callable[[], bool]) -> list[float]:
    """How long each reply took for a client that asks for its own address every millisecond."""
    request = resolve(src(node_ip(1)), dst(node_ip(1)))
    waits = []
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(door))
        while not finished():
            reply, seconds = timed(lambda: client.send(request) and client.recv(592))
            assert Reply(reply).path
            waits.append(seconds)
            time.sleep(0.001)
    return sorted(waits)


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
            waits = bystander_waits_s(run_dir / ACME_SOCKET, launch.done)
        peak_mib = memory_mib(daemon.pid, "VmHWM")
        daemon.kill()
        tables = daemon.stdout.read().count("table")
    rows = [
        ("Paths resolved", len(PEERS) * len(OWN_NODES)),
        ("Time for all of them (s)", launch.result()[1]),
        ("Tables loaded", tables),
        ("Peak memory, less the simulator's (MiB)", peak_mib - simulator_mib),
        ("The simulator's memory (MiB)", simulator_mib),
        ("Another client's wait, 99th percentile (ms)", waits[len(waits) * 99 // 100] * 1000),
        ("Another client's longest wait (ms)", waits[-1] * 1000),
    ]
    return Table(("Measure", "acmd"), rows)
