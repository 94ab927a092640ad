"""A limit on broadcasts that nobody answers, shared so that a flood of them costs only the one who makes it.

Each broadcast is a debt of the process that asked for it. An answer repays it at once, and otherwise it fades slowly.
Users in debt share the limit and the fading equally, and so do the processes of each user. No one process gets all
of its user's part, so that there is always some left for another.
"""

from __future__ import annotations

import trio

from acmd.host.os.askers import Process

# A lookup that succeeds gets its token back, so these bound only what a flood of unknown addresses can cause.
UNANSWERED_BURST = 256
UNANSWERED_ARPS_PER_S = 4
UNANSWERED_MULTICASTS_PER_S = 10
# A process with no token left waits for one, as long as its lookups have had an answer within this time.
REPAYMENT_WAIT_S = 0.5

_ASSURED = 8  # for each user, however many there are
_FADE_STEP_S = 0.05


class _Account:
    def __init__(self, now: float) -> None:
        self.debt = 0.0
        self.hopeful_until = now + REPAYMENT_WAIT_S
        self.takers = 0
        self.turn = trio.StrictFIFOLock()
        self.repaid = trio.Event()


class Allowance:
    """It owns the debts for one kind of broadcast on one endpoint."""

    def __init__(self, burst: int, per_s: float) -> None:
        self._burst = burst
        self._per_s = per_s
        self._users: dict[int, dict[int, _Account]] = {}  # by user ID, and then by process ID
        self._faded_at = trio.current_time()

    async def take(self, asker: Process) -> bool:
        """A launch that has many questions out waits for their answers. A flood, which gets none, is refused."""
        self._fade()
        accounts = self._users.setdefault(asker.uid, {})
        if asker.pid not in accounts:
            accounts[asker.pid] = _Account(trio.current_time())
        account = accounts[asker.pid]
        account.takers += 1
        try:
            async with account.turn:
                while not self._has_room(accounts, account):
                    if trio.current_time() >= account.hopeful_until:
                        return False
                    account.repaid = trio.Event()
                    with trio.move_on_at(account.hopeful_until):
                        await account.repaid.wait()
                account.debt += 1
                return True
        finally:
            account.takers -= 1

    def repay(self, asker: Process) -> None:
        if account := self._users.get(asker.uid, {}).get(asker.pid):
            account.debt = max(0.0, account.debt - 1)
            account.hopeful_until = trio.current_time() + REPAYMENT_WAIT_S
            account.repaid.set()
            for other in self._users[asker.uid].values():  # one with no debt has no answer of its own to wake it
                if other.takers and not other.debt and not other.repaid.is_set():
                    other.repaid.set()
                    break

    def _has_room(self, accounts: dict[int, _Account], account: _Account) -> bool:
        for_user = max(_ASSURED, self._burst / len(self._users))
        for_process = max(1, for_user / (len(accounts) + 1))
        return account.debt + 1 <= for_process and sum(each.debt for each in accounts.values()) + 1 <= for_user

    def _fade(self) -> None:
        now = trio.current_time()
        if now - self._faded_at < _FADE_STEP_S:
            return
        for_user = (now - self._faded_at) * self._per_s / max(1, len(self._users))
        self._faded_at = now
        for uid, accounts in list(self._users.items()):
            for_process = for_user / len(accounts)
            for pid, account in list(accounts.items()):
                account.debt = max(0.0, account.debt - for_process)
                if not (account.debt or account.takers):
                    del accounts[pid]
            if not accounts:
                del self._users[uid]
