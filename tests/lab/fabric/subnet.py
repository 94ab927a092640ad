"""The subnet: ibsim, OpenSM and the wire, and the changes that a test can make to them."""

from __future__ import annotations

import dataclasses
import ipaddress
import json
import os
import re
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from tests.lab import clock
from tests.lab.fabric import frames
from tests.lab.fabric.faults import SET, Faults
from tests.lab.fabric.host import Host
from tests.lab.fabric.kernels import Kernel
from tests.lab.fabric.nodes import DEFAULT_PARTITION, node_gid, node_name, port_guid
from tests.lab.fabric.observer import TRUSTED, Observer
from tests.lab.fabric.port import Event, Port
from tests.lab.fabric.tools import preload_library, umad2sim
from tests.lab.fabric.topologies import fat_tree
from tests.lab.waiting import wait_for

CHECKOUT = Path(__file__).resolve().parents[3]
SILENT = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
SWEEP_SECONDS = 300
UNICAST_LIDS = 0xC000
NOT_REQUESTS = ("multicast", "echo")

GUID_INFO_RECORD = 0x30
PKEY_TABLE_RECORD = 0x33
PKEY_BLOCK = struct.Struct(">H6x32H")  # LID, P_Keys
LID_FIELD = 1
BLOCK_FIELD = 2
FIRST_GUID_FIELD = 16


