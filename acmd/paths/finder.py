"""One port's way from a GID or LID to a path. No answer rests on a confirmation that is over 10 s old."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from acmd.base.tasks import Lifetime
from acmd.config.options import Options
from acmd.fabric.sa import SaClient, SaState
from acmd.host.interfaces import PortInfo
from acmd.host.os.askers import Process
from acmd.lookup.context import Observer, PortCounters
from acmd.lookup.errors import SaUnavailable
from acmd.lookup.pending import PendingLookups, Wait
from acmd.lookup.size import SubnetSize
from acmd.lookup.terms import CONFIRMED_FOR_S, Terms, life_s
from acmd.lookup.timing import PRELOAD_WAIT_S, UNCONFIRMED_FOR_S
from acmd.paths.answers import Answers
from acmd.paths.confirmations import Confirmation, Confirmations
from acmd.paths.keys import CachedPath, PathKey, TableKey
from acmd.paths.misses import Misses
from acmd.paths.policy import PolicyFindings
from acmd.paths.preload import preload
from acmd.paths.samples import Samples
from acmd.paths.tables import Tables
from acmd.wire.ib import Gid
from acmd.wire.path import DGID
from acmd.wire.question import Origin, Qos, Step, port_text
from acmd.wire.sa import SaMad
from acmd.wire.text import Trouble

log = logging.getLogger(__name__)


class Found(NamedTuple):
    path: bytes
    origin: Origin
    confirmation: Confirmation
    repeat_until: float  # until then the same question may get this answer without coming here, unless invalidated


class Verdict(NamedTuple):
    agrees: bool
    path: bytes | None  # the SA's


class PathFinder:
    """It decides what a question needs: nothing, an echo, or the SA. It owns the port's answers, tables and samples."""

    def __init__(
        self,
        port: PortInfo,
        options: Options,
        sa: SaClient,
        confirmations: Confirmations,
        size: SubnetSize,
        policy: PolicyFindings,
        counters: PortCounters,
        lifetime: Lifetime,
        observer: Observer,
        invalidate: Callable[[], None],
    ) -> None:
        self._port = port
        self._life_s = life_s(options.route_timeout_s)
        self._sa = sa
        self._observer = observer
        self.policy = policy
        self.confirmations = confirmations
        self.answers = Answers(port, sa, size, policy, counters, lifetime, invalidate)
        self.cache = self.answers.cache
        self.tables = Tables(port, sa, self.answers, size, counters, lifetime, observer, lambda: confirmations.by_echo)
        self.samples = Samples(sa, self.answers, size, counters, lifetime, self._contradicted)
        self._misses = Misses(sa, self.answers, self.tables, counters.lookups, lifetime)
        self._start_up: PendingLookups[str, None] = PendingLookups(lifetime, Step.PATH, counters.lookups)
        self._requests: PendingLookups[SaMad, SaMad] = PendingLookups(lifetime, Step.PATH, counters.lookups)
        self._probes: PendingLookups[None, bool] = PendingLookups(lifetime, Step.PATH, counters.lookups)
        self._verdicts: PendingLookups[PathKey, Verdict] = PendingLookups(lifetime, Step.PATH, counters.lookups)

    def uses_qos(self, now: float) -> bool | Wait:
        """No path can be looked up, even in the cache, before it is known what its key is."""
        if self._sa.state is SaState.UNKNOWN:
            probe = self._start_up.join("probe", self._sa.known)
            return Wait(Step.PATH, probe.done, lookup=probe)
        self.samples.in_use(now)
        return self._sa.qos

    def get(self, key: PathKey, qos: Qos, terms: Terms, now: float) -> Found | Wait:
        """`qos` is what the client gave, which the key may leave out."""
        entry = self.cache.get(key, now)
        if entry is None or entry.given_at < max(terms.not_before, now - self._life_s):
            return self._preloading(now) or self._misses.look_up(key, terms)
        holds_until = self.answers.holds_until(entry)
        if now >= holds_until and self._sa.state is not SaState.SILENT:
            return self._ask_again(key, terms)
        if self.confirmations.by_echo or qos != key.qos:  # otherwise the SA gives every entry in use anyway
            self.samples.hit(key, qos, entry, now)
        if wait := self.samples.waking(terms, now):
            return wait

        confirmation = self.confirmation(entry, now)
        if now - confirmation.at >= CONFIRMED_FOR_S:
            return self.confirmations.echo_first(entry.path, terms, now) or self._unconfirmed(key, entry, terms, now)
        self.confirmations.serving(entry.path, confirmation, now)
        repeat_until = min(confirmation.at + CONFIRMED_FOR_S, holds_until, entry.given_at + self._life_s)
        return Found(entry.path, entry.origin, confirmation, repeat_until)

    def confirmation(self, entry: CachedPath, now: float) -> Confirmation:
        # Any change to the own port is an event. An alias that shares its LID may leave without one.
        if entry.path[DGID] in self._port.gids:
            return Confirmation(now, Origin.OWN)
        return self.confirmations.latest(entry)

    def _ask_again(self, key: PathKey, terms: Terms) -> Wait:
        """If the SA turns out to be silent, the entry may still be served; so its failure is not the request's."""
        return self._misses.look_up(key, terms).whatever_the_outcome()

    def _unconfirmed(self, key: PathKey, entry: CachedPath, terms: Terms, now: float) -> Found | Wait:
        if self._sa.state is SaState.SILENT and not self.confirmations.by_echo:
            confirmation = max(self.confirmations.latest(entry), Confirmation(entry.given_at, entry.origin), key=_time)
            if now - confirmation.at < UNCONFIRMED_FOR_S:
                self.confirmations.retry(entry.path, now)
                return Found(entry.path, entry.origin, confirmation, -math.inf)
        return self._ask_again(key, terms)

    def troubles(self) -> Iterator[Trouble]:
        """What is wrong just now with the SA, its tables, its QoS policy or the echoes."""
        if self._sa.state is SaState.SILENT:
            yield self._sa.silence
        if self.confirmations.enabled and not self.confirmations.by_echo:
            yield Trouble("echoes go unanswered, so the SA confirms every path, at a cost to it", "see acmctl doctor")
        if self.policy.contradiction:
            yield Trouble(self.policy.contradiction)

    def preload(self, file: Path, name: TableKey) -> None:
        self._start_up.join("preload", partial(preload, file, self._port, name, self.answers))

    def _preloading(self, now: float) -> Wait | None:
        flight = self._start_up.running.get("preload")
        if flight and now < flight.started_at + PRELOAD_WAIT_S:
            return Wait(Step.PATH, flight.done, flight.started_at + PRELOAD_WAIT_S)
        return None

    # ---- Requests past the cache. They are the port's own tasks, so that its end ends them. ----

    async def ask(self, request: SaMad, terms: Terms) -> SaMad:
        async def ask() -> SaMad:
            try:
                return await self._sa.ask(request, terms.asker)
            except SaUnavailable as error:
                raise error

        return await self._requests.join(request, ask, terms).outcome()

    async def probe(self, asker: Process) -> bool:
        return await self._probes.join(None, partial(self._sa.probe, asker)).outcome()

    async def verify(self, key: PathKey, entry: CachedPath, asker: Process) -> Verdict:
        """The cache is put right too."""

        async def verify() -> Verdict:
            path = await self.answers.refresh(key, asker)
            return Verdict(not await self.answers.is_change(key, entry, path), path)

        return await self._verdicts.join(key, verify).outcome()

    def forget(self, gids: Collection[Gid], lids: Collection[int] = ()) -> None:
        self._misses.pending.failures.clear()
        self.answers.forget(gids, lids)

    def flush(self) -> None:
        self._misses.pending.failures.clear()
        self.answers.flush()

    def qos_changed(self) -> None:
        if self._sa.state is not SaState.UNKNOWN:  # otherwise nothing has been served, and a preload may be under way
            self._observer.port_event(self._port.label, f"QoS is now {'on' if self._sa.qos else 'off'}")
            self.flush()

    def _contradicted(self, key: PathKey) -> None:
        fields = ", ".join(f"{name} {value:#x}" for name, value in key.qos._asdict().items() if value is not None)
        self.policy.contradiction = (
            f"the SA gives {port_text(key.dgid, key.dlid)} another path for {fields}, "
            "so qos_refuse_librdmacm no is ignored; remove it"
        )
        log.warning("%s: %s", self._port.label, self.policy.contradiction)
        self._observer.port_event(self._port.label, self.policy.contradiction)
        self.flush()


def _time(confirmation: Confirmation) -> float:
    return confirmation.at
