"""A node of the model that runs acmd.

Every choice is made by the daemon's own `Burst`, `Checks`, `Pace` and `SubnetSize`. The code around them stands in for
`acmd.fabric.sa` and `acmd.paths`, and must follow when those change. A test holds it against whole daemons.
"""

import math
import random
from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from acmd.config.options import Options
from acmd.fabric.pace import Pace, SubnetSize
from acmd.paths.burst import CHECKS, CHECKS_LAST_S, QUICK_S, Action, Burst, Checks
from acmd.sim.subnet import HOP_S
from tests.bench.model_launch import Cluster, NoDaemon

_OPTIONS = Options()
_HOLD_S = 60.0
_IPOIB_HOLD_S = 1.0
_TABLE_TRIES = 3
_FIRST_BACK_OFF_S = 30.0
_SILENT_PROBE_GAP_S = 3.0, 6.0
_LAST_PARTS = 3  # A table is heard unless so many packets are lost.
_PAIRS_DRAWN = 2
_ECHO_S = 2 * HOP_S


@dataclass(slots=True, eq=False)
class _Transaction:
    kind: str
    tries: float
    wait_s: float
    begun_at: float
    deadline: float
    on_end: Callable | None
    sends: int = 0


class SaClient:
    """The window, the resends and the notice of a silent SA, as in `acmd.fabric.sa`."""

    def __init__(self, cluster: Cluster, size: SubnetSize, on_wait: Callable[[], None]) -> None:
        self._cluster = cluster
        self._timeline = cluster.timeline
        self._on_wait = on_wait
        self._urgent = deque()
        self._others = deque()
        self._in_flight = 0
        self._is_admitting = False
        self._singles = []
        self.pace = Pace(size, _OPTIONS.sa_depth)
        self.is_silent = False
        self.resends = 0

    def overdue_at(self):
        if self.is_silent:
            return -math.inf
        now = self._timeline.now
        since = max(self._singles[0].begun_at, self.pace.heard_at) if self._singles else now
        return since + self.pace.patience_s(since)

    def turn(self, function, *, urgent=False):
        """Call the function when the window has room. It must lead to one call of `release`."""
        (self._urgent if urgent else self._others).append(function)
        self._admit()

    def release(self):
        self._in_flight -= 1
        self._admit()

    def _admit(self):
        if self._is_admitting:
            return
        self._is_admitting = True
        while (queue := self._urgent or self._others) and self._in_flight < self.pace.window(self._timeline.now):
            self._in_flight += 1
            queue.popleft()()
        self._is_admitting = False

    def ask(self, kind, on_end):
        """`on_end` is told whether the SA has answered."""
        now = self._timeline.now
        wait_s = max(min(_OPTIONS.timeout_s, self.pace.resend_after_s(now)), 3 * self.pace.latency_s(now))
        tries = 3 if self.is_silent else math.inf
        self._singles.append(_Transaction(kind, tries, wait_s, now, now + max(_OPTIONS.sa_patience_s, wait_s), on_end))
        self._send(self._singles[-1])
        self._on_wait()

    def ask_table(self, on_end):
        now = self._timeline.now
        wait_s = self.pace.resend_table_after_s(now)
        self._send(_Transaction("table", _TABLE_TRIES, wait_s, now, now + _OPTIONS.sa_patience_s + 8 * wait_s, on_end))

    def _send(self, transaction):
        now = self._timeline.now
        self.resends += transaction.sends > 0
        transaction.sends += 1
        self._cluster.ask_sa(transaction.kind, self._end, transaction, now)
        until = min(transaction.deadline, now + transaction.wait_s * random.uniform(1, 1.5))
        self._timeline.at(until, self._time_out, transaction)

    def _time_out(self, transaction):
        if not transaction.on_end:
            return
        self.pace.congested()
        transaction.wait_s = max(transaction.wait_s, min(2 * transaction.wait_s, _OPTIONS.timeout_s))
        if transaction.sends < transaction.tries and self._timeline.now < transaction.deadline:
            self._send(transaction)
        else:
            self._timeline.at(transaction.deadline, self._end, transaction, None)

    def _end(self, transaction, sent_at):
        on_end = transaction.on_end
        if not on_end:
            return
        transaction.on_end = None
        now = self._timeline.now
        if transaction.kind != "table":
            self._singles.remove(transaction)
            if sent_at is not None:
                self.pace.answered(now - sent_at, self._in_flight, now)
            elif self.pace.heard_at <= transaction.begun_at and not self.is_silent:
                self.is_silent = True
                self._probe_silent_sa()
        on_end(sent_at is not None)

    def _probe_silent_sa(self):
        next_at = self._timeline.now + random.uniform(*_SILENT_PROBE_GAP_S)

        def probed(answered):
            self.is_silent = not answered
            if self.is_silent:
                self._timeline.at(max(next_at, self._timeline.now), self._probe_silent_sa)

        self.ask("probe", probed)


