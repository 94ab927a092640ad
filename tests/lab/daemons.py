"""Start acmd, or stock ibacm, on a lab host.

    daemon = start_acmd(fabric.host(1), options="log_level 2", hosts=hosts_file([2, 3]))
    assert lookup(daemon.host, dst(node_ip(2))) == sa_path(daemon.host, 2)

A daemon ends with its fabric; use it as a context manager, or call `stop`, to end it sooner.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from tests.lab.client import TCP_PORT, Client, dst, lookup, src
from tests.lab.clock import pass_time
from tests.lab.fabric.host import Host
from tests.lab.fabric.tools import PYVERBS
from tests.lab.waiting import wait_for

BIN = Path(sys.executable).parent
ACMD = (BIN / "acmd", "-P")
IBACM = ("ibacm", "-P")
# Put before a command, this hides the distribution's Python packages from it alone.
WITHOUT_PYVERBS = ("unshare", "--mount", "sh", "-c", f'mount -n -t tmpfs none {PYVERBS.parent} && exec "$@"', "sh")
PATIENCE_S = 60  # generous, since the machine may be busy; no test that passes waits this long

Ready = Callable[[Host], object]


def listens(host: Host) -> bool:
    """Ready even though nothing can be resolved, as with no adapter or a port that is down."""
    with Client(host) as client:
        return bool(client.ask(src(host.name), dst(host.name)).raw)


def resolves_itself(host: Host) -> bool:
    return lookup(host, src(host.name), dst(host.name)) is not None


def answers_over_tcp(host):
    with Client(host, TCP_PORT) as client:
        return client.ask(dst(host.ip)).path


def has_joined(host: Host) -> bool:
    """Ready for peers: the SA has the host in an ACM multicast group."""
    return resolves_itself(host) and host.fabric.has_joined(host.number)


def cpu_seconds(pid: int) -> float:
    """Of all the process's threads, as the scheduler counts it."""
    return sum(int(task.read_text().split()[0]) for task in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def memory_mib(pid: int, field: str = "VmRSS") -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


class Daemon:
    """A process started on a host with the files that are there now. Most tests want `start_acmd`."""

    def __init__(self, host: Host, command: Sequence[object]) -> None:
        self.host = host
        self._output = host.root / f"output-{len(host.fabric.processes)}"
        with self._output.open("w") as output:
            self.process = host.start(*command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)

    def __enter__(self) -> Daemon:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def wait_until(self, ready: Ready) -> Daemon:
        def is_ready() -> object:
            if self.process.poll() is not None:
                raise RuntimeError(f"the daemon exited with status {self.process.returncode}:\n{self.output()}")
            try:
                return ready(self.host)
            except OSError:
                return False

        wait_for(is_ready, f"the daemon on {self.host.name}", PATIENCE_S, every_s=0.01)
        return self

    def stop(self) -> int:
        """SIGTERM; gives the exit status."""
        self.process.terminate()
        return self.process.wait(PATIENCE_S)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def output(self) -> str:
        """Its stdout and stderr so far."""
        return self._output.read_text()

    def log(self) -> str:
        return (self.host.log_dir / "ibacm.log").read_text()

    def memory_mib(self) -> float:
        return memory_mib(self.process.pid)

    def cpu_seconds(self) -> float:
        return cpu_seconds(self.process.pid)

    def assert_idle(self, *, in_use: bool = False) -> None:
        """Once it has settled, it uses under 1% of a core and sends nothing but the echoes of entries `in_use`."""
        kinds = ("multicast",) if in_use else ("multicast", "echo")
        fabric = self.host.fabric
        node = self.host.number
        time.sleep(1)
        cpu_s = self.cpu_seconds()
        sent = fabric.sent(node), fabric.sent(node, *kinds)
        pass_time(2)
        assert self.cpu_seconds() - cpu_s < 0.02, f"used {self.cpu_seconds() - cpu_s:.3f} s of CPU in 2 s"
        assert (fabric.sent(node), fabric.sent(node, *kinds)) == sent, "sent requests while idle"

    def descriptors(self) -> int:
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))


def write_files(
    host: Host, options: str = "", addresses: str = "", hosts: str = "", files: Mapping[str, str] | None = None
) -> None:
    """Make these the only files in the host's /etc/rdma. Giving `hosts` also turns on its preload."""
    if hosts:
        options = f"addr_preload acm_hosts\n{options}"
    named = {"ibacm_opts.cfg": options, "ibacm_addr.cfg": addresses, "ibacm_hosts.data": hosts, **(files or {})}
    for item in host.etc.iterdir():
        shutil.rmtree(item) if item.is_dir() else item.unlink()
    for name, text in named.items():
        if text:
            (host.etc / name).write_text(text if text.endswith("\n") else text + "\n")


def start_acmd(
    host: Host,
    options: str = "",
    *,
    addresses: str = "",
    hosts: str = "",
    files: Mapping[str, str] | None = None,
    command: Sequence[object] = ACMD,
    ready: Ready = resolves_itself,
) -> Daemon:
    """Start acmd, and return once it is `ready`.

    `options`, `addresses` and `hosts` are the text of ibacm_opts.cfg, ibacm_addr.cfg and ibacm_hosts.data; `files` are
    any others for /etc/rdma, by name. What is left out does not exist. `command` must stay in the foreground.
    """
    write_files(host, options, addresses, hosts, files)
    return Daemon(host, command).wait_until(ready)


def address_lines(*addresses: str, pkey: str = "default", device: str = "lab0", port: int = 1) -> str:
    """Lines of ibacm_addr.cfg."""
    return "".join(f"{address} {device} {port} {pkey}\n" for address in addresses)


def start_ibacm(host: Host, options: str = "", *, addresses: str = "", hosts: str = "") -> Daemon:
    """Start stock ibacm. It does not take ib0 for IPoIB, so it gets the host's addresses from its address file."""
    own = address_lines(host.name, host.ip, host.ip6)
    write_files(host, f"support_ips_in_addr_cfg 1\n{options}", own + addresses, hosts)
    return Daemon(host, IBACM).wait_until(resolves_itself)
