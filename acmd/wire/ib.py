"""InfiniBand's small vocabulary: GIDs, LIDs, P_Keys, and the codes for rate and MTU."""

from __future__ import annotations

from ipaddress import IPv6Address
from struct import Struct
from typing import TypeAlias

Gid: TypeAlias = bytes
NO_GID: Gid = bytes(16)
# The two halves of a GID.
PREFIX = slice(0, 8)
GUID = slice(8, 16)
LINK_LOCAL_PREFIX = bytes.fromhex("fe80 0000 0000 0000")
_GID_GROUPS = Struct(">8H")
_ZERO_RUNS = [":" + "0:" * length for length in range(8, 1, -1)]  # The longest is left out of the text.

UNICAST_LIDS = range(1, 0xC000)
GSI_QPN, GSI_QKEY = 1, 0x80010000
MULTICAST_QPN = 0xFFFFFF

FULL_MEMBER = 0x8000
DEFAULT_PARTITION = 0x7FFF

# The MTU, rate and lifetime bytes of a record are a two-bit selector and a six-bit code.
EXACTLY, CODE_BITS = 0x80, 0x3F
MTU_BYTES = {1: 256, 2: 512, 3: 1024, 4: 2048, 5: 4096}
RATE_GBPS = {
    2: 2.5, 3: 10, 4: 30, 5: 5, 6: 20, 7: 40, 8: 60, 9: 80, 10: 120, 11: 14, 12: 56, 13: 112, 14: 168,
    15: 25, 16: 100, 17: 200, 18: 300, 19: 28, 20: 50, 21: 400, 22: 600, 23: 800, 24: 1200, 25: 1600,
}  # fmt: skip


def partition(pkey: int) -> int:
    """The partition's number, which is the P_Key without its membership bit."""
    return pkey & ~FULL_MEMBER


def guid_of(gid: Gid) -> int:
    return int.from_bytes(gid[GUID], "big")


def names_port(asked: Gid, gid: Gid) -> bool:
    """Whether `asked` stands for `gid`. Within its subnet, a port's GUID under fe80:: does so under any prefix."""
    return asked == gid or asked == LINK_LOCAL_PREFIX + gid[GUID]


def gid_text(gid: Gid) -> str:
    """As `ipaddress` writes it, but five times as fast: a listing may have one for each port of the subnet."""
    text = ":%x:%x:%x:%x:%x:%x:%x:%x:" % _GID_GROUPS.unpack(gid)  # noqa: UP031
    for zeros in _ZERO_RUNS:
        if zeros in text:
            before, _, after = text.partition(zeros)
            return f"{before[1:]}::{after[:-1]}"
    return text[1:-1]


def parse_gid(text: str) -> Gid:
    try:
        return IPv6Address(text).packed
    except ValueError:
        raise ValueError(f"{text!r} is not a GID, such as fe80::2:c903:0:1a07") from None


def parse_pkey(text: str) -> int:
    """Read a P_Key as ibacm's files have it: hexadecimal, with or without 0x."""
    try:
        pkey = int(text, 16)
    except ValueError:
        pkey = 0
    if not 0 < pkey <= 0xFFFF or not partition(pkey):
        raise ValueError(f"{text!r} is not a P_Key, such as 0x8001")
    return pkey