class Acmd(NoDaemon):
    """One port with one burst, as in `acmd.paths.finder` and `acmd.paths.tables`."""

    def __init__(self, cluster: Cluster, number: int) -> None:
        super().__init__(cluster, number)
        launch = self._launch = cluster.launch
        self._size = SubnetSize()
        if launch.counted_ports and number <= launch.counted_ports:
            self._size.note_count(launch.counted_ports, launch.counted_ports + 1)
        self._size.note_own_lid(number + 1, 0)
        self._sa = SaClient(cluster, self._size, self._set_alarm)
        self._rule = Burst()
        self._checks = Checks()
        self._held = {}  # the kernel's requests, oldest first
        self._alarm_at = math.inf
        self._waiting = []  # the misses that wait for `_work`
        self._work = "probe"  # After a long pause, the port first asks whether QoS is on.
        self._answers = deque(maxlen=CHECKS)
        self._is_member = not launch.new_sm
        self._listens_until = -math.inf
        self._next_multicast = 0
        self._listens_from = math.inf
        self._is_fetching = False
        self._may_fetch_at = -math.inf
        self._back_off_s = _FIRST_BACK_OFF_S
        self._table = None  # or "own", "shared"
        self._is_ready = False
        self._is_dead = False

    def start(self):
        self._sa.ask("probe", self._probed)
        super().start()

    def _probed(self, _answered):
        if self._launch.new_sm:
            self._join(for_sharing=False)
            if self._launch.sharing:
                self._join(for_sharing=True)
        self._end_work("probe")

    def _join(self, *, for_sharing):
        def joined(answered):
            if not answered:
                self.cluster.later(random.uniform(0.25, 0.5), partial(self._join, for_sharing=for_sharing))
            elif for_sharing:
                self._is_member = True
                self._listens_from = self.timeline.now
            self._sa.release()

        self._sa.turn(partial(self._sa.ask, "join", joined))

    # ---- The kernel's requests ----

    def go_on(self, rank):
        """Once a table is ready, the rank's other peers are hits. Those from a shared table cost an echo each."""
        if self._is_ready:
            self.finish_rank(after_s=rank.left * _ECHO_S if self._table == "shared" else 0)
        elif not self._is_dead:
            super().go_on(rank)

    def look_up(self, lookup):
        if self.timeline.now >= self._sa.overdue_at():
            self.refuse(lookup)
            return
        self._held[lookup] = None
        self._set_alarm()
        if self._work == "probe":
            self._waiting.append(lookup)
        else:
            self._miss(lookup)

    def answer(self, lookup):
        self._held.pop(lookup, None)
        super().answer(lookup)

    def refuse(self, lookup):
        self._held.pop(lookup, None)
        super().refuse(lookup)

    def _refusal_at(self):
        """When the oldest request will be refused, unless the SA is heard before then."""
        hold_s = _IPOIB_HOLD_S if self._launch.ipoib else _HOLD_S
        return min(next(iter(self._held)).begun_at + hold_s, self._sa.overdue_at()) if self._held else math.inf

    def _set_alarm(self):
        if (at := self._refusal_at()) < self._alarm_at:
            self._alarm_at = max(at, self.timeline.now)
            self.timeline.at(self._alarm_at, self._alarm)

    def _alarm(self):
        if self.timeline.now >= self._alarm_at:
            self._alarm_at = math.inf
            while self._refusal_at() <= self.timeline.now:
                self.refuse(next(iter(self._held)))
            self._set_alarm()

    # ---- Misses ----

    def _miss(self, lookup):
        if self._is_ready:
            self.answer(lookup)
        else:
            self._sa.turn(partial(self._take_turn, lookup), urgent=self._launch.ipoib)

    def _take_turn(self, lookup):
        if self._is_ready:
            self.answer(lookup)
        elif self._sa.is_silent:
            self.refuse(lookup)
        elif lookup.is_held and not self._is_dead:
            if not self._work:
                self._before_query()
            if not self._work:
                self._sa.ask("query", partial(self._answered, lookup, self._sa.resends))
                return
            self._waiting.append(lookup)
        self._sa.release()

    def _answered(self, lookup, resends, answered):
        if answered:
            self._note_answer(lookup.peer, resent=self._sa.resends > resends)
        self._sa.release()
        (self.answer if answered else self.refuse)(lookup)

    def _note_answer(self, peer, *, resent):
        now = self.timeline.now
        latency_s = self._sa.pace.latency_s(now)
        self._size.note_lid(peer + 1, 0)
        if resent:
            self._rule.lost()
        self._rule.answered(latency_s)
        self._answers.append((peer, now))
        if self._launch.sharing and now >= self._listens_until and latency_s > QUICK_S and len(self._answers) > 1:
            self._listens_from = now
            self._listens_until = now + CHECKS_LAST_S
            self._rule.listen()
        if self._table:
            self._check(peer, now)

    def _before_query(self):
        now = self.timeline.now
        if self._table:
            if self._checks.lack_only_the_drawn_one(now):
                self._work = "check"
                self._sa.turn(partial(self._sa.ask, "query", self._checked_at_random), urgent=True)
        elif not self._is_fetching:
            self._hear()
            action = self._rule.next_action(self._size.ports, self._sa.pace.latency_s(now), now)
            if action is Action.USE_SHARED:
                self._rule.stop_listening()
                self._install("shared")
                self._before_query()
            elif action is Action.FETCH and now >= self._may_fetch_at:
                self._fetch()

    def _end_work(self, work):
        if self._work == work:
            self._work = None
            waiting = self._waiting
            self._waiting = []
            for lookup in waiting:
                self._miss(lookup)

    # ---- Tables ----

    def _hear(self):
        """Tell the rule of the multicasts that have arrived since it was last asked, each with its own time."""
        now = self.timeline.now
        if now >= self._listens_until:
            self._rule.stop_listening()
        if not (self._rule.is_listening and self._is_member):
            return
        multicasts = self.cluster.multicasts
        first = max(self._next_multicast, bisect_left(multicasts, (self._listens_from,)))
        self._next_multicast = bisect_left(multicasts, (now,))
        loss = self._launch.multicast_loss
        for at, sender, table in multicasts[first : self._next_multicast]:
            if sender != self.number and not (loss and random.random() < (loss**_LAST_PARTS if table else loss)):
                self._rule.heard(sender, at, table=table)

    def _multicast(self, *, table):
        if self._rule.is_listening and self._is_member and not self._is_dead:
            self.cluster.multicast(self.number, table=table)

    def _fetch(self):
        self._multicast(table=False)
        if self.cluster.counts["dead"] < self._launch.dying_fetchers:
            self.cluster.counts["dead"] += 1
            self.cluster.running.discard(self)
            self._held.clear()
            self._is_dead = True
        self._is_fetching = True
        self._work = "fetch"
        self.cluster.later(2.5 * self._sa.pace.resend_table_after_s(self.timeline.now), self._end_work, "fetch")
        self._sa.ask_table(self._fetched)

    def _fetched(self, answered):
        if self._is_dead:
            return
        self._is_fetching = False
        self._rule.draw_again()
        if answered:
            self._size.note_count(self._launch.ports, self._launch.ports + 1)
            self._multicast(table=True)
            if self._rule.is_listening:
                self._draw_pairs(_PAIRS_DRAWN)
            self._rule.stop_listening()
            self._install("own")
        else:
            self._may_fetch_at = self.timeline.now + self._back_off_s * random.uniform(1, 1.5)
            self._back_off_s *= 2
        self._end_work("fetch")

    def _draw_pairs(self, left):
        """A fetcher that has shared its table asks for paths between other ports."""

        def answered(_answered):
            self._sa.release()
            self._draw_pairs(left - 1)

        if left:
            self._sa.turn(partial(self._sa.ask, "query", answered), urgent=True)

    def _install(self, table):
        self._table = table
        self._is_ready = table == "own" and not self._launch.ephemeral_qos
        for peer, at in self._answers:
            self._check(peer, at)

    def _check(self, peer, at, *, drawn=False):
        self._checks.agreed(peer, at, drawn=drawn)
        self._is_ready |= self.timeline.now < self._checks.valid_until

    def _checked_at_random(self, answered):
        if answered:
            self._check(0, self.timeline.now, drawn=True)
        self._sa.release()
        self._end_work("check")
