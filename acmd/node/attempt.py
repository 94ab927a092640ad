"""One attempt at a question, from what is known at this moment. It never waits.

An attempt has three steps: choose the endpoint from which to ask, find the destination's GID if the question gives an
address, and find the path. A step that cannot answer starts what is missing, and the attempt returns a `Wait` for it.

librdmacm's socket blocks its whole process, and ignores the caller's timeout. But when it is refused it turns to the
kernel, whose request does neither. So wherever the kernel can take a question over, librdmacm gets either a path that
is at hand or a refusal at once.
"""

from __future__ import annotations

import math

from acmd.addresses.owners import Owner
from acmd.config.options import Options
from acmd.fabric.sa import SaState
from acmd.lookup.errors import PassedOn, ResolveError, SaUnavailable, passed_on
from acmd.lookup.pending import Wait
from acmd.lookup.terms import CONFIRMED_FOR_S, Caller
from acmd.node.directory import Source
from acmd.node.inquiry import Answer, Inquiry
from acmd.node.node import Node
from acmd.paths.confirmations import Confirmation
from acmd.paths.finder import NOT_AT_HAND, Found
from acmd.paths.keys import PathKey
from acmd.paths.qos import Verdict
from acmd.wire.acm import Status
from acmd.wire.address import Address
from acmd.wire.ib import EXACTLY, FULL_MEMBER, NO_GID, Gid, partition
from acmd.wire.path import RECORD, PathRecord, dlid_of, with_grh
from acmd.wire.question import Origin, Question, Step
from acmd.wire.sa import INVALID_REQUEST, status_text, verbatim_path_query

# A port's path to itself waits this long for the SA to be found, and is then built here.
OWN_PATH_WAIT_S = 0.5
_UNDER_A_POLICY = "the SA has a QoS policy, so librdmacm's requests are left to the kernel"


def attempt(node: Node, inquiry: Inquiry, now: float) -> Answer | Wait:
    """Raises ResolveError if there will be no answer, and PassedOn if the kernel is to ask instead."""
    inquiry.kernel_would_ask = inquiry.terms.prefers_kernel
    try:
        outcome = _attempt(node, inquiry, now)
        if not (inquiry.kernel_would_ask and isinstance(outcome, Wait)):
            return outcome
    except SaUnavailable:
        if not inquiry.kernel_would_ask:
            raise
    raise passed_on(NOT_AT_HAND)


def _attempt(node: Node, inquiry: Inquiry, now: float) -> Answer | Wait:
    try:
        candidates = node.directory.sources(inquiry.question)
    except ResolveError:
        if wait := node.starting():
            return wait
        raise
    if inquiry.verbatim:
        return _ask_verbatim(inquiry, inquiry.verbatim, candidates[0], now)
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
            return outcome._replace(survives_failure=True) if isinstance(outcome, Wait) else outcome
    tried = f"on {ports[-1].info.label}, the last of {len(ports)} ports that were tried"
    raise type(failure)(failure.status, failure.step, *failure.trouble.of(tried))


def _attempt_from(node: Node, inquiry: Inquiry, source: Source, now: float) -> Answer | Wait:
    inquiry.source = source
    found = _find(node, inquiry, source, now)
    if isinstance(found, Wait):
        return found
    # Without a GRH the kernel fails the connection on such a port, and only a hop limit gives it one.
    path = with_grh(found.path) if source.port.info.grh_required else found.path
    repeat_until = found.repeat_until
    if inquiry.owner and inquiry.owner.confirmed_at is not None:
        repeat_until = min(repeat_until, inquiry.owner.confirmed_at + source.endpoint.finder.confirmed_for_s)
    chosen_source = None if inquiry.question.source else source.address
    tally = source.endpoint.tallies[inquiry.terms.is_kernel]
    return Answer(path, chosen_source, repeat_until, tally, dlid_of(path), found)


def _ask_verbatim(inquiry: Inquiry, record: PathRecord, source: Source, now: float) -> Answer | Wait:
    """Put the client's record to the SA as it stands, without reading or updating the cache."""
    inquiry.source = source
    lookup = inquiry.verbatim_lookup
    if lookup is None:
        source.endpoint.counters.path_queries += 1
        inquiry.had_own_query = True
        lookup = inquiry.verbatim_lookup = source.port.paths.put_to_sa(verbatim_path_query(record), inquiry.terms)
    if not lookup.done.is_set:
        return Wait(Step.PATH, lookup.done, lookup=lookup, is_for_sa=True)
    reply = lookup.result
    if reply.status:
        status = Status.EINVAL if reply.status == INVALID_REQUEST else Status.ENODATA
        raise ResolveError(status, Step.PATH, status_text(reply.status))
    found = Found(reply.data[: RECORD.size], Origin.SA, Confirmation(now, Origin.SA), -math.inf)
    return Answer(found.path, None, found.repeat_until, source.endpoint.tallies[False], dlid=0, found=found)


