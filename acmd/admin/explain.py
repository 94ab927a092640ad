"""`explain` and `ping`: one lookup reported step by step, and echoes on every path to one peer."""

from __future__ import annotations

import math
from contextlib import suppress
from functools import partial

import trio

from acmd.admin.caches import Caches, age_s, path_report
from acmd.base.tasks import gather
from acmd.host.os.askers import DAEMON, Process
from acmd.lookup.errors import PortUnfit, ResolveError
from acmd.lookup.terms import Terms
from acmd.node.active import ActivePort
from acmd.node.directory import Source
from acmd.node.inquiry import Inquiry
from acmd.node.node import Node
from acmd.node.resolver import Resolver
from acmd.paths.keys import PathKey, same_route
from acmd.wire.control.diagnosis import EchoReport, PingReport
from acmd.wire.control.entries import ChosenEndpoint, FailedStep, FoundAddress, FoundPath, LookupReport
from acmd.wire.ib import NO_GID, Gid, gid_text, partition
from acmd.wire.path import DGID, dlid_of, pkey_of
from acmd.wire.question import Question, Step, Target

ECHOES_OFF = "echo_peers is off, or the port is Omni-Path"


async def explain(
    resolver: Resolver, question: Question, asker: Process = DAEMON, *, no_cache: bool = False
) -> LookupReport:
    inquiry = Inquiry(question, Terms(asker, not_before=trio.current_time() if no_cache else -math.inf))
    address = path = failure = None
    on_infiniband = True
    try:
        answer = await resolver.resolve(inquiry)
    except ResolveError as error:
        took_s = inquiry.waited_s.get(error.step, 0)
        failure = FailedStep(error.step, error.status.name, error.reason, took_s, *error.trouble)
        on_infiniband = _is_on_infiniband(error)
    else:
        path = FoundPath(
            **vars(path_report(answer.path)),
            origin=answer.found.origin,
            confirmed_by=answer.found.confirmation.by,
            age_s=age_s(answer.found.confirmation.at),
            took_s=inquiry.waited_s.get(Step.PATH, 0),
        )
    if owner := inquiry.owner:
        address = FoundAddress(
            gid=gid_text(owner.gid),
            origin=owner.origin,
            age_s=age_s(owner.confirmed_at),
            took_s=inquiry.waited_s.get(Step.ADDRESS, 0),
        )
    return LookupReport(
        dest=question.dest_text,
        endpoint=_chosen_endpoint(inquiry.source) if inquiry.source else None,
        address=address,
        path=path,
        error=failure,
        cached=path is not None and not inquiry.waited_s,
        resolved_as=question.dest_text,
        on_infiniband=on_infiniband,
    )


def _is_on_infiniband(error: ResolveError) -> bool:
    """Whether the failed lookup was for one of our InfiniBand ports, even if that port is down."""
    return error.step is not Step.ENDPOINT or isinstance(error, PortUnfit)


def _chosen_endpoint(source: Source) -> ChosenEndpoint:
    info = source.port.info
    return ChosenEndpoint(
        device=info.device,
        port=info.number,
        pkey=source.pkey or source.endpoint.pkey,
        gid=gid_text(source.gid),
        lid=info.lid,
        source=str(source.address) if source.address else None,
    )


class Pinger:
    """Finds out from which local ports, and in which partitions, a peer can be reached."""

    def __init__(self, node: Node, resolver: Resolver, caches: Caches) -> None:
        self._node = node
        self._caches = caches
        self._resolver = resolver

    async def ping(self, question: Question, asker: Process) -> PingReport:
        await self._node.settle()
        has_source = bool(question.source or question.port or question.slid or question.sgid != NO_GID)
        try:
            gid = await self._gid_of(question, asker)
            chosen = self._node.directory.select(question._replace(dest=None, dgid=NO_GID))
        except ResolveError as error:
            cause, remedy = error.trouble
            return PingReport(question.dest_text, None, cause, (), remedy, on_infiniband=_is_on_infiniband(error))
        ports = [chosen.port] if has_source else self._ports_toward(gid)
        echoes = await gather(
            partial(_ping_from, port, Target(gid=gid, lid=question.dlid), endpoint.pkey, asker)
            for port in ports
            for number, endpoint in port.endpoints.items()
            if partition(question.pkey) in (0, number)
        )
        if not has_source:
            for port in self._node.adapters.ports:
                if port.trouble and self._node.is_broken(port):
                    echoes.append(EchoReport(port.info.device, port.info.number, 0, None, None, *port.trouble))
        return PingReport(question.dest_text, None if gid == NO_GID else gid_text(gid), None, tuple(echoes))

    async def _gid_of(self, question: Question, asker: Process) -> Gid:
        """An address is looked up as a program's would be, whichever partition is to be tried."""
        if not question.dest:
            return question.dgid
        inquiry = Inquiry(question._replace(pkey=0), Terms(asker))
        try:
            await self._resolver.resolve(inquiry)
        except ResolveError:
            if not inquiry.owner:
                raise
        return inquiry.owner.gid if inquiry.owner else NO_GID

    def _ports_toward(self, gid: Gid) -> list[ActivePort]:
        """The local ports that may be in the GID's subnet. If there is none, all are tried, for a router."""
        with suppress(ResolveError):
            if gid != NO_GID:
                return [source.port for source in self._node.directory.sources(Question(dgid=gid))]
        return self._node.directory.active

    async def shared_partition(self, question: Question, asker: Process) -> int | None:
        """For a lookup that failed, find another partition in which the SA does have a path, and return our P_Key."""
        gids = self._caches.gids_of(Target(question.dest)) if question.dest else {question.dgid}
        with suppress(ResolveError):
            source = self._node.directory.select(question._replace(pkey=0))
            info = source.port.info
            tried = partition(question.pkey or source.pkey)
            if gids and source.port.endpoints.keys() != {tried}:
                key = PathKey(source.gid, info.lid, 0, gids.pop(), question.dlid)
                path = await source.port.uncached.path(key, asker)
                if path and partition(pkey_of(path)) != tried:
                    return info.partitions.get(partition(pkey_of(path)))
        return None


async def _ping_from(port: ActivePort, target: Target, pkey: int, asker: Process) -> EchoReport:
    """Echo on the cached path first, which needs no SA. If no reply comes, the SA may know a newer path."""

    def report(path: bytes | None, round_trip_s: float | None, failure: str | None, remedy: str = "") -> EchoReport:
        dlid, dgid = (dlid_of(path), gid_text(path[DGID])) if path else (None, None)
        return EchoReport(port.info.device, port.info.number, pkey, dlid, round_trip_s, failure, remedy, dgid)

    may_echo = port.paths.confirmations.enabled
    key = PathKey(port.info.gids[0], port.info.lid, pkey, target.gid, target.lid)
    cached = port.paths.cache.get(key) if may_echo else None
    try:
        if cached and (round_trip_s := await port.uncached.echo(cached.path, asker)) is not None:
            return report(cached.path, round_trip_s, None)
        path = await port.uncached.path(key, asker)
        if path is None:
            return report(None, None, "the SA has no path")
        if not may_echo:
            return report(path, None, ECHOES_OFF)
        is_new = not (cached and same_route(cached.path, path))
        if is_new and (round_trip_s := await port.uncached.echo(path, asker)) is not None:
            return report(path, round_trip_s, None)
        return report(path, None, port.channels.troubles.get("echoes", "no reply, though the SA has a path"))
    except ResolveError as error:
        cause, remedy = error.trouble
        if cached:
            return report(cached.path, None, f"no reply on the cached path, and {cause}", remedy)
        return report(None, None, cause, remedy)
