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

from acmd.lookup.terms import CONFIRMED_FOR_S
from tests.bench.report import SideBySide, Table, medians
from tests.kernel import image
from tests.kernel.guest import Guest, Program, boot
from tests.kernel.service import Service
from tests.kernel.subnet import CONTROLS, FIRST, PEER, SM, Subnet, gid_of
from tests.kernel.timing import time_routes
from tests.packaging.packages import built, unpack_deb

ROUNDS = 3
PORTS = 2000
FEW_PEERS = 4
MANY_PEERS = 500
REPEATS = 1000
RANKS = 16
FIRST_MADE_UP_LID = 100
MEASURES = (
    "A repeated question, one at a time",
    f"A repeated question, {REPEATS:,} at once",
    "A known peer with a new service, one at a time",
    f"A first question, {FEW_PEERS} peers one at a time",
    f"A first question, {MANY_PEERS} peers one at a time",
    f"A first question, {MANY_PEERS} peers at once",
    "A first question that a cached table answers",
    f"The same, {RANKS} at a time",
    "A later job's question, which needs an echo",
    f"The same, {RANKS} at a time, as after a shared table",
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


def job(guest: Guest) -> list[float]:
    """Asks for many more peers one at a time, and then for as many again from several ranks."""
    return [
        microseconds_per_route(guest, FIRST_MADE_UP_LID + MANY_PEERS, MANY_PEERS, at_once=1),
        microseconds_per_route(guest, FIRST_MADE_UP_LID + 2 * MANY_PEERS, MANY_PEERS, at_once=RANKS),
    ]


def measure(guest: Guest, subnet: Subnet, daemon) -> list[float]:
    """The figures of MEASURES, in microseconds a route. A daemon that has just started has cached nothing."""
    with daemon(guest):
        microseconds_per_route(guest, PEER.lid, 1)
        repeated = [
            microseconds_per_route(guest, PEER.lid, 1, REPEATS, at_once=1),
            microseconds_per_route(guest, PEER.lid, 1, REPEATS),
            microseconds_per_route(guest, PEER.lid, 1, REPEATS, at_once=1, service_step=1),
        ]
    first = []
    for peers in (FEW_PEERS, MANY_PEERS):
        with daemon(guest):  # anew, so that each pays for any table that it uses
            first.append(microseconds_per_route(guest, FIRST_MADE_UP_LID, peers, at_once=1))
    with daemon(guest):
        first.append(microseconds_per_route(guest, FIRST_MADE_UP_LID, MANY_PEERS))
        from_table = job(guest)
        guest.sleep(CONFIRMED_FOR_S)
        later = job(guest)
    assert {query.asker for query in subnet.take_path_queries()} == {"acmd"} or daemon is stock_ibacm
    return [*repeated, *first, *from_table, *later]


def netlink(rounds: int = ROUNDS) -> Table:
    """Routes that reach the daemon only through the kernel, in microseconds of the guest's clock for each."""
    with booted() as guest:
        subnet = Subnet(guest)
        subnet.set_sa(ports=PORTS)
        guest.run(f"echo {FIRST_MADE_UP_LID} >{CONTROLS}/first_made_up_lid")
        figures = medians(rounds, lambda: [*measure(guest, subnet, stock_ibacm), *measure(guest, subnet, acmd)])
    table = SideBySide()
    for name, stock, ours in zip(MEASURES, figures, figures[len(MEASURES) :], strict=False):
        table.add_cost(f"{name} (us)", stock, ours)
    return table


if __name__ == "__main__":
    if reason := image.missing_prerequisite():
        sys.exit(reason)
    print(netlink().markdown())
