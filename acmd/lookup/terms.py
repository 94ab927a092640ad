"""Who asks, and on what terms."""

from __future__ import annotations

import math
from dataclasses import dataclass

from acmd.host.processes import DAEMON, Process


@dataclass(slots=True, kw_only=True)
class Terms:
    asker: Process = DAEMON
    may_wait: bool = True  # False: a miss is refused, and looked up for next time
    librdmacm: bool = False  # the question may lack the service ID and the P_Key that the connection will use
    not_before: float = -math.inf  # a path that the SA gave earlier does not count
    deadline: float = math.inf  # the kernel's, which then asks the SA itself

    @property
    def falls_back_on_sa(self) -> bool:
        return self.deadline < math.inf

    @property
    def share(self) -> tuple[int, bool]:
        """Each user takes turns with the others, and so do a user's lookups that nobody waits for with the rest."""
        return self.asker.uid, self.may_wait
