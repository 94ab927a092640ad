"""The lab's nodes: names, addresses and cabling all follow from a node's number. Node 0 carries the subnet manager."""

import ipaddress
from collections.abc import Iterable

HOSTS_PER_LEAF, SPINES = 32, 2
DEFAULT_PARTITION = "Default=0x7fff, ipoib : ALL=full;\n"


def node_name(number: int) -> str:
    return f"node{number:05d}" if number else "sm"


def node_ip(number: int) -> str:
    """An address that exists only inside the hosts' own network namespaces."""
    return str(ipaddress.ip_address("198.18.0.0") + number)


def node_ip6(number: int) -> str:
    return str(ipaddress.ip_address("2001:2::") + number)


def port_guid(number: int) -> int:
    return 0x0002C90300000001 + 2 * number


def node_gid(number: int) -> ipaddress.IPv6Address:
    return ipaddress.IPv6Address(0xFE80 << 112 | port_guid(number))


def hosts_file(numbers: Iterable[int]) -> str:
    """These nodes' IPv4 addresses and names, in the format of ibacm_hosts.data."""
    return "".join(f"{node_ip(n)} {node_gid(n)}\n{node_name(n)} {node_gid(n)}\n" for n in numbers)


def partition(pkey: int, full: Iterable[int], limited: Iterable[int] = ()) -> str:
    """A line of OpenSM's partitions.conf."""
    members = [f"{port_guid(n):#x}=full" for n in full] + [f"{port_guid(n):#x}=limited" for n in limited]
    return f"p{pkey:x}={pkey & 0x7FFF:#x} : {', '.join(members)};\n"


def topology(nodes: int) -> str:
    """A two-level fat tree in ibsim's format."""
    leaves = range(nodes // HOSTS_PER_LEAF + 1)
    text = [
        f'caguid={port_guid(n) - 1:#x}\nHca 1 "{node_name(n)}"\n'
        f'[1] "leaf{n // HOSTS_PER_LEAF}"[{n % HOSTS_PER_LEAF + 1}]\n'
        for n in range(nodes + 1)
    ]
    for leaf in leaves:
        below = range(leaf * HOSTS_PER_LEAF, min(nodes + 1, (leaf + 1) * HOSTS_PER_LEAF))
        links = [f'[{n % HOSTS_PER_LEAF + 1}] "{node_name(n)}"[1]' for n in below]
        links += [f'[{HOSTS_PER_LEAF + 1 + s}] "spine{s}"[{leaf + 1}]' for s in range(SPINES)]
        text.append(f'Switch {HOSTS_PER_LEAF + SPINES} "leaf{leaf}"\n' + "\n".join(links) + "\n")
    for s in range(SPINES):
        links = [f'[{leaf + 1}] "leaf{leaf}"[{HOSTS_PER_LEAF + 1 + s}]' for leaf in leaves]
        text.append(f'Switch {max(len(leaves), 2)} "spine{s}"\n' + "\n".join(links) + "\n")
    return "\n".join(text)
