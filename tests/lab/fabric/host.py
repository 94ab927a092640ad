"""A lab host: its own network, /run, /etc/rdma, /var/log and /sys/class, with adapters and IPoIB interfaces."""

import ctypes
import ipaddress
import os
import shutil
import socket
import struct
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.lab.clock import lab_clock
from tests.lab.fabric.nodes import node_ip, node_ip6, node_name, port_guid
from tests.lab.fabric.port import Event, Port
from tests.lab.fabric.tools import preload_library

CLONE_NEWNET = 0x40000000
ARPHRD_ETHER = 1
ARPHRD_INFINIBAND = 32
NETLINK_KOBJECT_UEVENT = 15
NLMSG_MIN_TYPE = 16
NLM_F_REQUEST = 1
SETUP = """
mount -n --bind "$1/run" /run && mount -n --bind "$1/etc" /etc/rdma && mount -n --bind "$1/log" /var/log &&
mount -n --bind "$1/sys" /sys/class && hostname "$2" && ip link set lo up && echo ready && exec sleep infinity
"""


class Host:
    """It starts with the one-port adapter lab0, and with its own two addresses on ib0."""

    def __init__(self, fabric, number: int) -> None:
        self.fabric = fabric
        self.number = number
        self.name = node_name(number)
        self.ip = node_ip(number)
        self.ip6 = node_ip6(number)
        self.gid = fabric.gid(number)
        self.root = fabric.root / self.name
        self.run_dir = self.root / "run"
        self.etc = self.root / "etc"
        self.log_dir = self.root / "log"
        self.sys = self.root / "sys"
        for folder in (self.run_dir, self.etc, self.log_dir, self.sys / "infiniband"):
            folder.mkdir(parents=True)
        self.write_sysfs("infiniband_mad", {"abi_version": 5})
        unshare = ["unshare", "--net", "--mount", "--uts", "sh", "-c", SETUP, "sh", self.root, self.name]
        self._holder = fabric.spawn(*unshare, stdout=subprocess.PIPE)
        with self._holder.stdout as output:
            if output.readline() != b"ready\n":
                raise RuntimeError(f"could not make the namespaces of {self.name}")
        self.ports: list[Port] = []
        self._next_adapter = ""
        (port,) = self.plug(0, number)
        self.add_interface("ib0", port, f"{self.ip}/16", f"{self.ip6}/64")

    @property
    def lid(self) -> int:
        return self.ports[0].lid

    # ---- Programs and sockets ----

    def command(self, *argv: object) -> list[str]:
        """A command line that becomes `argv` on this host, in the same process."""
        enter = ["nsenter", "-t", self._holder.pid, "--net", "--mount", "--uts", f"--wd={os.getcwd()}"]
        lab = [
            f"LD_PRELOAD={preload_library('adapter')}:{preload_library('clock')}",
            f"LAB_WIRE={self.fabric.wire_path}",
            f"LAB_CLOCK={lab_clock().path}",
            f"LAB_HOST={self.name}",
        ]
        return [str(word) for word in (*enter, "env", *lab, *argv)]

    def start(self, *argv: object, **popen) -> subprocess.Popen:
        process = self.fabric.spawn(*self.command(*argv), **popen)
        lab_clock().sleepers.add(process)
        return process

    def run(self, *argv: object, timeout: float = 60, **run) -> subprocess.CompletedProcess[str]:
        return subprocess.run(self.command(*argv), capture_output=True, text=True, timeout=timeout, **run)

    def open_socket(self, *kind: int) -> socket.socket:
        """A socket (TCP by default) in this host's network, made by a thread that enters it and then ends."""

        def inside() -> socket.socket:
            with open(f"/proc/{self._holder.pid}/ns/net") as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
                    raise OSError(ctypes.get_errno(), f"cannot enter the network of {self.name}")
            return socket.socket(*kind)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(inside).result()

    # ---- Adapters ----

    def plug(self, adapter: int, *nodes: int | None) -> list[Port]:
        """Add adapter `lab<adapter>`, whose ports take the place of `nodes` in the subnet. None is an Ethernet port."""
        device = self._next_adapter = f"lab{adapter}"
        guid = ipaddress.IPv6Address(port_guid(self.number) - 1 + (adapter << 24)).exploded[20:]
        self.write_sysfs(f"{device}.next", {"node_type": "1: CA", "node_guid": guid, "sys_image_guid": guid})
        ports = [Port(self, adapter, number, node) for number, node in enumerate(nodes, 1)]
        for port in ports:
            port.refresh()
        self._next_adapter = ""
        (self.sys / f"{device}.next").rename(self.sys / "infiniband" / device)
        self.ports += ports
        self._announce("add", device)
        return ports

    def unplug(self, adapter: int) -> None:
        """Remove an adapter as unloading its driver would. Its interfaces stay."""
        ports = [port for port in self.ports if port.device == f"lab{adapter}"]
        self.ports = [port for port in self.ports if port not in ports]
        shutil.rmtree((self.sys / "infiniband" / ports[0].device).rename(self.sys / "gone"))
        for port in ports:
            shutil.rmtree(self.sys / port.umad)
            port.connect(up=False)
        ports[0].raise_events(Event.DEVICE_FATAL)
        self.fabric.control(removed=[port.name for port in ports])
        self._announce("remove", ports[0].device)

    @contextmanager
    def hung(self, adapter: int) -> Iterator[None]:
        """Meanwhile no firmware command of the adapter returns. Its packets and events still flow."""
        self.write_sysfs(f"infiniband/lab{adapter}", {"lab_hung": 1})
        try:
            yield
        finally:
            (self.sys / f"infiniband/lab{adapter}/lab_hung").unlink()

    def _announce(self, action: str, device: str) -> None:
        """Have the kernel send a uevent, within this host's network alone."""
        where = f"/devices/virtual/infiniband/{device}"
        text = f"{action}@{where}\0ACTION={action}\0DEVPATH={where}\0SUBSYSTEM=infiniband\0NAME={device}\0".encode()
        with self.open_socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_KOBJECT_UEVENT) as kernel:
            kernel.send(struct.pack("=IHHII", 16 + len(text), NLMSG_MIN_TYPE, NLM_F_REQUEST, 0, 0) + text)

    def adapter_directory(self, device: str) -> str:
        """Where an adapter's files go: aside while it is being plugged, so that it appears whole."""
        return f"{device}.next" if device == self._next_adapter else f"infiniband/{device}"

    def write_sysfs(self, directory: str, files: dict[str, object]) -> None:
        for name, value in files.items():
            path = self.sys / directory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            (self.root / "next").write_text(f"{value}\n")
            (self.root / "next").replace(path)

    # ---- Interfaces ----

    def add_interface(self, name: str, port: Port, *addresses: str, pkey: int = 0xFFFF) -> None:
        """A veth that sysfs describes as the port's IPoIB (or Ethernet) interface. Addresses carry their prefix."""
        facts = {
            "type": ARPHRD_INFINIBAND,
            "pkey": f"{pkey:#06x}",
            "address": f"80:00:00:48:{port.gid.packed.hex(':')}",
        }
        if port.node is None:
            facts = {"type": ARPHRD_ETHER, "address": "02:00:00:00:00:01"}
        self.write_sysfs(f"net/{name}", facts)
        self.configure(
            f"link add {name} type veth peer name {name}-far",
            *(f"address add {address} dev {name} {'nodad' if ':' in address else ''}" for address in addresses),
            f"link set {name} up",
            f"link set {name}-far up",
        )

    def configure(self, *commands: str) -> None:
        """Run `ip` commands, such as "address add 198.18.7.7/16 dev ib0"."""
        self.run("ip", "-batch", "-", input="\n".join(commands) + "\n", check=True)
