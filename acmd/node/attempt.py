"""One attempt at a question, from what is known at this moment: choose the endpoint, find the GID, find the path."""

from __future__ import annotations

import math

from acmd.addresses.owners import Owner
from acmd.config.options import Options
from acmd.fabric.sa import SaState
from acmd.lookup.errors import PassedOn, ResolveError, SaUnavailable, passed_on
from acmd.lookup.pending import Wait
from acmd.lookup.terms import CONFIRMED_FOR_S
from acmd.node.directory import Source
from acmd.node.inquiry import Answer, Inquiry, Tally
from acmd.node.node import Node
from acmd.paths.confirmations import Confirmation
from acmd.paths.finder import Found
from acmd.paths.keys import PathKey
from acmd.wire.address import Address
from acmd.wire.ib import EXACTLY, FULL_MEMBER, NO_GID, Gid, partition
from acmd.wire.path import PathRecord, dlid_of, with_grh
from acmd.wire.question import NO_QOS, Origin, Step

# A port's path to itself waits this long for the SA to be found, and is then built here.
OWN_PATH_WAIT_S = 0.5


def attempt(node: Node, inquiry: Inquiry, now: float) -> Answer | Wait:
    """Raises ResolveError if there will be no answer, and PassedOn if the kernel is to ask instead."""
    if inquiry.if_echoed:
        answer, invalidations = inquiry.if_echoed
        inquiry.if_echoed = None
        is_echoed = answer.found.echo and answer.found.echo.confirmed_at is not None
        if is_echoed and invalidations == node.invalidations and now < answer.repeat_until:
            return answer
    try:
        outcome = _attempt(node, inquiry, now)
        if not (inquiry.cached_only and isinstance(outcome, Wait)):
            return outcome
    except SaUnavailable:
        if not inquiry.cached_only:
            raise
    raise passed_on("the path is not at hand, so the request is left to the kernel")


def _attempt(node: Node, inquiry: Inquiry, now: float) -> Answer | Wait:
    try:
        candidates = node.directory.sources(inquiry.question)
    except ResolveError:
        if wait := node.starting():
            return wait
        raise
    if len(candidates) == 1:
        return _attempt_from(node, inquiry, candidates[0], now)
    return _attempt_from_each(node, inquiry, candidates, now)


def _attempt_from_each(node: Node, inquiry: Inquiry, sources: list[Source], now: float) -> Answer | Wait:
    """Two fabrics may share a subnet prefix, so the ports are tried in turn. After a wait, go on from the same one."""
    ports = [source.port for source in sources]
    reached = ports.index(inquiry.source.port) if inquiry.source and inquiry.source.port in ports else 0
    for source in sources[reached:]:
        try:
            outcome = _attempt_from(node, inquiry, source, now)
        except PassedOn:
            raise
        except ResolveError as error:
            failure = error
        else:
            return outcome.whatever_the_outcome() if isinstance(outcome, Wait) else outcome
    tried = f"on {ports[-1].info.label}, the last of {len(ports)} ports that were tried"
    raise type(failure)(failure.status, failure.step, *failure.trouble.of(tried))


def _attempt_from(node: Node, inquiry: Inquiry, source: Source, now: float) -> Answer | Wait:
    inquiry.source = source
    found = _find(node, inquiry, source, now)
    if isinstance(found, Wait):
        return found
    port = source.port
    # Without a GRH the kernel fails the connection on such a port, and only a hop limit gives it one.
    path = with_grh(found.path) if port.info.grh_required else found.path
    repeat_until = found.repeat_until
    if inquiry.owner and inquiry.owner.confirmed_at is not None:
        repeat_until = min(repeat_until, inquiry.owner.confirmed_at + source.endpoint.finder.confirmed_for_s)
    chosen_source = None if inquiry.question.source else source.address
    tally = Tally(source.endpoint.counters, port.paths.cache.uses, dlid_of(path), inquiry.falls_back_on_sa)
    answer = Answer(path, chosen_source, repeat_until, tally, found)
    if found.echo is None:
        return answer
    inquiry.if_echoed = answer, node.invalidations
    return Wait(Step.PATH, found.echo, math.inf, None, found.echo.callbacks if found.echo.is_in_flight else None)


def _find(node: Node, inquiry: Inquiry, source: Source, now: float) -> Found | Wait:
    question = inquiry.question
    options = node.settings.options
    info = source.port.info
    if inquiry.librdmacm and not question.dest and not partition(question.pkey):
        _check_partition_is_certain(source)
    if inquiry.librdmacm and question.dest and question.source:
        node.directory.check_port_is_certain(question.dest, source)

    own_gid = node.directory.own_gid(question.dest, source) if question.dest else None
    if inquiry.cached_only and question.dest:
        inquiry.cached_only = _is_for_the_kernel(options, question.dest, inquiry, source, is_own=bool(own_gid))
    inquiry.owner = Owner(own_gid, Origin.OWN) if own_gid else None
    dgid = own_gid or question.dgid
    is_local = dgid in info.gids if dgid != NO_GID else info.owns_lid(question.dlid)
    if is_local and options.loopback_prot == "local" and (not question.dlid or info.owns_lid(question.dlid)):
        return _find_own(inquiry, source, dgid, now)
    return _find_at_sa(inquiry, source, dgid, now)


