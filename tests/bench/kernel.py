"""The kernel's netlink request, answered by acmd and by stock ibacm in the kernel tier's guest.

The guest has one processor, and its clock counts instructions. So a time is the work of the program, the kernel, the
daemon and the SA together, and it hardly varies between runs. Run it alone with `python -m tests.bench.kernel`.
"""

import io
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stdout
from pathlib import Path

from tests.bench.report import SideBySide, Table, medians
from tests.kernel import image
from tests.kernel.guest import Guest, Program, boot
from tests.kernel.service import Service
from tests.kernel.subnet import FIRST, PEER, SM, Subnet, gid_of
from tests.kernel.timing import time_routes
from tests.packaging.packages import built, unpack_deb

ROUNDS = 3
PORTS = 2000
FEW_PEERS = 4
MANY_PEERS = 500
REPEATS = 1000
MEASURES = (
    "A repeated question, one at a time",
    f"A repeated question, {REPEATS:,} at once",
    "A known peer with a new service, one at a time",
    f"A first question, {FEW_PEERS} peers one at a time",
    f"A first question, {MANY_PEERS} peers one at a time",
    f"A first question, {MANY_PEERS} peers at once",
    "A first question that a cached table answers",
)


@contextmanager
def booted() -> Iterator[Guest]:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        with image.sole_builder():
            deb = built("deb", directory)
            prepared = image.prepare()
        with boot(prepared, unpack_deb(deb, directory / "package"), directory / "console") as guest:
            yield guest


@contextmanager
def stock_ibacm(guest: Guest) -> Iterator[None]:
    guest.run(f"echo node {FIRST.device} 1 default >/tmp/addr.cfg; echo log_file /tmp/ibacm.log >/tmp/opts.cfg")
    with closing(Program(guest, "ibacm -P -A /tmp/addr.cfg -O /tmp/opts.cfg")):
        guest.wait_until(lambda: guest.succeeds(f"ib_acme -f g -s {FIRST.gid} -d {SM.gid}"))
        yield


@contextmanager
def acmd(guest: Guest) -> Iterator[None]:
    with redirect_stdout(io.StringIO()):  # it shows the journal
        service = Service(guest)
    service.start()
    yield
    service.remove()


def microseconds_per_route(guest: Guest, first_lid: int, peers: int, rounds: int = 1, **how) -> float:
    timing = time_routes(guest, gid_of(first_lid), peers, rounds=rounds, kernel_only=True, **how)
    assert timing.found == peers * rounds
    return timing.seconds / timing.found * 1e6


def measure(guest: Guest, subnet: Subnet, daemon) -> list[float]:
    """The figures of MEASURES, in microseconds a route. A daemon that has just started has cached nothing."""
    with daemon(guest):
        microseconds_per_route(guest, PEER.lid, 1)
        repeated = [
            microseconds_per_route(guest, PEER.lid, 1, REPEATS, together=False),
            microseconds_per_route(guest, PEER.lid, 1, REPEATS),
            microseconds_per_route(guest, PEER.lid, 1, REPEATS, together=False, service_step=1),
        ]
    first = []
    for peers, together in ((FEW_PEERS, False), (MANY_PEERS, False), (MANY_PEERS, True)):
        with daemon(guest):  # anew, so that each pays for any table that it uses
            first.append(microseconds_per_route(guest, 100, peers, together=together))
            if together:
                first.append(microseconds_per_route(guest, 100 + peers, peers, together=False))
    assert {query.asker for query in subnet.take_path_queries()} == {"acmd"} or daemon is stock_ibacm
    return [*repeated, *first]


def netlink(rounds: int = ROUNDS) -> Table:
    """Routes that reach the daemon only through the kernel, in microseconds of the guest's clock for each."""
    with booted() as guest:
        subnet = Subnet(guest)
        subnet.set_sa(ports=PORTS)
        figures = medians(rounds, lambda: [*measure(guest, subnet, stock_ibacm), *measure(guest, subnet, acmd)])
    table = SideBySide()
    for name, stock, ours in zip(MEASURES, figures, figures[len(MEASURES) :], strict=False):
        table.add_cost(f"{name} (us)", stock, ours)
    return table


if __name__ == "__main__":
    if reason := image.missing_prerequisite():
        sys.exit(reason)
    print(netlink().markdown())
