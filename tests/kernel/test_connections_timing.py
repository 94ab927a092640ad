"""A program's routes take no longer with acmd than with no daemon, and none of its calls blocks.

Each scenario runs both ways, by the guest's clock. `idle` lets time pass, which matters only to acmd's caches.
"""

import json

import pytest

from tests.kernel.subnet import FIRST, PEER, gid_of
from tests.kernel.timing import time_routes

PEERS = 32
FIRST_IP = "10.0.1.100"
IPS = [f"10.0.1.{100 + number}" for number in range(PEERS)]
SLOW_SA_S = 0.1
NO_BLOCKING_S = 0.02  # a call shares the guest's one processor with acmd and the SA
WORK_PER_ROUTE_S = 0.001  # for a refusal on the socket, the kernel's request and an echo
PAST_CONFIRMATION_S = 12


def add_neighbours(guest):
    """Each of IPS becomes a port of its own, from LID 100 on, which only the SA knows of."""
    hardware = guest.run(f"{PEER.ip} -brief link show {PEER.interface}").split()[2].rpartition(":")[0]
    lines = [
        f"neighbour replace {ip} lladdr {hardware}:{lid:02x} dev {FIRST.interface} nud reachable"
        for lid, ip in enumerate(IPS, 100)
    ]
    guest.run("ip -batch - <<END\n" + "\n".join(lines) + "\nEND")


def slow_sa(guest, subnet, idle):
    add_neighbours(guest)
    subnet.set_sa(delay_s=SLOW_SA_S)
    return time_routes(guest, FIRST_IP, PEERS)


def after_a_pause(guest, subnet, idle):
    guest.run(f"for ip in {' '.join(IPS)}; do echo address add $ip dev {PEER.interface}; done | {PEER.ip} -batch -")
    time_routes(guest, FIRST_IP, PEERS)
    idle(PAST_CONFIRMATION_S)
    return time_routes(guest, FIRST_IP, PEERS)


def dead_sa(guest, subnet, idle):
    add_neighbours(guest)
    subnet.set_sa(ignore=["acmd", "kernel"])
    return time_routes(guest, FIRST_IP, 4, timeout_ms=2000)


def dead_server(guest, subnet, idle):
    """Gives the number of queries that the SA got."""
    add_neighbours(guest)
    subnet.set_sa(ports=99)
    subnet.take_path_queries()
    for _ in range(6):
        assert time_routes(guest, FIRST_IP, 1).found == 0
        idle(2)
    return sum(query.dlid == 100 for query in subnet.take_path_queries())


def peers_that_have_gone(guest, subnet, idle):
    assert time_routes(guest, gid_of(100), 25).found == 25
    subnet.set_sa(ports=99)
    idle(PAST_CONFIRMATION_S)
    return time_routes(guest, gid_of(100), 25, at_once=1)


@pytest.fixture(scope="module")
def no_daemon(guest, subnet, units):
    units.remove()
    outcomes = {}
    for scenario in (slow_sa, after_a_pause, dead_sa, dead_server, peers_that_have_gone):
        subnet.reset()
        outcomes[scenario] = scenario(guest, subnet, lambda seconds: None)
    return outcomes


@pytest.fixture
def compare(no_daemon, guest, subnet, running):
    def compare(scenario):
        alone, served = no_daemon[scenario], scenario(guest, subnet, guest.sleep)
        print(f"with no daemon: {alone}\nwith acmd: {served}")
        return alone, served

    return compare


def test_an_event_loop_resolves_its_routes_together_on_a_slow_sa(compare):
    alone, served = compare(slow_sa)
    assert alone.found == served.found == PEERS
    assert served.longest_call_s < NO_BLOCKING_S
    # A port begins with one query in flight and doubles that with each round trip, so 32 can take six.
    assert served.seconds < alone.seconds + 6 * SLOW_SA_S


def test_routes_after_a_pause_cause_no_arp(guest, compare):
    alone, served = compare(after_a_pause)
    assert alone.found == served.found == PEERS
    assert served.longest_call_s < NO_BLOCKING_S
    assert served.seconds < alone.seconds + PEERS * WORK_PER_ROUTE_S
    neighbours = json.loads(guest.run(f"ip -json -statistics -4 neighbour show dev {FIRST.interface}"))
    confirmed_s_ago = {each["dst"]: each["confirmed"] for each in neighbours}
    assert min(confirmed_s_ago[ip] for ip in IPS) >= PAST_CONFIRMATION_S


def test_routes_fail_at_their_own_timeout_when_the_sa_is_dead(compare):
    alone, served = compare(dead_sa)
    assert alone.found == served.found == 0
    assert served.longest_call_s < NO_BLOCKING_S
    assert served.seconds < alone.seconds + 0.5


def test_only_a_dead_servers_first_try_costs_a_second_query(compare):
    alone, served = compare(dead_server)
    assert alone == 6
    assert served <= alone + 1


def test_cached_peers_that_have_gone_fail_promptly(compare):
    alone, served = compare(peers_that_have_gone)
    assert alone.found == served.found == 0
    # Only the first waits for an echo. The rest is the guest's work, which includes a log line for each peer.
    assert served.seconds < alone.seconds + 0.2
