"""On a simulated subnet: a miss and then a hit over TCP, and a job's launch. Usage: python -m tests.demo"""

import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from acmd.client import Client
from acmd.sim.sa import QUERY_S, TABLE_PATH_S

NODES, PEER = 64, "198.18.0.7"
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


def show_launch():
    from tests.bench.model_daemons import on_virtual_clock, simulate
    from tests.bench.model_launch import Launch

    launch = Launch(ports=128, job=24, crowd=64, ephemeral_qos=True)
    print(f"\nA job starts on {launch.job} simulated nodes, each with {launch.ranks} ranks and {launch.ports} peers.")
    print(f"The SA is as busy as with {launch.job * launch.crowd:,} nodes, and the times are the simulator's.\n")
    print(f"{'':10}{'Launch':>9}{'Queries':>9}{'Tables':>8}{'Time of the SA':>16}{'Failed routes':>15}", flush=True)
    for name, daemons in (("no daemon", False), ("acmd", True)):
        figures = on_virtual_clock(simulate, launch, daemons)
        queries = round(figures.queries * launch.job)
        sa_s = launch.crowd * (queries * QUERY_S + figures.tables * (QUERY_S + launch.ports * TABLE_PATH_S))
        costs = f"{queries:9,}{figures.tables:8}{sa_s:14.2f} s{figures.failed_routes:15}"
        print(f"{name:10}{figures.seconds:7.2f} s{costs}", flush=True)


def main():
    show_miss_and_hit()
    show_launch()


if __name__ == "__main__":
    main()
