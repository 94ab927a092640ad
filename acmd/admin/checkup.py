"""`doctor`'s findings about the node's ports, and about its neighbour tables."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from acmd.admin.examination import Examination
from acmd.admin.reach import Reach
from acmd.base.tasks import gather
from acmd.host.interfaces import Network
from acmd.host.os.askers import Process
from acmd.lookup.errors import ResolveError
from acmd.node.active import ActivePort
from acmd.node.node import Node
from acmd.wire.address import IPV4, IPV6
from acmd.wire.control.diagnosis import NODE, Finding, Outcome
from acmd.wire.question import Question, Target


class Checkup:
    """Examines all active ports at once. It owns nothing."""

    def __init__(self, node: Node, network: Network, reach: Reach) -> None:
        self._node = node
        self._network = network
        self._reach = reach

    async def run(self, named: list[Target], asker: Process, *, with_table: bool) -> list[Finding]:
        await self._node.settle()
        found = await gather(partial(self._port_of, target, asker) for target in named)
        peers = list(dict.fromkeys(filter(None, found)))
        unknown = [target for target, port in zip(named, found, strict=True) if not port]
        ports = {port: Examination(port, self._node.settings.options, asker) for port in self._node.directory.active}
        of_ports = await gather(partial(each.run, peers, with_table=with_table) for each in ports.values())
        findings = [finding for of_port in of_ports for finding in of_port]
        sa_answers = not any(finding.outcome is Outcome.BROKEN for finding in findings)
        findings += self._idle_ports()
        for target in unknown:
            findings.append(
                Finding(NODE, "peer", Outcome.WARNING, f"{target.address} was not found", "see acmctl explain")
            )
        for kind in (IPV4, IPV6):
            if finding := await self._neighbours(kind, ports, may_ask=sa_answers):
                findings.append(finding)
        return findings

    async def _port_of(self, target: Target, asker: Process) -> Target | None:
        if not target.address:
            return target
        with suppress(ResolveError):
            return Target(gid=await self._reach.gid_of(Question(dest=target.address), asker))
        return None

    def _idle_ports(self) -> Iterator[Finding]:
        node = self._node
        for port in node.adapters.ports:
            name = f"{port.info.device}/{port.info.number}"
            if not port.info.infiniband:
                yield Finding(name, "link", Outcome.SKIPPED, "it is Ethernet")
            elif port.trouble:
                cause, remedy = port.trouble
                if node.is_broken(port):
                    yield Finding(name, "link", Outcome.BROKEN, cause, remedy or "see dmesg")
                else:
                    yield Finding(name, "link", Outcome.SKIPPED, "it has never been active")
        for name, fault in node.adapters.faults.items():
            yield Finding(name, "adapter", Outcome.BROKEN, fault, "see dmesg")
        if not (node.adapters.faults or any(port.info.infiniband for port in node.adapters.ports)):
            yield Finding(
                NODE, "adapter", Outcome.BROKEN, "there is no InfiniBand port", "check the driver with ibstat"
            )

    async def _neighbours(self, kind: int, ports: dict[ActivePort, Examination], *, may_ask: bool) -> Finding | None:
        """A job may talk to every port of the subnet, over each interface."""
        table = await self._network.neighbour_table(kind)
        interfaces = {examination: count for port, examination in ports.items() if (count := _interfaces(port, kind))}
        if not (table and interfaces):
            return None
        for examination in interfaces if may_ask else ():
            with suppress(ResolveError):
                await examination.look_beyond(table.limit // sum(interfaces.values()))
        needed = sum(examination.subnet_size * count for examination, count in interfaces.items())
        counted = all(examination.subnet_counted for examination in interfaces)
        text = (
            f"the {'IPv4' if kind == IPV4 else 'IPv6'} table holds {table.limit} entries, "
            f"and the subnet can need {needed}{'' if counted else ' or more, to judge by its LIDs'}"
        )
        if table.overflows:
            text += f"; it has overflowed {table.overflows} time(s)"
        if needed <= table.limit and not table.overflows:
            return Finding(NODE, "neighbours", Outcome.OK, text)
        enough = 1 << (2 * max(needed, table.limit)).bit_length()
        remedy = f"sysctl -w {table.setting}={enough}, and gc_thresh2 to half of that"
        return Finding(NODE, "neighbours", Outcome.WARNING, text, remedy)


def _interfaces(port: ActivePort, kind: int) -> int:
    """How many have a routable address of that kind."""
    return len(
        {
            own.interface.ifindex
            for endpoint in port.endpoints.values()
            for address, own in endpoint.own.addresses.items()
            if own.interface and address.kind == kind and not address.is_link_local
        }
    )
