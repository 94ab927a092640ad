"""A queue that serves its owners in turn, so that one with much to ask delays another by one turn only."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class Turns(Generic[T]):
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
