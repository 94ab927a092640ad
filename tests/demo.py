"""On a simulated subnet: a miss and a hit over TCP, and a launch's addresses and routes. Usage: python -m tests.demo"""

import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from acmd.client import Client
from acmd.sim.model import PORTS_PER_SWITCH
from tests.bench.model_daemons import on_virtual_clock, simulate
from tests.bench.model_workload import Job, Workload
from tests.unit.arp import ROUTE_S, broadcasts_in_a_launch

NODES, PEER = 64, "198.18.0.7"
LAUNCH = Workload(512, (Job(64, 128),), ipoib_peers=0, crowd=32)
ARP_NODES = 200
BIN = Path(sys.executable).parent


@contextmanager
def simulated_daemon(run_dir, nodes=NODES, **popen):
    """Yields the process once it is serving."""
    command = [BIN / "acmd", "--simulate", str(nodes), "--run-dir", run_dir]
    with subprocess.Popen(command, **popen) as daemon:
        try:
            while not Path(run_dir, "acmd.sock").exists():
                if daemon.poll() is not None:
                    raise RuntimeError(f"acmd exited with status {daemon.returncode}")
                time.sleep(0.02)
            yield daemon
        finally:
            daemon.terminate()


def show_miss_and_hit():
    with tempfile.TemporaryDirectory() as run_dir, simulated_daemon(run_dir, stderr=subprocess.DEVNULL):
        port = int(Path(run_dir, "ibacm-tcp.port").read_text())
        print(f"acmd serves a simulated subnet of {NODES} nodes on 127.0.0.1:{port}.\n")
        with Client(("127.0.0.1", port)) as acm:
            for _ in range(2):
                before, begun = acm.counters().route_queries, time.perf_counter()
                path = acm.resolve(PEER).path
                took_ms, queries = (time.perf_counter() - begun) * 1000, acm.counters().route_queries - before
                print(f"{PEER}: {'miss' if queries else 'hit'}, SA queries: {queries}, {took_ms:.2f} ms")
                print(f"  LID {path.slid} -> {path.dlid}, SL {path.sl}, MTU {path.mtu_bytes}, {path.rate_gbps} Gb/s")
        print(f"\n$ acmctl explain {PEER}", flush=True)
        subprocess.run([BIN / "acmctl", "--run-dir", run_dir, "explain", PEER], check=True)


def show_addresses():
    ranks = LAUNCH.jobs[0].ranks
    print(f"\nA launch begins with addresses. Each of {ARP_NODES} simulated nodes needs those of all the others.")
    print(f"It has {ranks} ranks, each of which takes {ROUTE_S} s for a peer's route before it turns to the next.\n")
    print(f"{'':10}{'ARP broadcasts':>15}", flush=True)
    for name, overhears in (("no daemon", False), ("acmd", True)):
        broadcasts = on_virtual_clock(partial(broadcasts_in_a_launch, ARP_NODES, ranks, overhears=overhears))
        print(f"{name:10}{broadcasts:15,}", flush=True)
    print("\nWith acmd, a node's kernel learns most peers from the requests that they send to others.")


def show_routes():
    (job,) = LAUNCH.jobs
    switches = job.nodes // PORTS_PER_SWITCH
    print(f"\nRoutes come next. A job runs on {job.nodes} simulated nodes on {switches} switches.", end=" ")
    print(f"Each has {job.ranks} ranks and {job.peers} peers.")
    print(f"The SA is as busy as with {job.nodes * LAUNCH.crowd:,} nodes.", end=" ")
    print("The times are the simulator's, and every answer is checked.\n")
    print(f"{'':10}{'Launch':>9}{'Queries':>9}{'Tables':>8}{'Time of the SA':>16}{'Failed routes':>15}", flush=True)
    for name, daemon_share in (("no daemon", 0), ("acmd", 1)):
        got = on_virtual_clock(simulate, replace(LAUNCH, daemon_share=daemon_share))
        costs = f"{got.requests - got.tables:9,}{got.tables:8}{got.sa_s:14.2f} s{got.failed_routes:15}"
        print(f"{name:10}{got.seconds:7.2f} s{costs}", flush=True)
    print("\nWith acmd, a node that fetches its table shares it with the other nodes of its switch.")


def main():
    show_miss_and_hit()
    show_addresses()
    show_routes()


if __name__ == "__main__":
    main()
