"""What each command of the control socket does."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

import trio

from acmd.admin.call import Call
from acmd.admin.configuration import Configuration
from acmd.admin.doctor import Doctor
from acmd.admin.explain import explain
from acmd.admin.history import as_seen_by
from acmd.admin.listing import Listing, batches
from acmd.admin.metrics import render_metrics
from acmd.admin.reach import Reach
from acmd.admin.reports import Reporter
from acmd.admin.statistics import Statistics
from acmd.admin.upkeep import Upkeep
from acmd.host.os import logs
from acmd.node.resolver import Resolver
from acmd.wire.control.activity import Activity, GetActivity
from acmd.wire.control.diagnosis import Diagnose, Diagnosis, Ping, PingReport
from acmd.wire.control.entries import (
    AddressEntry,
    CacheEntry,
    Difference,
    Flush,
    Flushed,
    ListCache,
    Listed,
    LookupReport,
    Resolve,
    Verified,
    Verify,
    Warm,
    Warmed,
)
from acmd.wire.control.history import GetHistory, HistoryEntry, HistoryExtent, PastEvent
from acmd.wire.control.protocol import Command, ControlError, Destinations, Item, Refusal, Result
from acmd.wire.control.settings import GetConfig, LogLevel, Reload, Reloaded, RunningOption, SetLogLevel
from acmd.wire.control.status import GetMetrics, GetStatus, Probe, Probed, StatusReport
from acmd.wire.ib import gid_text, partition
from acmd.wire.question import Qos, Question, Target, parse_local_port, parse_target, port_text


class Handler:
    """Through its constructor, the type checker holds each method to its command's reply."""

    def __init__(self, kind: type[Command[Result, Item]], run: Callable[[Any, Call[Item]], Awaitable[Result]]) -> None:
        self.kind: type[Command[Any, Any]] = kind
        self.run: Callable[[Any, Call[Any]], Awaitable[object]] = run


@dataclass(frozen=True)
class Targets:
    """Reads destinations in the light of this node's subnets and caches."""

    statistics: Statistics
    listing: Listing

    def parse(self, text: str) -> Target:
        try:
            return parse_target(text, self.statistics.subnet_prefixes())
        except ValueError as error:
            raise ControlError(Refusal.USAGE, str(error)) from None

    def parse_all(self, dest: str | tuple[str, ...]) -> list[Target]:
        return [self.parse(text) for text in ([dest] if isinstance(dest, str) else dest)]

    async def names_of(self, dest: Destinations) -> set[str] | None:
        """All that the destinations are known as. None: no destination was given."""
        if dest is None:
            return None
        names = set()
        for target in self.parse_all(dest):
            names.add(str(target.address) if target.address else port_text(target.gid, target.lid))
            names.update(map(gid_text, self.listing.gids_of(target)))
            await trio.lowlevel.checkpoint()
        return names


def below(limit: int, name: str, number: int | None) -> int:
    """0 if it was not given."""
    if number is not None and not 0 <= number < limit:
        raise ControlError(Refusal.USAGE, f"{name} must be a number from 0 to {limit - 1}")
    return number or 0


@dataclass(frozen=True)
class StateCommands:
    """Tell how the daemon is, and how it has been."""

    reporter: Reporter
    upkeep: Upkeep
    targets: Targets

    def handlers(self) -> list[Handler]:
        return [
            Handler(GetStatus, self._status),
            Handler(GetActivity, self._activity),
            Handler(GetMetrics, self._metrics),
            Handler(Probe, self._probe),
            Handler(GetHistory, self._history),
        ]

    async def _status(self, command: GetStatus, call: Call[None]) -> StatusReport:
        return self.reporter.status()

    async def _activity(self, command: GetActivity, call: Call[None]) -> Activity:
        return self.reporter.activity(call.restricted_to)

    async def _metrics(self, command: GetMetrics, call: Call[None]) -> str:
        return render_metrics(self.reporter.status()).decode()

    async def _probe(self, command: Probe, call: Call[None]) -> Probed:
        unanswered = await self.upkeep.probe(call.caller)
        return Probed(self.reporter.status(), unanswered)

    async def _history(self, command: GetHistory, call: Call[HistoryEntry]) -> HistoryExtent:
        names = await self.targets.names_of(command.dest)
        history = self.reporter.recorder.history
        for batch in batches(history.entries()):
            await call.send_items(
                entry if call.is_privileged else as_seen_by(call.caller.uid, entry)
                for entry in batch
                if names is None or isinstance(entry, PastEvent) or not names.isdisjoint((entry.dest, entry.gid))
            )
        return HistoryExtent(self.reporter.recorder.started, history.dropped)


