"""What each command of the control socket does."""

from __future__ import annotations

import socket
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import trio

from acmd.admin.caches import ENTRIES_PER_TURN, Caches
from acmd.admin.control import Call, Handler
from acmd.admin.doctor import Doctor
from acmd.admin.explain import Pinger, explain
from acmd.admin.history import as_seen_by
from acmd.admin.metrics import render_metrics
from acmd.admin.names import Names
from acmd.admin.recorder import Recorder
from acmd.admin.reports import Reporter, Servers
from acmd.base.containers import batches
from acmd.base.tasks import gather
from acmd.config.options import Effect, OptionSource, changed_options
from acmd.config.settings import Settings
from acmd.host.interfaces import Network
from acmd.host.os import logs
from acmd.host.os.askers import command_of
from acmd.lookup.errors import ResolveError
from acmd.node.active import ActivePort
from acmd.node.node import Node
from acmd.node.resolver import Resolver
from acmd.wire.control.diagnosis import (
    MOST_PROCESSES,
    Activity,
    Diagnose,
    Diagnosis,
    GetActivity,
    GetConfig,
    LogLevel,
    Ping,
    PingReport,
    ProcessRequests,
    Reload,
    Reloaded,
    RunningOption,
    SaAccount,
    SetLogLevel,
)
from acmd.wire.control.entries import (
    AddressEntry,
    CacheEntry,
    Difference,
    Flush,
    Flushed,
    GetNames,
    ListCache,
    Listed,
    LookupReport,
    PeerName,
    Resolve,
    Verified,
    Verify,
    Warm,
    Warmed,
)
from acmd.wire.control.history import GetHistory, HistoryEntry, HistoryExtent, PastEvent
from acmd.wire.control.protocol import ControlError, Destinations, Refusal
from acmd.wire.control.status import GetMetrics, GetStatus, Probe, Probed, StatusReport
from acmd.wire.ib import gid_text, parse_gid, partition
from acmd.wire.question import Qos, Question, Target, parse_local_port, parse_target, port_text

PROBE_TIMEOUT_S = 1.5  # `acmctl check` must end within 3 s
OTHER_USERS = "(other users)"


def all_handlers(
    network: Network,
    node: Node,
    resolver: Resolver,
    reporter: Reporter,
    reload: Callable[[], Awaitable[list[str]]],
    netlink: socket.socket | None,
) -> list[Handler]:
    caches = Caches(node)
    targets = Targets(node, caches)
    pinger = Pinger(node, resolver, caches)
    names = Names(node)
    doctor = Doctor(node, network, pinger, names, reporter, netlink)
    state = StateCommands(node, reporter, reporter.servers, reporter.recorder, targets)
    lookups = LookupCommands(resolver, pinger, names, targets)
    cached = CacheCommands(caches, targets)
    settings = SettingsCommands(node, node.settings, reload)

    async def diagnose(command: Diagnose, call: Call[None]) -> Diagnosis:
        before = call.caller.sa_requests
        findings = await doctor.check(targets.parse_all(command.dest or ()), call.caller, with_table=command.table)
        cost = call.caller.sa_requests - before
        return Diagnosis(tuple(findings), cost, reporter.status(), tuple(settings.options()))

    return [
        Handler(GetStatus, state.status),
        Handler(GetActivity, state.activity),
        Handler(GetMetrics, state.metrics),
        Handler(Probe, state.probe),
        Handler(GetHistory, state.history),
        Handler(Resolve, lookups.resolve),
        Handler(Ping, lookups.ping),
        Handler(GetNames, lookups.find_names),
        Handler(ListCache, cached.cache),
        Handler(Verify, cached.verify),
        Handler(Flush, cached.flush),
        Handler(Warm, cached.warm),
        Handler(GetConfig, settings.config),
        Handler(Reload, settings.reload),
        Handler(SetLogLevel, settings.log_level),
        Handler(Diagnose, diagnose),
    ]


@dataclass(frozen=True)
class Targets:
    """Parses destinations. Only the node's subnet prefixes can tell a GID from an IPv6 address."""

    node: Node
    caches: Caches

    def parse(self, text: str) -> Target:
        prefixes = {port.info.gids[0][:8] for port in self.node.directory.active}
        try:
            return parse_target(text, prefixes)
        except ValueError as error:
            raise ControlError(Refusal.USAGE, str(error)) from None

    def parse_all(self, dest: str | tuple[str, ...]) -> list[Target]:
        return [self.parse(text) for text in ([dest] if isinstance(dest, str) else dest)]

    async def names_of(self, dest: Destinations) -> set[str] | None:
        """Every address and GID by which the destinations are known, or None if no destination was given."""
        if dest is None:
            return None
        names = set()
        for target in self.parse_all(dest):
            names.add(str(target.address) if target.address else port_text(target.gid, target.lid))
            names.update(map(gid_text, self.caches.gids_of(target)))
            await trio.lowlevel.checkpoint()
        return names


