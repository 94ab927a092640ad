"""`doctor`: the node's verdict, and the tests that go beyond it by sending packets.

They test each port, each peer that is named, and the node. They change no setting and no cache.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice, repeat
from typing import NamedTuple

import trio

from acmd.addresses.launch import LAUNCH_NEIGHBOURS, room_in
from acmd.admin.explain import ECHOES_OFF, NO_PATH, Tracer
from acmd.admin.health import CHECK_THE_LINK, raise_limit, table_title, too_slow_for_group
from acmd.admin.names import Names
from acmd.admin.reports import Reporter
from acmd.base.tasks import gather
from acmd.config.options import Options
from acmd.host.identity import system_facts
from acmd.host.interfaces import Network
from acmd.host.net.rdma_netlink import try_a_reply
from acmd.host.os.askers import Process
from acmd.lookup.errors import ResolveError
from acmd.lookup.terms import Terms
from acmd.node.active import NO_ACM_ON_TRIAL, ActivePort, Endpoint
from acmd.node.node import Node
from acmd.paths.fetcher import NO_TABLE, paths_in, records_in
from acmd.paths.finder import POLICY, UNKNOWN_SWITCH
from acmd.paths.group import SharingGroup
from acmd.paths.keys import PathKey, TableKey, same_route
from acmd.paths.qos import Verdict
from acmd.paths.uncached import TRANSPORT_TIMEOUT_S
from acmd.wire.address import IPV4, IPV6
from acmd.wire.control.diagnosis import (
    NODE,
    Diagnose,
    Diagnosis,
    Finding,
    Outcome,
    PingReport,
    RunningOption,
    only_on_ethernet,
)
from acmd.wire.control.status import SPEED
from acmd.wire.ib import FULL_MEMBER, NO_GID, RATE_GBPS, UNICAST_LIDS, gid_text, parse_gid
from acmd.wire.path import DGID, PathRecord, dlid_of, pkey_of
from acmd.wire.question import LUSTRE_PORT, TCP_SERVICES, Origin, Qos, Question, Target, local_port_text
from acmd.wire.sa import NO_RECORDS, path_query, status_text
from acmd.wire.sa_records import acm_mgid, leave_request, membership_query
from acmd.wire.text import Trouble

TABLE_SAMPLES = 32
_PEERS_TRIED = 3
_PORTS_IF_UNKNOWN = 1024  # Then only limits as low as Linux's defaults get a warning.
_ENTRIES_SEARCHED = 64  # for those peers; single answers come first, and a table may be huge
_REPORT = "report this, with acmctl doctor --json"
# These are the questions that the kernel puts for each. A policy that exists is likely to name one of them.
_SERVICES = {
    "Lustre": Qos(TCP_SERVICES + LUSTRE_PORT, qos_class=0),
    "NFS": Qos(TCP_SERVICES + 20049, qos_class=0),
    "NVMe-oF": Qos(TCP_SERVICES + 4420, qos_class=0),
    "iSER": Qos(TCP_SERVICES + 3260, qos_class=0),
    "an ephemeral TCP port": Qos(TCP_SERVICES + 50000, qos_class=0),
    "IPoIB": Qos(traffic_class=0),
}
_REMEDIES = {
    "adapter": "see dmesg",
    "link": "see dmesg",
    "settings": "mend the file and reload, or restart if it says so",
    "start-up": "mend that, and restart acmd",
}


class _PortDoctor:
    """The tests of one active port. Later tests use the peers that an earlier one has found."""

    def __init__(self, port: ActivePort, options: Options, asker: Process) -> None:
        self._port = port
        self._info = port.info
        self._paths = port.paths
        self._uncached = port.uncached
        self._options = options
        self._asker = asker
        self._name = TableKey(port.info.gids[0], port.info.lid, port.default_pkey)
        self._peers: list[bytes] = []  # paths to other ports
        self.sa_answers = False
        self._counted_ports: int | None = None

    @property
    def subnet_size(self) -> tuple[int | None, bool]:
        """The number of ports, if anything is known of it, and whether they were counted."""
        size = self._port.size
        if self._counted_ports:
            return self._counted_ports, True
        return size.ports if size.counted or size.highest_lid else None, size.counted

    def _finding(
        self, check: str, outcome: Outcome, text: str, remedy: str | None = None, pkey: int | None = None
    ) -> Finding:
        return Finding(self._info.name, check, outcome, text, remedy, pkey=pkey)

    async def test(self, *, with_echo: bool, with_table: bool) -> list[Finding]:
        findings = await self._transports()
        self.sa_answers = not any(finding.outcome is Outcome.BROKEN for finding in findings)
        if not self.sa_answers:
            return [*findings, self._finding("the rest", Outcome.SKIPPED, "they need the SA")]
        findings += [await self._outcome("switch", self._switch), await self._outcome("QoS", self._qos)]
        findings.append(await self._outcome(SPEED, self._speed))
        if with_echo:
            findings.append(await self._outcome("echo", self._echo))
        members = [endpoint for endpoint in self._port.endpoints.values() if endpoint.own.addresses]
        in_use = dict.fromkeys([self._port.default_endpoint, *members])
        of_groups = [partial(self._outcome, "multicast", partial(self._multicast, each)) for each in members]
        of_groups += [partial(self._outcome, "sharing", partial(self._sharing, each.pkey)) for each in in_use]
        findings += await gather(of_groups)
        if with_table:
            findings.append(await self._outcome("table", self._table))
        return findings

    async def _outcome(self, name: str, test: Callable[[], Awaitable[Finding]]) -> Finding:
        try:
            return await test()
        except ResolveError as error:
            cause, remedy = error.trouble
            return self._finding(name, Outcome.BROKEN, cause, remedy or "try again")

    # ---- The SA ----

    async def _transports(self) -> list[Finding]:
        sa = self._port.sa

        async def try_one(name: str) -> float | None:
            try:
                return await self._uncached.transport(name, self._asker)
            except ResolveError:
                return None

        took_s = dict(zip(sa.channels, await gather(partial(try_one, name) for name in sa.channels), strict=True))
        return [self._transport(name, took_s) for name in ("verbs", "umad")]

    def _transport(self, name: str, took_s: dict[str, float | None]) -> Finding:
        finding = partial(self._finding, f"SA over {name}")
        if self._options.sa_transport not in ("auto", name):
            return finding(Outcome.SKIPPED, f"sa_transport is {self._options.sa_transport}")
        if name not in took_s:
            return finding(Outcome.SKIPPED, "it could not be opened")
        if (seconds := took_s[name]) is not None:
            return finding(Outcome.OK, f"answered in {seconds * 1000:.1f} ms")
        silence = f"no reply from LID {self._info.sm_lid} in {TRANSPORT_TIMEOUT_S:.0f} s"
        if working := [other for other, seconds in took_s.items() if seconds is not None]:
            return finding(Outcome.WARNING, silence, f"set sa_transport {working[0]}, and {_REPORT}")
        return finding(Outcome.BROKEN, silence, "check the subnet manager with sminfo")

    async def _path_to_lid(self, lid: int) -> bytes | None:
        if lid not in UNICAST_LIDS or self._info.owns_lid(lid):
            return None
        return await self._uncached.path(self._name.path_to(NO_GID)._replace(dlid=lid), self._asker)

    # ---- The switch and the QoS policy, which decide whether tables are shared ----

    def _limit(self, trouble: Trouble) -> Trouble | None:
        return trouble if trouble in self._paths.launch_limits() else None

    async def _switch(self) -> Finding:
        finding = partial(self._finding, "switch")
        switch = self._port.switch
        with trio.move_on_after(2 * self._options.sa_timeout_s + 1):  # The SA may ignore both of its requests.
            await switch.first_try.wait()
        if switch.lid is None:
            limit = self._limit(UNKNOWN_SWITCH)
            return finding(Outcome.WARNING, *limit) if limit else finding(Outcome.SKIPPED, "the SA does not name it")
        highest = self._port.size.highest_lid
        size = f"the subnet's LIDs go up to {highest}" if highest else "the SA does not give the subnet's highest LID"
        return finding(Outcome.OK, f"it has LID {switch.lid}, and {size}")

    async def _qos(self) -> Finding:
        finding = partial(self._finding, "QoS")
        qos = self._paths.qos
        peers = await self._find_peers() if self._port.sa.qos else []
        await qos.find_out(self._asker).outcome()
        if qos.verdict is Verdict.OFF:
            return finding(Outcome.OK, "off")
        if qos.verdict is Verdict.POLICY:
            limit = self._limit(POLICY)
            return finding(Outcome.WARNING, *limit) if limit else finding(Outcome.OK, "on, with a policy")
        if qos.verdict is Verdict.UNTESTED or not peers:
            return finding(Outcome.SKIPPED, "on, but no other port was found with which to test for a policy")
        if service := await self._service_that_differs(peers[0]):
            text = f"acmd has found no policy, but the SA gives {service} a path of its own, so it may get a wrong one"
            return finding(Outcome.BROKEN, text, f"run acmctl flush, in case the policy is new; if it stays, {_REPORT}")
        return finding(Outcome.OK, f"on, with no policy: {len(_SERVICES)} well-known services get the same path")

    async def _service_that_differs(self, peer: bytes) -> str | None:
        """The plain path is asked for again after a difference, since the fabric may have changed in between."""
        key = PathKey(self._name.sgid, self._name.slid, pkey_of(peer), peer[DGID], 0)
        plain = await self._uncached.path(key, self._asker)
        for name, qos in _SERVICES.items():
            path = await self._uncached.path(key._replace(qos=qos), self._asker)
            if plain and not (path and same_route(plain, path)):
                last, plain = plain, await self._uncached.path(key, self._asker)
                if plain and same_route(last, plain):
                    return name
        return None

    # ---- Echoes ----

    async def _find_peers(self) -> list[bytes]:
        """Paths to a few other ports: those that clients have asked for, or else the next LIDs and the SM's."""
        info = self._info
        if not self._peers:
            cached = islice(self._paths.cache.entries(), _ENTRIES_SEARCHED)
            asked_for = (entry for _, entry in cached if entry.origin is Origin.SA)
            others = (entry.path for entry in asked_for if not info.owns_lid(dlid_of(entry.path)))
            self._peers = list(islice(others, _PEERS_TRIED))
        if not self._peers:
            step = 1 << info.lmc
            for lid in dict.fromkeys((info.lid + step, info.lid - step, info.sm_lid)):
                if path := await self._path_to_lid(lid):
                    self._peers.append(path)
        return self._peers

    async def _echo(self) -> Finding:
        finding = partial(self._finding, "echo")
        if not self._paths.confirmations.enabled:
            return finding(Outcome.SKIPPED, ECHOES_OFF)
        if not (paths := await self._find_peers()):
            return finding(Outcome.SKIPPED, "no other port was found; name a peer")
        for path in paths:
            if (round_trip_s := await self._uncached.echo(path, self._asker)) is not None:
                return finding(Outcome.OK, f"LID {dlid_of(path)} answered in {round_trip_s * 1000:.2f} ms")
        lids = ", ".join(str(dlid_of(path)) for path in paths)
        text = self._port.channels.troubles.get("echoes", f"no reply from LID {lids}, which may be switches")
        return finding(Outcome.WARNING, text, "name a Linux node that is up: acmctl doctor PEER")

    # ---- The link ----

    async def _speed(self) -> Finding:
        """A slow link makes all of its paths slow. So it is compared with each peer's path to itself."""
        own = RATE_GBPS.get(self._info.rate_code, 0)
        rates = []
        for peer in await self._find_peers():
            query = path_query(PathRecord(dgid=peer[DGID], sgid=peer[DGID]))
            reply = await self._paths.ask(query, Terms(asker=self._asker))
            if not reply.status:
                rates.append(PathRecord.decode(reply.data).rate_gbps or 0)
        faster = [rate for rate in rates if rate > own]
        text = f"the link runs at {own:g} Gb/s"
        if own and 2 * len(faster) > len(rates):
            text += f", and {len(faster)} of {len(rates)} other ports at {min(faster):g} or more"
            return self._finding(SPEED, Outcome.WARNING, text, CHECK_THE_LINK)
        return self._finding(SPEED, Outcome.OK, text)

    # ---- The multicast group ----

    @asynccontextmanager
    async def _sharing_group(self, pkey: int) -> AsyncIterator[SharingGroup]:
        """A trial leaves its group again. It first stops asking to join, or a late request would undo that."""
        group = self._paths.sharing.group(pkey)
        try:
            yield group
        finally:
            if self._options.on_trial:
                group.stop()
                with trio.CancelScope(shield=True):
                    await self._paths.ask(leave_request(group.mgid, self._name.sgid), Terms(self._asker))

    async def _multicast(self, endpoint: Endpoint) -> Finding:
        finding = partial(self._finding, "multicast", pkey=endpoint.pkey)
        if self._options.on_trial:
            return finding(Outcome.SKIPPED, "ibacm's group is left to ibacm")
        if endpoint.peers.refusal:  # The node's verdict has the cause.
            return finding(Outcome.SKIPPED, "the group is not joined")
        if not endpoint.peers.joined.is_set():
            return finding(Outcome.WARNING, "the group is not joined yet", "try again, and see the log")
        mgid = acm_mgid(endpoint.pkey, self._options.min_rate_code, self._options.min_mtu_code)
        status = (await self._paths.ask(membership_query(mgid, self._name.sgid), Terms(self._asker))).status
        if status == NO_RECORDS:
            text = f"the SA does not list this port in {gid_text(mgid)}"
            return finding(Outcome.WARNING, text, "systemctl restart acmd, to join again")
        if status:
            return finding(Outcome.SKIPPED, f"the SA does not say who is in {gid_text(mgid)}: {status_text(status)}")
        return finding(Outcome.OK, f"a member of {gid_text(mgid)}")

    # ---- Tables ----

    async def _sharing(self, pkey: int) -> Finding:
        finding = partial(self._finding, "sharing", pkey=pkey)
        if self._options.share_tables == "no":
            return finding(Outcome.SKIPPED, "share_tables is off")
        if not self._paths.confirmations.enabled:
            return finding(Outcome.SKIPPED, f"{ECHOES_OFF}, and a shared path needs an echo")
        if not pkey & FULL_MEMBER:
            return finding(Outcome.SKIPPED, "a limited member shares no table")
        async with self._sharing_group(pkey) as group:
            trouble = await group.try_out()
        if trouble:
            cause, remedy = too_slow_for_group(self._info, self._options) or trouble
            return finding(Outcome.WARNING, cause, remedy)
        return finding(Outcome.OK, "a packet to the group came back")

    async def _table(self) -> Finding:
        finding = partial(self._finding, "table")
        singly = "a launch then costs the SA a query a peer; see the SM's log"
        reply = await self._uncached.table(self._name, self._asker)
        if not (paths := paths_in(b"".join(records_in(reply))) if reply else []):
            return finding(Outcome.WARNING, *NO_TABLE)
        samples = paths[:: -(-len(paths) // TABLE_SAMPLES)]
        differing = [gid_text(path[DGID]) for path in samples if not await self._is_confirmed(path)]
        if differing:
            text = f"{len(differing)} of {len(samples)} paths differ from single answers, as that to {differing[0]}"
            return finding(Outcome.BROKEN, text, f"try again, in case the fabric changed; then {_REPORT}")
        listed = {path[DGID] for path in paths}
        for peer in await self._find_peers():
            if peer[DGID] not in listed and await self._uncached.path(self._name.path_to(peer[DGID]), self._asker):
                return finding(Outcome.WARNING, f"it has {len(paths)} paths, but lacks {gid_text(peer[DGID])}", singly)
        self._counted_ports = len(listed)
        return finding(Outcome.OK, f"{len(paths)} paths; all {len(samples)} that were asked for singly agree")

    async def _is_confirmed(self, listed: bytes) -> bool:
        key = PathKey(self._name.sgid, self._name.slid, pkey_of(listed), listed[DGID], dlid_of(listed))
        single = await self._uncached.path(key, self._asker)
        if single is None or not same_route(listed, single, any_sl=True):
            return False
        return same_route(listed, single) or await self._uncached.draws_sl(key, self._asker)


@dataclass(frozen=True)
class Doctor:
    node: Node
    network: Network
    tracer: Tracer
    names: Names
    reporter: Reporter

    async def diagnose(self, command: Diagnose, asker: Process, options: tuple[RunningOption, ...]) -> Diagnosis:
        before = asker.sa_requests
        await self.node.settle()
        tested = await self._test(command, asker)
        status = await self.reporter.fresh_status()
        faults = (fault.as_finding() for fault in self.reporter.health.faults())
        known = [replace(each, remedy=each.remedy or _remedy(each)) for each in faults]
        failed = {(each.subject, each.check) for each in known}
        findings = [each for each in tested if each.outcome.is_bad or (each.subject, each.check) not in failed] + known
        subjects = {subject: at for at, subject in enumerate(dict.fromkeys(each.subject for each in findings))}
        findings.sort(key=lambda each: (each.subject == NODE, subjects[each.subject]))
        devices = [*dict.fromkeys(port.info.device for port in self.node.adapters.ports), *self.node.adapters.faults]
        return Diagnosis(tuple(findings), asker.sa_requests - before, status, options, system_facts(devices))

    async def _test(self, command: Diagnose, asker: Process) -> list[Finding]:
        dests = [command.dest] if isinstance(command.dest, str) else command.dest or ()
        peers = [
            _Peer(dest, self.tracer.targets.parse(dest), self.tracer.targets.parse_all(addresses))
            for dest, addresses in zip(dests, chain(command.addresses, repeat(())), strict=False)
        ]
        options = self.node.settings.options
        ports = {port: _PortDoctor(port, options, asker) for port in self.node.directory.active}
        tests = (partial(each.test, with_echo=not peers, with_table=command.table) for each in ports.values())
        findings = [*chain(*await gather(tests)), *self._idle_ports()]
        if any(each.sa_answers for each in ports.values()):
            findings += chain(*await gather(partial(self._peer, peer, asker) for peer in peers))
        else:
            findings += [Finding(peer.text, "peer", Outcome.SKIPPED, "no port reaches the SA") for peer in peers]
        for kind in (IPV4, IPV6):
            if finding := await self._neighbours(kind, ports):
                findings.append(finding)
        return [*findings, self._replies()]

    async def _peer(self, peer: _Peer, asker: Process) -> list[Finding]:
        """Each of a host name's addresses that is on InfiniBand is a rail. If there is none, it may be an ACM name."""
        reports = await gather(partial(self.tracer.ping, _question(each), asker) for each in peer.addresses)
        if rails := [report for report in reports if report.on_infiniband]:
            return [finding for each in rails for finding in _peer_findings(f"{each.dest} ({peer.text})", each)]
        question = _question(peer.target)
        report = await self.tracer.ping(question, asker)
        on_ethernet = only_on_ethernet(peer.text, [each.dest for each in reports]) if reports else None
        if self.node.settings.options.on_trial and question.dest and not question.dest.is_ip and not report.gid:
            cause = on_ethernet.cause if on_ethernet else "it is no host name"
            return [Finding(peer.text, "peer", Outcome.SKIPPED, f"{cause}, and {NO_ACM_ON_TRIAL}")]
        if on_ethernet and not report.gid:
            return [Finding(peer.text, "peer", Outcome.BROKEN, *on_ethernet)]
        gids = [parse_gid(report.peer_gid)] if report.peer_gid and not question.dest else []
        named = await self.names.find(gids, asker, ask_sa=True)
        subject = f"{report.dest} ({named[0].name})" if named else report.dest
        return list(_peer_findings(subject, report, partial(self.tracer.blame, question)))

    def _idle_ports(self) -> Iterator[Finding]:
        for port in self.node.adapters.ports:
            if not port.info.infiniband:
                yield Finding(port.info.name, "link", Outcome.SKIPPED, "it is Ethernet")
            elif port.trouble:
                text = "it is starting" if port.starting_since is not None else "it has never been active"
                yield Finding(port.info.name, "link", Outcome.SKIPPED, text)

    async def _neighbours(self, kind: int, ports: dict[ActivePort, _PortDoctor]) -> Finding | None:
        """The kernel's neighbour table must have room for every port of the subnet, on each interface."""
        table = await self.network.neighbour_table(kind)
        interfaces = {checked: count for port, checked in ports.items() if (count := _interfaces(port, kind))}
        if not (table and interfaces):
            return None
        sizes = {checked: checked.subnet_size for checked in interfaces}
        needed = sum((sizes[checked][0] or _PORTS_IF_UNKNOWN) * count for checked, count in interfaces.items())
        text = f"{table_title(kind)} holds {table.limit} entries, and "
        if any(ports is None for ports, _ in sizes.values()):
            text += "the subnet's size is not known"
        elif all(counted for _, counted in sizes.values()):
            text += f"the subnet can need {needed}"
        else:
            text += f"the subnet can need {needed}, to judge by its LIDs"
        if table.overflows:
            text += f"; it has overflowed {table.overflows} time(s) since the boot"
        overhears = kind == IPV4 and self.node.settings.options.overhear_arp
        may_overhear = overhears and needed > LAUNCH_NEIGHBOURS * sum(interfaces.values())
        if needed <= table.limit:
            if not may_overhear or needed <= room_in(table._replace(entries=0)):
                return Finding(NODE, "neighbours", Outcome.OK, text)
            text += "; that leaves too little room to spare a launch its ARP broadcasts"
        remedy = f"{raise_limit(table, needed)}, and put that in /etc/sysctl.d"
        return Finding(NODE, "neighbours", Outcome.WARNING, text, remedy)

    def _replies(self) -> Finding:
        finding = partial(Finding, NODE, "netlink")
        if self.reporter.simulated:
            return finding(Outcome.SKIPPED, "the subnet is simulated")
        if self.reporter.health.netlink is None:
            return finding(Outcome.SKIPPED, "this process does not serve the kernel")
        try:
            try_a_reply()
        except OSError as error:
            text = f"the kernel refuses our replies: {error.strerror}"
            return finding(Outcome.BROKEN, text, "run acmd with CAP_NET_ADMIN, in the host's network namespace")
        return finding(Outcome.OK, "the kernel asks acmd alone, and takes its replies")


class _Peer(NamedTuple):
    text: str
    target: Target
    addresses: list[Target]  # those that the system's resolver has for it, if it is a host name


def _question(peer: Target) -> Question:
    return Question(dest=peer.address, dgid=peer.gid, dlid=peer.lid)


def _remedy(finding: Finding) -> str:
    """For a problem that has no remedy of its own."""
    return _REMEDIES.get(finding.check, "see the log")


def _peer_findings(
    subject: str, report: PingReport, blame: Callable[[Trouble], Trouble] = lambda trouble: trouble
) -> Iterator[Finding]:
    """A peer is broken if its address is of no use or no local port has a path to it. Each echo is a finding too."""
    tried = [echo for echo in report.echoes if echo.pkey]  # The others are from our own ports that are down.
    if report.failure:
        yield Finding(subject, "peer", Outcome.BROKEN, report.failure, report.remedy or f"acmctl explain {report.dest}")
    elif not any(echo.dlid for echo in tried):
        cause = " or ".join(dict.fromkeys(echo.failure or "" for echo in tried))
        remedy = next((echo.remedy for echo in tried if echo.remedy), "check that peer's port, cable and partitions")
        yield Finding(subject, "peer", Outcome.BROKEN, *blame(Trouble(cause, remedy)))
        return
    for echo in tried:
        finding = partial(Finding, subject, "echo", port=local_port_text(echo.device, echo.port), pkey=echo.pkey)
        if echo.round_trip_s is not None:
            yield finding(Outcome.OK, f"answered in {echo.round_trip_s * 1000:.2f} ms")
        elif echo.failure in (ECHOES_OFF, NO_PATH):
            yield finding(Outcome.SKIPPED, echo.failure)
        else:
            remedy = f"paths stay right, but the SA must confirm them; if that is a Linux node, {_REPORT}"
            yield finding(Outcome.WARNING, echo.failure or "", echo.remedy or remedy)


def _interfaces(port: ActivePort, kind: int) -> int:
    """How many of the port's interfaces have a routable address of that kind."""
    return len(
        {
            own.interface.ifindex
            for endpoint in port.endpoints.values()
            for address, own in endpoint.own.addresses.items()
            if own.interface and address.kind == kind and not address.is_link_local
        }
    )
