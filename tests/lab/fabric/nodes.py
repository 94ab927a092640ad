"""The lab's nodes: names and addresses follow from a node's number. Node 0 carries the subnet manager."""

import ipaddress
from collections.abc import Iterable

DEFAULT_PREFIX = 0xFE80 << 48
DEFAULT_PARTITION = "Default=0x7fff, ipoib : ALL=full;\n"
LIMITED_DEFAULT_PARTITION = "Default=0x7fff, ipoib : ALL=limited, SELF=full;\n"


def node_name(number: int) -> str:
    return f"node{number:05d}" if number else "sm"


def node_ip(number: int) -> str:
    """An address that exists only inside the hosts' own network namespaces."""
    return str(ipaddress.ip_address("198.18.0.0") + number)


def node_ip6(number: int) -> str:
    return str(ipaddress.ip_address("2001:2::") + number)


def port_guid(number: int) -> int:
    return 0x0002C90300000001 + 2 * number


def node_gid(number: int, prefix: int = DEFAULT_PREFIX) -> ipaddress.IPv6Address:
    return ipaddress.IPv6Address(prefix << 64 | port_guid(number))


def hosts_file(numbers: Iterable[int]) -> str:
    """These nodes' IPv4 addresses and names, in the format of ibacm_hosts.data."""
    return "".join(f"{node_ip(n)} {node_gid(n)}\n{node_name(n)} {node_gid(n)}\n" for n in numbers)


def route_heading(node: int, lid: int) -> str:
    """What precedes a node's rows in the output of OpenSM's dump_pr plug-in."""
    return f'Channel Adapter {port_guid(node):#018x}, base LID {lid}, "node, {node}", port 1\n# LID : SL : MTU : RATE\n'


def partition(pkey: int, full: Iterable[int], limited: Iterable[int] = ()) -> str:
    """An entry of OpenSM's partitions.conf. It reads each line into a small buffer, so each member has its own."""
    members = [f"{port_guid(n):#x}=full" for n in full] + [f"{port_guid(n):#x}=limited" for n in limited]
    return f"p{pkey:x}={pkey & 0x7FFF:#x} : " + ",\n".join(members) + ";\n"


def guid2lid(lids: dict[int, int]) -> str:
    """OpenSM's file of that name, which gives these nodes these LIDs."""
    return "".join(f"{port_guid(node):#018x} {lid:#06x} {lid:#06x}\n\n" for node, lid in lids.items())
