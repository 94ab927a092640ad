"""How long a lookup takes through each of the daemon's interfaces. Usage: python -m tests.bench.interfaces

The daemon is a real process on the simulated subnet, since the lab cannot hold 20,000 ports. A socket pair stands in
for netlink. One Python client asks in turn, so its own time is in every figure alike.
"""

import random
import socket
import struct
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import trio

from acmd.config.settings import Files
from acmd.ctl.connection import Daemon as Control
from acmd.daemon import Daemon, Resources
from acmd.host.os import logs
from acmd.serve.listeners import open_listeners
from acmd.sim.model import node_gid
from acmd.sim.subnet import Subnet
from acmd.wire import kernel, netlink
from acmd.wire.control.entries import Flush
from acmd.wire.path import DGID, RECORD
from tests.bench.commands import LAYOUTS
from tests.bench.load import ON_DAEMON_CPU
from tests.bench.report import Table
from tests.unit.rig import path_request
from tests.unit.test_kernel_requests import FromKernel

MOST_PEERS = 4000  # on each rail


async def serve(run_dir: Path, ports: int, rails: int, netlink_fd: int) -> None:
    logs.configure(str(run_dir / "log"), 0, journal=False)
    subnet = Subnet(ports - 1)
    subnet.sa.sl_by_service = {}
    subnet.sa.latency_s = subnet.echo_delay_s = 0
    from_kernel = FromKernel(fileno=netlink_fd)
    from_kernel.setblocking(False)
    files = Files(directory=run_dir)
    settings = files.read()
    with open_listeners(run_dir, settings.options, [], private=True) as listeners:
        resources = Resources(listeners, files.read_without_hosts, netlink=from_kernel, simulated=True)
        async with trio.open_nursery() as nursery:
            await nursery.start(Daemon(subnet.host(*range(1, rails + 1)), settings, resources).run)
            await trio.sleep(0.5)
            print("ready", flush=True)


def kernel_request(rail: int, peer: int) -> bytes:
    """What rdma_cm asks for a connection to a rank on a TCP port of its own."""
    service = struct.pack("=Q", 0x0106_0000 + random.randrange(1024, 61000))
    values = {0x2003: service, 0x2004: node_gid(peer), 0x2005: node_gid(rail), 0x2007: b"\xff\xff"}
    header = kernel.RESOLVE_HEADER.build(device=f"sim{rail - 1}".encode().ljust(64, b"\0"), port=1)
    attributes = b"".join(netlink.attribute(kind, value) for kind, value in values.items())
    return netlink.Message(kernel.RESOLVE, netlink.REQUEST, 1, header + attributes).encode()


def microseconds_each(door: socket.socket | None, to_kernel: socket.socket, pairs: list[tuple[int, int]]) -> float:
    """With no `door`, only the kernel asks. Otherwise it asks after a refusal, as it does for librdmacm."""
    requests = [
        (path_request(sgid=node_gid(rail), dgid=node_gid(peer), pkey=0xFFFF), kernel_request(rail, peer))
        for rail, peer in pairs
    ]
    replies = []
    begun = time.perf_counter()
    for on_socket, by_kernel in requests:
        reply = door and door.send(on_socket) and door.recv(999)
        if not reply or reply[2]:
            reply = to_kernel.send(by_kernel) and to_kernel.recv(999)
        replies.append(reply)
    seconds = time.perf_counter() - begun
    assert [reply[-RECORD.size :][DGID] for reply in replies] == [node_gid(peer) for _, peer in pairs]
    return seconds / len(pairs) * 1e6


def measure(ports: int, rails: int) -> dict[str, float]:
    peers = range(rails + 1, ports)
    pairs = [(rail, peer) for rail in range(1, rails + 1) for peer in random.sample(peers, min(len(peers), MOST_PEERS))]
    random.shuffle(pairs)
    with ExitStack() as stack:
        run_dir = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="acmd-")))
        to_kernel, daemons_end = map(stack.enter_context, socket.socketpair(type=socket.SOCK_DGRAM))
        arguments = f"m.Path({str(run_dir)!r}), {ports}, {rails}, {daemons_end.fileno()}"
        code = f"import trio, {__spec__.name} as m; trio.run(m.serve, {arguments})"
        argv = [*ON_DAEMON_CPU, sys.executable, "-c", code]
        daemon = stack.enter_context(subprocess.Popen(argv, stdout=subprocess.PIPE, pass_fds=[daemons_end.fileno()]))
        stack.callback(daemon.terminate)
        assert daemon.stdout.readline() == b"ready\n"
        to_kernel.recv(999)  # The daemon has set the kernel's timeout.

        def unix(name: str) -> socket.socket:
            door = stack.enter_context(socket.socket(socket.AF_UNIX))
            door.connect(str(run_dir / name))
            return door

        tcp_port = int((run_dir / "ibacm-tcp.port").read_text())
        doors = {
            "ib_acme's socket": unix("ibacm-unix.sock"),
            "librdmacm's socket, then netlink": unix("ibacm.sock"),
            "TCP": stack.enter_context(socket.create_connection(("127.0.0.1", tcp_port))),
            "Netlink": None,
        }
        figures = {}
        for name, door in doors.items():
            Control(run_dir).call(Flush())
            figures[f"{name}: a first lookup (µs)"] = microseconds_each(door, to_kernel, pairs)
            repeats = random.choices(pairs[-50:], k=5000)
            figures[f"{name}: a repeat (µs)"] = microseconds_each(door, to_kernel, repeats)
    return figures


def interfaces() -> Table:
    """A lookup through each interface, on small and large subnets, with one rail and eight."""
    columns = [measure(ports, rails) for ports, rails in LAYOUTS]
    headings = [f"{ports:,} ports, {rails} rail{'s' if rails > 1 else ''}" for ports, rails in LAYOUTS]
    return Table(("Interface", *headings), [(name, *(column[name] for column in columns)) for name in columns[0]])


if __name__ == "__main__":
    print(interfaces().markdown())