def _is_for_the_kernel(options: Options, dest: Address, inquiry: Inquiry, source: Source, *, is_own: bool) -> bool:
    """Whether the kernel would do this lookup of an IP address if we refused it. If not, librdmacm has to wait."""
    if not source.outlet.is_ipoib:
        return False
    if inquiry.librdmacm and not inquiry.question.source:
        # Only rdma_getaddrinfo asks without a source. It lists an AF_IB result first as soon as it gets a path,
        # and rsockets and libfabric fail on that.
        if options.getaddrinfo_paths:
            return False
        inquiry.cached_only = False  # the kernel's request, if any, will follow another that has a source
        raise passed_on("rdma_getaddrinfo gets no path without a source, unless getaddrinfo_paths is set")
    return is_own or source.endpoint.finder.kernel_can_find(dest, source.outlet)


def _find_at_sa(inquiry: Inquiry, source: Source, dgid: Gid, now: float) -> Found | Wait:
    question = inquiry.question
    paths = source.port.paths
    qos_is_on = paths.uses_qos(inquiry, now)
    if isinstance(qos_is_on, Wait):
        return qos_is_on
    if qos_is_on and inquiry.librdmacm and not paths.answers.holds_declaration:
        raise passed_on("under QoS, librdmacm's requests are left to the kernel")

    if question.dest and not inquiry.owner:
        owner = source.endpoint.finder.get(question.dest, source.outlet, inquiry, now)
        if isinstance(owner, Wait):
            return owner
        inquiry.owner = owner
        dgid = owner.gid
        if owner.group_path and owner.confirmed_at is not None and source.gid == source.port.info.gids[0]:
            confirmation = Confirmation(owner.confirmed_at, Origin.MULTICAST)
            return Found(owner.group_path, Origin.MULTICAST_GROUP, confirmation, math.inf)

    inquiry.service_matters = qos_is_on
    qos = question.qos if qos_is_on else NO_QOS
    slid = question.slid or source.port.info.lid
    key = PathKey(source.gid, slid, source.pkey, dgid, question.dlid, qos)
    return paths.get(key, inquiry, now)


def _find_own(inquiry: Inquiry, source: Source, dgid: Gid, now: float) -> Found | Wait:
    """A port's path to itself comes from the SA like any other, unless the SA is silent.

    Stock ibacm builds the path to an own name or address by itself. We build the same bytes where they are right, which
    is with QoS off and for a full member, and always for a name, since no connection is made to one.
    """
    dest = inquiry.question.dest
    port = source.port
    if (dest and not dest.is_ip) or port.sa.is_silent:
        return _loopback(inquiry, source, dgid, now)
    qos_is_on = port.paths.uses_qos(inquiry, now)
    if isinstance(qos_is_on, Wait):
        until = (qos_is_on.lookup.started_at if qos_is_on.lookup else now) + OWN_PATH_WAIT_S
        return Wait(qos_is_on.step, qos_is_on.done, until) if now < until else _loopback(inquiry, source, dgid, now)
    if dest and not qos_is_on and source.pkey & FULL_MEMBER:
        return _loopback(inquiry, source, dgid, now)
    found = _find_at_sa(inquiry, source, dgid, now)
    return found.whatever_the_outcome() if isinstance(found, Wait) else found  # the SA may turn out to be silent


def _loopback(inquiry: Inquiry, source: Source, dgid: Gid, now: float) -> Found:
    question = inquiry.question
    info = source.port.info
    selector = 0 if question.dest else EXACTLY  # ibacm's own paths have none, and the SA's do
    record = PathRecord(
        dgid=info.gids[0] if dgid == NO_GID else dgid,
        sgid=source.gid,
        dlid=question.dlid or info.lid,
        slid=question.slid or info.lid,
        pkey=source.endpoint.pkey,
        mtu=selector | info.mtu_code,
        rate=selector | info.rate_code,
        lifetime=selector,
        reversible=True,
    )
    stands_in = source.port.sa.state is not SaState.UP  # then the SA's path must replace this one as soon as it can
    repeat_until = now if stands_in else now + CONFIRMED_FOR_S
    return Found(record.encode(), Origin.LOOPBACK, Confirmation(now, Origin.OWN), repeat_until)


def _check_partition_is_certain(source: Source) -> None:
    """librdmacm leaves the P_Key out of an AF_IB request. The kernel will ask again with it."""
    if any(each.own.addresses for each in source.port.endpoints.values() if each is not source.endpoint):
        raise passed_on("the request names no partition, and the port has several")
