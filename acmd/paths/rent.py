"""Rent, then buy: single queries are counted until they have cost the SA as much as their table would."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from acmd.base.containers import Bounded
from acmd.lookup.timing import FIRST_BACK_OFF_S, LONGEST_BACK_OFF_S, RENT_MEMORY_S
from acmd.paths.keys import PathKey, TableKey

MAX_ACCOUNTS = 4096  # under QoS each service has one, and most services are one connection's port number
_MOST_MISSES = 2048  # above the price of a full subnet's table


class Account:
    """The distinct misses that one table would have answered."""

    def __init__(self) -> None:
        self._in_flight = 0
        self._paid_at: Bounded[PathKey, float] = Bounded(_MOST_MISSES)
        self._answered: set[PathKey] = set()

    @property
    def answered(self) -> list[PathKey]:
        """Those for which the SA gave us a path, and which a whole table therefore has."""
        return [key for key in self._paid_at if key in self._answered]

    @contextmanager
    def querying(self, key: PathKey) -> Iterator[None]:
        unpaid = key not in self._paid_at
        self._in_flight += unpaid
        try:
            yield
        finally:
            self._in_flight -= unpaid

    def pay(self, key: PathKey, now: float, *, answered: bool) -> None:
        self._paid_at.put(key, now)
        if answered:
            self._answered.add(key)
        if len(self._answered) > _MOST_MISSES:
            self._answered.intersection_update(self._paid_at)

    def refund(self, key: PathKey) -> None:
        """The SA has no such path, and a table would not have saved the query."""
        self._paid_at.pop(key, None)

    def reaches(self, price: int, now: float) -> bool:
        """Queries in flight count too, once so many have succeeded that they are likely to."""
        while self._paid_at and self._paid_at[oldest := next(iter(self._paid_at))] < now - RENT_MEMORY_S:
            del self._paid_at[oldest]
        paid = len(self._paid_at)
        return paid + min(paid, self._in_flight) >= price

    def close(self) -> None:
        self._paid_at.clear()
        self._answered.clear()


class Rent:
    """One port's accounts, and each partition's back-off: an SA that gives one service no table gives none any."""

    def __init__(self) -> None:
        self._accounts: Bounded[TableKey, Account] = Bounded(MAX_ACCOUNTS)
        self._back_off_s: dict[int, float] = {}  # by P_Key
        self._not_before: dict[int, float] = {}

    def account(self, name: TableKey) -> Account:
        account = self._accounts.get(name) or Account()
        self._accounts.put(name, account)
        return account

    def may_buy(self, name: TableKey, now: float) -> bool:
        return now >= self._not_before.get(name.pkey, now)

    def bought(self, name: TableKey) -> None:
        self._back_off_s.pop(name.pkey, None)

    def failed(self, name: TableKey, now: float, jitter: float) -> None:
        """`jitter`, from 0 to 1, keeps the ports that failed together from coming back together."""
        back_off_s = self._back_off_s.get(name.pkey, FIRST_BACK_OFF_S)
        self._not_before[name.pkey] = now + back_off_s * (1 + jitter / 2)
        self._back_off_s[name.pkey] = min(LONGEST_BACK_OFF_S, 2 * back_off_s)
