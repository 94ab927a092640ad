"""Paths as the stock programs give them on a lab host. `sa_path` is the truth that every test holds acmd to."""

import json
import re
import sys
from collections.abc import Iterable

from tests.lab import getaddrinfo
from tests.lab.client import PathRecord
from tests.lab.fabric.host import Host
from tests.lab.fabric.nodes import node_gid

KERNEL_PATH_FLAGS = 0x2B  # the kernel uses no other path
AS_AF_IB = {"flags": getaddrinfo.RAI_FAMILY | getaddrinfo.RAI_NUMERICHOST, "family": getaddrinfo.AF_IB}


def saquery(host: Host, *arguments: object) -> list[dict[str, str]]:
    """The records that saquery prints. The wire neither counts these requests nor applies faults to them."""
    port = next(port for port in host.ports if port.active and port.node is not None)
    done = host.run("LAB_OBSERVER=1", "saquery", "-C", port.device, "-P", port.number, *arguments)
    assert done.returncode == 0, done.stderr
    records = done.stdout.split("Record dump:")[1:]
    return [dict(re.findall(r"^\s+(\w+)\.+(.*)$", record, re.MULTILINE)) for record in records]


def sa_paths(host: Host, **fields: object) -> list[PathRecord]:
    """The SA's paths with these fields; from the host's first port and in the default partition unless they say."""
    fields = {"sgid": host.gid, "pkey": 0xFFFF, "reversible": 1, "numb_path": 1} | fields
    records = saquery(host, "PR", *(word for name, value in fields.items() for word in (f"--{name}", value)))
    return [
        PathRecord(
            record["dgid"],
            record["sgid"],
            *(int(record[name], 0) for name in ("dlid", "slid", "pkey", "sl")),
            *(int(record[name], 0) & 0x3F for name in ("mtu", "rate", "pkt_life")),
            int(record["num_path_revers"], 0) >= 0x80,
        )
        for record in records
    ]


def sa_path(host: Host, node: int | None = None, **fields: object) -> PathRecord | None:
    """The SA's path to a node, or to `dlid=`; None if it has none."""
    if node is not None:
        fields["dgid"] = node_gid(node)
    return next(iter(sa_paths(host, **fields)), None)


def true_path(host: Host, node: int | None = None, **fields: object) -> PathRecord:
    """As `sa_path`, where there must be one: a lab that is broken must not agree with a daemon that refuses."""
    found = sa_path(host, node, **fields)
    assert found, f"the SA has no path from {host.name} to node {node} with {fields}"
    return found


def ib_acme_path(host: Host, *arguments: object) -> PathRecord | None:
    output = host.run("ib_acme", *arguments, timeout=20).stdout
    if not (shown := dict(re.findall(r"^  ([a-z ]+): (.*)$", output, re.MULTILINE))):
        return None
    numbers = (int(shown[name], 0) for name in ("dlid", "slid", "pkey", "sl", "mtu", "rate", "packet lifetime"))
    return PathRecord(shown["dgid"], shown["sgid"], *numbers, shown["reversible"] == "1")


def getaddrinfo_command(node: object, **hints: object) -> list[str]:
    return [
        sys.executable,
        "-I",
        getaddrinfo.__file__,
        str(node),
        *(f"--{name}={value}" for name, value in hints.items()),
    ]


def librdmacm_path(host: Host, node: object, **hints: object) -> PathRecord | None:
    """The route in rdma_getaddrinfo's first result; None where the program would go on to ask the kernel."""
    output = host.run(*getaddrinfo_command(node, **hints), timeout=20, check=True).stdout
    status, first, *_ = map(json.loads, output.splitlines())
    assert status == {"returned": 0}
    if not (route := bytes.fromhex(first["route"])):
        return None
    assert int.from_bytes(route[:4], sys.byteorder) == KERNEL_PATH_FLAGS
    return PathRecord.parse(route[8:])


def sa_answers(host: Host, nodes: Iterable[int], **fields: object) -> list[PathRecord | None]:
    """`sa_path` for many nodes, from one table."""
    by_gid = {found.dgid: found for found in sa_paths(host, **fields)}
    return [by_gid.get(str(node_gid(node))) for node in nodes]


def true_paths(host: Host, nodes: Iterable[int], **fields: object) -> list[PathRecord]:
    """`true_path` for many nodes, from one table."""
    found = sa_answers(host, nodes, **fields)
    assert all(found), f"the SA lacks a path from {host.name} with {fields}"
    return found
