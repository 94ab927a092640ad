"""Our programs in the guest: a librdmacm client, raw connections to acmd, and a member of multicast groups."""

import struct
from dataclasses import dataclass
from ipaddress import IPv6Address

from tests.kernel.guest import Guest, Program
from tests.kernel.subnet import FIRST, SL_FROM_ACMD, Port
from tests.lab.client import PATH, Reply, entry, resolve


def without_socket(command: str, port: Port = FIRST) -> str:
    """The command on that port's node. With /run hidden, librdmacm finds no daemon and leaves all to the kernel."""
    enter = f"ip netns exec {port.namespace}" if port.namespace else "unshare --mount"
    return f"{enter} sh -c 'mount -t tmpfs none /run; exec {command}'"


@dataclass(frozen=True)
class Route:
    errno: int
    seconds: float
    dgid: str
    dlid: int
    slid: int
    sl: int
    pkey: int

    def leads(self, source: Port, destination: Port, sl: int = SL_FROM_ACMD) -> bool:
        wanted = (0, source.lid, destination.lid, destination.gid, sl)
        return (self.errno, self.slid, self.dlid, self.dgid, self.sl) == wanted


class RdmaProgram(Program):
    """See inside/rdma_program.c."""

    def __init__(self, guest: Guest, *, kernel_only: bool = False) -> None:
        super().__init__(guest, without_socket("rdma_program") if kernel_only else "rdma_program")

    def use_source(self, ip: str | None) -> None:
        self.ask(f"source {ip or 'none'}")

    def getaddrinfo(self, ip: str) -> Route:
        """acmd refuses a neighbour that it has not heard of yet, so it first gets time to read the kernel's events."""
        self._guest.sleep(0.05)
        return Route(**self.ask(f"info {ip}"))

    def follow(self, how: str) -> Route:
        return Route(**self.ask(f"follow {how}"))

    def route(self, ip: str, service: int = 7471) -> Route:
        return Route(**self.ask(f"route {ip} {service}"))

    def route_ib(self, destination: Port, source: Port = FIRST, pkey: int = 0xFFFF, service: int = 7471) -> Route:
        return Route(**self.ask(f"route-ib {source.gid} {destination.gid} {pkey} {service}"))

    def routes(self, lids: range) -> int:
        """How many of these routes, all asked for at once, came out right."""
        self.tell(f"routes {FIRST.gid} {lids.start} {len(lids)}")
        return self.hear(70)["right"]

    def rsocket(self, ip: str, route_file: str) -> Route:
        return Route(**self.ask(f"rsocket {ip} {route_file}"))


class Crowd(Program):
    """See inside/crowd.py."""

    def __init__(self, guest: Guest, count: int = 1, address: str = "/run/ibacm-unix.sock") -> None:
        super().__init__(guest, f"python3 -I /mnt/inside/crowd.py {count} {address}")

    def send(self, data: bytes) -> None:
        self.ask(f"send {data.hex()}")

    def receive(self) -> list[bytes]:
        """The distinct replies; an empty one for a closed connection."""
        return [bytes.fromhex(reply) for reply in self.ask("receive")]

    def flood(self, request: bytes) -> None:
        self.ask(f"flood {request.hex()}")


class GroupMember(Program):
    """See inside/group_member.c."""

    def __init__(self, guest: Guest, port: Port) -> None:
        super().__init__(guest, without_socket(f"group_member {port.device}", port))
        self.mlids: dict[str, int] = {}

    def join(self, mgid: str) -> None:
        self.mlids[mgid] = self.ask(f"join {mgid}")

    def leave(self, mgid: str) -> None:
        self.ask(f"leave {mgid} {self.mlids[mgid]}")

    def send(self, mgid: str, payload: bytes) -> None:
        self.ask(f"send {mgid} {self.mlids[mgid]} {payload.hex()}")

    def receive(self) -> list[bytes]:
        return [bytes.fromhex(payload) for payload in self.ask("receive")]


def path_request(destination: Port, pkey: int = 0) -> bytes:
    dgid, sgid = (IPv6Address(port.gid).packed for port in (destination, FIRST))
    return resolve(entry(0, PATH, struct.pack(">8x16s16s10xH", dgid, sgid, pkey)))


def dlid_in(reply: bytes) -> int | None:
    """None unless the reply is exactly one path."""
    return Reply(reply).path.dlid if len(reply) == len(path_request(FIRST)) else None
