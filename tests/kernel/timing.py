"""Times many routes in the guest, by its clock."""

from contextlib import closing
from dataclasses import dataclass

from tests.kernel.clients import without_socket
from tests.kernel.guest import Guest, Program
from tests.kernel.subnet import FIRST


@dataclass(frozen=True)
class Timing:
    found: int
    seconds: float
    longest_call_s: float
    """Measured only for routes that are all asked for at once."""


class RouteTimer(Program):
    """See inside/route_timer.c. `first` is an IPv4 address or a GID. By default all routes are asked for at once."""

    def __init__(
        self,
        guest: Guest,
        first: str,
        peers: int,
        *,
        rounds: int = 1,
        at_once: int | None = None,
        kernel_only: bool = False,
        timeout_ms: int = 2000,
        service: int = 7471,
        service_step: int = 0,
    ) -> None:
        at_once = at_once or peers * rounds
        source = FIRST.gid if ":" in first else FIRST.ipv4
        command = f"route_timer {at_once} {source} {first} {peers} {rounds} {timeout_ms} {service} {service_step}"
        super().__init__(guest, without_socket(command) if kernel_only else command)
        self.hear(120)

    def go(self) -> None:
        self.tell("")

    def result(self) -> Timing:
        with closing(self):
            return Timing(**self.hear(120))


def time_routes(guest: Guest, first: str, peers: int, **how) -> Timing:
    timer = RouteTimer(guest, first, peers, **how)
    timer.go()
    return timer.result()