class Fabric:
    """Nodes 1 to `nodes` exist for the subnet manager; `host(n)` makes one of them able to run programs."""

    def __init__(
        self,
        nodes: int = 8,
        *,
        cabling: str = "",
        opensm_options: str = "",
        default_partition: str = DEFAULT_PARTITION,
        partitions: str = "",
        qos_policy: str = "",
        files: Mapping[str, str] | None = None,
    ) -> None:
        """`cabling`, from topologies.py, replaces the fat tree of `nodes`. `files` go into OpenSM's directory.

        `partitions` are the entries of partitions.conf that follow `default_partition`.
        """
        cabling = cabling or fat_tree(nodes)
        self.nodes = cabling.count("\nHca ") - 1
        self.root = Path(tempfile.mkdtemp(prefix="fabric-"))
        self.wire_path = self.root / "wire.sock"
        self.processes: list[subprocess.Popen] = []
        self.hosts: dict[int, Host] = {}
        self._default_partition = default_partition
        self._sm_log = self.root / "opensm.log"
        self._sweeps = 0
        self._unlinked: set[str] = set()
        self._aliases: defaultdict[int, list[int]] = defaultdict(list)
        self._wire = socket.socket(socket.AF_UNIX)
        texts = {
            "net": cabling,
            "opensm.conf": opensm_options + "\n",
            "partitions.conf": default_partition + partitions,
            "qos.conf": qos_policy,
            **(files or {}),
        }
        for name, text in texts.items():
            (self.root / name).write_text(text)

    def __enter__(self) -> Fabric:
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self._end_processes(keep=0)
        self._wire.close()
        shutil.rmtree(self.root, ignore_errors=True)

    def _end_processes(self, keep: int) -> None:
        while len(self.processes) > keep:
            with self.processes.pop() as process:
                process.kill()

    def clear(self) -> None:
        """End the hosts, and forget their traffic and the faults, so that another test may use the subnet."""
        assert self._sweeps == 1 and self.opensm.poll() is None, "a test changed a subnet that others share"
        self._end_processes(keep=self.processes.index(self.opensm) + 1)
        while self.hosts:
            _, host = self.hosts.popitem()
            shutil.rmtree(host.root)
        self.control(clear=node_name(self._sm_node))

    def _start(self) -> None:
        Path("/etc/rdma").mkdir(exist_ok=True)  # a mount point for the hosts
        self.spawn(sys.executable, "-m", "tests.lab.fabric.wire", self.wire_path, cwd=CHECKOUT)
        sizes = ["-N", self.nodes + 512, "-S", 300, "-P", 3 * self.nodes + 4096, "-L", UNICAST_LIDS]
        ibsim = ["ibsim", "-s", *sizes, self.root / "net"]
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

    def gid(self, number: int) -> ipaddress.IPv6Address:
        """`node_gid`, under this subnet's prefix."""
        return node_gid(number, self.prefix)

    def lids(self) -> dict[int, int]:
        """Base LID by node number, as OpenSM recorded it."""
        return {node: lids[0] for node, lids in self.lid_ranges().items()}

    def _lids_by_guid(self) -> dict[int, range]:
        rows = (line.split() for line in (self.root / "guid2lid").read_text().splitlines() if line)
        return {int(guid, 16): range(int(first, 16), int(last, 16) + 1) for guid, first, last in rows}

    @property
    def highest_lid(self) -> int:
        """Of any port, a switch's too."""
        return max(lids[-1] for lids in self._lids_by_guid().values())

    def lid_ranges(self) -> dict[int, range]:
        by_guid = self._lids_by_guid()
        return {n: by_guid[port_guid(n)] for n in range(self.nodes + 1) if port_guid(n) in by_guid}

    def sm_errors(self) -> list[str]:
        """The errors that the present OpenSM has logged."""
        return [line for line in self._sm_log.read_text().splitlines() if " ERR " in line]

    def observer(self, node: int, sm_key: int = 0) -> Observer:
        """From a host, or from the subnet manager's node."""
        return Observer(self.wire_path, node_name(node), self.sm_lid, sm_key)

    def _tell_kernels(self) -> None:
        """Each node answers echoes at the LIDs, and in the partitions, that the last sweep gave it."""
        self._sweeps += 1
        with self.observer(self._sm_node, TRUSTED) as sa:
            blocks = sa.table(PKEY_TABLE_RECORD, PKEY_BLOCK.size, BLOCK_FIELD)
        pkeys = {lid: [*filter(None, table)] for lid, *table in map(PKEY_BLOCK.unpack, blocks)}
        kernels = []
        for node, lids in self.lid_ranges().items():
            if node_name(node) not in self._unlinked:
                gids = [f"{self.prefix:016x}{guid:016x}" for guid in (port_guid(node), *self._aliases[node])]
                kernels.append(Kernel(node_name(node), list(lids), gids, pkeys.get(lids[0], [])))
        self.control(kernels=kernels)

    # ---- Changes. Each returns once OpenSM has applied it and the hosts have had their events. ----

    def start_sm(self, number: int = 0) -> None:
        node = node_name(number)
        self._sm_log.write_text("")
        files = ["-F", self.root / "opensm.conf", "-P", self.root / "partitions.conf", "-Y", self.root / "qos.conf"]
        argv = ["opensm", *files, "-f", self._sm_log, "-d2", "--honor_guid2lid"]
        env = self._sim_env(node, preload_library("smbridge"), *umad2sim())
        self.opensm = self.spawn(*argv, env=env, cwd=self.root, stdin=subprocess.DEVNULL, **SILENT)
        wait_for(lambda: "SUBNET UP" in self._sm_log.read_text(), "OpenSM's first sweep", SWEEP_SECONDS)
        info = self.port_info(node)
        self._sm_node = number
        self.sm_lid = int(info["Lid"])
        self.prefix = int(info["GidPrefix"], 16)
        state = {"lid": self.sm_lid, "lmc": 0, "gid": self.gid(number).packed.hex(), "pkeys": [0xFFFF], "up": True}
        self.control(ports={node: state})
        self._tell_kernels()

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
        events = [Event.CLIENT_REREGISTER] if reregister else []
        for port in self._ports():
            port.notice_changes(*events)

    def move_sm_unannounced(self, number: int) -> None:
        """As on mlx4 and mlx5, which raise no SM_CHANGE, under an SM that asks nobody to register again."""
        self.stop_sm()
        self.start_sm(number)
        for port in self._ports():
            port.refresh()

    def set_opensm_options(self, options: str) -> None:
        """Restart OpenSM with these. No port gets an event."""
        (self.root / "opensm.conf").write_text(options + "\n")
        self.restart_sm(reregister=False)

    def swap_lids(self, one: int, other: int, *, reregister: bool = True) -> None:
        lids = self.lids()
        self.restart_sm(lids={one: lids[other], other: lids[one]}, reregister=reregister)

    def set_partitions(self, partitions: str) -> None:
        (self.root / "partitions.conf").write_text(self._default_partition + partitions)
        self.sweep()

    def set_qos_policy(self, policy: str) -> None:
        (self.root / "qos.conf").write_text(policy)
        self.sweep()

    def sweep(self) -> None:
        """Have OpenSM read its files again, and sweep."""
        sweeps = self._sm_log.read_text().count("SUBNET UP")
        self.opensm.send_signal(signal.SIGHUP)
        wait_for(lambda: self._sm_log.read_text().count("SUBNET UP") > sweeps, "a sweep", SWEEP_SECONDS)
        self._tell_kernels()
        for port in self._ports():
            port.notice_changes()

    def add_alias(self, node: int, index: int, guid: int) -> ipaddress.IPv6Address:
        """Give a node's port a further GID, as a hypervisor does for a virtual function. `index` is from 1 to 7."""
        record = struct.pack(f">H6x{8 * index}xQ", self.lids()[node], guid)
        with self.observer(self._sm_node, TRUSTED) as sa:
            if not sa.ask(SET, GUID_INFO_RECORD, LID_FIELD | BLOCK_FIELD | FIRST_GUID_FIELD << index, record):
                raise RuntimeError("the SA refused an alias GUID")
        self._aliases[node].append(guid)
        self._tell_kernels()
        return ipaddress.IPv6Address(self.prefix << 64 | guid)

    def unlink(self, number: int) -> None:
        """Pull a node's cable. While there is no subnet manager, only echoes show it."""
        self._unlinked.add(node_name(number))
        self._recable(number, "Unlink", "GID out of service")

    def relink(self, number: int) -> None:
        self._unlinked.discard(node_name(number))
        self._recable(number, "ReLink", "GID in service")

    def _recable(self, number: int, verb: str, notice: str) -> None:
        seen = len(self._sm_log.read_text())
        line = f'"{notice}", GID:{self.gid(number)}\n'
        self.control(unlinked=list(self._unlinked))
        self._ibsim.stdin.write(f'{verb} "{node_name(number)}"\n'.encode())
        if self.opensm.poll() is None:
            wait_for(lambda: "SUBNET UP" in self._sm_log.read_text()[seen:].partition(line)[2], "a sweep")
            self._tell_kernels()
        for port in self._ports():
            if port.node == number:
                port.notice_changes(Event.CLIENT_REREGISTER)

    def skip_time(self, seconds: float) -> None:
        clock.skip_time(seconds)

    # ---- The wire ----

    def control(self, **order: object) -> dict:
        self._wire.sendall(frames.frame(frames.CONTROL, json.dumps(order).encode()))
        return json.loads(frames.receive_payload(self._wire))

    def set_faults(self, **faults: object) -> None:
        """Make the SA and the peers misbehave in just these ways (the fields of `Faults`); with none, mend them."""
        self.control(faults=dataclasses.asdict(Faults(**faults)))

    def held_replies(self) -> int:
        return self.control()["held"]

    def sent(self, node: int, *kinds: str, transport: str = "") -> int:
        """How many requests a node has sent: all to the SA, or these kinds.

        Beside those of `kind_of` there are "multicast" and "echo".
        """
        rows = ((*key.split(), count) for key, count in self.control()["counts"].items())
        return sum(
            count
            for sender, kind, over, count in rows
            if sender == node_name(node)
            and (kind in kinds if kinds else kind not in NOT_REQUESTS)
            and transport in ("", over)
        )

    def echoed_lids(self, node: int) -> list[int]:
        return self.control(echoed_by=node_name(node))["echoed"]

    def has_joined(self, node: int) -> bool:
        """Whether a queue pair on the node would receive from some multicast group."""
        return bool(self.groups(node))

    def groups(self, node: int) -> set[bytes]:
        """The MGIDs from which a queue pair on the node would receive."""
        return {bytes.fromhex(mgid) for name, mgid in self.control()["listening"] if name == node_name(node)}

    def open_handles(self, port: Port) -> int:
        """Queue pairs and umad files open on a port, and contexts on its adapter."""
        return sum(name in (port.name, f"{port.host.name}/{port.device}") for name in self.control()["open"])
