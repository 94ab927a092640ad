"""What a port in use asks the SA although it has an answer: whether QoS is on, and a few of its paths, oldest first.

That finds what no echo shows: another policy, another routing, a link that is degraded or mended.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import trio

from acmd.base.containers import Bounded, TokenBucket
from acmd.base.tasks import Lifetime
from acmd.fabric.sa import SaClient, SaState
from acmd.lookup.context import PortCounters
from acmd.lookup.pending import PendingLookups, Wait
from acmd.lookup.size import SubnetSize
from acmd.lookup.terms import KERNEL_WAIT_S, Terms
from acmd.lookup.timing import IN_USE_S, QOS_ASK_AGE_S, QOS_WAIT_AGE_S, SA_WORD_S, WAKE_WAIT_S, samples_per_s
from acmd.paths.answers import Answers
from acmd.paths.keys import CachedPath, PathKey
from acmd.wire.path import dlid_of, treatment_of
from acmd.wire.question import Qos, Step

MAX_DUE = 4096


class _Due(NamedTuple):
    given_at: float
    hit_at: float


class Samples:
    """It owns the port's budget for samples, and the list of entries in use.

    Where the operator has declared that the policy ignores services and classes, those are not in the cache's keys.
    A sample is then made with them, and `on_contradiction` hears of one that they change.
    """

    def __init__(
        self,
        sa: SaClient,
        answers: Answers,
        size: SubnetSize,
        counters: PortCounters,
        lifetime: Lifetime,
        on_contradiction: Callable[[PathKey], None],
    ) -> None:
        self._sa = sa
        self._answers = answers
        self._size = size
        self._counters = counters.sa
        self._on_contradiction = on_contradiction
        self.budget = TokenBucket(1, samples_per_s(size.ports))
        self._pending: PendingLookups[tuple[PathKey, Qos], None] = PendingLookups(lifetime, Step.PATH, counters.lookups)
        self._probes: PendingLookups[None, bool] = PendingLookups(lifetime, Step.PATH, counters.lookups)
        self._due: Bounded[tuple[PathKey, Qos], _Due] = Bounded(MAX_DUE)  # with the fields that the client gave
        self._sampled_at: Bounded[tuple[PathKey, Qos], float] = Bounded(MAX_DUE)
        self._some_due = trio.Event()
        self._last_sample_at = -math.inf
        self._last_probe_at = -math.inf
        self._waking: list[trio.Event] = []
        self._woke_at = -math.inf
        lifetime.spawn(self._run)

    def in_use(self, now: float) -> None:
        """For every request that the memo did not answer."""
        age_s = now - self._sa.probed_at
        if age_s > QOS_ASK_AGE_S and self._sa.state is SaState.UP and now - self._last_probe_at > IN_USE_S:
            self._last_probe_at = now
            probe = self._probes.join(None, self._sa.probe)
            if age_s > QOS_WAIT_AGE_S:
                self._wake(probe.done, now)

    def hit(self, key: PathKey, qos: Qos, entry: CachedPath, now: float) -> None:
        sample = key, qos
        given_at = entry.given_at if qos == key.qos else self._sampled_at.get(sample, -math.inf)
        if now - given_at < IN_USE_S or self._sa.state is not SaState.UP:
            return
        if now - max(entry.given_at, self._last_sample_at) > SA_WORD_S:
            self.budget.take(now)
            self._wake(self._start(sample), now)
        else:
            self._due.put(sample, _Due(given_at, now))
            self._some_due.set()

    def _wake(self, done: trio.Event, now: float) -> None:
        self._waking = [each for each in self._waking if not each.is_set()]
        if not self._waking:
            self._woke_at = now
        self._waking.append(done)

    def waking(self, terms: Terms, now: float) -> Wait | None:
        """The first hits after a long pause wait for what the port has just asked: briefly, if the SA may be dead."""
        while self._waking and self._waking[0].is_set():
            del self._waking[0]
        if not self._waking:
            return None
        until = terms.deadline - KERNEL_WAIT_S / 2  # the rest is for the echo
        if self._sa.pace.heard_at <= self._woke_at:
            until = min(until, self._woke_at + WAKE_WAIT_S)
        return Wait(Step.PATH, self._waking[0], until) if now < until else None

    async def _run(self) -> None:
        while True:
            await self._some_due.wait()
            self.budget.per_s = samples_per_s(self._size.ports)
            await trio.sleep(self.budget.wait_s(trio.current_time()))
            now = trio.current_time()
            oldest = self._oldest_due(now)
            if oldest is None:
                self._some_due = trio.Event()
            elif self.budget.take(now):
                del self._due[oldest]
                self._start(oldest)

    def _oldest_due(self, now: float) -> tuple[PathKey, Qos] | None:
        """Drops those before it that are no longer in use, or that the SA has given or denied meanwhile."""
        if self._sa.state is not SaState.UP:
            self._due.clear()
        for sample in sorted(self._due, key=self._due.__getitem__):
            key, qos = sample
            entry = self._answers.cache.get(key) if now - self._due[sample].hit_at <= IN_USE_S else None
            if entry and (qos != key.qos or now - entry.given_at >= IN_USE_S):
                return sample
            del self._due[sample]
        return None

    def _start(self, sample: tuple[PathKey, Qos]) -> trio.Event:
        key, qos = sample
        self._counters.rechecks += 1
        previous_at = self._last_sample_at
        self._last_sample_at = trio.current_time()
        if qos == key.qos:
            return self._pending.join(sample, partial(self._sample, key, previous_at)).done
        self._sampled_at.put(sample, self._last_sample_at)
        return self._pending.join(sample, partial(self._check_declaration, key, key._replace(qos=qos))).done

    async def _sample(self, key: PathKey, previous_at: float) -> None:
        if await self._answers.refresh(key) is None:  # a peer that has left shows nothing of the others
            self._last_sample_at = previous_at

    async def _check_declaration(self, key: PathKey, full_key: PathKey) -> None:
        """The full question is put twice, around the bare one, so that a change in between is not taken for a rule."""
        first = await self._answers.ask(full_key)
        cached = self._answers.cache.get(key)
        if cached and _alike(first, cached.path):
            return
        bare = await self._answers.refresh(key)
        if bare is None or _alike(first, bare) or not _alike(first, await self._answers.ask(full_key)):
            return
        only_sl_differs = first is not None and treatment_of(first)[1:] == treatment_of(bare)[1:]
        if not (only_sl_differs and await self._answers.draws_sl(key)):
            self._on_contradiction(full_key)


def _alike(one: bytes | None, other: bytes | None) -> bool:
    if one is None or other is None:
        return one is other
    return dlid_of(one) == dlid_of(other) and treatment_of(one) == treatment_of(other)
