"""`doctor`: checks of each port, of named peers and of the node. They change no setting and no cache."""

from __future__ import annotations

import os
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice

from acmd.admin.explain import ECHOES_OFF, Pinger
from acmd.admin.names import Names
from acmd.admin.reports import Reporter
from acmd.admin.statistics import CHECK_THE_LINK, too_slow_for_group
from acmd.base.tasks import gather
from acmd.config.options import Options
from acmd.host.interfaces import Network
from acmd.host.net.rdma_netlink import listening_inodes, try_a_reply
from acmd.host.os.askers import Process
from acmd.lookup.errors import ResolveError
from acmd.lookup.terms import Terms
from acmd.node.active import ActivePort, Endpoint
from acmd.node.node import Node
from acmd.paths.fetcher import paths_in, records_in
from acmd.paths.keys import PathKey, TableKey, same_route
from acmd.paths.uncached import TRANSPORT_TIMEOUT_S
from acmd.wire.address import IPV4, IPV6
from acmd.wire.control.diagnosis import NODE, Finding, Outcome, PingReport
from acmd.wire.ib import NO_GID, RATE_GBPS, UNICAST_LIDS, gid_text, parse_gid
from acmd.wire.path import DGID, PathRecord, dlid_of, pkey_of
from acmd.wire.question import Origin, Question, Target
from acmd.wire.sa import path_query
from acmd.wire.sa_records import acm_mgid, membership_query

TABLE_SAMPLES = 32
_PEERS_TRIED = 3
_ENTRIES_SEARCHED = 64  # for those peers; single answers come first, and a table may be huge
_REPORT = "report this, with acmctl doctor --json"


