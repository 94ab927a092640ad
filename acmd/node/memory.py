"""All that outlives a port event.

An event ends the active port, with its paths, tasks and channels, because a new SM or LID may outdate any of them. The
few things here are kept, since an event does not change them, or since peers rely on them: the subnet's size, which
port has which address, whether echoes work, and the queue pairs at which peers know this port. `Port` drops each of
them at the kind of change that does outdate it.
"""

from __future__ import annotations

from collections import defaultdict

from acmd.addresses.owners import AddressCache
from acmd.fabric.pace import SubnetSize
from acmd.host.interfaces import QueuePair
from acmd.paths.confirmations import EchoTrust


class PortMemory:
    """What a port has learned, and the queue pairs that it keeps open."""

    def __init__(self) -> None:
        self.size = SubnetSize()
        self.announced_lids: dict[int, int] = {}  # by P_Key
        self.peer_queue_pairs: dict[int, QueuePair] = {}  # by P_Key
        self.reconfigure()

    def reconfigure(self) -> None:
        """Forget all that may no longer hold under new options."""
        self.learned: defaultdict[int, AddressCache] = defaultdict(AddressCache)  # by P_Key
        self.echo_trust = EchoTrust()
        self.preloaded = False  # the route file is read only once, since an event outdates it too
        self.close_queue_pairs()

    def close_queue_pairs(self) -> None:
        while self.peer_queue_pairs:
            self.peer_queue_pairs.popitem()[1].close()
