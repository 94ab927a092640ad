"""Who causes the SA's requests, by command, user and job, so that many short processes add up. It is told the time."""

from __future__ import annotations

import math
from dataclasses import dataclass

from acmd.host.os.askers import Identity
from acmd.wire.control.activity import SaAccount

MAX_ACCOUNTS = 256
OTHER_USERS = "(other users)"
_FADE_S = 60.0


@dataclass
class _Account:
    identity: Identity
    requests: int = 0
    weight: float = 0.0  # of the requests, each fading with its age
    weighed_at: float = -math.inf

    def weight_at(self, now: float) -> float:
        return self.weight * math.exp((self.weighed_at - now) / _FADE_S)


class Accounts:
    """Owns the accounts. When there are too many, the one that has asked least of late is closed."""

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

    def busiest(self, now: float, reader: int | None) -> tuple[SaAccount, ...]:
        """All, the busiest of late first. With the uid of a `reader`, other users' accounts are given as one."""
        shown = []
        hidden = 0
        for account in sorted(self._accounts.values(), key=lambda each: -each.weight_at(now)):
            who = account.identity
            if reader is None or who.uid in (None, reader):
                shown.append(SaAccount(who.command, who.uid, who.user, who.job, account.requests))
            else:
                hidden += account.requests
        others = [SaAccount(OTHER_USERS, None, None, None, hidden)] if hidden else []
        return (*shown, *others)
