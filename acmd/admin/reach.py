"""Why one port cannot reach another: echoes on every path, and the partition that the two share."""

from __future__ import annotations

from contextlib import suppress
from functools import partial

from acmd.admin.listing import Listing
from acmd.base.tasks import gather
from acmd.host.os.askers import Process
from acmd.lookup.errors import ResolveError
from acmd.node.active import ActivePort
from acmd.node.inquiry import Inquiry
from acmd.node.node import Node
from acmd.node.resolver import Resolver
from acmd.paths.keys import PathKey, same_route
from acmd.wire.control.diagnosis import EchoReport, PingReport
from acmd.wire.ib import NO_GID, Gid, gid_text, partition
from acmd.wire.path import dlid_of, pkey_of
from acmd.wire.question import Question, Target

ECHOES_OFF = "echo_peers is off"


class Reach:
    """Asks the fabric about one destination. It owns nothing."""

    def __init__(self, node: Node, resolver: Resolver) -> None:
        self._node = node
        self._resolver = resolver

    async def ping(self, question: Question, asker: Process) -> PingReport:
        await self._node.settle()
        has_source = bool(question.source or question.port or question.slid or question.sgid != NO_GID)
        try:
            gid = await self.gid_of(question, asker)
            chosen = self._node.directory.select(question._replace(dest=None, dgid=NO_GID))
        except ResolveError as error:
            return PingReport(question.dest_text, None, error.reason, ())
        ports = [chosen.port] if has_source else self._ports_toward(gid)
        echoes = await gather(
            partial(ping_from, port, Target(gid=gid, lid=question.dlid), endpoint.pkey, asker)
            for port in ports
            for number, endpoint in port.endpoints.items()
            if partition(question.pkey) in (0, number)
        )
        if not has_source:
            lost = [port for port in self._node.adapters.ports if self._node.is_broken(port)]
            echoes += [
                EchoReport(port.info.device, port.info.number, 0, None, None, str(port.trouble)) for port in lost
            ]
        return PingReport(question.dest_text, None if gid == NO_GID else gid_text(gid), None, tuple(echoes))

    async def gid_of(self, question: Question, asker: Process) -> Gid:
        """An address is looked up as a program's would be, whichever partition is to be tried."""
        if not question.dest:
            return question.dgid
        inquiry = Inquiry(question._replace(pkey=0), asker=asker)
        try:
            await self._resolver.resolve(inquiry)
        except ResolveError:
            if not inquiry.owner:
                raise
        return inquiry.owner.gid if inquiry.owner else NO_GID

    def _ports_toward(self, gid: Gid) -> list[ActivePort]:
        """Those in its subnet. If there is none, any may have a router."""
        active = self._node.directory.active
        return [port for port in active if port.info.gids[0][:8] == gid[:8]] or active

    async def shared_partition(self, question: Question, asker: Process) -> int | None:
        """After a failed lookup: our P_Key for another partition, in which the SA does have a path."""
        gids = Listing(self._node).gids_of(Target(question.dest)) if question.dest else {question.dgid}
        with suppress(ResolveError):
            source = self._node.directory.select(question._replace(pkey=0))
            info = source.port.info
            tried = partition(question.pkey or source.pkey)
            if gids and source.port.endpoints.keys() != {tried}:
                key = PathKey(source.gid, info.lid, 0, gids.pop(), question.dlid)
                path = await source.port.trials.path(key, asker)
                if path and partition(pkey_of(path)) != tried:
                    return info.partitions.get(partition(pkey_of(path)))
        return None


async def ping_from(port: ActivePort, target: Target, pkey: int, asker: Process) -> EchoReport:
    """On the cached path first, which needs no SA. If that is unanswered, the SA may know a better one."""
    report = partial(EchoReport, port.info.device, port.info.number, pkey)
    if not port.paths.confirmations.enabled:
        return report(None, None, ECHOES_OFF)
    key = PathKey(port.info.gids[0], port.info.lid, pkey, target.gid, target.lid)
    cached = port.paths.cache.get(key)
    try:
        if cached and (round_trip_s := await port.trials.echo(cached.path, asker)) is not None:
            return report(dlid_of(cached.path), round_trip_s, None)
        path = await port.trials.path(key, asker)
        if path is None:
            return report(None, None, "the SA has no path")
        is_new = not (cached and same_route(cached.path, path))
        if is_new and (round_trip_s := await port.trials.echo(path, asker)) is not None:
            return report(dlid_of(path), round_trip_s, None)
        return report(dlid_of(path), None, port.channels.troubles.get("echoes", "no reply, though the SA has a path"))
    except ResolveError as error:
        if cached:
            return report(dlid_of(cached.path), None, f"no reply on the cached path, and {error.reason}")
        return report(None, None, error.reason)