def below(limit: int, name: str, number: int | None) -> int:
    """Check that a number is in range, and return it, or 0 if it was not given."""
    if number is not None and not 0 <= number < limit:
        raise ControlError(Refusal.USAGE, f"{name} must be a number from 0 to {limit - 1}")
    return number or 0


@dataclass(frozen=True)
class StateCommands:
    """Tell how the daemon is, and how it has been."""

    node: Node
    reporter: Reporter
    servers: Servers
    recorder: Recorder
    targets: Targets

    async def status(self, command: GetStatus, call: Call[None]) -> StatusReport:
        return self.reporter.status()

    async def activity(self, command: GetActivity, call: Call[None]) -> Activity:
        """A caller who is not root sees all other users as one."""
        reader = None if call.is_privileged else call.caller.uid
        return Activity(self.reporter.status(), tuple(self._processes(reader)), tuple(self._accounts(reader)))

    def _processes(self, reader: int | None) -> Iterator[ProcessRequests]:
        shown: Counter[int] = Counter()
        hidden = 0
        for (pid, uid), count in self.servers.requests_by_process().items():
            if not pid or reader in (None, uid):
                shown[pid] += count
            else:
                hidden += count
        for pid, count in shown.most_common(MOST_PROCESSES):
            name = command_of(pid) if pid else "(TCP)"
            yield ProcessRequests(pid, name or "?", count)
        if hidden:
            yield ProcessRequests(0, OTHER_USERS, hidden)

    def _accounts(self, reader: int | None) -> Iterator[SaAccount]:
        hidden = 0
        for who, requests in self.recorder.accounts.busiest(trio.current_time()):
            if reader is None or who.uid in (None, reader):
                yield SaAccount(who.command, who.uid, who.user, who.job, requests)
            else:
                hidden += requests
        if hidden:
            yield SaAccount(OTHER_USERS, None, None, None, hidden)

    async def metrics(self, command: GetMetrics, call: Call[None]) -> str:
        return (await render_metrics(self.reporter.status)).decode()

    async def probe(self, command: Probe, call: Call[None]) -> Probed:
        """A health check cannot wait, so a caller who has no budget left gets the status alone."""
        deadline = trio.current_time() + PROBE_TIMEOUT_S
        with trio.move_on_at(deadline):
            await self.node.settle()

        async def answers(port: ActivePort) -> bool:
            with trio.move_on_at(deadline), suppress(ResolveError):
                return await port.paths.probe(call.caller)
            return False

        ports = self.node.directory.active if call.has_budget else []
        answered = await gather(partial(answers, port) for port in ports)
        silent = [port for port, answer in zip(ports, answered, strict=True) if not answer]
        return Probed(self.reporter.status(), tuple(str(port.sa.silence.of(port.info.label)) for port in silent))

    async def history(self, command: GetHistory, call: Call[HistoryEntry]) -> HistoryExtent:
        names = await self.targets.names_of(command.dest)
        history = self.recorder.history
        for batch in batches(history.entries(), ENTRIES_PER_TURN):
            await call.send_items(
                entry if call.is_privileged else as_seen_by(call.caller.uid, entry)
                for entry in batch
                if names is None or isinstance(entry, PastEvent) or not names.isdisjoint((entry.dest, entry.gid))
            )
        return HistoryExtent(self.recorder.started, history.dropped)


