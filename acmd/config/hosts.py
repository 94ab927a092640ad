"""ibacm_hosts.data, which gives peers' GIDs. All of it is kept in memory, so its size is limited."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import takewhile
from pathlib import Path

from acmd.config.addresses import read_address
from acmd.config.lines import Problems, read_words, surplus
from acmd.wire.address import Address
from acmd.wire.ib import FULL_MEMBER, Gid, gid_text, parse_gid, parse_pkey, partition

MAX_HOSTS = 500_000  # ten for each port of a full subnet, in at most 200 MB

_STARTS_HEADING = re.compile(r"\[(\]|pkey|$)", re.IGNORECASE)
_HEADING = re.compile(r"\[ ?(pkey ?= ?(?P<pkey>[^ \]]+) ?)?\]", re.IGNORECASE)
_NUMBER = re.compile(r"0x[0-9a-f]+|[0-9]+", re.IGNORECASE)
_IN_BYTES = re.compile(r"[0-9a-f]{2}(:[0-9a-f]{2})+", re.IGNORECASE)
_IPV4_MAPPED = b"\0\0\xff\xff"
_MULTICAST = 0xFF


@dataclass(frozen=True)
class Hosts:
    """The file's entries: those for every partition, and those under a heading that names one."""

    everywhere: dict[Address, Gid] = field(default_factory=dict)
    by_partition: dict[int, dict[Address, Gid]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.everywhere) + sum(len(section) for section in self.by_partition.values())

    def in_partition(self, pkey: int) -> Mapping[Address, Gid]:
        section = self.by_partition.get(partition(pkey))
        return ChainMap(section, self.everywhere) if section else self.everywhere

    def entries(self) -> Iterator[tuple[int | None, Address, Gid]]:
        """Every entry, after the P_Key of its heading or None."""
        for address, gid in self.everywhere.items():
            yield None, address, gid
        for number, section in self.by_partition.items():
            for address, gid in section.items():
                yield FULL_MEMBER | number, address, gid


class TooManyHosts(Exception):
    """The file is over its limit, and none of it is used."""


@lru_cache(maxsize=16)  # a host's lines follow one another, and can share one GID
def _read_gid(text: str) -> Gid:
    """A port's GID is a subnet prefix and a port GUID. Several other things are valid IPv6 text too."""
    if _IN_BYTES.fullmatch(text):
        raise ValueError(f"{text} is a GUID or a link address in bytes; give the GID, as in fe80::2:c903:0:1a07")
    gid = parse_gid(text)
    prefix, guid = gid[:8], gid[8:]
    if "." in text or (not any(prefix) and guid.startswith(_IPV4_MAPPED)):
        raise ValueError(f"{text} holds an IPv4 address, as a RoCE GID does; give the InfiniBand port's GID")
    if "%" in text or gid[0] == _MULTICAST or not any(guid):
        raise ValueError(f"{text} is not the GID of a port")
    if not any(prefix):
        raise ValueError(f"{text} has no subnet prefix; give the whole GID, as in fe80::2:c903:0:1a07")
    return gid


def _left_over(words: list[str]) -> list[str]:
    """The words after an entry. Files for ibacm's SSA provider may add IPoIB's queue pair number and flags."""
    numbers = list(takewhile(_NUMBER.fullmatch, words[2:4]))
    return words[2 + len(numbers) :]


def _section(hosts: Hosts, words: list[str]) -> dict[Address, Gid]:
    heading = _HEADING.fullmatch(" ".join(words))
    if not heading:
        raise ValueError("expected a heading, as in: [pkey = 0x8001]")
    if not heading["pkey"]:
        return hosts.everywhere
    return hosts.by_partition.setdefault(partition(parse_pkey(heading["pkey"])), {})


def read_hosts(path: Path, problems: Problems) -> Hosts:
    hosts = Hosts()
    section: dict[Address, Gid] | None = hosts.everywhere
    count = 0
    for line, words in read_words(path, problems):
        if _STARTS_HEADING.match(words[0]):
            try:
                section = _section(hosts, words)
            except ValueError as error:
                problems.add(path, line, f"{error}; the entries under this line are not used")
                section = None
        elif section is not None:
            count -= len(section)
            try:
                _add_entry(section, words)
            except ValueError as error:
                problems.add(path, line, error)
            count += len(section)
        if count > MAX_HOSTS:
            raise TooManyHosts(f"{path}:{line}: over the limit of {MAX_HOSTS} addresses; shorten the file")
    return hosts


def _add_entry(section: dict[Address, Gid], words: list[str]) -> None:
    """Raises ValueError for what is wrong with the line, even if it was good enough to add."""
    if len(words) < 2:
        raise ValueError("expected an address and a GID, as in: 10.1.0.7 fe80::2:c903:0:1a07")
    address = read_address(words[0])
    gid = _read_gid(words[1])
    old = section.get(address, gid)
    section[address] = gid
    if left_over := _left_over(words):
        raise ValueError(surplus(left_over))
    if old != gid:
        raise ValueError(f"{address} was {gid_text(old)} above; this line wins")