def _find(node: Node, inquiry: Inquiry, source: Source, now: float) -> Found | Wait:
    question = inquiry.question
    terms = inquiry.terms
    options = node.settings.options
    info = source.port.info
    if terms.caller is Caller.LIBRDMACM:
        if not question.dest and not partition(question.pkey):
            _check_partition_is_certain(source)
        if question.dest and question.source:
            node.directory.check_port_is_certain(question.dest, source)

    own_gid = node.directory.own_gid(question.dest, source) if question.dest else None
    if terms.prefers_kernel and question.dest:
        inquiry.kernel_would_ask = _kernel_can_find(question.dest, question, source, is_own=bool(own_gid))
        if source.outlet.is_ipoib and not (question.source or options.getaddrinfo_paths):
            # Only rdma_getaddrinfo asks without a source. It lists an AF_IB result first as soon as it gets a path,
            # and rsockets and libfabric fail on that.
            raise passed_on("rdma_getaddrinfo gets no path without a source, unless getaddrinfo_paths is set")
    inquiry.owner = Owner(own_gid, Origin.OWN) if own_gid else None
    dgid = own_gid or question.dgid
    is_local = dgid in info.gids if dgid != NO_GID else info.owns_lid(question.dlid)
    if is_local and options.loopback_prot == "local" and (not question.dlid or info.owns_lid(question.dlid)):
        return _find_own(options, inquiry, source, dgid, now)
    return _find_at_sa(options, inquiry, source, dgid, now)


def _kernel_can_find(dest: Address, question: Question, source: Source, *, is_own: bool) -> bool:
    """Whether the kernel would do librdmacm's lookup of an address if we refused it. If not, librdmacm has to wait."""
    if not (question.source and source.outlet.is_ipoib):
        return False
    return is_own or source.endpoint.finder.kernel_can_find(dest, source.outlet)


def _find_at_sa(options: Options, inquiry: Inquiry, source: Source, dgid: Gid, now: float) -> Found | Wait:
    question = inquiry.question
    terms = inquiry.terms
    paths = source.port.paths
    needs_service = terms.caller is Caller.LIBRDMACM and options.qos_refuse_librdmacm
    if needs_service and paths.qos.verdict is Verdict.POLICY:  # That verdict lasts, so the address need not be found.
        raise passed_on(_UNDER_A_POLICY)

    owner = inquiry.owner
    if question.dest and not owner:
        found = _find_owner(inquiry, question.dest, source, now)
        if isinstance(found, Wait):
            return found
        owner = inquiry.owner = found
        dgid = owner.gid

    key = PathKey(source.gid, question.slid or source.port.info.lid, source.pkey, dgid, question.dlid)
    if not paths.qos.is_current(now) and (wait := paths.await_qos_verdict(key, terms, now)):
        return wait
    inquiry.service_matters = paths.qos.service_matters
    if inquiry.service_matters:
        if needs_service:
            raise passed_on(_UNDER_A_POLICY)
        key = key._replace(qos=question.qos)

    if owner and owner.group_path and owner.confirmed_at is not None and source.gid == source.port.info.gids[0]:
        confirmation = Confirmation(owner.confirmed_at, Origin.MULTICAST)
        return Found(owner.group_path, Origin.MULTICAST_GROUP, confirmation, math.inf)
    return paths.get(key, terms, now, cached_only=inquiry.kernel_would_ask)


def _find_owner(inquiry: Inquiry, dest: Address, source: Source, now: float) -> Owner | Wait:
    finder = source.endpoint.finder
    if inquiry.kernel_would_ask:
        return finder.from_neighbour_table(dest, source.outlet)
    return finder.get(dest, source.outlet, inquiry.terms, now)


def _find_own(options: Options, inquiry: Inquiry, source: Source, dgid: Gid, now: float) -> Found | Wait:
    """A port's path to itself comes from the SA like any other, unless the SA is silent.

    Stock ibacm builds the path to an own name or address by itself. We build the same bytes where they are right, which
    is with QoS off and for a full member, and always for a name, since no connection is made to one. With QoS on, a
    partition can have an SL of its own even if there is no policy.
    """
    dest = inquiry.question.dest
    port = source.port
    if (dest and not dest.is_ip) or port.sa.is_silent:
        return _loopback(inquiry, source, dgid, now)
    if not port.paths.qos.is_current(now) and (wait := port.paths.await_qos_verdict(None, inquiry.terms, now)):
        until = (wait.lookup.started_at if wait.lookup else now) + OWN_PATH_WAIT_S
        if now < until:
            return wait._replace(until=until, survives_failure=True)
        if not port.sa.qos:
            return _loopback(inquiry, source, dgid, now)
    if dest and not port.sa.qos and source.pkey & FULL_MEMBER:
        return _loopback(inquiry, source, dgid, now)
    found = _find_at_sa(options, inquiry, source, dgid, now)
    # The SA may turn out to be silent.
    return found._replace(survives_failure=True) if isinstance(found, Wait) else found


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
