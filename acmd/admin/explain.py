"""`explain` and `ping`: one lookup reported step by step, and echoes on every path to one peer."""

from __future__ import annotations

import math
from contextlib import suppress
from functools import partial

import trio

from acmd.addresses.finder import ARP_WAIT_S
from acmd.addresses.neighbours import Neighbours
from acmd.admin.caches import age_s, path_report
from acmd.admin.targets import Targets
from acmd.base.tasks import gather
from acmd.host.interfaces import Network, PortInfo
from acmd.host.os.askers import Process
from acmd.lookup.errors import PortUnfit, ResolveError
from acmd.lookup.terms import CONFIRMED_FOR_S, Terms
from acmd.node.active import ActivePort
from acmd.node.directory import Source
from acmd.node.inquiry import Inquiry
from acmd.node.node import Node
from acmd.node.resolver import Resolver
from acmd.paths.keys import PathKey, same_route
from acmd.wire.acm import Status
from acmd.wire.control.diagnosis import EchoReport, PingReport
from acmd.wire.control.entries import ChosenEndpoint, FailedStep, FoundAddress, FoundPath, LookupReport
from acmd.wire.ib import GUID, NO_GID, Gid, gid_text, partition
from acmd.wire.path import DGID, dlid_of, pkey_of
from acmd.wire.question import Origin, Question, Step, Target
from acmd.wire.text import Trouble

ECHOES_OFF = "echo_peers is off, or the port is Omni-Path"
NO_PATH = "the SA has no path"
_ARP_POLL_S = 0.005


def _has_source(question: Question) -> bool:
    """A source that was given as a GID or a LID has its port named too."""
    return bool(question.source or question.port)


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


class Tracer:
    """Follows one lookup, or finds out from which local ports and in which partitions a peer can be reached."""

    def __init__(self, node: Node, network: Network, resolver: Resolver, targets: Targets) -> None:
        self._node = node
        self._neighbours = Neighbours(network, CONFIRMED_FOR_S)
        self._resolver = resolver
        self.targets = targets

    async def explain(self, question: Question, asker: Process, *, no_cache: bool, try_arp: bool) -> LookupReport:
        inquiry = Inquiry(question, Terms(asker, not_before=trio.current_time() if no_cache else -math.inf))
        address = path = failure = None
        on_infiniband = True
        try:
            answer = await self._resolver.resolve(inquiry)
        except ResolveError as error:
            failure = self._failed_step(question, error, inquiry.waited_s.get(error.step, 0))
            on_infiniband = self._is_on_infiniband(question, error)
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
        begun = trio.current_time()
        if try_arp and path and (no_arp := await self._try_arp(inquiry)):
            failure = self._failed_step(question, no_arp, trio.current_time() - begun)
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

    def _is_on_infiniband(self, question: Question, error: ResolveError) -> bool:
        """Whether the failed lookup was for one of our InfiniBand ports, even if that port is down."""
        if error.step is Step.ENDPOINT:
            return isinstance(error, PortUnfit)
        return not self._is_misdirected(question, error)

    def _is_misdirected(self, question: Question, error: ResolveError) -> bool:
        """A source overrides routing, so even an address of another network is looked for on InfiniBand."""
        dest = question.dest if error.step is Step.ADDRESS and _has_source(question) else None
        return dest is not None and self.targets.is_off_infiniband(dest)

    def _failed_step(self, question: Question, error: ResolveError, took_s: float) -> FailedStep:
        trouble = error.trouble if error.step is Step.ENDPOINT else self.blame(question, error.trouble)
        if self._is_misdirected(question, error):
            cause = f"{question.dest} was not found, and this node does not route it over InfiniBand"
            trouble = Trouble(cause, "give the address of the peer's IPoIB interface, or check ip route")
        return FailedStep(error.step, error.status.name, str(trouble), took_s, *trouble)

    def _broken_ports(self) -> list[tuple[PortInfo, Trouble]]:
        ports = self._node.adapters.ports
        return [(port.info, port.trouble) for port in ports if port.trouble and self._node.is_broken(port)]

    def blame(self, question: Question, trouble: Trouble) -> Trouble:
        """Where any port might have led to the peer, a broken port of our own is a likelier cause than the peer's."""
        is_routed = question.dest and question.dest.is_ip
        if is_routed or _has_source(question) or not (broken := self._broken_ports()):
            return trouble
        info, own = broken[0]
        return Trouble(f"{trouble.cause}, but this node's {info.label} could not be tried: {own.cause}", own.remedy)

    async def _try_arp(self, inquiry: Inquiry) -> ResolveError | None:
        """A connection by IP address starts with the kernel's ARP or ND, however acmd has come to know the GID."""
        dest, source, owner = inquiry.question.dest, inquiry.source, inquiry.owner
        if not (dest and source and owner) or owner.origin in (Origin.OWN, Origin.NEIGHBOUR):
            return None
        if not (links := self._neighbours.links(dest, source.outlet)):
            return None
        try:
            for ifindex in () if self._neighbours.find(dest, source.outlet) else links:
                await self._neighbours.solicit(ifindex, dest)
        except ResolveError as error:
            return error
        with trio.move_on_after(ARP_WAIT_S):
            while not (found := self._neighbours.find(dest, source.outlet)):
                await trio.sleep(_ARP_POLL_S)
            if found[1].gid[GUID] == owner.gid[GUID]:
                return None
            cause = f"ARP or ND finds {dest} at {gid_text(found[1].gid)}, and not at {gid_text(owner.gid)}"
            remedy = "correct the hosts file, or check whether two ports answer for that address"
            return ResolveError(Status.ENODATA, Step.ADDRESS, cause, remedy)
        cause = f"{dest} answers no ARP or ND, so no connection to that address can be made, though its GID is known"
        remedy = "on the peer, check that its interface is up, and its rp_filter, arp_ignore and arp_filter"
        return ResolveError(Status.ETIMEDOUT, Step.ADDRESS, cause, remedy)

    async def ping(self, question: Question, asker: Process) -> PingReport:
        await self._node.settle()
        inquiry = Inquiry(question._replace(pkey=self.targets.partition_of_address(question)), Terms(asker))
        try:
            gid = await self._gid_of(inquiry)
            chosen = self._node.directory.select(question._replace(dest=None, dgid=NO_GID))
        except ResolveError as error:
            failed = self._failed_step(question, error, 0)
            on_infiniband = self._is_on_infiniband(question, error)
            return PingReport(question.dest_text, None, failed.cause, (), failed.remedy, on_infiniband=on_infiniband)
        ports = [chosen.port] if _has_source(question) else self._ports_toward(gid)
        echoes = await gather(
            partial(_ping_from, port, Target(gid=gid, lid=question.dlid), endpoint.pkey, asker)
            for port in ports
            for number, endpoint in port.endpoints.items()
            if partition(question.pkey) in (0, number)
        )
        no_arp = await self._try_arp(inquiry) if any(echo.dlid for echo in echoes) else None
        if not _has_source(question):
            echoes += [EchoReport(info.device, info.number, 0, None, None, *own) for info, own in self._broken_ports()]
        cause, remedy = no_arp.trouble if no_arp else (None, "")
        return PingReport(question.dest_text, None if gid == NO_GID else gid_text(gid), cause, tuple(echoes), remedy)

    async def _gid_of(self, inquiry: Inquiry) -> Gid:
        if not inquiry.question.dest:
            return inquiry.question.dgid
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
        gids = self.targets.caches.gids_of(Target(question.dest)) if question.dest else {question.dgid}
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
            return report(None, None, NO_PATH)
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
