"""history: failed and slow lookups, among the events that may explain them."""

from __future__ import annotations

import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from acmd.ctl import units
from acmd.ctl.connection import Daemon
from acmd.ctl.destinations import in_batches
from acmd.ctl.layout import BAD, DOUBTFUL, QUIET, STRONG, Block, Styled, Table
from acmd.ctl.output import show, show_json
from acmd.wire.control.history import GetHistory, HistoryEntry, PastEvent, PastLookup

_HEADINGS = ["TIME", "WAIT", "DEST", "PID", "COMMAND", "USER", "JOB"]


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
    """A folded event stands at its last time too. Or a port that went down, up and down would seem to be up."""
    repeats = [
        replace(each, time=each.last_time, text=f"{each.text} ({each.count:,} times since {_local('%T', each.time)})")
        for each in entries
        if isinstance(each, PastEvent) and each.count > 1
    ]
    return sorted([*entries, *repeats], key=lambda entry: entry.time)


def _story(entry: HistoryEntry) -> Styled:
    if isinstance(entry, PastEvent):
        return Styled(entry.text, STRONG)
    repeats = f" ({entry.count:,} times, until {_local('%T', entry.last_time)})" if entry.count > 1 else ""
    if entry.failed:
        return Styled(f"{entry.step.value} step failed: {entry.cause}{repeats}", BAD)
    return Styled(f"{entry.step.value} step was slow: {entry.cause}{repeats}", DOUBTFUL)


def _facts(entry: PastLookup) -> list[object]:
    return [units.duration(entry.wait_s), entry.dest, entry.pid, entry.command, entry.user or entry.uid, entry.job]


def _terminal_rows(entries: list[HistoryEntry]) -> Iterator[list[object]]:
    """The date stands once, and a lookup's cause under it."""
    for day, of_day in groupby(with_last_repeats(entries), lambda entry: _local("%F", entry.time)):
        yield [Styled(day, QUIET)]
        for entry in of_day:
            if isinstance(entry, PastLookup):
                yield [_local("%T", entry.time), *_facts(entry)]
                yield ["", _story(entry)]
            else:
                yield [_local("%T", entry.time), _story(entry)]


def _pipe_row(entry: HistoryEntry) -> list[object]:
    """One whole line for each, to be sorted and searched."""
    facts = _facts(entry) if isinstance(entry, PastLookup) else []
    return [_local("%FT%T", entry.time), *facts, _story(entry)]


def history(daemon: Daemon, arguments: Namespace) -> int:
    received: list[HistoryEntry] = []
    for dests in in_batches(arguments.dest):
        extent = daemon.call(GetHistory(dests), on_item=received.append)
    by_number = {entry.number: entry for entry in received if _is_wanted(entry, arguments)}
    entries = sorted(by_number.values(), key=lambda entry: (entry.time, entry.number))
    if arguments.json:
        show_json({"started": extent.started, "dropped": extent.dropped, "entries": entries})
    elif sys.stdout.isatty():
        blocks: list[Block] = [Table(_HEADINGS, list(_terminal_rows(entries))), ""] if entries else []
        lookups = sum(entry.count for entry in entries if isinstance(entry, PastLookup))
        summary = f"{lookups:,} failed or slow lookup(s). The history began at {_local('%F %T', extent.started)}"
        dropped = f", and has dropped {extent.dropped:,} entries" if extent.dropped else ""
        show(*blocks, f"{summary}{dropped}.")
    elif entries:
        show(Table([*_HEADINGS, "CAUSE"], [_pipe_row(entry) for entry in with_last_repeats(entries)]))
    return 0
