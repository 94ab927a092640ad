"""A port as an operator names it."""

from __future__ import annotations

import re
from collections.abc import Container
from typing import NamedTuple

from acmd.wire.address import Address
from acmd.wire.ib import NO_GID, UNICAST_LIDS, Gid, parse_gid

_LOCAL_PORT = re.compile(r"([^/:\s]+)/([0-9]{1,3})")


class Target(NamedTuple):
    """By one of these."""

    address: Address | None = None
    gid: Gid = NO_GID
    lid: int = 0


def parse_local_port(text: str) -> tuple[str, int] | None:
    """The device and number in mlx5_0/1, or None if the text is not of that form."""
    match = _LOCAL_PORT.fullmatch(text)
    return (match[1], int(match[2])) if match else None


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
