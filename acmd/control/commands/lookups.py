"""resolve, explain, ping and doctor."""

from __future__ import annotations

from dataclasses import dataclass, replace

from acmd.control.call import Call
from acmd.control.commands.arguments import Targets, below
from acmd.control.commands.handler import Handler
from acmd.control.doctor import Doctor
from acmd.resolve.explain import explain
from acmd.resolve.reach import Reach
from acmd.resolve.resolver import Resolver
from acmd.wire.diagnosis import Diagnose, Diagnosis, Ping, PingReport
from acmd.wire.entries import LookupReport, Resolve
from acmd.wire.question import Qos, Question
from acmd.wire.target import Target, parse_local_port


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
