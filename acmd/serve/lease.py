"""How long the kernel waits for our reply, raised a second at a time for as long as we hold a request.

The kernel gives us 2 s for each request, and then asks the SA itself. In a large launch we must hold requests for
longer, or all ranks would turn to the SA together. A netlink message changes those 2 s, but for the whole host, and it
outlives its sender. A daemon that raised them to minutes and was then killed would leave every route waiting that long.

So the timeout is raised only a little ahead of need, like a lease. Twice a second, if some held request has under 1.5 s
left, it is raised by enough to give that request one more second. Once nothing is held, it is put back. However the
daemon ends, no request then waits more than 2.5 s longer than the longest that we have held one.

The kernel has a quirk here. A new request waits for the timeout in milliseconds, as it should. But when the timeout
changes, the kernel adds the difference to the requests that already wait as if it were in ticks. So one more second
takes HZ "milliseconds", and HZ must be the kernel's own.

Nothing here does I/O or reads a clock.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from acmd.wire.kernel import DEFAULT_TIMEOUT_MS, LONGEST_TIMEOUT_MS

RENEWAL_S = 0.5
_LEAST_LEFT_S = 1.5


class Granted(NamedTuple):
    """When a request was read, and the kernel's timeout at that moment."""

    read_at: float
    timeout_ms: int


class Lease:
    def __init__(self, hz: int) -> None:
        self._hz = hz
        self.timeout_ms = DEFAULT_TIMEOUT_MS

    @property
    def is_raised(self) -> bool:
        return self.timeout_ms != DEFAULT_TIMEOUT_MS

    def grant(self, now: float) -> Granted:
        return Granted(now, self.timeout_ms)

    def expires_at(self, request: Granted) -> float:
        """When the kernel will give up on this request, unless the timeout is raised again."""
        return request.read_at + request.timeout_ms / 1000 + (self.timeout_ms - request.timeout_ms) / self._hz

    def renew(self, held: Iterable[Granted], now: float) -> None:
        if any(self.expires_at(request) < now + _LEAST_LEFT_S for request in held):
            self.timeout_ms = min(LONGEST_TIMEOUT_MS, self.timeout_ms + self._hz)

    def end(self) -> None:
        """The kernel must have no request waiting for us, since this would take time off it."""
        self.timeout_ms = DEFAULT_TIMEOUT_MS
