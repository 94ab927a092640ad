"""Whether echoes work on a port. They have never run on a physical adapter, so they must fail safe."""

from __future__ import annotations

import math

from acmd.cache.timing import FIRST_ECHO_RETRY_S, LONGEST_ECHO_RETRY_S, UNANSWERED_ECHOES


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
