"""ibacm_hosts.data, which gives peers' GIDs. It is the one file that is kept whole, so its memory is bounded."""

from __future__ import annotations

import math
import re
from functools import lru_cache
from itertools import takewhile
from pathlib import Path

from acmd.config.addresses import read_address
from acmd.config.lines import Problems, read_words, surplus
from acmd.wire.address import Address
from acmd.wire.ib import Gid, gid_text, parse_gid

MAX_HOSTS = 500_000  # ten for each port of a full subnet
BYTES_PER_HOST = 400  # the longest name with a GID of its own, at the moment when the dictionary grows

_HEADING = re.compile(r"\[ ?(pkey ?= ?(?P<pkey>[^ \]]+) ?)?\]", re.IGNORECASE)
_NUMBER = re.compile(r"0x[0-9a-f]+|[0-9]+", re.IGNORECASE)
_MULTICAST = 0xFF


class TooManyHosts(Exception):
    """The file does not fit, and none of it is used."""


@lru_cache(maxsize=16)  # a host's lines follow one another, and can share one GID
def _read_gid(text: str) -> Gid:
    gid = parse_gid(text)
    if "%" in text or gid[0] == _MULTICAST or not any(gid[8:]):
        raise ValueError(f"{text} is not the GID of a port")
    return gid


def _left_over(words: list[str]) -> list[str]:
    """The SSA provider's files may go on with IPoIB's queue pair number and flags, which are no part of a path."""
    numbers = list(takewhile(_NUMBER.fullmatch, words[2:4]))
    return words[2 + len(numbers) :]


def read_hosts(path: Path, problems: Problems, room_bytes: float = math.inf) -> dict[Address, Gid]:
    most = int(min(MAX_HOSTS, room_bytes / BYTES_PER_HOST))
    try:
        return _read_entries(path, problems, most)
    except MemoryError:
        pass  # raising from here would keep the entries alive, in the traceback
    raise TooManyHosts(f"{path}: does not fit in memory, and is not used; shorten it, or raise acmd's memory limit")


def _read_entries(path: Path, problems: Problems, most: int) -> dict[Address, Gid]:
    hosts: dict[Address, Gid] = {}
    for line, words in read_words(path, problems):
        if words[0].startswith("[") and _HEADING.fullmatch(" ".join(words)):
            continue
        try:
            if len(words) < 2:
                raise ValueError("expected an address and a GID, as in: 10.1.0.7 fe80::2:c903:0:1a07")
            address = read_address(words[0])
            gid = _read_gid(words[1])
        except ValueError as error:
            problems.add(path, line, error)
            continue
        if left_over := _left_over(words):
            problems.add(path, line, surplus(left_over))
        if hosts.get(address, gid) != gid:
            problems.add(path, line, f"{address} was {gid_text(hosts[address])} above; this line wins")
        hosts[address] = gid
        if len(hosts) > most:
            remedy = "shorten it" if most == MAX_HOSTS else "shorten it, or raise acmd's memory limit"
            raise TooManyHosts(
                f"{path}: has over {most} addresses, all that there is room for, and is not used; {remedy}"
            )
    return hosts
