"""The simulated subnet's ports, and who has which address."""

from __future__ import annotations

from dataclasses import dataclass
from ipaddress import ip_address

from acmd.wire.address import NAME, Address
from acmd.wire.ib import FULL_MEMBER, Gid, partition

SUBNET_PREFIX = bytes.fromhex("fe80000000000000")
SUBNET_TIMEOUT = 18  # about a second
_FIRST_GUID = 0x0002C90300000001
_FIRST_IP = ip_address("198.18.0.0")  # set aside for benchmarks


def node_gid(number: int) -> Gid:
    return SUBNET_PREFIX + (_FIRST_GUID + 2 * number).to_bytes(8, "big")


def node_ip(number: int) -> Address:
    return Address.of_ip((_FIRST_IP + number).packed)


def node_name(number: int) -> Address:
    return Address(NAME, b"node%05d" % number)


def number_of_gid(gid: Gid) -> int | None:
    number, odd = divmod(int.from_bytes(gid[8:], "big") - _FIRST_GUID, 2)
    return number if gid[:8] == SUBNET_PREFIX and not odd else None


def number_of_address(address: Address) -> int | None:
    """The node that an address belongs to until it is moved."""
    if address.is_ip:
        return int.from_bytes(address.value, "big") - int(_FIRST_IP)
    digits = address.value.removeprefix(b"node")
    return int(digits) if digits.isdigit() and node_name(int(digits)) == address else None


@dataclass(slots=True)
class SimPort:
    number: int
    lid: int
    up: bool = True
    pkeys: tuple[int, ...] = (0xFFFF,)
    runs_ibacm: bool = True
    answers_arp: bool = True
    answers_echoes: bool = True
    mtu_code: int = 5  # 4096 bytes
    rate_code: int = 17  # 200 Gb/s
    grh_required: bool = False

    @property
    def gid(self) -> Gid:
        return node_gid(self.number)

    def reaches(self, other: SimPort, pkey: int) -> bool:
        """Both are up and in the partition, and not both as limited members."""
        ours, theirs = ([each for each in port.pkeys if partition(each) == partition(pkey)] for port in (self, other))
        full = any(each & FULL_MEMBER for each in ours + theirs)
        return self.up and other.up and bool(ours and theirs) and full
