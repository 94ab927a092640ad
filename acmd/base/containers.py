"""Small containers with no I/O: a bounded mapping, a queue that is fair to its owners, a token bucket, and batches."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from itertools import islice
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


def batches(items: Iterable[V], size: int) -> Iterator[list[V]]:
    """The items in short lists, so that a caller who awaits between them does not hold clients up."""
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


def oldest_keys(full: dict[K, V]) -> list[K]:
    """The keys to evict. They go many at a time, since to find a dict's first key passes over all deleted before it."""
    return list(islice(full, len(full) // 64 + 1))


class Bounded(dict[K, V]):
    """A dictionary in which `put` makes room by dropping what was put longest ago."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit = limit

    def put(self, key: K, value: V) -> None:
        self.pop(key, None)
        if len(self) >= self.limit:
            for old in oldest_keys(self):
                del self[old]
        self[key] = value


T = TypeVar("T", bound=Hashable)


class FairQueue(Generic[T]):
    def __init__(self) -> None:
        self._queues: OrderedDict[Hashable, OrderedDict[T, None]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._queues)

    def put(self, owner: Hashable, item: T) -> None:
        self._queues.setdefault(owner, OrderedDict())[item] = None

    def discard(self, owner: Hashable, item: T) -> None:
        if queue := self._queues.get(owner):
            queue.pop(item, None)
            if not queue:
                del self._queues[owner]

    def take(self) -> T:
        owner, queue = self._queues.popitem(last=False)
        item, _ = queue.popitem(last=False)
        if queue:
            self._queues[owner] = queue
        return item


class TokenBucket:
    def __init__(self, burst: int, per_s: float) -> None:
        self.per_s = per_s
        self._burst = burst
        self._tokens = float(burst)
        self._counted_at = -math.inf

    def wait_s(self, now: float) -> float:
        """How long until `take` succeeds."""
        self._tokens = min(self._burst, self._tokens + (now - self._counted_at) * self.per_s)
        self._counted_at = now
        return 0.0 if self._tokens > 1 - 1e-6 else (1 - self._tokens) / self.per_s

    def take(self, now: float) -> bool:
        if self.wait_s(now):
            return False
        self._tokens -= 1
        return True
