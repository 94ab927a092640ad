"""What a node spends on its peers' addresses, in the kernel tier's guest. Run `python -m tests.bench.neighbours`.

The guest has one processor, and its clock counts instructions. The peers are made up, and one real peer with no daemon
speaks for them, on the same processor.
"""

import functools
import io
import sys
from contextlib import redirect_stdout
from itertools import pairwise

from tests.bench.kernel import booted
from tests.bench.report import Table
from tests.kernel import image
from tests.kernel.guest import Guest
from tests.kernel.launch import (
    CROWD,
    NOBODY,
    OWN,
    cpu_s,
    crowd_subnet,
    event_burst,
    on,
    our_entries,
    packets_sent,
    requests,
    resolve_addresses,
    set_neighbours,
)
from tests.kernel.service import Service
from tests.kernel.subnet import FIRST, PEER, Subnet

PEERS = 10_000
EVENTS = 20_000


def launch(guest: Guest, subnet: Subnet, *, with_acmd: bool) -> list[str]:
    """Fifty peers ask for the node, all broadcast for some other node, and then a program resolves them all."""
    subnet.reset()
    with crowd_subnet(guest):
        # The peer answers for 16 addresses at once, and IPoIB keeps only three packets while it waits for a path.
        guest.run(on(PEER, f"busybox ping -c 1 {OWN}"))
        sent = packets_sent(guest)
        used_s = [cpu_s(guest) if with_acmd else 0]

        def note_cpu() -> None:
            used_s.append(cpu_s(guest) if with_acmd else 0)

        begun = guest.now()
        guest.run(f"{requests(OWN, CROWD, 50, PEERS // 50)}; sleep 0.5")
        note_cpu()
        guest.run(requests(NOBODY, CROWD, PEERS))
        result = resolve_addresses(guest, CROWD, PEERS)
        assert result.resolved == PEERS
        note_cpu()
        sent = packets_sent(guest) - sent
        guest.sleep(max(0, begun + 12 - guest.now()))
        assert not our_entries(guest)
        note_cpu()
    steps_us = [(after - before) / PEERS * 1e6 for before, after in pairwise(used_s)]
    return [f"{sent:,}", *(f"{each:.0f}" for each in (result.seconds / PEERS * 1e6, *steps_us))]


def events(guest: Guest, subnet: Subnet, pid: int) -> Table:
    commands = {
        "A neighbour answers": (set_neighbours(EVENTS, "reachable"), EVENTS),
        "It ages": (set_neighbours(EVENTS, "stale"), EVENTS),
        "It is deleted, which makes two events": (f"ip neighbour flush dev {FIRST.interface}", 2 * EVENTS),
    }
    subnet.reset()
    alone = [event_burst(guest, pid, command, with_hits=False) for command, _ in commands.values()]
    served = [event_burst(guest, pid, command) for command, _ in commands.values()]
    rows = [
        (name, f"{quiet.cpu_s / count * 1e6:.0f}", f"{busy.longest_hit_s * 1e3:.1f}", f"{quiet.lost + busy.lost}")
        for (name, (_, count)), quiet, busy in zip(commands.items(), alone, served, strict=True)
    ]
    return Table(
        (f"{EVENTS:,} neighbours at once", "acmd for each event (us)", "Slowest hit (ms)", "Events lost"), rows
    )


@functools.cache
def _tables() -> list[Table]:
    with booted() as guest:
        subnet = Subnet(guest)
        with redirect_stdout(io.StringIO()):  # it shows the journal
            service = Service(guest)
        rows = [("No daemon", *launch(guest, subnet, with_acmd=False))]
        service.start()
        rows.append(("acmd", *launch(guest, subnet, with_acmd=True)))
        service.configure("overhear_arp no")
        service.command("reload")
        rows.append(("acmd with `overhear_arp no`", *launch(guest, subnet, with_acmd=True)))
        heading = (
            f"{PEERS:,} peers",
            "Packets sent",
            "Time for each address (us)",
            "acmd for each, at the start (us)",
            "while they are resolved",
            "in the sweep",
        )
        return [Table(heading, rows), events(guest, subnet, service.pid)]


def addresses() -> Table:
    """The addresses of a launch's peers, with and without overhearing, in the guest."""
    return _tables()[0]


def neighbour_events() -> Table:
    """What the kernel's news of many neighbours costs acmd, in the guest."""
    return _tables()[1]


if __name__ == "__main__":
    if reason := image.missing_prerequisite():
        sys.exit(reason)
    print("\n\n".join(table.markdown() for table in _tables()))
