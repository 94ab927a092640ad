"""ibacm_addr.cfg, which names this node's endpoints, and the way in which any file spells an address."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from acmd.config.lines import Problems, read_words, surplus
from acmd.wire.address import Address
from acmd.wire.ib import parse_pkey

MAX_ASSIGNMENTS = 65536

_NAME = re.compile(r"\w[\w.+@/-]*")
_DEVICE = re.compile(r"\w[\w.-]*")
_RANGE_OR_PATTERN = re.compile(r"\d+(\.[\dxX-]+){3,}")
_WITH_PREFIX = re.compile(r"([\d.]+|.*:.*)/[\d.]+")


class Assignment(NamedTuple):
    address: Address
    spelling: str
    device: str  # in lower case
    port: int
    pkey: int | None  # None: the first entry of the port's P_Key table


def read_address(text: str) -> Address:
    """One address or name. On the wire anything is a name; in a file, a list or a mistyped address must not be."""
    if _WITH_PREFIX.fullmatch(text):
        raise ValueError(f"{text!r} has a prefix length; give one address, without it")
    address = Address.parse(text)
    if address.is_ip:
        if "%" in text:
            raise ValueError(f"{text!r} has a zone; give the address without it")
        return address
    parts = text.split(".")
    one_part_is_wrong = len(parts) == 4 and sum(part.isdigit() for part in parts) == 3
    if one_part_is_wrong or _RANGE_OR_PATTERN.fullmatch(text):
        raise ValueError(f"{text!r} is not a valid IP address")
    if not _NAME.fullmatch(text):
        raise ValueError(f"{text!r} is not one name or IP address; leave out quotes, and give each a line of its own")
    return address


def _read_assignment(words: list[str], *, allow_ips: bool) -> Assignment:
    if len(words) < 4:
        raise ValueError("expected an address, a device, a port and a P_Key, as in: node7 mlx5_0 1 default")
    text, device, port, pkey = words[:4]
    address = read_address(text)
    if address.is_ip and not allow_ips:
        raise ValueError(f"{text} is an IP address, which needs support_ips_in_addr_cfg 1")
    if not _DEVICE.fullmatch(device):
        raise ValueError(f"{device!r} is not the name of a device, such as mlx5_0")
    if not (port.isdecimal() and 0 < int(port) < 256):
        raise ValueError(f"{port!r} is not a port number from 1 to 255")
    chosen = None if pkey.lower() == "default" else parse_pkey(pkey)
    return Assignment(address, text, device.lower(), int(port), chosen)


def read_assignments(path: Path, problems: Problems, *, allow_ips: bool) -> list[Assignment]:
    assignments: list[Assignment] = []
    for line, words in read_words(path, problems):
        if len(assignments) == MAX_ASSIGNMENTS:
            problems.add(path, line, f"over {MAX_ASSIGNMENTS} addresses; the rest is not read")
            break
        try:
            assignments.append(_read_assignment(words, allow_ips=allow_ips))
        except ValueError as error:
            problems.add(path, line, error)
            continue
        if words[4:]:
            problems.add(path, line, surplus(words[4:]))
    return assignments
