"""When each peer of a port was last confirmed, and the echoes that keep that recent.

Nothing is sent to a peer that nobody asked for: every echo begins with a hit.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Awaitable, Callable
from itertools import islice
from typing import NamedTuple

import trio

from acmd.base.containers import Bounded
from acmd.base.tasks import Lifetime
from acmd.fabric.echoes import Echo, Echoes, peer_of
from acmd.host.interfaces import Channel
from acmd.host.os.logs import NOTICE
from acmd.lookup.context import Observer
from acmd.lookup.pending import FAILURE_MEMORY_S, Wait
from acmd.lookup.terms import CONFIRM_AHEAD_S, Terms
from acmd.lookup.timing import (
    AHEAD_DELAY_S,
    BLAME_WITHIN_S,
    FIRST_ECHO_RETRY_S,
    LONGEST_ECHO_RETRY_S,
    UNANSWERED_ECHOES,
)
from acmd.paths.keys import CachedPath
from acmd.wire.control.status import EchoCounts
from acmd.wire.question import Origin, Step


class EchoTrust:
    """Lost when echoes go unanswered on paths that the SA then confirms, and regained by any answer."""

    def __init__(self) -> None:
        self.trusted = True
        self._ever_answered = False
        self._mute_peers: list[bytes] = []  # since the last answer
        self._retry_at = math.inf
        self._retry_after_s = FIRST_ECHO_RETRY_S

    def answered(self) -> None:
        self.trusted = True
        self._ever_answered = True
        self._mute_peers.clear()
        self._retry_after_s = FIRST_ECHO_RETRY_S

    def unanswered(self, peer: bytes, now: float) -> None:
        """Where other peers have answered, one that never does, such as a switch, counts only once."""
        if self._ever_answered and peer in self._mute_peers:
            return
        self._mute_peers.append(peer)
        if len(self._mute_peers) >= UNANSWERED_ECHOES:
            self.trusted = False
            self._retry_at = now + self._retry_after_s

    def take_retry(self, now: float) -> bool:
        if now < self._retry_at:
            return False
        self._retry_after_s = min(LONGEST_ECHO_RETRY_S, 2 * self._retry_after_s)
        self._retry_at = now + self._retry_after_s
        return True


log = logging.getLogger(__name__)

MAX_PEERS = 65536
UNANSWERED = "echoes go unanswered, so the SA confirms every path, at a cost to it; see acmctl doctor"
_AHEAD = "ahead"  # the share of the echoes that nobody waits for
_STARTS_PER_TURN = 128


class Confirmation(NamedTuple):
    at: float
    by: Origin


class Confirmations:
    """It owns the port's echoes, and the time of each peer's latest answer."""

    def __init__(
        self,
        label: str,
        open_channel: Callable[[int], Awaitable[Channel | None]],
        trust: EchoTrust,
        counters: EchoCounts,
        lifetime: Lifetime,
        observer: Observer,
        *,
        enabled: bool,
    ) -> None:
        self._label = label
        self._trust = trust
        self._observer = observer
        self.enabled = enabled
        self.echoes = Echoes(open_channel, lifetime.spawn, counters, self._ended)
        self._answered_at: Bounded[bytes, float] = Bounded(MAX_PEERS)
        self._unanswered_at: Bounded[bytes, float] = Bounded(MAX_PEERS)
        self._ahead: dict[bytes, bytes] = {}  # a path for each peer
        self._some_ahead = trio.Event()
        lifetime.spawn(self.echoes.run)
        lifetime.spawn(self._echo_ahead)

    @property
    def by_echo(self) -> bool:
        """Otherwise only the SA confirms."""
        return self.enabled and self._trust.trusted

    def latest(self, entry: CachedPath) -> Confirmation:
        """A preloaded entry that no echo has confirmed is as old as can be."""
        echoed_at = self._answered_at.get(peer_of(entry.path), -math.inf)
        given_at = -math.inf if entry.origin is Origin.PRELOAD else entry.given_at
        return Confirmation(echoed_at, Origin.ECHO) if echoed_at > given_at else Confirmation(given_at, entry.origin)

    def echo_first(self, path: bytes, terms: Terms, now: float) -> Wait | None:
        """For a hit whose confirmation is too old. None: it is up to the SA."""
        if not self.by_echo or self._just_unanswered(peer_of(path), now):
            return None
        echo = self.echoes.start(path, terms.share)
        return Wait(Step.PATH, echo.done, callbacks=echo.callbacks if self.echoes.ends_soon(echo) else None)

    def serving(self, path: bytes, confirmation: Confirmation, now: float) -> None:
        """For a hit that is confirmed."""
        if self._unanswered_at:
            self._blame_echoes(peer_of(path), confirmation, now)
        if not self.by_echo:
            self.retry(path, now)
        elif now - confirmation.at >= CONFIRM_AHEAD_S:
            self._ahead[peer_of(path)] = path
            self._some_ahead.set()

    def retry(self, path: bytes, now: float) -> None:
        """A port whose echoes went unanswered tries one now and again."""
        if self.enabled and self._trust.take_retry(now):
            self.echoes.start(path, _AHEAD)

    def _just_unanswered(self, peer: bytes, now: float) -> bool:
        return now - self._unanswered_at.get(peer, -math.inf) < FAILURE_MEMORY_S

    def _blame_echoes(self, peer: bytes, confirmation: Confirmation, now: float) -> None:
        """If the SA has given the very path on which an echo went unanswered."""
        if confirmation.at < self._unanswered_at.get(peer, math.inf):
            return
        if confirmation.at - self._unanswered_at.pop(peer) < BLAME_WITHIN_S and self._trust.trusted:
            self._trust.unanswered(peer, now)
            if not self._trust.trusted:
                log.warning("%s: %s", self._label, UNANSWERED)
                self._observer.port_event(self._label, UNANSWERED)

    def _ended(self, echo: Echo) -> None:
        if echo.confirmed_at is None:
            self._unanswered_at.put(echo.peer, trio.current_time())
            return
        self._answered_at.put(echo.peer, echo.confirmed_at)
        self._unanswered_at.pop(echo.peer, None)
        if not self._trust.trusted:
            log.log(NOTICE, "%s: echoes are answered again", self._label)
            self._observer.port_event(self._label, "echoes are answered again")
        self._trust.answered()

    async def _echo_ahead(self) -> None:
        while True:
            await self._some_ahead.wait()
            await trio.sleep(AHEAD_DELAY_S)
            due = iter(self._ahead.items())
            self._ahead = {}
            self._some_ahead = trio.Event()
            while batch := list(islice(due, _STARTS_PER_TURN)):
                now = trio.current_time()
                for peer, path in batch:
                    old = now - self._answered_at.get(peer, -math.inf) >= CONFIRM_AHEAD_S
                    if (
                        old
                        and self.by_echo
                        and peer not in self.echoes.running
                        and not self._just_unanswered(peer, now)
                    ):
                        self.echoes.start(path, _AHEAD)
                await trio.lowlevel.checkpoint()
