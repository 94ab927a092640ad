"""From the destinations on the command line to those that the daemon is asked about."""

from __future__ import annotations

import json
import socket
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TypeVar

from acmd.ctl.output import progress
from acmd.wire.control.protocol import MAX_REQUEST_LINE

T = TypeVar("T")

_AT_ONCE = 8  # well within the connections that a user may hold


def readings(dest: str) -> Iterator[str]:
    """A host name stands for its IP addresses, and is an ACM name too."""
    if ":" not in dest and not dest.replace(".", "").isdigit():
        with suppress(OSError, ValueError):
            yield from [f"ip:{info[4][0]}" for info in socket.getaddrinfo(dest, None, type=socket.SOCK_DGRAM)]
    yield dest


def for_each(dests: list[str], work: Callable[[str], T], label: str) -> list[T]:
    """Several at once, with the results in order."""
    if len(dests) == 1:
        return [work(dests[0])]
    from concurrent.futures import ThreadPoolExecutor

    results = []
    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        with progress(label) as advance:
            for result in pool.map(work, dests):
                results.append(result)
                advance(len(results), len(dests))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # an interrupt must not wait for a daemon that hangs
    return results


def in_batches(dests: list[str]) -> list[tuple[str, ...] | None]:
    """Every reading of each, as many at a time as fit in a request. With none given, one request for everything."""
    if not dests:
        return [None]
    batches: list[list[str]] = [[]]
    size = 0
    for found in for_each(dests, lambda dest: list(readings(dest)), "Reading names"):
        if size > MAX_REQUEST_LINE // 2:
            batches.append([])
            size = 0
        batches[-1] += found
        size += len(json.dumps(found))
    return [tuple(batch) for batch in batches]
