"""A small blocking client of the ACM protocol. It works against acmd and against stock ibacm.

with Client() as acm:
    route = acm.resolve("10.1.0.7")
    print(route.path.dlid, route.path.rate_gbps)
"""

from __future__ import annotations

import socket
from os import PathLike, fspath
from typing import NamedTuple

from acmd.wire import acm
from acmd.wire.acm import EndpointInfo, PerfCounters, Status
from acmd.wire.address import Address
from acmd.wire.ib import NO_GID, parse_gid
from acmd.wire.kernel import path_data
from acmd.wire.path import PathRecord

__all__ = ["AcmError", "Client", "EndpointInfo", "PathRecord", "PerfCounters", "Route", "Status"]

DEFAULT_SOCKET = "/run/ibacm-unix.sock"


class AcmError(Exception):
    """The daemon refused a request. `status` is a Status, or the plain number where ibacm passes on an errno."""

    def __init__(self, status: int) -> None:
        self.status = next((known for known in Status if known == status), status)
        super().__init__(f"the daemon answered {getattr(self.status, 'name', status)}")


class Route(NamedTuple):
    """`source` is the local address that the daemon chose, if the request gave none."""

    path: PathRecord
    source: str | None
    path_data: bytes  # for rdma_set_option(RDMA_OPTION_IB_PATH) and rsetsockopt(RDMA_ROUTE)


class Client:
    """One connection, to a unix socket's path or a (host, port) pair. It is not for two threads at once.

    Each method raises AcmError for a refusal, and OSError if the daemon has gone or is slower than `timeout_s`.
    An OSError closes the connection, since a late reply would be taken for the answer to the next request.
    """

    def __init__(self, address: str | PathLike[str] | tuple[str, int] = DEFAULT_SOCKET, timeout_s: float = 30) -> None:
        if isinstance(address, tuple):
            self._socket = socket.create_connection(address, timeout_s)
            return
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(timeout_s)
        try:
            self._socket.connect(fspath(address))
        except OSError:
            self.close()
            raise

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._socket.close()

    def resolve(self, dest: str, source: str | None = None, *, wait: bool = True) -> Route:
        """The path to an IP address or a name; a name needs a `source`. Unless `wait`, a miss is ENODATA."""
        entries = acm.address_entry(acm.SOURCE, Address.parse(source)) if source else b""
        return self._route(entries + acm.address_entry(acm.DEST | acm.NODELAY * (not wait), Address.parse(dest)))

    def resolve_gid(self, dest: str, source: str | None = None, *, pkey: int = 0, service_id: int = 0) -> Route:
        """The path to a GID, from the port with the GID `source` or from the first that fits."""
        sgid = parse_gid(source) if source else NO_GID
        return self._path_route(PathRecord(parse_gid(dest), sgid, pkey=pkey, service_id=service_id))

    def resolve_lid(self, dest: int, source: int = 0, *, pkey: int = 0) -> Route:
        """The path to a LID, from the port with the LID `source` or from the first."""
        return self._path_route(PathRecord(dlid=dest, slid=source, pkey=pkey))

    def query_sa(self, record: PathRecord) -> PathRecord:
        """Put the record's non-zero fields to the SA, past the daemon's cache."""
        return self._route(acm.path_entry(acm.QUERY_SA, record.encode())).path

    def counters(self) -> PerfCounters:
        return acm.decode_counters(self._ask(acm.encode_message(acm.PERF_QUERY)))

    def endpoints(self) -> list[EndpointInfo]:
        found = []
        for index in range(1, 256):
            try:
                found.append(acm.decode_endpoint(self._ask(acm.encode_message(acm.EP_QUERY, data=bytes([index])))))
            except AcmError:
                break
        return found

    def _path_route(self, record: PathRecord) -> Route:
        return self._route(acm.path_entry(0, record._replace(reversible=True, paths=1).encode()))

    def _route(self, entries: bytes) -> Route:
        path, source = acm.decode_path_reply(self._ask(acm.encode_message(acm.RESOLVE, entries)))
        return Route(PathRecord.decode(path), str(source) if source else None, path_data(path))

    def _ask(self, request: bytes) -> bytes:
        try:
            self._socket.sendall(request)
            header = self._receive(acm.HEADER.size)
            reply = header + self._receive(acm.message_length(header) - len(header))
        except OSError:
            self.close()
            raise
        if status := acm.HEADER.parse(header).status:
            raise AcmError(status)
        return reply

    def _receive(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := self._socket.recv(size - len(data))):
                raise ConnectionResetError("the daemon closed the connection")
            data += more
        return data
