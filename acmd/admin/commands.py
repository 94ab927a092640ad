"""What each command of the control socket does."""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import trio

from acmd.admin.caches import ENTRIES_PER_TURN, Caches
from acmd.admin.control import Call, Handler
from acmd.admin.doctor import Doctor
from acmd.admin.explain import Tracer
from acmd.admin.history import as_seen_by
from acmd.admin.listing import Peers, Selection, listing
from acmd.admin.metrics import render_metrics
from acmd.admin.names import Names
from acmd.admin.rates import slow_peers
from acmd.admin.recorder import Recorder
from acmd.admin.reports import Reporter, Servers
from acmd.admin.targets import Targets, below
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
    AlikeAddresses,
    AlikePaths,
    CacheItem,
    Compared,
    Difference,
    Flush,
    Flushed,
    GetNames,
    KnownNames,
    ListCache,
    Listed,
    ListSlow,
    LookupReport,
    PeerName,
    Resolve,
    SlowPeer,
    Verified,
    Verify,
    Warm,
    Warmed,
)
from acmd.wire.control.history import GetHistory, HistoryEntry, HistoryExtent, PastEvent
from acmd.wire.control.protocol import ControlError, Refusal
from acmd.wire.control.status import GetMetrics, GetStatus, Probe, Probed, StatusReport
from acmd.wire.ib import guid_of, parse_gid
from acmd.wire.question import TCP_SERVICES, Qos

PROBE_TIMEOUT_S = 1.5  # `acmctl check` must end within 3 s
OTHER_USERS = "(other users)"


def all_handlers(
    network: Network,
    node: Node,
    resolver: Resolver,
    names: Names,
    reporter: Reporter,
    reload: Callable[[], Awaitable[list[str]]],
) -> list[Handler]:
    caches = Caches(node)
    targets = Targets(node, network, caches)
    tracer = Tracer(node, network, resolver, targets)
    doctor = Doctor(node, network, tracer, names, reporter)
    state = StateCommands(node, reporter, reporter.servers, reporter.recorder, targets)
    lookups = LookupCommands(tracer, names, targets)
    cached = CacheCommands(caches, targets)
    settings = SettingsCommands(node, node.settings, reload)

    async def diagnose(command: Diagnose, call: Call[None]) -> Diagnosis:
        return await doctor.diagnose(command, call.caller, tuple(settings.options()))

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
        Handler(ListSlow, cached.slow),
        Handler(Verify, cached.verify),
        Handler(Flush, cached.flush),
        Handler(Warm, cached.warm),
        Handler(GetConfig, settings.config),
        Handler(Reload, settings.reload),
        Handler(SetLogLevel, settings.log_level),
        Handler(Diagnose, diagnose),
    ]


@dataclass(frozen=True)
class StateCommands:
    """Tell how the daemon is, and how it has been."""

    node: Node
    reporter: Reporter
    servers: Servers
    recorder: Recorder
    targets: Targets

    async def status(self, command: GetStatus, call: Call[None]) -> StatusReport:
        return await self.reporter.fresh_status()

    async def activity(self, command: GetActivity, call: Call[None]) -> Activity:
        """A caller who is not root sees all other users as one."""
        reader = None if call.is_privileged else call.caller.uid
        status = await self.reporter.fresh_status()
        return Activity(status, tuple(self._processes(reader)), tuple(self._accounts(reader)))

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
        return (await render_metrics(self.reporter.fresh_status)).decode()

    async def probe(self, command: Probe, call: Call[None]) -> Probed:
        """A health check cannot wait, so a caller who has no budget left gets the status alone."""
        deadline = trio.current_time() + PROBE_TIMEOUT_S
        with trio.move_on_at(deadline):
            await self.node.settle()

        async def answers(port: ActivePort) -> bool:
            with trio.move_on_at(deadline), suppress(ResolveError):
                return await port.paths.probe(call.caller)
            return False

        may_probe = call.has_budget
        ports = self.node.directory.active if may_probe else []
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.reporter.health.look)
            answered = await gather(partial(answers, port) for port in ports)
        silent = [port for port, answer in zip(ports, answered, strict=True) if not answer]
        unanswered = tuple(str(port.sa.silence.of(port.info.label)) for port in silent)
        return Probed(self.reporter.status(), unanswered, may_probe)

    async def history(self, command: GetHistory, call: Call[HistoryEntry]) -> HistoryExtent:
        names = await self.targets.names_of(command.dest)
        history = self.recorder.history
        for batch in batches(history.entries(), ENTRIES_PER_TURN):
            await call.send_items(
                entry if call.is_privileged else as_seen_by(call.caller.uid, entry)
                for entry in batch
                if names is None or isinstance(entry, PastEvent) or not names.isdisjoint((entry.dest, entry.gid))
            )
        asked_for = {entry.dest for entry in history.entries() if not isinstance(entry, PastEvent)}
        unknown = await self.targets.unknown_names(command.dest, asked_for)
        return HistoryExtent(self.recorder.started, history.dropped, unknown)


