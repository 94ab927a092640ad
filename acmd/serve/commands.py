"""What the control socket's commands do."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeAlias

import trio

from acmd.host import logs
from acmd.resolve.active import ActivePort
from acmd.resolve.addresses import AddressKey
from acmd.resolve.errors import ResolveError, Step
from acmd.resolve.resolver import Inquiry, Resolver
from acmd.serve import inspection
from acmd.serve.call import Call, Target
from acmd.serve.metrics import render_metrics
from acmd.serve.reports import Json, Reporter, path_report, place_report
from acmd.wire.control import FAILED, USAGE, ControlError
from acmd.wire.ib import NO_GID, gid_text, partition
from acmd.wire.question import Qos, Question, port_text

Command: TypeAlias = Callable[[Call], Awaitable[object]]
PROBE_PATIENCE_S = 1.5


class Commands:
    def __init__(self, resolver: Resolver, reporter: Reporter, reload: Callable[[], Awaitable[list[str]]]) -> None:
        self._resolver, self._node, self._reporter, self._reload_files = resolver, resolver.node, reporter, reload
        self._verifying = trio.Lock()
        self.reading: dict[str, Command] = {
            "status": self._status,
            "resolve": self._resolve,
            "cache": self._cache,
            "verify": self._verify,
            "probe": self._probe,
            "metrics": self._metrics,
        }
        self.changing: dict[str, Command] = {
            "flush": self._flush,
            "warm": self._warm,
            "reload": self._reload,
            "log-level": self._log_level,
        }

    def _target(self, call: Call, name: str) -> Target | None:
        return call.target(name, [port.info.gids[0][:8] for port in self._node.directory.active])

    async def _status(self, call: Call) -> Json:
        return self._reporter.status() | ({"processes": self._reporter.processes()} if call.flag("processes") else {})

    async def _metrics(self, call: Call) -> str:
        return render_metrics(self._reporter.status()).decode()

    async def _resolve(self, call: Call) -> Json:
        """The outcome of each step that was reached. A failed lookup is a result too."""
        dest, source = self._target(call, "dest"), self._target(call, "source") or Target()
        if dest is None or dest == Target():
            raise ControlError(USAGE, "resolve needs a destination")
        pkey, qos = call.number("pkey", 1 << 16) or 0, Qos(call.number("service_id", 1 << 64) or 0)
        question = Question(source.address, dest.address, source.gid, dest.gid, source.lid, dest.lid, pkey, qos)
        inquiry = Inquiry(question, not_before=trio.current_time() if call.flag("no_cache") else -math.inf)
        report: Json = {"dest": call.text("dest"), "endpoint": None, "address": None, "path": None, "error": None}

        def provenance(step: Step, origin: str, confirmed_at: float | None) -> Json:
            age_s = None if confirmed_at is None else trio.current_time() - confirmed_at
            return {"origin": origin, "age_s": age_s, "took_s": inquiry.waited_s.get(step, 0)}

        try:
            found = await self._resolver.resolve(inquiry)
            report["path"] = path_report(found.path) | provenance(Step.PATH, found.origin, found.confirmed_at)
        except ResolveError as error:
            failure = {"step": error.step.value, "status": error.status.name, "reason": error.reason}
            report["error"] = failure | {"took_s": inquiry.waited_s.get(error.step, 0)}
        if chosen := inquiry.source:
            ends = {"gid": gid_text(chosen.gid), "lid": chosen.endpoint.port.info.lid}
            report["endpoint"] = (
                place_report(chosen.endpoint) | ends | {"source": chosen.address and str(chosen.address)}
            )
        if owner := inquiry.owner:
            report["address"] = {"gid": gid_text(owner.gid)} | provenance(
                Step.ADDRESS, owner.origin, owner.confirmed_at
            )
        return report | {"cached": bool(report["path"]) and not inquiry.waited_s}

    async def _cache(self, call: Call) -> Json:
        wanted = {name: value for name in ("kind", "device", "origin") if (value := call.text(name))}
        pkey, target = call.number("pkey", 1 << 16), self._target(call, "dest")
        names: set[object] = set()
        if target:
            names = {gid_text(gid) for gid in self._gids_of(target)}
            names |= {str(target.address) if target.address else port_text(target.gid, target.lid), target.lid}

        def matches(entry: Json) -> bool:
            path = entry.get("path", {})
            return (
                all(entry[name] == value for name, value in wanted.items())
                and (not pkey or partition(entry["pkey"] or pkey) == partition(pkey))
                and (not target or bool(names & {entry["dest"], entry.get("gid"), path.get("dgid"), path.get("dlid")}))
            )

        count = 0
        for batch in inspection.batches(inspection.cache_entries(self._node)):
            await call.send_items(found := list(filter(matches, batch)))
            count += len(found)
        return {"entries": count}

    def _gids_of(self, target: Target) -> set[bytes]:
        if not target.address:
            return {target.gid} - {NO_GID}
        endpoints = [endpoint for port in self._node.directory.active for endpoint in port.endpoints.values()]
        owners = [endpoint.finder.known(AddressKey(target.address, endpoint.ifindexes)) for endpoint in endpoints]
        return {owner.gid for owner in owners if owner}

    async def _verify(self, call: Call) -> Json:
        if self._verifying.locked():
            raise ControlError(FAILED, "another verify is under way; try again when it has ended")
        async with self._verifying:
            return await inspection.verify(self._node, call)

    async def _probe(self, call: Call) -> Json:
        """The status, with the ports whose SA did not answer just now."""
        unanswered = {port.info.label: port.sa.silence for port in self._node.directory.active}

        async def probe(port: ActivePort) -> None:
            with suppress(ResolveError):
                if await port.paths.probe():
                    del unanswered[port.info.label]

        with trio.move_on_after(PROBE_PATIENCE_S):
            async with trio.open_nursery() as nursery:
                for port in self._node.directory.active:
                    nursery.start_soon(probe, port)
        return self._reporter.status() | {"unanswered": [f"{label}: {why}" for label, why in unanswered.items()]}

    async def _flush(self, call: Call) -> Json:
        target, paths, addresses = self._target(call, "dest"), 0, 0
        gids = self._gids_of(target) if target else set()
        for port in self._node.directory.active:
            before = len(port.paths.cache)
            if target:
                port.paths.forget(gids, [target.lid])
            else:
                port.paths.flush()
            paths += before - len(port.paths.cache)
            for endpoint in port.endpoints.values() if not target or target.address else ():
                before = len(endpoint.finder.learned)
                endpoint.finder.forget(target.address if target else None)
                addresses += before - len(endpoint.finder.learned)
        return {"paths": paths, "addresses": addresses}

    async def _warm(self, call: Call) -> list[Json]:
        endpoints = [
            endpoint
            for port in self._node.directory.active
            for endpoint in port.endpoints.values()
            if endpoint.addresses or endpoint is port.default_endpoint
        ]
        if not endpoints:
            raise ControlError(FAILED, "no InfiniBand port is active; see acmctl status")
        loaded = []
        for done, endpoint in enumerate(endpoints):
            await call.send_progress(done, len(endpoints))
            count = 0
            with suppress(ResolveError):
                count = await endpoint.port.paths.tables.fetch(endpoint.port.table_key(endpoint)).outcome()
            loaded.append(place_report(endpoint) | {"paths": count})
        return loaded

    async def _reload(self, call: Call) -> Json:
        return {"problems": await self._reload_files()}

    async def _log_level(self, call: Call) -> Json:
        level = call.number("level", len(logs.LEVELS))
        if level is None:
            raise ControlError(USAGE, "log-level needs a level")
        logs.set_level(level)
        return {"level": level}
