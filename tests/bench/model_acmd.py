"""A port of the model that runs acmd.

Every choice is made by the daemon's own `Burst`, `Pace` and `SubnetSize`. The code around them stands in for
`acmd.fabric.sa` and `acmd.paths`, and must follow when those change. A test holds it against whole daemons.

The daemon has been idle for over 15 minutes. So it knows its switch and the highest LID, and has joined its group, but
it must find out again whether there is a QoS policy.
"""

import math
import random
from collections import deque
from functools import partial

from acmd.config.options import Options
from acmd.fabric.pace import Pace, SubnetSize
from acmd.node.resolver import LONGEST_HOLD_S
from acmd.paths.burst import Burst, State
from acmd.paths.sharing import SECOND_OFFER_AFTER_S
from acmd.sim.model import PORTS_PER_SWITCH
from acmd.sim.subnet import HOP_S
from tests.bench.model_launch import Cluster, NoDaemon
from tests.bench.model_workload import Place, Qos

_OPTIONS = Options()
_TIMEOUT_S = _OPTIONS.timeout_s
_PATIENCE_S = _OPTIONS.sa_timeout_s
_ECHO_S = 2 * HOP_S
# These are as in the code that this file stands in for.
_TABLE_TRIES = 3
_RESEND_TIMES_WAITED = 2.5
_FIRST_BACK_OFF_S = 30.0
_SILENT_PROBE_GAP_S = 3.0, 6.0


class _Transaction:
    """One request and its resends, as in `SaClient._transact`. `on_end` is told the latency, or None."""

    __slots__ = ("_cluster", "_deadline", "_on_end", "_on_loss", "_send", "_tries", "_wait_s")

    def __init__(self, cluster, send, wait_s, patience_s, tries, on_loss, on_end) -> None:
        self._cluster = cluster
        self._send = send
        self._wait_s = wait_s
        self._deadline = cluster.timeline.now + patience_s
        self._tries = tries
        self._on_loss = on_loss
        self._on_end = on_end
        self._try()

    def _try(self):
        timeline = self._cluster.timeline
        self._tries -= 1
        self._send(partial(self._end, timeline.now))
        timeline.at(min(self._deadline, timeline.now + self._wait_s * (1 + random.random() / 2)), self._time_out)

    def _time_out(self):
        if not self._on_end:
            return
        if self._on_loss:
            self._on_loss()
        self._wait_s = max(self._wait_s, min(2 * self._wait_s, _TIMEOUT_S))
        if self._tries and self._cluster.timeline.now < self._deadline:
            self._try()
        else:
            self._cluster.timeline.at(self._deadline, self._end, None)

    def _end(self, sent_at):
        on_end = self._on_end
        if on_end:
            self._on_end = None
            on_end(None if sent_at is None else self._cluster.timeline.now - sent_at)


class SaClient:
    """The window, the resends and the notice of a silent SA, as in `acmd.fabric.sa`."""

    def __init__(self, cluster: Cluster, size: SubnetSize) -> None:
        self._cluster = cluster
        self._timeline = cluster.timeline
        self._turns = deque()
        self._in_flight = 0
        self._is_admitting = False
        self._waiting_since = []  # for each query and probe, oldest first
        self.pace = Pace(size)
        self.is_silent = False

    def refuse_kernel_at(self, now):
        if self.is_silent:
            return -math.inf
        since = max(self._waiting_since[0], self.pace.heard_at) if self._waiting_since else now
        return since + self.pace.kernel_hold_s(since)

    def turn(self, function, *args):
        """Call the function when the window has room. It must lead to one call of `release`."""
        if not (self._in_flight or self._turns):
            self.pace.was_idle()
        self._turns.append((function, args))
        self._admit()

    def release(self):
        self._in_flight -= 1
        self._admit()

    def _admit(self):
        if self._is_admitting or not self._turns:
            return
        self._is_admitting = True
        size = self.pace.window(self._timeline.now)
        while self._turns and self._in_flight < size:
            self._in_flight += 1
            function, args = self._turns.popleft()
            function(*args)
        self._is_admitting = False

    def ask(self, on_end, *args):
        """Send a query or a probe. `on_end` is told whether the SA has answered."""
        now = self._timeline.now
        pace = self.pace
        wait_s = pace.resend_after_s(now, _TIMEOUT_S)
        window_in_use = pace.window_in_use(self._in_flight + len(self._turns), now)
        self._waiting_since.append(now)
        ended = partial(self._ended, now, window_in_use, on_end, args)
        cluster = self._cluster
        _Transaction(cluster, cluster.ask_sa, wait_s, max(_PATIENCE_S, wait_s), math.inf, pace.congested, ended)

    def _ended(self, begun_at, window_in_use, on_end, args, latency_s):
        self._waiting_since.remove(begun_at)
        if latency_s is not None:
            self.pace.answered(latency_s, window_in_use, self._timeline.now)
        elif self.pace.heard_at <= begun_at and not self.is_silent:
            self.is_silent = True
            self._probe_silent_sa()
        on_end(latency_s is not None, *args)

    def _probe_silent_sa(self):
        self.ask(self._probed, self._timeline.now + random.uniform(*_SILENT_PROBE_GAP_S))

    def _probed(self, is_answered, next_at):
        self.is_silent = not is_answered
        if self.is_silent:
            self._timeline.at(max(next_at, self._timeline.now), self._probe_silent_sa)

    def demand_sl(self, on_end, *args):
        """Some SAs may ignore this request, so only its reply says anything about the SA."""
        now = self._timeline.now
        wait_s = self.pace.resend_after_s(now, _TIMEOUT_S)
        window_in_use = self.pace.window_in_use(self._in_flight + len(self._turns), now)

        def ended(latency_s):
            if latency_s is not None:
                self.pace.answered(latency_s, window_in_use, self._timeline.now)
            on_end(latency_s is not None, *args)

        _Transaction(self._cluster, self._cluster.ask_sa, wait_s, max(_PATIENCE_S, wait_s), math.inf, None, ended)

    def ask_table(self, send, on_end):
        wait_s = self.pace.resend_table_after_s(self._timeline.now)
        _Transaction(self._cluster, send, wait_s, _PATIENCE_S + 8 * wait_s, _TABLE_TRIES, None, on_end)


