"""Destinations as people type and paste them: host lists, GUIDs in each tool's spelling, and HOST:PORT.

A function that is given text raises ValueError, with the cause, for what it cannot take.
"""

from __future__ import annotations

import itertools
import math
import re
import socket
from contextlib import suppress

from acmd.wire.ib import LINK_LOCAL_PREFIX, gid_text
from acmd.wire.question import LUSTRE_PORT, TCP_SERVICES, host_of_nid

TCP_PORTS = range(1, 65536)

# A GUID, as ibstat, OpenSM's log, UFM and ibv_devinfo write it. UFM names a port by adding its number.
# Without 0x it needs 13 digits, since containers have host names of 12.
_GUID = re.compile(
    r"(?:guid:)?(?:0x([0-9a-f]{9,16})|([0-9a-f]{13,16})|((?:[0-9a-f]{4}:){3}[0-9a-f]{4})|((?:[0-9a-f]{2}:){7}[0-9a-f]{2}))"
    r"(?:_[0-9]{1,3})?"
)
# A GID without its colons, and IPoIB's hardware address, which is a queue pair and then a GID.
_PLAIN_GID = re.compile(r"(?:0x)?([0-9a-f]{32})|(?:[0-9a-f]{2}:){4}((?:[0-9a-f]{2}:){15}[0-9a-f]{2})")
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]{1,8}")
_IN_BRACKETS = re.compile(r"\[([^\[\]]*:[^\[\]]*)\](?::([\w-]+))?")
_WITH_PORT = re.compile(r"(?!(?:lid|ip|gid|name|guid):[^:]+$)((?:(?:lid|ip|name|guid):)?[^:]+):([\w-]+)", re.IGNORECASE)


def destinations(text: str) -> list[str]:
    """Each destination in one argument. A GUID becomes the GID that names its port in any subnet."""
    names = []
    for word in text.split() or [""]:
        names += [word] if _IN_BRACKETS.fullmatch(word) else expand(word)
    return list(map(_checked, names))


def as_gid(text: str) -> str | None:
    """The GID that a GUID or a hardware address stands for, or None if the text is neither."""
    for form, prefix in ((_GUID, LINK_LOCAL_PREFIX), (_PLAIN_GID, b"")):
        if match := form.fullmatch(text.lower()):
            digits = "".join(filter(None, match.groups())).replace(":", "")
            gid = prefix + int(digits, 16).to_bytes(16 - len(prefix), "big")
            return gid_text(gid) if gid.startswith(LINK_LOCAL_PREFIX) else f"gid:{gid_text(gid)}"
    return None


def _checked(dest: str) -> str:
    host, port = split_port(dest)
    if gid := as_gid(host):
        return f"[{gid}]:{port}" if port else gid
    if host.lower().startswith("name:") or host_of_nid(host):
        return dest
    if _NUMBER.fullmatch(host.lower()):
        raise ValueError(f"{host[:80]!r} is only a number; for a LID, write lid:{host[:80]}")
    if "/" in host:
        raise ValueError(f"{host[:80]!r} is no peer; leave out a prefix length, and give a local port with --source")
    if "%" in host:
        address, _, interface = host[:80].partition("%")
        raise ValueError(f"for {host[:80]!r}, write ip:{address} --source {interface}")
    return dest


def split_port(dest: str) -> tuple[str, int | None]:
    """The host and the TCP port in HOST:PORT or [ADDRESS]:PORT. Any other destination has no port."""
    match = _IN_BRACKETS.fullmatch(dest) or _WITH_PORT.fullmatch(dest)
    if not match:
        return dest, None
    if match[2] and not (re.fullmatch("[0-9]{1,5}", match[2]) and int(match[2]) in TCP_PORTS):
        raise ValueError(f"{match[2][:80]} in {dest[:80]!r} is not a TCP port; give a number, such as 20049 for NFS")
    return match[1], int(match[2]) if match[2] else None


def service_of(dest: str) -> int | None:
    """The service ID that the destination implies: that of its port, or Lustre's for a NID."""
    host, port = split_port(dest)
    if port is None and host_of_nid(host):
        port = LUSTRE_PORT
    return TCP_SERVICES + port if port else None


def readings(dest: str) -> list[str]:
    """What the daemon can be asked for a destination: each IP address of a host name, and last the text itself."""
    text, _ = split_port(dest)
    host = host_of_nid(text) or text
    addresses = []
    if ":" not in host and not host.replace(".", "").isdigit():
        with suppress(OSError, ValueError):
            addresses = [f"ip:{info[4][0]}" for info in socket.getaddrinfo(host, None, type=socket.SOCK_DGRAM)]
    return [*dict.fromkeys(addresses), text]


def is_nameless(dest: str) -> bool:
    """Whether a destination is a GID or a LID, which tells the reader nothing. An IPv6 address counts as a GID."""
    with suppress(ValueError):  # A client's name in the history may be any text.
        dest, _ = split_port(dest)
    return ":" in dest and not dest.lower().startswith(("ip:", "name:")) and "@" not in dest


# ---- Host lists ----

MAX_NAMES = 100_000
_ITEM = re.compile(r"(?:[^,\[\]]|\[[^\[\]]*\])+")
_SPAN = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")


def _spans(group: str) -> list[tuple[range, int]]:
    """Each run of numbers, with the width that they are padded to."""
    spans = []
    for text in group.split(","):
        match = _SPAN.fullmatch(text.strip())
        numbers = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not (match and numbers):
            raise ValueError(f"[{group}] is not a list of rising ranges, such as [01-64,70]")
        spans.append((numbers, len(match[1])))
    return spans


def expand(text: str) -> list[str]:
    """The names in a host list as Slurm and pdsh write it: node[01-64,70],login1."""
    items, names = _ITEM.findall(text), list[str]()
    if not items or ",".join(items) != text.strip(","):
        raise ValueError(f"{text!r} is empty, or its brackets do not match")
    for item in items:
        parts = re.split(r"[\[\]]", item.strip())
        groups = [_spans(group) for group in parts[1::2]]
        if len(names) + math.prod(sum(len(numbers) for numbers, _ in group) for group in groups) > MAX_NAMES:
            raise ValueError(f"{text!r} stands for more than {MAX_NAMES} names")
        choices = [[f"{n:0{width}}" for numbers, width in group for n in numbers] for group in groups]
        for chosen in itertools.product(*choices):
            parts[1::2] = chosen
            names.append("".join(parts))
    return names