@dataclass(frozen=True)
class LookupCommands:
    """Put a question to the resolver or the fabric, on the caller's account."""

    resolver: Resolver
    pinger: Pinger
    names: Names
    targets: Targets

    async def resolve(self, command: Resolve, call: Call[None]) -> LookupReport:
        question = self._question(command)
        if command.service_id is not None:
            question = question._replace(qos=Qos(below(1 << 64, "service_id", command.service_id)))
        if command.no_cache:
            await call.wait_for_budget()
        report = await explain(self.resolver, question, call.caller, no_cache=command.no_cache)
        if command.suggest and report.error and call.has_budget:
            return replace(report, shared_pkey=await self.pinger.shared_partition(question, call.caller))
        return report

    async def ping(self, command: Ping, call: Call[None]) -> PingReport:
        question = self._question(command)
        await call.wait_for_budget()
        return await self.pinger.ping(question, call.caller)

    async def find_names(self, command: GetNames, call: Call[None]) -> tuple[PeerName, ...]:
        try:
            gids = [parse_gid(text) for text in command.gids]
        except ValueError as error:
            raise ControlError(Refusal.USAGE, str(error)) from None
        return tuple(await self.names.find(gids, call.caller, ask_sa=command.ask_sa and call.has_budget))

    def _question(self, command: Resolve | Ping) -> Question:
        dest = self.targets.parse(command.dest)
        port = parse_local_port(command.source) if command.source else None
        source = Target() if port or command.source is None else self.targets.parse(command.source)
        return Question(
            source=source.address,
            dest=dest.address,
            sgid=source.gid,
            dgid=dest.gid,
            slid=source.lid,
            dlid=dest.lid,
            pkey=below(1 << 16, "pkey", command.pkey),
            port=port,
        )


@dataclass(frozen=True)
class CacheCommands:
    """List the caches, or act on them."""

    caches: Caches
    targets: Targets

    async def cache(self, command: ListCache, call: Call[CacheEntry]) -> Listed:
        pkey = below(1 << 16, "pkey", command.pkey)
        names = await self.targets.names_of(command.dest)

        def matches(entry: CacheEntry) -> bool:
            return (
                command.kind in (None, entry.kind)
                and command.device in (None, entry.device)
                and command.origin in (None, entry.origin)
                and (not pkey or partition(entry.pkey or pkey) == partition(pkey))
                and (names is None or not names.isdisjoint(_names_in(entry)))
            )

        count = 0
        for batch in batches(self.caches.entries(), ENTRIES_PER_TURN):
            found = list(filter(matches, batch))
            await call.send_items(found)
            count += len(found)
        return Listed(count)

    async def verify(self, command: Verify, call: Call[Difference]) -> Verified:
        await call.wait_for_budget()
        return await self.caches.verify(
            lambda difference: call.send_items([difference]),
            call.send_progress,
            call.caller,
            only_sample=not call.is_privileged,
        )

    async def flush(self, command: Flush, call: Call[None]) -> Flushed:
        if command.dest is None:
            return self.caches.flush(None)
        results = []
        for target in self.targets.parse_all(command.dest):
            results.append(self.caches.flush(target))
            await trio.lowlevel.checkpoint()
        return Flushed(sum(each.paths for each in results), sum(each.addresses for each in results))

    async def warm(self, command: Warm, call: Call[None]) -> tuple[Warmed, ...]:
        return await self.caches.warm(call.send_progress, call.caller)


def _names_in(entry: CacheEntry) -> tuple[str, ...]:
    if isinstance(entry, AddressEntry):
        return entry.dest, entry.gid
    return entry.dest, entry.path.dgid, f"lid:{entry.path.dlid}"


@dataclass(frozen=True)
class SettingsCommands:
    """Show the settings, or change them."""

    node: Node
    first: Settings  # some options keep the values that the daemon started with until it restarts
    reload_files: Callable[[], Awaitable[list[str]]]

    async def config(self, command: GetConfig, call: Call[None]) -> tuple[RunningOption, ...]:
        return tuple(self.options())

    async def reload(self, command: Reload, call: Call[None]) -> Reloaded:
        problems = await self.reload_files()
        return Reloaded(tuple(problems), bad_lines=len(problems) - len(self._awaiting_restart()))

    async def log_level(self, command: SetLogLevel, call: Call[None]) -> LogLevel:
        logs.set_level(below(len(logs.LEVELS), "level", command.level))
        return LogLevel(command.level)

    def _awaiting_restart(self) -> list[str]:
        return changed_options(self.first.options, self.node.settings.options, Effect.AT_RESTART)

    def options(self) -> Iterator[RunningOption]:
        """The options that are in force, which are not always those in the files."""
        settings = self.node.settings
        waiting = self._awaiting_restart()
        for name, source in settings.sources.items():
            if name in waiting:
                running = self.first.sources[name]
                yield RunningOption(name, running.text, _place(running), after_restart=source.text or "unset")
            elif name == "log_level" and logs.current_level() != settings.options.log_level:
                yield RunningOption(name, str(logs.current_level()), "acmctl log-level")
            else:
                yield RunningOption(name, source.text, _place(source))


def _place(source: OptionSource) -> str:
    return f"{source.file}:{source.line}" if source.file else "default"
