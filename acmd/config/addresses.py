"""ibacm_addr.cfg, which names this node's endpoints, and ibacm_hosts.data, which gives peers' GIDs."""

from __future__ import annotations

from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from acmd.config.lines import Problems, read_words
from acmd.wire.address import Address
from acmd.wire.ib import NO_GID, Gid, gid_text, parse_gid, parse_pkey


class Assignment(NamedTuple):
    address: Address
    spelling: str
    device: str  # in lower case
    port: int
    pkey: int | None  # None: the first entry of the port's P_Key table


def read_assignments(path: Path, problems: Problems, *, allow_ips: bool) -> list[Assignment]:
    assignments = []
    for line, words in read_words(path, problems):
        try:
            if len(words) < 4:
                raise ValueError("expected an address, a device, a port and a P_Key, as in: node7 mlx5_0 1 default")
            text, device, port, pkey = words[:4]
            address = Address.parse(text)
            if address.is_ip and not allow_ips:
                raise ValueError(f"{text} is an IP address, which needs support_ips_in_addr_cfg 1")
            if not (port.isdecimal() and 0 < int(port) < 256):
                raise ValueError(f"{port!r} is not a port number from 1 to 255")
            chosen = None if pkey.lower() == "default" else parse_pkey(pkey)
            assignments.append(Assignment(address, text, device.lower(), int(port), chosen))
        except ValueError as error:
            problems.add(path, line, error)
    return assignments


def read_hosts(path: Path, problems: Problems) -> dict[Address, Gid]:
    hosts: dict[Address, Gid] = {}
    read_gid = lru_cache(maxsize=16)(parse_gid)  # a host's lines follow one another, and can share one GID
    for line, words in read_words(path, problems):
        if words[0].startswith("["):  # the SSA provider's partition headings; ibacm skips them too
            continue
        try:
            if len(words) < 2:
                raise ValueError("expected an address and a GID, as in: 10.1.0.7 fe80::2:c903:0:1a07")
            address, gid = Address.parse(words[0]), read_gid(words[1])
            if gid == NO_GID or gid[0] == 0xFF:
                raise ValueError(f"{words[1]} is not the GID of a port")
        except ValueError as error:
            problems.add(path, line, error)
            continue
        if hosts.get(address, gid) != gid:
            problems.add(path, line, f"{address} was {gid_text(hosts[address])} above; this line wins")
        hosts[address] = gid
    return hosts
