"""history: failed and slow lookups, among the events that may explain them."""

from __future__ import annotations

import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from acmd.ctl import units
from acmd.ctl.connection import Batches, Daemon, refuse_misspelt
from acmd.ctl.destinations import is_nameless
from acmd.ctl.names import Names, with_name
from acmd.ctl.output import BAD, DOUBTFUL, QUIET, STRONG, Block, Styled, Table, complain, show, show_json
from acmd.wire.control.history import GetHistory, HistoryEntry, PastEvent, PastLookup
from acmd.wire.question import Step
from acmd.wire.text import Trouble

_HEADINGS = ["TIME", "WAIT", "PORT", "DEST", "PID", "COMMAND", "USER", "JOB"]


def _local(format: str, seconds: float) -> str:
    return time.strftime(format, time.localtime(seconds))


def _is_wanted(entry: HistoryEntry, arguments: Namespace) -> bool:
    """Events belong to no job or user, and may explain anybody's wait."""
    if entry.last_time < arguments.since:
        return False
    if isinstance(entry, PastEvent):
        return True
    return arguments.job in (None, entry.job) and arguments.user in (None, entry.uid)


def with_last_repeats(entries: list[HistoryEntry]) -> list[HistoryEntry]:
    """List a repeated event at its last time too. Otherwise a port that went down, up and down would seem to be up."""
    repeats = [
        replace(each, time=each.last_time, text=f"{each.text} ({each.count:,} times since {_local('%T', each.time)})")
        for each in entries
        if isinstance(each, PastEvent) and each.count > 1
    ]
    return sorted([*entries, *repeats], key=lambda entry: entry.time)


def _story(entry: HistoryEntry, names: Names) -> Styled:
    if isinstance(entry, PastEvent):
        gid = entry.gid
        return Styled(entry.text.replace(gid, with_name(gid, names.of(gid)), 1) if gid else entry.text, STRONG)
    repeats = f" ({entry.count:,} times, until {_local('%T', entry.last_time)})" if entry.count > 1 else ""
    if entry.failed:
        trouble = Trouble(entry.cause, entry.remedy)
        own_port = (
            f" (this node's {units.port(entry)} was up)" if entry.device and entry.step is not Step.ENDPOINT else ""
        )
        return Styled(f"{entry.step.value} step failed: {trouble}{own_port}{repeats}", BAD)
    return Styled(f"{entry.step.value} step was slow: {entry.cause}{repeats}", DOUBTFUL)


def _facts(entry: PastLookup, names: Names) -> list[object]:
    dest = with_name(entry.dest, names.of(entry.gid) if is_nameless(entry.dest) else None)
    asker = [entry.pid, entry.command, entry.user or entry.uid, entry.job]
    return [units.duration(entry.wait_s), units.port(entry), dest, *asker]


def _terminal_rows(entries: list[HistoryEntry], names: Names) -> Iterator[list[object]]:
    """Each date is a row of its own, and so is each lookup's cause."""
    for day, of_day in groupby(with_last_repeats(entries), lambda entry: _local("%F", entry.time)):
        yield [Styled(day, QUIET)]
        for entry in of_day:
            if isinstance(entry, PastLookup):
                yield [_local("%T", entry.time), *_facts(entry, names)]
                yield ["", _story(entry, names)]
            else:
                yield [_local("%T", entry.time), _story(entry, names)]


def _pipe_row(entry: HistoryEntry, names: Names) -> list[object]:
    """In a pipe each entry is one whole line, so that it can be sorted and searched."""
    facts = _facts(entry, names) if isinstance(entry, PastLookup) else []
    return [_local("%FT%T", entry.time), *facts, _story(entry, names)]


def _why_no_lookups(job: str, entries: list[HistoryEntry]) -> str:
    jobs = {entry.job for entry in entries if isinstance(entry, PastLookup) and entry.job}
    if job.isdigit() and any(not each.isdigit() for each in jobs):
        return f"no lookup of job {job} is listed; jobs go by their SLUID on this node, so give that"
    return f"no lookup of job {job} is listed; what it asked through the kernel is listed without --job, as (kernel)"


def history(daemon: Daemon, arguments: Namespace) -> int:
    received: list[HistoryEntry] = []
    batches = Batches(arguments.dest)
    extents = [daemon.call(GetHistory(dests), on_item=received.append) for dests in batches.each]
    extent = extents[-1]
    by_number = {entry.number: entry for entry in received if _is_wanted(entry, arguments)}
    entries = sorted(by_number.values(), key=lambda entry: (entry.time, entry.number))
    lookups = [entry for entry in entries if isinstance(entry, PastLookup)]
    newest_first = (each.gid for each in reversed(entries) if isinstance(each, PastEvent) or is_nameless(each.dest))
    names = Names.for_output(daemon, newest_first, as_json=arguments.json)
    if arguments.job and not lookups:
        complain(_why_no_lookups(arguments.job, received))
    if arguments.json:
        shown = [{**vars(each), "name": names.of(each.gid)} for each in entries]
        show_json({"started": extent.started, "dropped": extent.dropped, "entries": shown})
    elif sys.stdout.isatty():
        blocks: list[Block] = [Table(_HEADINGS, list(_terminal_rows(entries, names))), ""] if entries else []
        count = sum(lookup.count for lookup in lookups)
        summary = f"{count:,} failed or slow lookup(s). The history began at {_local('%F %T', extent.started)}"
        dropped = f", and has dropped {extent.dropped:,} entries" if extent.dropped else ""
        show(*blocks, f"{summary}{dropped}.")
    elif entries:
        show(Table([*_HEADINGS, "CAUSE"], [_pipe_row(entry, names) for entry in with_last_repeats(entries)]))
    refuse_misspelt(batches.misspelt(extents))
    return 0
