"""A mapping that keeps its newest entries."""

from __future__ import annotations

from itertools import islice
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Bounded(dict[K, V]):
    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit = limit
        self.evictions = 0

    def put(self, key: K, value: V) -> None:
        self.pop(key, None)
        if len(self) >= self.limit:
            # Many at a time: finding a dict's first key costs as much as the keys deleted before it.
            for old in list(islice(self, self.limit // 16 + 1)):
                del self[old]
                self.evictions += 1
        self[key] = value
