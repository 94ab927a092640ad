"""One lookup, reported step by step."""

from __future__ import annotations

import math

import trio

from acmd.admin.listing import age_s, path_report
from acmd.host.os.askers import DAEMON, Process
from acmd.lookup.errors import ResolveError
from acmd.node.directory import Source
from acmd.node.inquiry import Inquiry
from acmd.node.resolver import Resolver
from acmd.wire.control.entries import ChosenEndpoint, FailedStep, FoundAddress, FoundPath, LookupReport
from acmd.wire.ib import gid_text
from acmd.wire.question import Question, Step


async def explain(
    resolver: Resolver, question: Question, asker: Process = DAEMON, *, no_cache: bool = False
) -> LookupReport:
    inquiry = Inquiry(question, asker=asker, not_before=trio.current_time() if no_cache else -math.inf)
    address = path = failure = None
    try:
        answer = await resolver.resolve(inquiry)
    except ResolveError as error:
        failure = FailedStep(error.step, error.status.name, error.reason, inquiry.waited_s.get(error.step, 0))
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
    )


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
