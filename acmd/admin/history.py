"""What the daemon remembers: failed and slow lookups, events, and who caused the SA's requests.

Both stores are bounded, and neither reads a clock.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass, replace

from acmd.host.os.askers import Identity
from acmd.wire.control.history import SLOW_S, HistoryEntry, PastLookup

MAX_ENTRIES = 4096
FOLD_WITHIN_S = 60.0  # of the last repeat
LONGEST_FOLD_S = 3600.0  # so that an entry still says roughly when


def _repeat_key(entry: HistoryEntry) -> Hashable:
    """Entries with equal keys are repeats. The pid is left out, so that all of a job's ranks make one entry."""
    if isinstance(entry, PastLookup):
        asker = _lookup_group(entry), entry.command, entry.job
        return asker, entry.dest, entry.device, entry.port, entry.step, entry.cause
    return entry.text


def _lookup_group(entry: PastLookup) -> Hashable:
    return entry.uid, entry.wait_s > SLOW_S


class History:
    """The entries are kept in groups: one for each topic of events, and two for each user's slow and quick lookups.

    When it is full, the largest group loses its oldest entry, so a flood pushes out only its own kind.
    """

    def __init__(self) -> None:
        self._entries: dict[int, HistoryEntry] = {}  # by number
        self._groups: defaultdict[Hashable, deque[int]] = defaultdict(deque)
        self._latest: dict[Hashable, int] = {}  # by repeat_key
        self.dropped = 0

    def entries(self) -> list[HistoryEntry]:
        """The oldest first."""
        return list(self._entries.values())

    def add(self, entry: HistoryEntry, topic: str = "") -> bool:
        """Count the entry as a repeat of an earlier one, or else give it the next number. Returns whether it is new."""
        repeat_key = _repeat_key(entry)
        earlier = self._entries.get(self._latest.get(repeat_key, -1))
        if earlier and _is_repeat(earlier, entry):
            self._entries[earlier.number] = _folded(earlier, entry)
            return False
        number = len(self._entries) + self.dropped
        self._entries[number] = replace(entry, number=number)
        self._latest[repeat_key] = number
        self._groups[_lookup_group(entry) if isinstance(entry, PastLookup) else topic].append(number)
        if len(self._entries) > MAX_ENTRIES:
            self._drop_one()
        return True

    def _drop_one(self) -> None:
        name = max(self._groups, key=lambda name: len(self._groups[name]))
        entry = self._entries.pop(self._groups[name].popleft())
        if not self._groups[name]:
            del self._groups[name]
        if self._latest.get(_repeat_key(entry)) == entry.number:
            del self._latest[_repeat_key(entry)]
        self.dropped += 1


def _is_repeat(earlier: HistoryEntry, entry: HistoryEntry) -> bool:
    return 0 <= entry.time - earlier.last_time <= FOLD_WITHIN_S and entry.time - earlier.time <= LONGEST_FOLD_S


def _folded(earlier: HistoryEntry, entry: HistoryEntry) -> HistoryEntry:
    is_worse = isinstance(entry, PastLookup) and isinstance(earlier, PastLookup) and entry.wait_s > earlier.wait_s
    kept = entry if is_worse else earlier
    return replace(kept, number=earlier.number, time=earlier.time, last_time=entry.time, count=earlier.count + 1)


def as_seen_by(uid: int, entry: HistoryEntry) -> HistoryEntry:
    """Hide other users' processes from a reader who is not root. The kernel's lookups have no uid, and stay whole."""
    if isinstance(entry, PastLookup) and entry.uid not in (None, uid):
        return replace(entry, pid=None, command=None, uid=None, user=None, job=None)
    return entry


MAX_ACCOUNTS = 256
_FADE_S = 60.0  # the time in which a request's weight falls to a third


@dataclass
class _Account:
    identity: Identity
    requests: int = 0
    weight: float = 0.0  # of the requests, each fading with its age
    weighed_at: float = -math.inf

    def weight_at(self, now: float) -> float:
        return self.weight * math.exp((self.weighed_at - now) / _FADE_S)


class Accounts:
    """SA requests by command, user and job, so that many short processes add up.

    When there are too many accounts, the one that has asked least of late is dropped.
    """

    def __init__(self) -> None:
        self._accounts: dict[tuple[object, ...], _Account] = {}

    def charge(self, identity: Identity, now: float) -> None:
        key = identity.command, identity.uid, identity.job
        if key not in self._accounts:
            if len(self._accounts) >= MAX_ACCOUNTS:
                del self._accounts[min(self._accounts, key=lambda each: self._accounts[each].weight_at(now))]
            self._accounts[key] = _Account(identity)
        account = self._accounts[key]
        account.requests += 1
        account.weight = account.weight_at(now) + 1
        account.weighed_at = now

    def busiest(self, now: float) -> list[tuple[Identity, int]]:
        """Each asker with its number of requests, those who asked most of late first."""
        accounts = sorted(self._accounts.values(), key=lambda each: -each.weight_at(now))
        return [(account.identity, account.requests) for account in accounts]
