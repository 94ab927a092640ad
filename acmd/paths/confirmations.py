"""When each peer of a port was last confirmed, and the echoes that confirm it again.

A peer can leave or get another LID with no event on this port. So a path is served only if its peer has been confirmed
within 10 s, by an answer of the SA or by an echo. An echo costs the SA nothing, so it is tried first. Nothing is sent
to a peer that nobody asked for: every echo begins with a lookup.

An unanswered echo proves nothing, and the SA is asked next. What it says decides how later lookups go:

- It has no path. Peers often leave together, so for a moment no lookup waits for an echo.
- It gives the very same path. That peer is *mute*, as a switch is. Its lookups go straight to the SA from then on, and
  it gets one echo each time for which nobody waits, in case it begins to answer.
- Several peers in a row turn out to be mute. Then echoes do not work on this port, as with mlx4 under SR-IOV, and the
  SA confirms everything. One echo is tried after a minute, and then ever more rarely.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from struct import Struct

from acmd.base.containers import Bounded
from acmd.fabric.echoes import TRIES, Echo, Echoes, peer_of
from acmd.host.interfaces import Channel
from acmd.host.os.logs import NOTICE
from acmd.lookup.context import PortContext
from acmd.lookup.pending import FAILURE_MEMORY_S
from acmd.lookup.terms import CONFIRMED_FOR_S
from acmd.paths.keys import CachedPath
from acmd.paths.table import Entry
from acmd.wire.question import Origin
from acmd.wire.text import Trouble

MAX_PEERS = 65536
UNANSWERED = Trouble("echoes go unanswered, so the SA confirms every path, at a cost to it", "see acmctl doctor")
_PEER = Struct(">QQHH")  # `peer_of` gives the subnet prefix, the GUID, the LID and the P_Key.
_TRIES_BEFORE_SA = 2
# A port stops relying on echoes when so many peers have not answered one, although the SA says that they are there.
_MUTE_PEERS_IN_A_ROW = 8
# It then tries an echo now and again, with exponential back-off.
_FIRST_RETRY_S = 60.0
_LONGEST_RETRY_S = 3600.0


class EchoTrust:
    """Whether echoes work on a port. They have never run on a physical adapter, so they must fail safe."""

    def __init__(self) -> None:
        self.trusted = True
        self._answered_at = -math.inf
        self._mute_peers: list[bytes] = []  # since the last reply
        self._retry_at = math.inf
        self._retry_after_s = _FIRST_RETRY_S

    def answered(self, now: float) -> None:
        self.trusted = True
        self._answered_at = now
        self._mute_peers.clear()
        self._retry_after_s = _FIRST_RETRY_S

    def found_mute(self, peer: bytes, now: float) -> None:
        """Where other peers have answered, one that never does, such as a switch, says little about this port."""
        if now - self._answered_at < 1 or (self._answered_at > -math.inf and peer in self._mute_peers):
            return
        self._mute_peers.append(peer)
        if len(self._mute_peers) >= _MUTE_PEERS_IN_A_ROW:
            self.trusted = False
            self._retry_at = now + self._retry_after_s

    def take_retry(self, now: float) -> bool:
        if self.trusted or now < self._retry_at:
            return False
        self._retry_after_s = min(_LONGEST_RETRY_S, 2 * self._retry_after_s)
        self._retry_at = now + self._retry_after_s
        return True


@dataclass(slots=True)
class Confirmation:
    at: float
    by: Origin


class Confirmations:
    """Owns the port's echoes, and remembers for each peer when it last answered one and whether it does at all."""

    def __init__(
        self, context: PortContext, open_channel: Callable[[int], Awaitable[Channel | None]], trust: EchoTrust
    ) -> None:
        self._context = context
        self._trust = trust
        # On Omni-Path, the reply to an echo can count as a P_Key violation.
        self.enabled = context.options.echo_peers and not context.info.omni_path
        self.echoes = Echoes(context, open_channel, self._note_outcome)
        self._answered_at: Bounded[bytes, float] = Bounded(MAX_PEERS)
        self._unanswered_at: Bounded[bytes, float] = Bounded(MAX_PEERS)  # A peer stays until the SA confirms it.
        self._mute: Bounded[bytes, None] = Bounded(MAX_PEERS)  # These peers are there, but do not answer echoes.
        self._peer_gone_at = -math.inf

    @property
    def by_echo(self) -> bool:
        """Whether echoes are in use. Otherwise only the SA confirms."""
        return self.enabled and self._trust.trusted

    def latest(self, entry: CachedPath) -> Confirmation:
        echoed_at = self._answered_at.get(peer_of(entry.path), -math.inf)
        given_at = -math.inf if entry.needs_echo else entry.given_at
        return Confirmation(echoed_at, Origin.ECHO) if echoed_at > given_at else Confirmation(given_at, entry.origin)

    def echoed_at(self, entry: CachedPath, peers: Iterable[Entry]) -> list[float | None]:
        """As `latest`, for the paths to many peers of one class of a table. `entry` is a path of that class.

        Each is the time of the echo that last confirmed the path, or None if no echo counts.
        """
        prefix, _, _, pkey = _PEER.unpack(peer_of(entry.path))
        given_at = -math.inf if entry.needs_echo else entry.given_at
        times = (self._answered_at.get(_PEER.pack(prefix, guid, lid, pkey), -math.inf) for guid, lid, _ in peers)
        return [at if at > given_at else None for at in times]

    def echo_first(self, path: bytes, uid: int, now: float, *, last_resort: bool) -> Echo | None:
        """Start an echo for a path whose confirmation is too old. None means that the SA should be asked now.

        With `last_resort` the SA is silent, so the echo gets all its tries, however unlikely a reply is.
        """
        peer = peer_of(path)
        if not self.enabled or now < self.echoes.unavailable_until:
            return None
        if now - self._unanswered_at.get(peer, -math.inf) < FAILURE_MEMORY_S:
            return None
        is_likely = peer not in self._mute and now - self._peer_gone_at > FAILURE_MEMORY_S
        if self._trust.trusted and (is_likely or last_resort):
            return self.echoes.start(path, uid, TRIES if last_resort else _TRIES_BEFORE_SA)
        if peer in self._mute and not self._answered_at:  # No echo has ever been answered on this port.
            self._note_mute(peer, now)
        if self._trust.trusted or self._trust.take_retry(now):
            self.echoes.start(path, uid, 1)  # Nobody waits for it, but a reply is remembered.
        return None

    def note_peer_gone(self, now: float) -> None:
        """Peers often leave together. So for a moment, or until an echo is answered, no lookup waits for an echo."""
        self._peer_gone_at = now

    def note_served(self, path: bytes, confirmation: Confirmation, now: float) -> None:
        """If the SA has just given the very path on which an echo went unanswered, that peer does not answer echoes."""
        if not self._unanswered_at or confirmation.at < self._unanswered_at.get(peer := peer_of(path), math.inf):
            return
        if confirmation.at - self._unanswered_at.pop(peer) < CONFIRMED_FOR_S:
            self._note_mute(peer, now)

    def _note_mute(self, peer: bytes, now: float) -> None:
        if self._trust.trusted:
            self._mute.put(peer, None)
            self._trust.found_mute(peer, now)
            if not self._trust.trusted:
                self._context.report(UNANSWERED, logging.WARNING)

    def _note_outcome(self, echo: Echo, now: float) -> None:
        if echo.confirmed_at is None:
            self._unanswered_at.put(echo.peer, now)
            return
        self._answered_at.put(echo.peer, echo.confirmed_at)
        self._unanswered_at.pop(echo.peer, None)
        self._mute.pop(echo.peer, None)
        self._peer_gone_at = -math.inf
        if not self._trust.trusted:
            self._context.report("echoes are answered again", NOTICE)
        self._trust.answered(now)