class _OpenBurst:
    """As in `acmd.paths.tables`, with the state of its `Exchange`."""

    __slots__ = ("is_listening", "name", "rule", "waiting", "wants_offer")

    def __init__(self, name, rule: Burst) -> None:
        self.name = name
        self.rule = rule
        self.waiting = []  # the misses that wait for the table
        self.is_listening = False
        self.wants_offer = True


class Acmd(NoDaemon):
    """One port's lookups, as in `acmd.paths`."""

    def __init__(self, cluster: Cluster, place: Place) -> None:
        super().__init__(cluster, place)
        work = self._work = cluster.work
        self._switch = place.number // PORTS_PER_SWITCH
        self._size = SubnetSize()
        self._size.note_highest_lid(round(work.ports * work.lids_per_port), 0)
        self._sa = SaClient(cluster, self._size)
        self._held = {}  # the kernel's requests, oldest first
        self._alarm_at = math.inf
        self._has_verdict = work.cached or work.qos is Qos.POLICY  # That verdict lasts.
        self._is_finding_out = False
        self._may_share = work.share_tables == "always" or (work.share_tables == "yes" and work.qos is not Qos.POLICY)
        # The names of the tables for a rank and for IPoIB. A service with one peer never earns a table, and has none.
        self._names = "all", "all"
        if work.qos is Qos.POLICY:
            self._names = "ranks" if work.one_service or work.share_tables == "always" else None, "IPoIB"
        self._bursts = {}
        self._hit_s = dict.fromkeys(filter(None, self._names), _ECHO_S) if work.cached else {}  # by table
        self._uncovered = 0  # So many of the next lookups go to the SA although there is a table.
        self._may_fetch_at = -math.inf
        self._back_off_s = _FIRST_BACK_OFF_S

    # ---- The kernel's requests ----

    def go_on(self, rank):
        """With a table, all of the rank's other peers are hits."""
        hit_s = self._hit_s.get(self._names[rank.is_ipoib])
        if hit_s is None or (self._uncovered and not rank.is_ipoib):
            self._uncovered -= hit_s is not None
            super().go_on(rank)
        else:
            self.finish(rank, after_s=rank.left * (hit_s + self.job.think_s) - self.job.think_s)

    def look_up(self, lookup):
        now = lookup.begun_at
        if now >= self._sa.refuse_kernel_at(now):
            self.refuse(lookup)
            return
        self._held[lookup] = None
        if self._has_verdict:
            self._miss(lookup)
        elif not self._is_finding_out:
            self._find_out(lookup)
        self._set_alarm()

    def answer(self, lookup):
        self._held.pop(lookup, None)
        super().answer(lookup)

    def refuse(self, lookup):
        self._held.pop(lookup, None)
        super().refuse(lookup)

    def _refusal_at(self):
        """When the oldest request will be refused, unless the SA is heard before then."""
        if not self._held:
            return math.inf
        return min(next(iter(self._held)).begun_at + LONGEST_HOLD_S, self._sa.refuse_kernel_at(self.timeline.now))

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

    # ---- The QoS verdict: a probe if QoS is off, and otherwise the first lookup's query and then the test ----

    def _find_out(self, first):
        self._is_finding_out = True
        if self._work.qos is Qos.OFF:
            self._sa.ask(self._found_out, None)
        else:
            self._sa.turn(self._sa.ask, self._test, first)

    def _test(self, is_answered, first):
        if is_answered:
            self._sa.demand_sl(self._tested, first)
        else:
            self._tested(False, first)

    def _tested(self, is_answered, first):
        self._sa.release()
        self._found_out(is_answered, first)

    def _found_out(self, is_answered, first):
        self._is_finding_out = False
        self._has_verdict = is_answered
        for lookup in list(self._held):
            if not is_answered:
                self.refuse(lookup)
            elif lookup is not first:
                self._miss(lookup)
        if first:
            self.answer(first)

    # ---- Misses ----

    def _miss(self, lookup):
        now = self.timeline.now
        name = self._names[lookup.rank.is_ipoib]
        burst = self._bursts.get(name)
        if burst is None or name is None or now >= burst.rule.ends_at(now):
            burst = self._bursts[name] = _OpenBurst(name, Burst(self._size, now))
        burst.rule.miss_began()
        self._sa.turn(self._take_turn, lookup, burst)

    def _take_turn(self, lookup, burst):
        now = self.timeline.now
        rule = burst.rule
        if self._sa.is_silent:
            self.refuse(lookup)
        if lookup.is_held:
            if rule.is_table_due(now) and now >= self._may_fetch_at:
                self._fetch(burst)
            if rule.state is not State.FETCHING:
                self._sa.ask(self._answered, lookup, burst)
                return
            burst.waiting.append(lookup)
        else:
            rule.miss_ended(now)
        self._sa.release()

    def _answered(self, is_answered, lookup, burst):
        now = self.timeline.now
        rule = burst.rule
        if is_answered:
            rule.answered(self._sa.pace.latency_s(now))
            if not burst.is_listening and self._may_share and rule.should_listen:
                burst.is_listening = True
                self.cluster.listeners[self._switch, burst.name].append((self, burst))
        self._sa.release()
        rule.miss_ended(now)
        (self.answer if is_answered else self.refuse)(lookup)
        self._set_alarm()

    # ---- The port's own table ----

    def _fetch(self, burst):
        burst.rule.fetch()
        self._multicast(burst, is_offer=False)
        waiting = burst.waiting = []
        wait_s = _RESEND_TIMES_WAITED * self._sa.pace.resend_table_after_s(self.timeline.now)
        self.cluster.later(wait_s, self._fetch_is_late, burst, waiting)
        self._sa.ask_table(self._send_table_request, partial(self._fetched, burst))

    def _send_table_request(self, on_reply):
        self.figures.tables += 1
        if self.cluster.figures.tables > self._work.lost_tables:
            self.cluster.ask_sa(on_reply, self._work.ports)

    def _fetch_is_late(self, burst, waiting):
        if burst.waiting is waiting and burst.rule.state is State.FETCHING:
            burst.rule.fetch_is_late()
            self._end_wait(burst)

    def _fetched(self, burst, latency_s):
        burst.rule.fetch_ended()
        if latency_s is None:
            self._may_fetch_at = self.timeline.now + self._back_off_s * random.uniform(1, 1.5)
            self._back_off_s *= 2
        else:
            self._multicast(burst, is_offer=True)
            self.cluster.later(SECOND_OFFER_AFTER_S, partial(self._multicast, burst, is_offer=True))
            self._install(burst, hit_s=0, uncovered=0)
        self._end_wait(burst)

    def _end_wait(self, burst):
        waiting, burst.waiting = burst.waiting, []
        for lookup in waiting:
            self._sa.turn(self._take_turn, lookup, burst)
        self._set_alarm()

    def _install(self, burst, hit_s, uncovered):
        burst.wants_offer = False
        self._size.note_count(self._work.ports)
        self._hit_s[burst.name] = hit_s
        if burst.name == self._names[False]:
            self._uncovered = uncovered
            self.note_complete()
        for lookup in [each for each in self._held if self._names[each.rank.is_ipoib] == burst.name]:
            self.answer(lookup)

    # ---- Other ports' tables ----

    def _multicast(self, burst, *, is_offer):
        if burst.is_listening:
            self.cluster.later(self._work.multicast_delay_s, self._deliver, burst.name, is_offer)

    def _deliver(self, name, is_offer):
        now = self.timeline.now
        for port, burst in self.cluster.listeners[self._switch, name]:
            is_wanted = port is not self and burst.wants_offer and now < burst.rule.ends_at(now)
            if is_wanted and random.random() >= self._work.multicast_loss:
                port.hear(burst, is_offer)

    def hear(self, burst, is_offer):
        """With another port's table, the paths to that port and to each class not yet seen still need a query."""
        now = self.timeline.now
        burst.rule.defer(self._sa.pace.latency_s(now), now)
        if is_offer:
            burst.rule.count_again()
            self._install(burst, _ECHO_S, uncovered=1 + self._work.rare_classes)
