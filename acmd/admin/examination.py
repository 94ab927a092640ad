"""`doctor`'s trials of one active port: all that the tests could only simulate."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from itertools import islice

from acmd.admin.reach import ECHOES_OFF, ping_from
from acmd.base.tasks import gather
from acmd.config.options import Options
from acmd.host.os.askers import Process
from acmd.lookup.errors import ResolveError
from acmd.lookup.terms import Terms
from acmd.node.active import ActivePort, Endpoint
from acmd.paths.keys import PathKey, TableKey, same_route
from acmd.paths.tables import paths_in
from acmd.paths.trials import TRANSPORT_TIMEOUT_S
from acmd.wire.control.diagnosis import Finding, Outcome
from acmd.wire.ib import NO_GID, UNICAST_LIDS, gid_text
from acmd.wire.path import DGID, dlid_of, pkey_of
from acmd.wire.question import Origin, Target
from acmd.wire.sa_records import acm_mgid, membership_query

TABLE_SAMPLES = 32
_PEERS_TRIED = 3
_REPORT = "report this, with acmctl doctor --json"


class Examination:
    """One run on one port. It owns the paths that it has been given on the way, which later checks use again."""

    def __init__(self, port: ActivePort, options: Options, asker: Process) -> None:
        self._port = port
        self._options = options
        self._asker = asker
        self._name = TableKey(port.info.gids[0], port.info.lid, port.default_pkey)
        self._peers: list[bytes] = []  # paths to other ports
        self.subnet_size = port.size.ports
        self.subnet_counted = port.size.counted

    def _finding(self, check: str, outcome: Outcome, text: str, remedy: str | None = None) -> Finding:
        return Finding(f"{self._port.info.device}/{self._port.info.number}", check, outcome, text, remedy)

    async def run(self, peers: list[Target], *, with_table: bool) -> list[Finding]:
        findings = await self._transports()
        if any(finding.outcome is Outcome.BROKEN for finding in findings):
            return [*findings, self._finding("the rest", Outcome.SKIPPED, "they need the SA")]
        checks: list[tuple[str, Callable[[], Awaitable[Finding]]]] = []
        checks += [("echo", partial(self._echo_named, peer)) for peer in peers] or [("echo", self._echo_any)]
        members = [endpoint for endpoint in self._port.endpoints.values() if endpoint.own.addresses]
        checks += [("multicast", partial(self._multicast, endpoint)) for endpoint in members]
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
                return await self._port.trials.transport(name, self._asker)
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
        silence = f"no reply from LID {self._port.info.sm_lid} in {TRANSPORT_TIMEOUT_S:.0f} s"
        if working := [other for other, seconds in took_s.items() if seconds is not None]:
            return finding(Outcome.WARNING, silence, f"set sa_transport {working[0]}, and {_REPORT}")
        return finding(Outcome.BROKEN, silence, "check the subnet manager with sminfo")

    async def _path_to_lid(self, lid: int) -> bytes | None:
        if lid not in UNICAST_LIDS or self._port.info.owns_lid(lid):
            return None
        return await self._port.trials.path(self._name.path_to(NO_GID)._replace(dlid=lid), self._asker)

    async def look_beyond(self, ports: int) -> None:
        """Find out whether the subnet has more than so many ports. An SM hands LIDs out from 1."""
        for number in (ports + 1, ports + ports // 8 + 2):
            is_open = not self.subnet_counted and self.subnet_size <= ports
            if is_open and await self._path_to_lid(number << self._port.info.lmc):
                self.subnet_size = number

    # ---- Echoes ----

    async def _find_peers(self) -> list[bytes]:
        """A few that clients have asked for, or else the ports that have the next LIDs, and the SM's."""
        info = self._port.info
        if not self._peers:
            asked_for = (
                entry for entry in self._port.paths.cache.singles.entries.values() if entry.origin is Origin.SA
            )
            others = (entry.path for entry in asked_for if not info.owns_lid(dlid_of(entry.path)))
            self._peers = list(islice(others, _PEERS_TRIED))
        if not self._peers:
            step = 1 << info.lmc
            for lid in dict.fromkeys((info.lid + step, info.lid - step, info.sm_lid)):
                if path := await self._path_to_lid(lid):
                    self._peers.append(path)
        return self._peers

    async def _echo_any(self) -> Finding:
        finding = partial(self._finding, "echo")
        if not self._port.paths.confirmations.enabled:
            return finding(Outcome.SKIPPED, ECHOES_OFF)
        if not (paths := await self._find_peers()):
            return finding(Outcome.SKIPPED, "no other port was found; name a peer")
        for path in paths:
            if (round_trip_s := await self._port.trials.echo(path, self._asker)) is not None:
                return finding(Outcome.OK, f"LID {dlid_of(path)} answered in {round_trip_s * 1000:.2f} ms")
        lids = ", ".join(str(dlid_of(path)) for path in paths)
        text = self._port.channels.troubles.get("echoes", f"no reply from LID {lids}, which may be switches")
        return finding(Outcome.WARNING, text, "name a Linux node that is up: acmctl doctor PEER")

    async def _echo_named(self, peer: Target) -> Finding:
        finding = partial(self._finding, "echo")
        echo = await ping_from(self._port, peer, self._name.pkey, self._asker)
        name = f"LID {peer.lid}" if peer.lid else gid_text(peer.gid)
        if echo.round_trip_s is not None:
            return finding(Outcome.OK, f"{name} answered in {echo.round_trip_s * 1000:.2f} ms")
        if echo.dlid is None:  # it may be on another rail
            return finding(Outcome.SKIPPED, f"{name}: {echo.failure}")
        remedy = f"paths stay right, but the SA must confirm them; if that is a Linux node, {_REPORT}"
        return finding(Outcome.WARNING, f"{name}: {echo.failure}", remedy)

    # ---- The multicast group ----

    async def _multicast(self, endpoint: Endpoint) -> Finding:
        finding = partial(self._finding, "multicast")
        place = f"partition {endpoint.pkey:#06x}"
        if endpoint.peers.refusal or not endpoint.peers.joined.is_set():
            cause, remedy = endpoint.peers.refusal or ("the group is not joined yet", "")
            return finding(Outcome.WARNING, f"{place}: {cause}", remedy or "try again, and see the log")
        mgid = acm_mgid(endpoint.pkey, self._options.min_rate_code, self._options.min_mtu_code)
        reply = await self._port.paths.ask(membership_query(mgid, self._name.sgid), Terms(asker=self._asker))
        if reply.status:
            text = f"{place}: the SA does not list this port in {gid_text(mgid)}"
            return finding(Outcome.WARNING, text, "systemctl restart acmd, to join again")
        return finding(Outcome.OK, f"{place}: a member of {gid_text(mgid)}")

    # ---- Tables ----

    async def _table(self) -> Finding:
        finding = partial(self._finding, "table")
        singly = "a launch then costs the SA a query a peer; check that ib_umad is loaded, and the SM's log"
        reply = await self._port.trials.table(self._name, self._asker)
        if not (paths := list(paths_in(reply)) if reply else []):
            return finding(Outcome.WARNING, "the SA gave no table", singly)
        samples = paths[:: -(-len(paths) // TABLE_SAMPLES)]
        differing = [gid_text(path[DGID]) for path in samples if not await self._is_confirmed(path)]
        if differing:
            text = f"{len(differing)} of {len(samples)} paths differ from single answers, as that to {differing[0]}"
            return finding(Outcome.BROKEN, text, f"try again, in case the fabric changed; then {_REPORT}")
        listed = {path[DGID] for path in paths}
        for peer in await self._find_peers():
            if peer[DGID] not in listed and await self._port.trials.path(self._name.path_to(peer[DGID]), self._asker):
                return finding(Outcome.WARNING, f"it has {len(paths)} paths, but lacks {gid_text(peer[DGID])}", singly)
        self.subnet_size = len(listed)
        self.subnet_counted = True
        return finding(Outcome.OK, f"{len(paths)} paths; all {len(samples)} that were asked for singly agree")

    async def _is_confirmed(self, listed: bytes) -> bool:
        key = PathKey(self._name.sgid, self._name.slid, pkey_of(listed), listed[DGID], dlid_of(listed))
        single = await self._port.trials.path(key, self._asker)
        if single is None or not same_route(listed, single, any_sl=True):
            return False
        return same_route(listed, single) or await self._port.trials.draws_sl(key, self._asker)

    # ---- QoS ----

    def _qos_and_troubles(self) -> list[Finding]:
        troubles = [self._finding("paths", Outcome.WARNING, *trouble) for trouble in self._port.paths.troubles()]
        return [self._finding("QoS", Outcome.OK, "on" if self._port.sa.qos else "off"), *troubles]
