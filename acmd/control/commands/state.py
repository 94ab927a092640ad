"""status, top, metrics, check and history."""

from __future__ import annotations

from dataclasses import dataclass

from acmd.control.call import Call
from acmd.control.commands.arguments import Targets
from acmd.control.commands.handler import Handler
from acmd.control.history import as_seen_by
from acmd.control.metrics import render_metrics
from acmd.control.reports import Reporter
from acmd.resolve.listing import batches
from acmd.resolve.upkeep import Upkeep
from acmd.wire.activity import Activity, GetActivity
from acmd.wire.history import GetHistory, HistoryEntry, HistoryExtent, PastEvent
from acmd.wire.status import GetMetrics, GetStatus, Probe, Probed, StatusReport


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
