"""The SA is away, or is asked more than it should have to answer."""

import pytest

from tests.lab.client import NODELAY, SUCCESS, Client, dst, flood, lookup, lookups_in_turn, path
from tests.lab.clock import hurried, pass_time, skip_time
from tests.lab.costs import Cost, start_slowed
from tests.lab.daemons import has_joined, memory_mib, start_acmd
from tests.lab.fabric.nodes import hosts_file, node_ip
from tests.lab.programs import true_path, true_paths
from tests.lab.waiting import becomes, becomes_in_a_hurry, stays, wait_for, within


@pytest.mark.parametrize("outage", ["absent", "silent"])
def test_the_sa_is_away_at_the_start_and_returns_with_no_event(fabric, outage):
    host = fabric.host(1)
    loopback = true_path(host, 1)
    fabric.stop_sm() if outage == "absent" else fabric.set_faults(loss=1)
    start_acmd(host)
    with hurried():
        assert within(10, lambda: lookup(host, path(dgid=2))) is None
    stays(lambda: within(1, lambda: lookup(host, dst(host.ip))), loopback, 2)

    fabric.start_sm() if outage == "absent" else fabric.set_faults()
    # Nothing is asked meanwhile: peers must be able to find a node that has no clients of its own.
    with hurried():
        wait_for(lambda: fabric.has_joined(1), "the join", 10)
    assert lookup(host, path(dgid=3)) == true_path(host, 3)
    assert lookup(host, dst(host.ip)) == loopback


def test_a_warm_cache_serves_while_the_sa_is_down(fabric):
    host = start_acmd(fabric.host(1), hosts=hosts_file([2]), ready=has_joined).host
    cached = [dst(node_ip(2)), path(dgid=3), path(dlid=fabric.lids()[4])]
    expected = true_paths(host, [2, 3, 4])
    assert lookups_in_turn(host, cached) == expected
    fabric.stop_sm()

    with hurried():
        assert within(10, lambda: lookup(host, path(dgid=5))) is None
    for _ in range(12):
        assert within(1, lambda: lookups_in_turn(host, cached)) == expected
        pass_time(1)
    # Once it is known to be silent, only a probe waits for it.
    assert within(10, lambda: lookups_in_turn(host, [path(dgid=node) for node in range(100, 150)])) == [None] * 50

    fabric.start_sm()
    becomes_in_a_hurry(lambda: lookup(host, path(dgid=5)), true_path(host, 5))


def test_an_unknown_gid_is_asked_for_once_in_1_5_s_however_often_clients_want_it(shared_fabric):
    host = start_slowed(shared_fabric.host(1)).host
    cost = Cost(host)
    for queries in (1, 2):
        assert lookups_in_turn(host, [path(dgid=999)] * 200) == [None] * 200
        assert cost.queries == queries
        skip_time(1.5)


def test_200000_unknown_destinations_cost_under_32_mib(shared_fabric):
    daemon = start_acmd(shared_fabric.host(1), ready=has_joined)
    host = daemon.host
    expected = true_path(daemon.host, 2)
    assert lookup(host, path(dgid=2)) == expected
    before_mib = daemon.memory_mib()
    with Client(host) as client:
        for first in range(1000, 201000, 20000):
            unknown = [path(dgid=node) for node in range(first, first + 100)]
            unknown += [path(NODELAY, dgid=node) for node in range(first + 100, first + 14000)]
            unknown += [dst(node_ip(first // 20000 * 6000 + 1000 + n), NODELAY) for n in range(6000)]
            assert SUCCESS not in flood(client, unknown)
            assert within(2, lambda: lookup(host, path(dgid=2))) == expected
    assert memory_mib(daemon.process.pid, "VmHWM") - before_mib < 32
    becomes(lambda: lookup(host, path(dgid=3)), true_path(host, 3))
