"""From a question to a path. One synchronous attempt does it all; a miss waits, and then attempts again."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass, field

import trio

from acmd.cache.addresses import OWN, Owner
from acmd.cache.keys import PathKey
from acmd.cache.paths import CachedPath
from acmd.resolve.addresses import AddressKey
from acmd.resolve.context import Counters
from acmd.resolve.directory import Source
from acmd.resolve.errors import ResolveError
from acmd.resolve.flights import Pending
from acmd.resolve.node import Node
from acmd.wire.acm import Status, question_of
from acmd.wire.address import Address
from acmd.wire.ib import NO_GID, Gid, partition
from acmd.wire.origins import Step
from acmd.wire.path import RECORD, PathRecord
from acmd.wire.question import NO_QOS, Question
from acmd.wire.sa import INVALID_REQUEST, status_text, verbatim_path_query

log = logging.getLogger(__name__)

_SLACK_S = 3.0


@dataclass(slots=True)
class Inquiry:
    """One client's question, its terms, and what each step has found so far."""

    question: Question
    patient: bool = True  # False: the client will not wait for a lookup
    librdmacm: bool = False  # the question may lack the service ID and the P_Key that the connection will use
    not_before: float = -math.inf  # a path confirmed earlier does not count
    source: Source | None = None
    owner: Owner | None = None
    waited_s: dict[Step, float] = field(default_factory=dict)


class Resolver:
    def __init__(self, node: Node) -> None:
        self.node, self.context = node, node.context

    @property
    def patience_s(self) -> float:
        """No request takes longer than this."""
        return 2 * self.context.options.sa_patience_s + _SLACK_S

    def begin(self, inquiry: Inquiry) -> CachedPath:
        """Answer from what is known, or raise ResolveError. After Pending, the caller goes on with `finish`."""
        try:
            found = self._attempt(inquiry)
        except ResolveError as error:
            self._counters(inquiry).others += 1
            self._failed(inquiry, error)
            raise
        except Pending as pending:
            counters = self._counters(inquiry)
            counters.others += 1
            counters.address_hits += inquiry.owner is not None
            if inquiry.patient:
                raise
            refusal = ResolveError(Status.ENODATA, pending.flight.step, "not cached yet; it is being looked up")
            raise self._failed(inquiry, refusal) from None
        self._counters(inquiry).hits += 1
        return found

    async def finish(self, inquiry: Inquiry, pending: Pending, patience_s: float = math.inf) -> CachedPath:
        try:
            with trio.move_on_after(min(patience_s, self.patience_s)):
                while True:
                    step, begun = pending.flight.step, trio.current_time()
                    try:
                        await pending.wait()
                    finally:
                        inquiry.waited_s[step] = inquiry.waited_s.get(step, 0) + trio.current_time() - begun
                    try:
                        found = self._attempt(inquiry)
                    except Pending as further:
                        pending = further
                    else:
                        log.debug("%s: resolved (%s)", inquiry.question.dest_text, found.origin)
                        return found
            raise ResolveError(Status.ETIMEDOUT, step, "the lookup took too long; see acmctl status")
        except ResolveError as error:
            self._failed(inquiry, error)
            raise

    async def resolve(self, inquiry: Inquiry) -> CachedPath:
        try:
            return self.begin(inquiry)
        except Pending as pending:
            return await self.finish(inquiry, pending)

    def _counters(self, inquiry: Inquiry) -> Counters:
        return inquiry.source.endpoint.counters if inquiry.source else self.context.unrouted

    def _failed(self, inquiry: Inquiry, error: ResolveError) -> ResolveError:
        self._counters(inquiry).count_failure(error.status)
        if log.isEnabledFor(logging.DEBUG):
            log.debug("%s: %s", inquiry.question.dest_text, error.reason)
        return error

    def _attempt(self, inquiry: Inquiry) -> CachedPath:
        question, directory, options = inquiry.question, self.node.directory, self.context.options
        inquiry.source = source = directory.select(question)
        endpoint, dgid, dlid = source.endpoint, question.dgid, question.dlid
        port, info = endpoint.port, endpoint.port.info
        slid = question.slid or info.lid
        if inquiry.librdmacm and not question.dest and not partition(question.pkey):
            self._check_partition_is_certain(source)

        own = directory.own_gid(question.dest, source) if question.dest else None
        inquiry.owner = owner = Owner(own, OWN) if own else None
        dgid = own or dgid
        is_local = (dgid in info.gids or (dgid == NO_GID and dlid)) and (not dlid or info.owns_lid(dlid))
        if is_local and options.loopback_prot == "local":
            ends = source.gid, info.gids[0] if dgid == NO_GID else dgid, slid, dlid or info.lid
            return CachedPath(port.loopback_path(*ends, endpoint.pkey, as_sa=not own), trio.current_time(), "loopback")

        qos = port.paths.uses_qos(patient=inquiry.patient)
        if qos and inquiry.librdmacm and options.qos_refuse_librdmacm and not is_local:
            raise ResolveError(Status.ENODATA, Step.PATH, "under QoS, librdmacm's requests are left to the kernel")
        if question.dest and not owner:
            key = AddressKey(question.dest, source.ifindexes)
            inquiry.owner = owner = endpoint.finder.get(key, patient=inquiry.patient)
            dgid = owner.gid
            if owner.group_path and owner.confirmed_at is not None and source.gid == info.gids[0]:
                return CachedPath(owner.group_path, owner.confirmed_at, "multicast group")
        path_key = PathKey(source.gid, slid, endpoint.pkey, dgid, dlid, question.qos if qos else NO_QOS)
        return port.paths.get(path_key, patient=inquiry.patient, not_before=inquiry.not_before)

    @staticmethod
    def _check_partition_is_certain(source: Source) -> None:
        """librdmacm leaves the P_Key out of an AF_IB request. The kernel will ask again with it."""
        if any(each.addresses for each in source.endpoint.port.endpoints.values() if each is not source.endpoint):
            raise ResolveError(Status.ENODATA, Step.PATH, "the request names no partition, and the port has several")

    async def query_sa(self, record: PathRecord) -> bytes:
        """The SA's answer to the record as it stands, past the cache."""
        inquiry = Inquiry(question_of(record))
        try:
            inquiry.source = self.node.directory.select(inquiry.question)
        finally:
            self._counters(inquiry).others += 1
        self._counters(inquiry).path_queries += 1
        reply = await inquiry.source.endpoint.port.paths.ask(verbatim_path_query(record))
        if reply.status:
            status = Status.EINVAL if reply.status == INVALID_REQUEST else Status.ENODATA
            raise ResolveError(status, Step.PATH, status_text(reply.status))
        return reply.data[: RECORD.size]

    def gid_behind_gateway(self, ifindex: int, dest: Address) -> Gid | None:
        """Only if it is known: IPoIB may be waiting for the kernel, which is waiting for this."""
        endpoint = self.node.directory.by_ifindex.get(ifindex)
        return endpoint.finder.young_gid(dest) if endpoint else None
