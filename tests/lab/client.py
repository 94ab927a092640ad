"""The ACM client protocol (infiniband/acm.h), written apart from acmd's codec so that the two can disagree."""

from __future__ import annotations

import ipaddress
import socket
import struct
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

from tests.lab.fabric.host import Host
from tests.lab.fabric.nodes import node_gid

HEADER = struct.Struct("=BBB3sHQ")
ENTRY = struct.Struct("=IHH64s")
RESOLVE = 1
PERF_QUERY = 2
EP_QUERY = 3
SUCCESS = 0
EINVAL = 2
ENODATA = 3
ETIMEDOUT = 6
ESRCADDR = 7
ESRCTYPE = 8
EDESTADDR = 9
EDESTTYPE = 10
NAME = 1
IPV4 = 2
IPV6 = 3
PATH = 0x10
SOURCE = 1
DEST = 2
NODELAY = 1 << 30
QUERY_SA = 1 << 31
REVERSIBLE_ONE_PATH = 0x81
TID = 0x0123456789ABCDEF

# The doors: a socket's name in /run, or a TCP port on 127.0.0.1.
ACME_SOCKET = "ibacm-unix.sock"
RDMACM_SOCKET = "ibacm.sock"
TCP_PORT = 6125


def entry(flags: int, kind: int, info: bytes = b"") -> bytes:
    return ENTRY.pack(flags, kind, 0, info)


def address(flags: int, text: str) -> bytes:
    try:
        ip = ipaddress.ip_address(text)
    except ValueError:
        return entry(flags, NAME, text.encode())
    return entry(flags, IPV4 if ip.version == 4 else IPV6, ip.packed)


def src(text: str) -> bytes:
    return address(SOURCE, text)


def dst(text: str, flags: int = 0) -> bytes:
    return address(DEST | flags, text)


def _packed_gid(gid: int | ipaddress.IPv6Address | None) -> bytes:
    if gid is None:
        return bytes(16)
    return (node_gid(gid) if isinstance(gid, int) else gid).packed


def path(
    flags: int = 0,
    *,
    dgid: int | ipaddress.IPv6Address | None = None,
    sgid: int | None = None,
    dlid: int = 0,
    slid: int = 0,
    pkey: int = 0,
    service_id: int = 0,
    numpath: int = REVERSIBLE_ONE_PATH,
) -> bytes:
    """A path record entry; a number for `dgid` or `sgid` is a node's."""
    gids = (_packed_gid(dgid), _packed_gid(sgid))
    return entry(flags, PATH, struct.pack(">Q16s16sHH5xBH", service_id, *gids, dlid, slid, numpath, pkey))


def resolve(*entries: bytes, tid: int = TID, version: int = 1) -> bytes:
    body = b"".join(entries)
    return HEADER.pack(version, RESOLVE, 0, b"", HEADER.size + len(body), tid) + body


def query(opcode: int, data: Sequence[int] = (), body: bytes = b"", tid: int = TID) -> bytes:
    """Unlike RESOLVE, the other operations carry their length in network byte order."""
    return HEADER.pack(1, opcode, 0, bytes(data), socket.htons(HEADER.size + len(body)), tid) + body


def stated_length(message: bytes) -> int:
    _, opcode, _, _, length, _ = HEADER.unpack_from(message)
    return length if opcode & 0x0F == RESOLVE else socket.ntohs(length)


@dataclass(frozen=True)
class PathRecord:
    """The fields that a connection depends on. MTU, rate and lifetime are codes without their selectors."""

    dgid: str
    sgid: str
    dlid: int
    slid: int
    pkey: int
    sl: int
    mtu: int
    rate: int
    packet_lifetime: int
    reversible: bool

    @classmethod
    def parse(cls, record: bytes) -> PathRecord:
        dgid, sgid, dlid, slid, numpath, pkey, qos, *codes = struct.unpack_from(">8x16s16sHH5xBHH3B", record)
        gids = (str(ipaddress.IPv6Address(gid)) for gid in (dgid, sgid))
        return cls(*gids, dlid, slid, pkey, qos & 0xF, *(code & 0x3F for code in codes), numpath >= 0x80)


