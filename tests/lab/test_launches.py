"""A launch against an SA that is slow or odd. These count what it costs the SA, and tests/bench takes the time."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.lab.agreement.configurations import CONFIGURATIONS, FAR_PREFIX
from tests.lab.client import launch, lookup, lookups_at_once, lookups_in_turn, path
from tests.lab.clock import hurried, skip_time
from tests.lab.costs import Cost, start_slowed
from tests.lab.daemons import BIN, address_lines, has_joined, start_acmd
from tests.lab.fabric.nodes import guid2lid, node_gid, partition
from tests.lab.programs import true_paths
from tests.lab.waiting import stays, wait_for

BLUE = 0x8123
SA_AGE_S = 15 * 60


def by_gid(nodes, **fields):
    return [path(dgid=node, **fields) for node in nodes]


def test_after_a_pause_a_port_starts_with_one_request_in_flight(shared_fabric):
    host = start_slowed(shared_fabric.host(1)).host
    assert all(lookups_at_once(host, by_gid([2, 3, 4])))
    skip_time(10)
    shared_fabric.set_faults(hold="path")
    with ThreadPoolExecutor() as threads:
        job = threads.submit(lookups_at_once, host, by_gid([5, 6, 7]))
        wait_for(shared_fabric.held_replies, "the first query")
        stays(shared_fabric.held_replies, 1, 0.5)
        shared_fabric.set_faults()
        assert job.result() == true_paths(host, [5, 6, 7])


def test_the_subnets_size_comes_from_the_switch_and_then_from_a_table(make_fabric):
    """The SM's LID is far above all others, as it often is. Until a table has come, the subnet thus looks large."""
    fabric = make_fabric(200, files={"guid2lid": guid2lid({0: 0xA000})})
    host = start_slowed(fabric.host(1)).host
    assert fabric.sm_lid == 0xA000
    peers = range(2, 201)
    cost = Cost(host)
    assert lookups_in_turn(host, by_gid(peers)) == true_paths(host, peers)
    assert (cost.queries, cost.tables) == (len(peers), 0)

    for command in ("warm", "flush"):
        host.run(BIN / "acmctl", command, check=True)
    skip_time(10)
    cost = Cost(host)
    assert lookups_in_turn(host, by_gid(peers)) == true_paths(host, peers)
    assert cost.tables == 1 and cost.queries < 20


def test_a_tenants_launch_leaves_opensms_log_alone_unless_the_operator_warms(make_fabric):
    members = range(2, 65)
    fabric = make_fabric(200, partitions=partition(BLUE, [1, *members]))
    addresses = address_lines(fabric.host(1).name) + address_lines("blue", pkey=f"{BLUE:x}")
    host = start_slowed(fabric.host(1), addresses=addresses).host
    expected = true_paths(host, members, pkey=BLUE)
    errors = fabric.sm_errors()
    assert launch(host, by_gid(members, pkey=BLUE), 4) == expected
    assert fabric.sm_errors() == errors

    for command in ("flush", "warm"):
        host.run(BIN / "acmctl", command, check=True)
    cost = Cost(host)
    assert lookups_in_turn(host, by_gid(members, pkey=BLUE)) == expected
    assert (cost.queries, cost.tables) == (0, 0)


@pytest.mark.parametrize("transport", ["verbs", "umad"])
def test_an_sa_that_always_redirects_is_asked_under_20_times(shared_fabric, transport):
    host = start_acmd(shared_fabric.host(1), f"sa_transport {transport}", ready=has_joined).host
    before = shared_fabric.sent(1)
    shared_fabric.set_faults(always_redirect=True)
    with hurried():
        assert lookup(host, path(dgid=2)) is None
    assert 1 <= shared_fabric.sent(1) - before < 20


def test_warm_with_a_table_that_is_cut_short_removes_nothing(shared_fabric):
    host = start_slowed(shared_fabric.host(1)).host
    host.run(BIN / "acmctl", "warm", check=True)
    assert shared_fabric.sent(1, "table") == 1

    skip_time(SA_AGE_S)
    shared_fabric.set_faults(truncate="table")
    host.run(BIN / "acmctl", "warm")
    assert shared_fabric.sent(1, "table") == 2
    cached = json.loads(host.run(BIN / "acmctl", "cache", "--kind", "path", "--json", check=True).stdout)
    assert {entry["path"]["dlid"] for entry in cached} >= set(shared_fabric.lids().values())


def test_peers_behind_a_router_are_asked_for_once_and_fetch_no_table(make_fabric):
    host = start_slowed(make_fabric(**CONFIGURATIONS["router"].subnet).host(1)).host
    far = by_gid([node_gid(node, FAR_PREFIX) for node in range(200)], sgid=1, pkey=0xFFFF)
    cost = Cost(host)
    for _ in range(2):
        assert all(lookups_in_turn(host, far))
    assert (cost.queries, cost.tables) == (len(far), 0)
