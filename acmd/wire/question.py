"""What a client or an operator wants to know, the steps of a lookup, and where each step's answer came from."""

from __future__ import annotations

import re
from collections.abc import Container
from enum import Enum
from typing import NamedTuple

from acmd.wire.address import Address
from acmd.wire.ib import NO_GID, UNICAST_LIDS, Gid, gid_text, parse_gid


class Qos(NamedTuple):
    """The fields by which a QoS policy may give one destination several paths.

    None: the client left it out. A rule for class 0 matches only a query that has the class.
    """

    service_id: int | None = None
    qos_class: int | None = None
    traffic_class: int | None = None


NO_QOS = Qos()
# The last 16 bits of rdma_cm's service ID are a port. Linux draws ephemeral ports from this one up.
EPHEMERAL_PORTS = range(32768, 65536)
TCP_SERVICES = 0x0106_0000  # the service ID of TCP port 0
LUSTRE_PORT = 987


class Question(NamedTuple):
    """A destination, by address or by GID or LID, and whatever narrows the choice of source. Zero means any."""

    source: Address | None = None
    dest: Address | None = None
    sgid: Gid = NO_GID
    dgid: Gid = NO_GID
    slid: int = 0
    dlid: int = 0
    pkey: int = 0
    qos: Qos = NO_QOS
    port: tuple[str, int] | None = None  # device and number

    @property
    def dest_text(self) -> str:
        return str(self.dest) if self.dest else port_text(self.dgid, self.dlid)


def port_text(gid: Gid, lid: int) -> str:
    return gid_text(gid) if gid != NO_GID else f"lid:{lid}"


class Step(Enum):
    ENDPOINT = "endpoint"
    ADDRESS = "address"
    PATH = "path"


class Origin(Enum):
    # Of an address's GID:
    OWN = "own"
    NEIGHBOUR = "neighbour"
    HOSTS_FILE = "hosts"
    MULTICAST = "multicast"
    ATS = "ats"
    # Of a path:
    SA = "sa"
    TABLE = "table"
    SHARED_TABLE = "shared table"
    PRELOAD = "preload"
    LOOPBACK = "loopback"
    MULTICAST_GROUP = "multicast group"
    # Of a confirmation only:
    ECHO = "echo"


_LOCAL_PORT = re.compile(r"([^/:\s]+)[/:]([0-9]{1,3})")
# In its log, Lustre puts a process number and a hyphen before the address.
_NID = re.compile(r"(?:12345-)?([^@]+)@([a-z][a-z0-9]*)", re.IGNORECASE)


class Target(NamedTuple):
    """A port as an operator names it, by exactly one of these fields."""

    address: Address | None = None
    gid: Gid = NO_GID
    lid: int = 0


def local_port_text(device: str, number: int | None) -> str:
    return f"{device}/{number}"


def parse_local_port(text: str) -> tuple[str, int] | None:
    """The device and number in mlx5_0/1 or mlx5_0:1, or None if the text is not of that form."""
    match = _LOCAL_PORT.fullmatch(text)
    return (match[1], int(match[2])) if match else None


def host_of_nid(text: str) -> str | None:
    """The address or host name in a Lustre NID such as 10.1.0.7@o2ib2, or None if the text is no NID."""
    if "@" not in text or text.lower().startswith("name:"):
        return None
    match = _NID.fullmatch(text)
    if not (match and re.fullmatch("o2ib[0-9]*", match[2].lower())):
        raise ValueError(f"{text[:80]!r} is not one Lustre NID on InfiniBand, such as 10.1.0.7@o2ib2")
    return match[1]


def _parse_lid(text: str) -> int:
    try:
        lid = int(text, 16 if text[:2].lower() == "0x" else 10)
    except ValueError:
        lid = 0
    if lid not in UNICAST_LIDS:
        raise ValueError(f"{text!r} is not a LID from 1 to {UNICAST_LIDS[-1]}")
    return lid


def parse_target(text: str, subnet_prefixes: Container[bytes]) -> Target:
    """A GID looks like an IPv6 address. It is one if it has a local subnet's prefix, unless gid: or ip: says."""
    if host := host_of_nid(text):
        return Target(Address.parse(host))
    scheme, _, rest = text.partition(":")
    if scheme.lower() == "lid":
        return Target(lid=_parse_lid(rest))
    if scheme.lower() == "gid":
        if (gid := parse_gid(rest)) == NO_GID:
            raise ValueError(f"{rest!r} is the GID of no port")
        return Target(gid=gid)
    if scheme.lower() == "ip":
        return Target(Address.parse(rest))
    address = Address.parse(rest if scheme.lower() == "name" else text)
    is_gid = address.is_ip and (address.is_link_local or address.value[:8] in subnet_prefixes)
    return Target(gid=address.value) if is_gid else Target(address)