@dataclass(frozen=True)
class Reply:
    raw: bytes

    @property
    def status(self) -> int:
        return self.raw[2]

    @property
    def tid(self) -> int:
        return HEADER.unpack_from(self.raw)[5]

    @property
    def entries(self) -> list[tuple[int, int, bytes]]:
        """Flags, type and contents."""
        return [(flags, kind, info) for flags, kind, _, info in ENTRY.iter_unpack(self.raw[HEADER.size :])]

    @property
    def path(self) -> PathRecord | None:
        return PathRecord.parse(self.entries[0][2]) if self.status == SUCCESS else None


class Client:
    """One connection to the daemon on a host."""

    def __init__(self, host: Host, door: str | int = ACME_SOCKET, timeout_s: float = 15) -> None:
        is_tcp = isinstance(door, int)
        family = socket.AF_INET if is_tcp else socket.AF_UNIX
        # librdmacm's socket serves only the host's own network. Entering that takes a thread, so ib_acme's does not.
        self.socket = socket.socket(socket.AF_UNIX) if door == ACME_SOCKET else host.open_socket(family)
        try:
            self.socket.connect(("127.0.0.1", door) if is_tcp else str(host.run_dir / door))
        except OSError:
            self.socket.close()
            raise
        self.socket.settimeout(timeout_s)  # only now: with a timeout, connect fails where stock clients would queue

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *error: object) -> None:
        self.socket.close()

    def send(self, data: bytes) -> None:
        self.socket.sendall(data)

    def exchange(self, request: bytes) -> bytes:
        """One write and one read, as in librdmacm and ib_acme. Gives b"" if the daemon closed the connection."""
        self.send(request)
        return self.socket.recv(65536)

    def receive(self) -> Reply:
        """The next reply, framed by its length."""
        header = self._read(HEADER.size)
        return Reply(header + self._read(stated_length(header) - HEADER.size))

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (chunk := self.socket.recv(size - len(data))):
                raise ConnectionResetError("the daemon closed the connection")
            data += chunk
        return data

    def ask(self, *entries: bytes) -> Reply:
        self.send(resolve(*entries))
        return self.receive()


def lookup(host: Host, *entries: bytes, door: str | int = ACME_SOCKET) -> PathRecord | None:
    """The path for one request on a connection of its own; None if it is refused."""
    with Client(host, door) as client:
        return client.ask(*entries).path


def lookups_at_once(host: Host, requests: Iterable[bytes]) -> list[PathRecord | None]:
    """Each one-entry request on a connection of its own, all sent before any reply is read."""
    with ExitStack() as stack:
        clients = [(stack.enter_context(Client(host)), request) for request in requests]
        for client, request in clients:
            client.send(resolve(request))
        return [client.receive().path for client, _ in clients]


def lookups_in_turn(host: Host, requests: Iterable[bytes]) -> list[PathRecord | None]:
    """One-entry requests one after another, as one rank of a job makes them."""
    with Client(host) as client:
        return [client.ask(request).path for request in requests]


def launch(host: Host, requests: Sequence[bytes], ranks: int) -> list[PathRecord | None]:
    """Each rank makes all the requests, beginning at a different one. Gives the answers, on which all must agree."""

    def run_rank(rank: int) -> list[PathRecord | None]:
        first = rank * len(requests) // ranks
        answers = lookups_in_turn(host, [*requests[first:], *requests[:first]])
        wrapped = len(requests) - first
        return answers[wrapped:] + answers[:wrapped]

    with ThreadPoolExecutor(ranks) as threads:
        answers, *others = threads.map(run_rank, range(ranks))
    assert all(other == answers for other in others), "the ranks got different answers"
    return answers


def flood(client: Client, requests: Sequence[bytes], batch: int = 200) -> list[int]:
    """Write one-entry requests many at a time; gives the status of each reply."""
    statuses = []
    for start in range(0, len(requests), batch):
        some = requests[start : start + batch]
        client.send(b"".join(map(resolve, some)))
        statuses += [client.receive().status for _ in some]
    return statuses