@dataclass(frozen=True)
class LookupCommands:
    """Put a question to the resolver or the fabric, on the caller's account."""

    tracer: Tracer
    names: Names
    targets: Targets

    async def resolve(self, command: Resolve, call: Call[None]) -> LookupReport:
        question = await self.targets.question(command.dest, command.source, command.pkey)
        if question.port and not question.pkey:
            question = question._replace(pkey=self.targets.partition_of_address(question))
        if command.service_id is not None:
            question = question._replace(qos=_qos_of(below(1 << 64, "service_id", command.service_id)))
        if command.no_cache:
            await call.wait_for_budget()
        report = await self.tracer.explain(question, call.caller, no_cache=command.no_cache, try_arp=command.suggest)
        if command.suggest and report.error and not report.path and call.has_budget:
            return replace(report, shared_pkey=await self.tracer.shared_partition(question, call.caller))
        return report

    async def ping(self, command: Ping, call: Call[None]) -> PingReport:
        question = await self.targets.question(command.dest, command.source, command.pkey)
        await call.wait_for_budget()
        return await self.tracer.ping(question, call.caller)

    async def find_names(self, command: GetNames, call: Call[KnownNames]) -> tuple[PeerName, ...]:
        if command.all_known:
            for names in await self.names.all_known():
                await call.send_items([names])
            return ()
        try:
            gids = [parse_gid(text) for text in command.gids]
        except ValueError as error:
            raise ControlError(Refusal.USAGE, str(error)) from None
        return tuple(await self.names.find(gids, call.caller, ask_sa=command.ask_sa and call.has_budget))


def _qos_of(service_id: int) -> Qos:
    """For a TCP port, this is what rdma_cm asks over IPv4. A policy's rule may match on its QoS class."""
    return Qos(service_id, qos_class=0 if service_id & ~0xFFFF == TCP_SERVICES else None)


@dataclass(frozen=True)
class CacheCommands:
    """List the caches, or act on them."""

    caches: Caches
    targets: Targets

    async def cache(self, command: ListCache, call: Call[CacheItem]) -> Listed:
        place = self.targets.place(command.device) if command.device is not None else None
        selection = Selection(
            kind=command.kind,
            ports={(port.device, port.number) for port in place.ports} if place else None,
            pkey=below(1 << 16, "pkey", command.pkey) or (place.pkey if place else 0),
            origin=command.origin,
            peers=None if command.dest is None else await self._peers(command.dest),
        )
        count = 0
        for entries in listing(self.targets.node, selection, grouped=command.grouped):
            await (call.send_items(entries) if entries else trio.lowlevel.checkpoint())
            count += sum(len(each) if isinstance(each, AlikeAddresses | AlikePaths) else 1 for each in entries)
        return Listed(count, await self.targets.unknown_names(command.dest))

    async def _peers(self, dest: str | tuple[str, ...]) -> Peers:
        peers = Peers(set(), set(), set())
        for target in self.targets.parse_all(dest):
            peers.addresses.update(filter(None, [target.address]))
            peers.guids.update(map(guid_of, self.caches.gids_of(target)))
            peers.lids.add(target.lid)
            await trio.lowlevel.checkpoint()
        return peers

    async def slow(self, command: ListSlow, call: Call[SlowPeer]) -> Compared:
        peers, compared = await slow_peers(self.targets.node.directory.active)
        for batch in batches(peers, ENTRIES_PER_TURN):
            await call.send_items(batch)
        return compared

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
        unknown = await self.targets.unknown_names(command.dest)
        results = []
        for target in self.targets.parse_all(command.dest):
            results.append(self.caches.flush(target))
            await trio.lowlevel.checkpoint()
        return Flushed(sum(each.paths for each in results), sum(each.addresses for each in results), unknown)

    async def warm(self, command: Warm, call: Call[None]) -> tuple[Warmed, ...]:
        return await self.caches.warm(call.send_progress, call.caller)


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
        first = {option.name: option for option in running_options(self.first)}
        for option in running_options(settings):
            if option.name in waiting:
                yield replace(first[option.name], after_restart=option.value or "unset")
            elif option.name == "log_level" and logs.current_level() != settings.options.log_level:
                yield RunningOption(option.name, str(logs.current_level()), "acmctl log-level")
            else:
                yield option


def running_options(settings: Settings) -> Iterator[RunningOption]:
    """The options as the files give them."""
    return (RunningOption(name, source.text, _place(source)) for name, source in settings.sources.items())


def _place(source: OptionSource) -> str:
    return f"{source.file}:{source.line}" if source.file else "default"
