"""How long each acmctl command and each call of acmd.client takes. Usage: python -m tests.bench.commands [--cpu]

The daemon is a real process on the simulated subnet, since the lab cannot hold 20,000 ports. It is timed as a job on
the whole machine leaves it: with a table on each rail, a neighbour for each peer, and a few links that are slow.

With --cpu, a command's figure is the processor time of acmctl and the daemon, which other work alters less.
"""

import itertools
import random
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median

import trio

from acmd.client import Client, PathRecord
from acmd.config.settings import Files
from acmd.daemon import Daemon, Resources
from acmd.host.interfaces import Neighbour
from acmd.host.os import logs
from acmd.serve.listeners import open_listeners
from acmd.sim.model import node_gid, node_ip
from acmd.sim.subnet import Subnet
from acmd.wire.ib import gid_text
from tests.bench.report import Table
from tests.lab.daemons import cpu_seconds

BIN = Path(sys.executable).parent
LAYOUTS = [(64, 1), (64, 8), (20_000, 1), (20_000, 8)]  # ports and rails
ROUNDS = 3
CALLS = 200
SLOW_LINKS = 3
GBPS_50 = 20  # its rate code
MOST_VERIFIED = 1000  # verify is paced, so its time on more paths is a matter of arithmetic
# In this order, since the last ones empty the cache. PEER is another each time, as an address, a GID or a LID.
COMMANDS = [
    "--version",
    "warm",
    "status",
    "check",
    "metrics",
    "config",
    "log-level",
    "top --interval 0.1",
    "resolve PEER",
    "explain PEER",
    "ping PEER",
    "history",
    "cache PEER",
    "cache --kind address",
    "cache",
    "cache --json",
    "slow",
    "doctor",
    "doctor PEER",
    "doctor --table",
    "reload",
    "flush PEER",
    "verify",
    "flush",
]


async def serve(run_dir: Path, ports: int, rails: int) -> None:
    logs.configure(str(run_dir / "log"), 0, journal=False)
    subnet = Subnet(ports - 1)
    for port in random.sample(subnet.ports[rails + 1 :], SLOW_LINKS):
        port.rate_code = GBPS_50
    host = subnet.host(*range(1, rails + 1))
    host.network.table_limit = 1 << 20
    files = Files(directory=run_dir)
    settings = files.read()
    with open_listeners(run_dir, settings.options, [], private=True) as listeners:
        resources = Resources(listeners, files.read_without_hosts, simulated=True)
        async with trio.open_nursery() as nursery:
            await nursery.start(Daemon(host, settings, resources).run)
            for number in range(rails + 1, ports):
                host.network.set_neighbour(1, node_ip(number), Neighbour(node_gid(number), trio.current_time()))
            await trio.sleep(6)  # The ports look for the SA at random times.
            print("ready", flush=True)


@contextmanager
def daemon(ports: int, rails: int):
    with tempfile.TemporaryDirectory(prefix="acmd-") as run_dir:
        code = f"import trio, {__spec__.name} as m; trio.run(m.serve, m.Path({run_dir!r}), {ports}, {rails})"
        with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as process:
            try:
                assert process.stdout.readline() == b"ready\n"
                yield Path(run_dir), process.pid
            finally:
                process.terminate()


def timed(call, *arguments, clock=time.perf_counter) -> float:
    begun = clock()
    call(*arguments)
    return clock() - begun


def processor_time(daemon_pid: int) -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return children.ru_utime + children.ru_stime + cpu_seconds(daemon_pid)


def time_commands(run_dir: Path, peers: range, paths: int, clock) -> dict[str, float | str]:
    forms = itertools.cycle([lambda n: str(node_ip(n)), lambda n: gid_text(node_gid(n)), lambda n: f"lid:{n + 1}"])

    def run(command):
        words = [next(forms)(random.choice(peers)) if word == "PEER" else word for word in command.split()]
        subprocess.run([BIN / "acmctl", "--run-dir", run_dir, *words], stdout=subprocess.DEVNULL, check=True)

    seconds = {}
    for command in COMMANDS:
        rounds = 1 if command in ("verify", "flush") else ROUNDS
        is_too_long = command == "verify" and paths > MOST_VERIFIED
        times = (timed(run, command, clock=clock) for _ in range(rounds))
        seconds[f"`acmctl {command}`, s"] = "" if is_too_long else median(times)
    return seconds


def time_client(run_dir: Path, peers: range) -> dict[str, float]:
    """The cache is empty, so the first call is a miss. The others mostly are hits."""
    chosen = random.choices(random.sample(peers, 16), k=CALLS)
    with Client(run_dir / "ibacm-unix.sock") as acm:
        first = timed(acm.resolve, str(node_ip(chosen[0])))
        calls = {
            "resolve": lambda n: acm.resolve(str(node_ip(n))),
            "resolve_gid": lambda n: acm.resolve_gid(gid_text(node_gid(n))),
            "resolve_lid": lambda n: acm.resolve_lid(n + 1),
            "query_sa": lambda n: acm.query_sa(PathRecord(slid=2, dlid=n + 1)),
            "counters": lambda n: acm.counters(),
            "endpoints": lambda n: acm.endpoints(),
        }
        usual = {f"`Client.{name}`, ms": 1000 * median(timed(call, n) for n in chosen) for name, call in calls.items()}
    return {"`Client.resolve`, a miss, ms": 1000 * first} | usual


def commands(*, cpu: bool = False) -> Table:
    """Each acmctl command and each call of acmd.client, on small and large subnets, with one rail and eight."""
    columns = []
    for ports, rails in LAYOUTS:
        with daemon(ports, rails) as (run_dir, pid):
            clock = partial(processor_time, pid) if cpu else time.perf_counter
            peers = range(rails + 1, ports)
            columns.append(time_commands(run_dir, peers, ports * rails, clock) | time_client(run_dir, peers))
    headings = [f"{ports:,} ports, {rails} rail{'s' if rails > 1 else ''}" for ports, rails in LAYOUTS]
    return Table(("Command", *headings), [(name, *(column[name] for column in columns)) for name in columns[0]])


if __name__ == "__main__":
    print(commands(cpu="--cpu" in sys.argv).markdown())
