"""A miss and then a hit over TCP, on the simulated subnet. Usage: python -m tests.demo"""

import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from acmd.client import Client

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


def main():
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


if __name__ == "__main__":
    main()
