"""What the control socket's commands do."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

import trio

from acmd.control.call import Call
from acmd.control.configuration import Configuration
from acmd.control.doctor import Doctor
from acmd.control.history import as_seen_by
from acmd.control.metrics import render_metrics
from acmd.control.reports import Reporter
from acmd.host import logs
from acmd.resolve.explain import explain
from acmd.resolve.listing import Listing, batches
from acmd.resolve.reach import Reach
from acmd.resolve.resolver import Resolver
from acmd.resolve.upkeep import Upkeep
from acmd.wire.commands import (
    Command,
    Destinations,
    Diagnose,
    Flush,
    GetActivity,
    GetConfig,
    GetHistory,
    GetMetrics,
    GetStatus,
    Item,
    ListCache,
    Ping,
    Probe,
    Reload,
    Resolve,
    Result,
    SetLogLevel,
    Verify,
    Warm,
)
from acmd.wire.control import ControlError, Refusal
from acmd.wire.diagnosis import Diagnosis, PingReport
from acmd.wire.entries import AddressEntry, CacheEntry, Difference, Flushed, Listed, LookupReport, Verified, Warmed
from acmd.wire.history import HistoryEntry, HistoryExtent, PastEvent
from acmd.wire.ib import gid_text, partition
from acmd.wire.question import Qos, Question, port_text
from acmd.wire.status import Activity, LogLevel, Probed, Reloaded, RunningOption, StatusReport
from acmd.wire.target import Target, parse_local_port, parse_target


class Commands:
    """One method for each command, which checks its arguments and hands it to whoever does the work."""

    def __init__(
        self,
        resolver: Resolver,
        listing: Listing,
        upkeep: Upkeep,
        reporter: Reporter,
        configuration: Configuration,
        reach: Reach,
        doctor: Doctor,
        reload: Callable[[], Awaitable[list[str]]],
    ) -> None:
        self._resolver = resolver
        self._listing = listing
        self._upkeep = upkeep
        self._reporter = reporter
        self._recorder = reporter.recorder
        self._reach = reach
        self._doctor = doctor
        self._configuration = configuration
        self._reload_files = reload
        self.handlers: dict[type[Command[Any, Any]], Callable[[Any, Call[Any]], Awaitable[object]]] = {}
        self._handle(GetStatus, self._status)
        self._handle(GetActivity, self._activity)
        self._handle(GetMetrics, self._metrics)
        self._handle(GetConfig, self._config)
        self._handle(GetHistory, self._history)
        self._handle(Probe, self._probe)
        self._handle(Resolve, self._resolve)
        self._handle(Ping, self._ping)
        self._handle(Diagnose, self._diagnose)
        self._handle(ListCache, self._cache)
        self._handle(Verify, self._verify)
        self._handle(Flush, self._flush)
        self._handle(Warm, self._warm)
        self._handle(Reload, self._reload)
        self._handle(SetLogLevel, self._log_level)

    def _handle(
        self, kind: type[Command[Result, Item]], handler: Callable[[Any, Call[Item]], Awaitable[Result]]
    ) -> None:
        """Through this, the type checker holds each handler to its command's reply."""
        self.handlers[kind] = handler

    def _target(self, text: str) -> Target:
        try:
            return parse_target(text, self._reporter.statistics.subnet_prefixes())
        except ValueError as error:
            raise ControlError(Refusal.USAGE, str(error)) from None

    def _targets(self, dest: str | tuple[str, ...]) -> list[Target]:
        return [self._target(text) for text in ([dest] if isinstance(dest, str) else dest)]

    async def _names_of(self, dest: Destinations) -> set[str] | None:
        """All that the destinations are known as. None: no destination was given."""
        if dest is None:
            return None
        names = set()
        for target in self._targets(dest):
            names.add(str(target.address) if target.address else port_text(target.gid, target.lid))
            names.update(map(gid_text, self._listing.gids_of(target)))
            await trio.lowlevel.checkpoint()
        return names

    async def _status(self, command: GetStatus, call: Call[None]) -> StatusReport:
        return self._reporter.status()

    async def _activity(self, command: GetActivity, call: Call[None]) -> Activity:
        return self._reporter.activity(call.restricted_to)

    async def _metrics(self, command: GetMetrics, call: Call[None]) -> str:
        return render_metrics(self._reporter.status()).decode()

    async def _config(self, command: GetConfig, call: Call[None]) -> tuple[RunningOption, ...]:
        return tuple(self._configuration.options())

    async def _history(self, command: GetHistory, call: Call[HistoryEntry]) -> HistoryExtent:
        names = await self._names_of(command.dest)
        history = self._recorder.history
        for batch in batches(history.entries()):
            await call.send_items(
                entry if call.is_privileged else as_seen_by(call.caller.uid, entry)
                for entry in batch
                if names is None or isinstance(entry, PastEvent) or not names.isdisjoint((entry.dest, entry.gid))
            )
        return HistoryExtent(self._recorder.started, history.dropped)

    async def _probe(self, command: Probe, call: Call[None]) -> Probed:
        unanswered = await self._upkeep.probe(call.caller)
        return Probed(self._reporter.status(), unanswered)

    async def _resolve(self, command: Resolve, call: Call[None]) -> LookupReport:
        question = self._question(command)
        if command.service_id is not None:
            question = question._replace(qos=Qos(_below(1 << 64, "service_id", command.service_id)))
        report = await explain(self._resolver, question, call.caller, no_cache=command.no_cache)
        if command.suggest and report.error:
            return replace(report, shared_pkey=await self._reach.shared_partition(question, call.caller))
        return report

    async def _ping(self, command: Ping, call: Call[None]) -> PingReport:
        return await self._reach.ping(self._question(command), call.caller)

    async def _diagnose(self, command: Diagnose, call: Call[None]) -> Diagnosis:
        peers = self._targets(command.dest or ())
        return await self._doctor.diagnose(peers, call.caller, with_table=command.table)

    def _question(self, command: Resolve | Ping) -> Question:
        dest = self._target(command.dest)
        port = parse_local_port(command.source) if command.source else None
        source = Target() if port or command.source is None else self._target(command.source)
        return Question(
            source=source.address,
            dest=dest.address,
            sgid=source.gid,
            dgid=dest.gid,
            slid=source.lid,
            dlid=dest.lid,
            pkey=_below(1 << 16, "pkey", command.pkey),
            port=port,
        )

    async def _cache(self, command: ListCache, call: Call[CacheEntry]) -> Listed:
        pkey = _below(1 << 16, "pkey", command.pkey)
        names = await self._names_of(command.dest)

        def matches(entry: CacheEntry) -> bool:
            return (
                command.kind in (None, entry.kind)
                and command.device in (None, entry.device)
                and command.origin in (None, entry.origin)
                and (not pkey or partition(entry.pkey or pkey) == partition(pkey))
                and (names is None or not names.isdisjoint(_names_in(entry)))
            )

        count = 0
        for batch in batches(self._listing.entries()):
            found = list(filter(matches, batch))
            await call.send_items(found)
            count += len(found)
        return Listed(count)

    async def _verify(self, command: Verify, call: Call[Difference]) -> Verified:
        return await self._upkeep.verify(
            lambda difference: call.send_items([difference]), call.send_progress, call.caller
        )

    async def _flush(self, command: Flush, call: Call[None]) -> Flushed:
        if command.dest is None:
            return self._upkeep.flush(None)
        results = []
        for target in self._targets(command.dest):
            results.append(self._upkeep.flush(target))
            await trio.lowlevel.checkpoint()
        return Flushed(sum(each.paths for each in results), sum(each.addresses for each in results))

    async def _warm(self, command: Warm, call: Call[None]) -> tuple[Warmed, ...]:
        return await self._upkeep.warm(call.send_progress, call.caller)

    async def _reload(self, command: Reload, call: Call[None]) -> Reloaded:
        problems = await self._reload_files()
        return Reloaded(tuple(problems), bad_lines=len(problems) - len(self._configuration.awaiting_restart()))

    async def _log_level(self, command: SetLogLevel, call: Call[None]) -> LogLevel:
        logs.set_level(_below(len(logs.LEVELS), "level", command.level))
        return LogLevel(command.level)


def _below(limit: int, name: str, number: int | None) -> int:
    """0 if it was not given."""
    if number is not None and not 0 <= number < limit:
        raise ControlError(Refusal.USAGE, f"{name} must be a number from 0 to {limit - 1}")
    return number or 0


def _names_in(entry: CacheEntry) -> tuple[str, ...]:
    if isinstance(entry, AddressEntry):
        return entry.dest, entry.gid
    return entry.dest, entry.path.dgid, f"lid:{entry.path.dlid}"
