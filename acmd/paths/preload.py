"""The route preload: a table from a file. A file confirms nothing, so each path is confirmed before its first use."""

from __future__ import annotations

import logging
from pathlib import Path

import trio

from acmd.base.containers import batches
from acmd.config.lines import Problems
from acmd.config.routes import DumpedPath, read_routes
from acmd.host.interfaces import PortInfo
from acmd.paths.answers import Answers
from acmd.paths.keys import TableKey
from acmd.paths.table import PATHS_AT_A_TIME, Table
from acmd.wire.path import PathRecord
from acmd.wire.question import Origin

log = logging.getLogger(__name__)


async def preload(file: Path, port: PortInfo, name: TableKey, answers: Answers) -> None:
    begun = trio.current_time()
    mark = answers.cache.mark
    problems = Problems()
    own = int.from_bytes(name.sgid[8:], "big"), port.lid
    routes = await trio.to_thread.run_sync(read_routes, file, problems, own, abandon_on_cancel=True)
    for message in problems.messages:
        log.warning("%s", message, extra={"bounded": True})
    table = Table(Origin.PRELOAD, begun)
    for batch in batches(routes, PATHS_AT_A_TIME):
        table.add_paths(b"".join(_path(route, port, name) for route in batch))
        await trio.lowlevel.checkpoint()
    answers.prune(table, mark)
    if name not in answers.cache.tables:  # The SA may have given a better one meanwhile.
        answers.install(name, table)
    log.info("%s: preloaded %d paths", port.label, len(table))


def _path(route: DumpedPath, port: PortInfo, name: TableKey) -> bytes:
    return PathRecord(
        dgid=name.sgid[:8] + route.guid.to_bytes(8, "big"),
        sgid=name.sgid,
        dlid=route.lid,
        slid=port.lid,
        pkey=name.pkey,
        sl=route.sl,
        mtu=route.mtu_code,
        rate=route.rate_code,
        lifetime=port.subnet_timeout,
        reversible=True,
    ).encode()
