"""Doing several things at once."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

import trio

R = TypeVar("R")


async def gather(calls: Iterable[Callable[[], Awaitable[R]]]) -> list[R]:
    """Their results, in order. They must not raise."""
    results: dict[int, R] = {}

    async def run(index: int, call: Callable[[], Awaitable[R]]) -> None:
        results[index] = await call()

    async with trio.open_nursery() as nursery:
        for index, call in enumerate(calls):
            nursery.start_soon(run, index, call)
    return [results[index] for index in sorted(results)]
