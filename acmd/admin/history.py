"""The history's store. It is bounded, folds repeats, and never reads a clock."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable
from dataclasses import replace

from acmd.wire.control.history import SLOW_S, HistoryEntry, PastLookup

MAX_ENTRIES = 4096
FOLD_WITHIN_S = 60.0  # of the last repeat
LONGEST_FOLD_S = 3600.0  # so that an entry still says roughly when


def _likeness(entry: HistoryEntry) -> Hashable:
    """Without the pid: a job's ranks, or a loop of short commands, tell one story."""
    if isinstance(entry, PastLookup):
        return _shelf(entry), entry.command, entry.job, entry.dest, entry.step, entry.cause
    return entry.text


def _shelf(entry: HistoryEntry) -> Hashable:
    return (entry.uid, entry.wait_s > SLOW_S) if isinstance(entry, PastLookup) else "events"


class History:
    """Owns the entries. They stand on shelves: one for events, and two for each user, for slow and quick lookups.

    Room is made on the fullest shelf, so a flood of failures pushes out only more of the same.
    """

    def __init__(self) -> None:
        self._entries: dict[int, HistoryEntry] = {}  # by number
        self._shelves: defaultdict[Hashable, deque[int]] = defaultdict(deque)
        self._latest: dict[Hashable, int] = {}  # by likeness
        self.dropped = 0

    def entries(self) -> list[HistoryEntry]:
        """The oldest first."""
        return list(self._entries.values())

    def add(self, entry: HistoryEntry) -> None:
        """It is given its number here."""
        likeness = _likeness(entry)
        earlier = self._entries.get(self._latest.get(likeness, -1))
        if earlier and _is_repeat(earlier, entry):
            self._entries[earlier.number] = _folded(earlier, entry)
            return
        number = len(self._entries) + self.dropped
        self._entries[number] = replace(entry, number=number)
        self._latest[likeness] = number
        self._shelves[_shelf(entry)].append(number)
        if len(self._entries) > MAX_ENTRIES:
            self._drop_one()

    def _drop_one(self) -> None:
        name = max(self._shelves, key=lambda name: len(self._shelves[name]))
        entry = self._entries.pop(self._shelves[name].popleft())
        if not self._shelves[name]:
            del self._shelves[name]
        if self._latest.get(_likeness(entry)) == entry.number:
            del self._latest[_likeness(entry)]
        self.dropped += 1


def _is_repeat(earlier: HistoryEntry, entry: HistoryEntry) -> bool:
    return 0 <= entry.time - earlier.last_time <= FOLD_WITHIN_S and entry.time - earlier.time <= LONGEST_FOLD_S


def _folded(earlier: HistoryEntry, entry: HistoryEntry) -> HistoryEntry:
    is_worse = isinstance(entry, PastLookup) and isinstance(earlier, PastLookup) and entry.wait_s > earlier.wait_s
    kept = entry if is_worse else earlier
    return replace(kept, number=earlier.number, time=earlier.time, last_time=entry.time, count=earlier.count + 1)


def as_seen_by(uid: int, entry: HistoryEntry) -> HistoryEntry:
    """For a reader who is not root. The kernel's lookups have no uid, and nothing to hide."""
    if isinstance(entry, PastLookup) and entry.uid not in (None, uid):
        return replace(entry, pid=None, command=None, uid=None, user=None, job=None)
    return entry
