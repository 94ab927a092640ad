"""The subnet: ibsim, OpenSM and the wire, and the changes that a test can make to them."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tests.lab.fabric import frames
from tests.lab.fabric.faults import Faults
from tests.lab.fabric.host import Host
from tests.lab.fabric.nodes import DEFAULT_PARTITION, node_gid, node_name, port_guid, topology
from tests.lab.fabric.port import Event, Port
from tests.lab.fabric.tools import preload_library, umad2sim
from tests.lab.waiting import wait_for

CHECKOUT = Path(__file__).resolve().parents[3]
SILENT = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
SWEEP_SECONDS = 300


class Fabric:
    """Nodes 1 to `nodes` exist for the subnet manager; `host(n)` makes one of them able to run programs."""

    def __init__(self, nodes: int = 8, *, opensm_options: str = "", partitions: str = "", qos_policy: str = "") -> None:
        """`partitions` are lines of partitions.conf beside the default partition, of which all are full members."""
        self.nodes, self.root = nodes, Path(tempfile.mkdtemp(prefix="fabric-"))
        self.wire_path, self._sm_log = self.root / "wire.sock", self.root / "opensm.log"
        self.processes: list[subprocess.Popen] = []
        self.hosts: dict[int, Host] = {}
        self._wire = socket.socket(socket.AF_UNIX)
        (self.root / "opensm.conf").write_text(opensm_options + "\n")
        (self.root / "partitions.conf").write_text(DEFAULT_PARTITION + partitions)
        (self.root / "qos.conf").write_text(qos_policy)

    def __enter__(self) -> Fabric:
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        for process in reversed(self.processes):
            with process:
                process.kill()
        self._wire.close()
        shutil.rmtree(self.root, ignore_errors=True)

    def _start(self) -> None:
        Path("/etc/rdma").mkdir(exist_ok=True)  # a mount point for the hosts
        self.spawn(sys.executable, "-m", "tests.lab.fabric.wire", self.wire_path, cwd=CHECKOUT)
        (self.root / "net").write_text(topology(self.nodes))
        ibsim = ["ibsim", "-s", "-N", self.nodes + 512, "-S", 300, "-P", 3 * self.nodes + 4096, self.root / "net"]
        self._ibsim = self.spawn(*ibsim, env=self._sim_env("sm"), stdin=subprocess.PIPE, bufsize=0, **SILENT)
        wait_for(lambda: self._wire.connect_ex(str(self.wire_path)) == 0, "the wire")
        wait_for(lambda: f"@{self.root.name}:ctl" in Path("/proc/net/unix").read_text(), "ibsim")
        self.start_sm()

    def spawn(self, *argv: object, **popen) -> subprocess.Popen:
        """Start a process that ends with the fabric."""
        self.processes.append(subprocess.Popen([str(word) for word in argv], **popen))
        return self.processes[-1]

    def host(self, number: int) -> Host:
        if number not in self.hosts:
            self.hosts[number] = Host(self, number)
        return self.hosts[number]

    def _ports(self) -> Iterator[Port]:
        return (port for host in self.hosts.values() for port in host.ports if port.node is not None)

    # ---- What the switches and the subnet manager know ----

    def _sim_env(self, node: str, *libraries: Path) -> dict[str, str]:
        return os.environ | {
            "IBSIM_SOCKNAME": self.root.name,
            "SIM_HOST": node,
            "LAB_HOST": node,
            "LAB_WIRE": str(self.wire_path),
            "OSM_CACHE_DIR": str(self.root),
            "OSM_TMP_DIR": str(self.root),
            "LD_PRELOAD": " ".join(map(str, libraries)),
        }

    def smpquery(self, node: str, attribute: str) -> str:
        argv = ["smpquery", "-D", attribute, "0", "1"]
        env = self._sim_env(node, *umad2sim())
        return subprocess.run(argv, env=env, cwd=self.root, capture_output=True, text=True, check=True).stdout

    def port_info(self, node: str) -> dict[str, str]:
        return dict(re.findall(r"^(\w+):\.*(.*)$", self.smpquery(node, "portinfo"), re.MULTILINE))

    def lids(self) -> dict[int, int]:
        """Base LID by node number, as OpenSM recorded it."""
        rows = (line.split() for line in (self.root / "guid2lid").read_text().splitlines() if line)
        by_guid = {int(guid, 16): int(lid, 16) for guid, lid, _ in rows}
        return {n: by_guid[port_guid(n)] for n in range(self.nodes + 1) if port_guid(n) in by_guid}

    # ---- Changes. Each returns once OpenSM has applied it and the hosts have had their events. ----

    def start_sm(self, number: int = 0) -> None:
        node = node_name(number)
        self._sm_log.write_text("")
        files = ["-F", self.root / "opensm.conf", "-P", self.root / "partitions.conf", "-Y", self.root / "qos.conf"]
        argv = ["opensm", *files, "-f", self._sm_log, "-d2", "--honor_guid2lid"]
        env = self._sim_env(node, preload_library("smbridge"), *umad2sim())
        self.opensm = self.spawn(*argv, env=env, cwd=self.root, stdin=subprocess.DEVNULL, **SILENT)
        wait_for(lambda: "SUBNET UP" in self._sm_log.read_text(), "OpenSM's first sweep", SWEEP_SECONDS)
        lid = int(self.port_info(node)["Lid"])
        self.control(ports={node: {"lid": lid, "lmc": 0, "gid": node_gid(number).packed.hex(), "up": True}})

    def stop_sm(self) -> None:
        self.opensm.kill()
        self.opensm.wait()

    def restart_sm(self, number: int = 0, lids: dict[int, int] | None = None, *, reregister: bool = True) -> None:
        """Replace OpenSM by one on node `number` that gives the nodes in `lids` new LIDs.

        Without `reregister` (OpenSM's no_clients_rereg), a port that did not itself change gets no event.
        """
        self.stop_sm()
        record = (self.root / "guid2lid").read_text()
        for node, lid in (lids or {}).items():
            guid = f"{port_guid(node):#018x}"
            record = re.sub(f"{guid} .*", f"{guid} {lid:#06x} {lid:#06x}", record)
        (self.root / "guid2lid").write_text(record)
        self.start_sm(number)
        for port in self._ports():
            port.notice_changes(*[Event.CLIENT_REREGISTER] * reregister)

    def swap_lids(self, one: int, other: int, *, reregister: bool = True) -> None:
        lids = self.lids()
        self.restart_sm(lids={one: lids[other], other: lids[one]}, reregister=reregister)

    def set_partitions(self, partitions: str) -> None:
        (self.root / "partitions.conf").write_text(DEFAULT_PARTITION + partitions)
        sweeps = self._sm_log.read_text().count("SUBNET UP")
        self.opensm.send_signal(signal.SIGHUP)
        wait_for(lambda: self._sm_log.read_text().count("SUBNET UP") > sweeps, "a sweep", SWEEP_SECONDS)
        for port in self._ports():
            port.notice_changes()

    def unlink(self, number: int) -> None:
        """Pull a node's cable."""
        self._recable(number, "Unlink", "GID out of service")

    def relink(self, number: int) -> None:
        self._recable(number, "ReLink", "GID in service")

    def _recable(self, number: int, verb: str, notice: str) -> None:
        seen, line = len(self._sm_log.read_text()), f'"{notice}", GID:{node_gid(number)}\n'
        self._ibsim.stdin.write(f'{verb} "{node_name(number)}"\n'.encode())
        wait_for(lambda: "SUBNET UP" in self._sm_log.read_text()[seen:].partition(line)[2], "a sweep")
        for port in self._ports():
            if port.node == number:
                port.notice_changes(Event.CLIENT_REREGISTER)

    # ---- The wire ----

    def control(self, **order: object) -> dict:
        self._wire.sendall(frames.frame(frames.CONTROL, json.dumps(order).encode()))
        return json.loads(frames.receive_payload(self._wire))

    def set_faults(self, **faults: object) -> None:
        """Make the SA misbehave in just these ways (the fields of `Faults`); with none, mend it."""
        self.control(faults=dataclasses.asdict(Faults(**faults)))

    def held_replies(self) -> int:
        return self.control()["held"]

    def sent(self, node: int, *kinds: str, transport: str = "") -> int:
        """How many requests a node has sent: all to the SA, or these kinds (see `kind_of`; also "multicast")."""
        rows = ((*key.split(), count) for key, count in self.control()["counts"].items())
        return sum(
            count
            for sender, kind, over, count in rows
            if sender == node_name(node)
            and (kind in kinds if kinds else kind != "multicast")
            and transport in ("", over)
        )

    def has_joined(self, node: int) -> bool:
        """Whether a queue pair on the node would receive from some multicast group."""
        return node_name(node) in self.control()["listening"]

    def open_handles(self, port: Port) -> int:
        """Queue pairs and umad files open on a port, and contexts on its adapter."""
        return sum(name in (port.name, f"{port.host.name}/{port.device}") for name in self.control()["open"])
