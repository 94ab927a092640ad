"""What outlives a port event. All else ends with the active port."""

from __future__ import annotations

from collections import defaultdict

from acmd.cache.addresses import AddressCache
from acmd.cache.policy import PolicyFindings
from acmd.cache.size import SubnetSize
from acmd.cache.trust import EchoTrust
from acmd.host.interfaces import QueuePair


class PortMemory:
    """It owns the queue pairs at which peers know us."""

    def __init__(self) -> None:
        self.size = SubnetSize()
        self.announced_lids: dict[int, int] = {}  # by P_Key
        self.peer_queue_pairs: dict[int, QueuePair] = {}  # by P_Key
        self.reconfigure()

    def reconfigure(self) -> None:
        """Forget what other options may make untrue."""
        self.learned: defaultdict[int, AddressCache] = defaultdict(AddressCache)  # an event changes no peer's GID
        self.echo_trust = EchoTrust()
        self.policy = PolicyFindings()
        self.preloaded = False  # an event outdates the file too, so it is read only once
        self.close_queue_pairs()

    def close_queue_pairs(self) -> None:
        while self.peer_queue_pairs:
            self.peer_queue_pairs.popitem()[1].close()