class _PortDoctor:
    """The checks of one active port. Later checks use the peers that an earlier one has found."""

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
        self.subnet_size = port.size.ports
        self.subnet_counted = port.size.counted

    def _finding(self, check: str, outcome: Outcome, text: str, remedy: str | None = None) -> Finding:
        return Finding(f"{self._info.device}/{self._info.number}", check, outcome, text, remedy)

    async def check(self, *, with_echo: bool, with_table: bool) -> list[Finding]:
        findings = await self._transports()
        self.sa_answers = not any(finding.outcome is Outcome.BROKEN for finding in findings)
        if not self.sa_answers:
            return [*findings, self._finding("the rest", Outcome.SKIPPED, "they need the SA")]
        checks: list[tuple[str, Callable[[], Awaitable[Finding]]]] = [("speed", self._speed)]
        if with_echo:
            checks.append(("echo", self._echo))
        members = [endpoint for endpoint in self._port.endpoints.values() if endpoint.own.addresses]
        checks += [("multicast", partial(self._multicast, endpoint)) for endpoint in members]
        in_use = dict.fromkeys([self._port.default_endpoint, *members])
        checks += [("sharing", partial(self._sharing, endpoint.pkey)) for endpoint in in_use]
        if with_table:
            checks.append(("table", self._table))
        for name, check in checks:
            try:
                findings.append(await check())
            except ResolveError as error:
                cause, remedy = error.trouble
                findings.append(self._finding(name, Outcome.BROKEN, cause, remedy or "try again"))
        return findings + self._qos_and_troubles()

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
            trouble = self._port.channels.troubles.get("verbs transport" if name == "verbs" else "path tables")
            module = "ib_uverbs" if name == "verbs" else "ib_umad"
            return finding(Outcome.WARNING, trouble or "it is not open", f"modprobe {module}, and restart acmd")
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

    async def look_beyond(self, ports: int) -> None:
        """Find out whether the subnet has more than so many ports. An SM hands LIDs out from 1."""
        for number in (ports + 1, ports + ports // 8 + 2):
            in_doubt = self.sa_answers and not self.subnet_counted and self.subnet_size <= ports
            if in_doubt and await self._path_to_lid(number << self._info.lmc):
                self.subnet_size = number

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
            return self._finding("speed", Outcome.WARNING, text, CHECK_THE_LINK)
        return self._finding("speed", Outcome.OK, text)

    # ---- The multicast group ----

    async def _multicast(self, endpoint: Endpoint) -> Finding:
        finding = partial(self._finding, "multicast")
        place = f"partition {endpoint.pkey:#06x}"
        if endpoint.peers.refusal or not endpoint.peers.joined.is_set():
            cause, remedy = (
                too_slow_for_group(self._info, self._options)
                or endpoint.peers.refusal
                or ("the group is not joined yet", "")
            )
            return finding(Outcome.WARNING, f"{place}: {cause}", remedy or "try again, and see the log")
        mgid = acm_mgid(endpoint.pkey, self._options.min_rate_code, self._options.min_mtu_code)
        reply = await self._paths.ask(membership_query(mgid, self._name.sgid), Terms(asker=self._asker))
        if reply.status:
            text = f"{place}: the SA does not list this port in {gid_text(mgid)}"
            return finding(Outcome.WARNING, text, "systemctl restart acmd, to join again")
        return finding(Outcome.OK, f"{place}: a member of {gid_text(mgid)}")

    # ---- Tables ----

    async def _sharing(self, pkey: int) -> Finding:
        finding = partial(self._finding, "sharing")
        if self._options.share_tables == "no":
            return finding(Outcome.SKIPPED, "share_tables is off")
        if not self._paths.confirmations.enabled:
            return finding(Outcome.SKIPPED, f"{ECHOES_OFF}, and a shared path needs an echo")
        if trouble := await self._paths.sharing.group(pkey).try_out():
            cause, remedy = too_slow_for_group(self._info, self._options) or trouble
            return finding(Outcome.WARNING, f"partition {pkey:#06x}: {cause}", remedy)
        return finding(Outcome.OK, f"partition {pkey:#06x}: a packet to the group came back")

    async def _table(self) -> Finding:
        finding = partial(self._finding, "table")
        singly = "a launch then costs the SA a query a peer; check that ib_umad is loaded, and the SM's log"
        reply = await self._uncached.table(self._name, self._asker)
        if not (paths := paths_in(records_in(reply))):
            return finding(Outcome.WARNING, "the SA gave no table", singly)
        samples = paths[:: -(-len(paths) // TABLE_SAMPLES)]
        differing = [gid_text(path[DGID]) for path in samples if not await self._is_confirmed(path)]
        if differing:
            text = f"{len(differing)} of {len(samples)} paths differ from single answers, as that to {differing[0]}"
            return finding(Outcome.BROKEN, text, f"try again, in case the fabric changed; then {_REPORT}")
        listed = {path[DGID] for path in paths}
        for peer in await self._find_peers():
            if peer[DGID] not in listed and await self._uncached.path(self._name.path_to(peer[DGID]), self._asker):
                return finding(Outcome.WARNING, f"it has {len(paths)} paths, but lacks {gid_text(peer[DGID])}", singly)
        self.subnet_size = len(listed)
        self.subnet_counted = True
        return finding(Outcome.OK, f"{len(paths)} paths; all {len(samples)} that were asked for singly agree")

    async def _is_confirmed(self, listed: bytes) -> bool:
        key = PathKey(self._name.sgid, self._name.slid, pkey_of(listed), listed[DGID], dlid_of(listed))
        single = await self._uncached.path(key, self._asker)
        if single is None or not same_route(listed, single, any_sl=True):
            return False
        return same_route(listed, single) or await self._uncached.draws_sl(key, self._asker)

    # ---- QoS ----

    def _qos_and_troubles(self) -> list[Finding]:
        troubles = [
            self._finding("paths", Outcome.WARNING, cause, remedy or "see the log")
            for cause, remedy in self._paths.troubles()
        ]
        return [self._finding("QoS", Outcome.OK, "on" if self._port.sa.qos else "off"), *troubles]


@dataclass(frozen=True)
class Doctor:
    node: Node
    network: Network
    pinger: Pinger
    names: Names
    reporter: Reporter
    netlink: socket.socket | None  # on which the kernel is served

    async def check(self, peers: list[Target], asker: Process, *, with_table: bool) -> list[Finding]:
        await self.node.settle()
        options = self.node.settings.options
        ports = {port: _PortDoctor(port, options, asker) for port in self.node.directory.active}
        checks = (partial(each.check, with_echo=not peers, with_table=with_table) for each in ports.values())
        findings = [finding for of_port in await gather(checks) for finding in of_port]
        findings += self._idle_ports()
        if any(each.sa_answers for each in ports.values()):
            for of_peer in await gather(partial(self._peer, peer, asker) for peer in peers):
                findings += of_peer
        for kind in (IPV4, IPV6):
            if finding := await self._neighbours(kind, ports):
                findings.append(finding)
        return [*findings, self._registration(), *self._complaints()]

    async def _peer(self, peer: Target, asker: Process) -> list[Finding]:
        report = await self.pinger.ping(Question(dest=peer.address, dgid=peer.gid, dlid=peer.lid), asker)
        gids = [parse_gid(report.peer_gid)] if report.peer_gid and not peer.address else []
        named = await self.names.find(gids, asker, ask_sa=True)
        return list(_peer_findings(f"{report.dest} ({named[0].name})" if named else report.dest, report))

    def _idle_ports(self) -> Iterator[Finding]:
        node = self.node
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

    async def _neighbours(self, kind: int, ports: dict[ActivePort, _PortDoctor]) -> Finding | None:
        """Check that the kernel's neighbour table has room for every port of the subnet, on each interface."""
        table = await self.network.neighbour_table(kind)
        interfaces = {checked: count for port, checked in ports.items() if (count := _interfaces(port, kind))}
        if not (table and interfaces):
            return None
        for checked in interfaces:
            with suppress(ResolveError):
                await checked.look_beyond(table.limit // sum(interfaces.values()))
        needed = sum(checked.subnet_size * count for checked, count in interfaces.items())
        counted = all(checked.subnet_counted for checked in interfaces)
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

    def _registration(self) -> Finding:
        finding = partial(Finding, NODE, "netlink")
        if self.reporter.simulated:
            return finding(Outcome.SKIPPED, "the subnet is simulated")
        if self.netlink is None:
            text = "the kernel's path queries are not served, so they go straight to the SA"
            return finding(Outcome.WARNING, text, "load ib_core, and restart acmd with CAP_NET_ADMIN")
        try:
            try_a_reply()
            inodes = listening_inodes()
        except OSError as error:
            text = f"the kernel refuses our replies: {error.strerror}"
            return finding(Outcome.BROKEN, text, "run acmd with CAP_NET_ADMIN, in the host's network namespace")
        if os.fstat(self.netlink.fileno()).st_ino not in inodes:
            text = "our socket is not among those that get the kernel's queries"
            return finding(Outcome.BROKEN, text, "check that acmd.socket has ListenNetlink=rdma 4")
        if len(inodes) > 1:
            text = "another program gets the kernel's queries too, and the first reply counts"
            return finding(Outcome.BROKEN, text, "find it with ss -f netlink -ap | grep rdma")
        return finding(Outcome.OK, "the kernel asks acmd alone, and takes its replies")

    def _complaints(self) -> Iterator[Finding]:
        for text in self.node.settings.problems:
            yield Finding(NODE, "settings", Outcome.WARNING, text, "mend the file and reload, or restart if it says so")
        for cause, remedy in self.reporter.notes:
            yield Finding(NODE, "start-up", Outcome.WARNING, cause, remedy or "mend that, and restart acmd")
        if faults := self.reporter.status().faults:
            yield Finding(NODE, "daemon", Outcome.WARNING, f"{faults} internal error(s)", "report the trace in the log")


def _peer_findings(subject: str, report: PingReport) -> Iterator[Finding]:
    """A peer is broken if no local port has a path to it. Otherwise each port that has one reports its echo."""
    with_path = [echo for echo in report.echoes if echo.dlid]
    if not with_path:
        cause = report.failure or " or ".join(dict.fromkeys(echo.failure or "" for echo in report.echoes))
        remedy = f"check that peer's port and cable, and see acmctl explain {report.dest}"
        yield Finding(subject, "peer", Outcome.BROKEN, cause, remedy)
    for echo in with_path:
        finding = partial(Finding, subject, "echo")
        place = f"from {echo.device}/{echo.port} in partition {echo.pkey:#06x}"
        if echo.round_trip_s is not None:
            yield finding(Outcome.OK, f"{place}: answered in {echo.round_trip_s * 1000:.2f} ms")
        elif echo.failure == ECHOES_OFF:
            yield finding(Outcome.SKIPPED, f"{place}: {ECHOES_OFF}")
        else:
            remedy = f"paths stay right, but the SA must confirm them; if that is a Linux node, {_REPORT}"
            yield finding(Outcome.WARNING, f"{place}: {echo.failure}", remedy)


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