@dataclass(frozen=True)
class LookupCommands:
    """Put a question to the resolver or the fabric, on the caller's account."""

    resolver: Resolver
    reach: Reach
    doctor: Doctor
    targets: Targets

    def handlers(self) -> list[Handler]:
        return [Handler(Resolve, self._resolve), Handler(Ping, self._ping), Handler(Diagnose, self._diagnose)]

    async def _resolve(self, command: Resolve, call: Call[None]) -> LookupReport:
        question = self._question(command)
        if command.service_id is not None:
            question = question._replace(qos=Qos(below(1 << 64, "service_id", command.service_id)))
        report = await explain(self.resolver, question, call.caller, no_cache=command.no_cache)
        if command.suggest and report.error:
            return replace(report, shared_pkey=await self.reach.shared_partition(question, call.caller))
        return report

    async def _ping(self, command: Ping, call: Call[None]) -> PingReport:
        return await self.reach.ping(self._question(command), call.caller)

    async def _diagnose(self, command: Diagnose, call: Call[None]) -> Diagnosis:
        peers = self.targets.parse_all(command.dest or ())
        return await self.doctor.diagnose(peers, call.caller, with_table=command.table)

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

    listing: Listing
    upkeep: Upkeep
    targets: Targets

    def handlers(self) -> list[Handler]:
        return [
            Handler(ListCache, self._cache),
            Handler(Verify, self._verify),
            Handler(Flush, self._flush),
            Handler(Warm, self._warm),
        ]

    async def _cache(self, command: ListCache, call: Call[CacheEntry]) -> Listed:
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
        for batch in batches(self.listing.entries()):
            found = list(filter(matches, batch))
            await call.send_items(found)
            count += len(found)
        return Listed(count)

    async def _verify(self, command: Verify, call: Call[Difference]) -> Verified:
        return await self.upkeep.verify(
            lambda difference: call.send_items([difference]), call.send_progress, call.caller
        )

    async def _flush(self, command: Flush, call: Call[None]) -> Flushed:
        if command.dest is None:
            return self.upkeep.flush(None)
        results = []
        for target in self.targets.parse_all(command.dest):
            results.append(self.upkeep.flush(target))
            await trio.lowlevel.checkpoint()
        return Flushed(sum(each.paths for each in results), sum(each.addresses for each in results))

    async def _warm(self, command: Warm, call: Call[None]) -> tuple[Warmed, ...]:
        return await self.upkeep.warm(call.send_progress, call.caller)


def _names_in(entry: CacheEntry) -> tuple[str, ...]:
    if isinstance(entry, AddressEntry):
        return entry.dest, entry.gid
    return entry.dest, entry.path.dgid, f"lid:{entry.path.dlid}"


@dataclass(frozen=True)
class SettingsCommands:
    """Show the settings, or change them."""

    configuration: Configuration
    reload_files: Callable[[], Awaitable[list[str]]]

    def handlers(self) -> list[Handler]:
        return [Handler(GetConfig, self._config), Handler(Reload, self._reload), Handler(SetLogLevel, self._log_level)]

    async def _config(self, command: GetConfig, call: Call[None]) -> tuple[RunningOption, ...]:
        return tuple(self.configuration.options())

    async def _reload(self, command: Reload, call: Call[None]) -> Reloaded:
        problems = await self.reload_files()
        return Reloaded(tuple(problems), bad_lines=len(problems) - len(self.configuration.awaiting_restart()))

    async def _log_level(self, command: SetLogLevel, call: Call[None]) -> LogLevel:
        logs.set_level(below(len(logs.LEVELS), "level", command.level))
        return LogLevel(command.level)
