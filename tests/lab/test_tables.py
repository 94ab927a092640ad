"""At a job's launch, one table takes the place of thousands of queries, and never changes an answer."""

import time

import pytest

from tests.lab.client import Client, dst, launch, lookup, lookups_in_turn, path
from tests.lab.clock import hurried, skip_time
from tests.lab.daemons import address_lines, has_joined, start_acmd
from tests.lab.fabric.nodes import hosts_file, node_ip, partition
from tests.lab.programs import true_path, true_paths
from tests.lab.waiting import stays, wait_for, within

BLUE = 0x8123
PEERS = range(2, 65)
BY_GID = [path(dgid=node) for node in PEERS]


@pytest.fixture
def host(share_fabric):
    return share_fabric(PEERS[-1]).host(1)


@pytest.mark.parametrize("ranks", [1, 16])
def test_a_launch_on_2048_nodes_costs_at_most_128_requests_and_48_mib(share_fabric, ranks):
    fabric = share_fabric(2048)
    peers = range(2, 2049)
    daemon = start_acmd(fabric.host(1), hosts=hosts_file(peers))
    fabric.set_faults(delay_s=0.001)
    assert launch(daemon.host, [dst(node_ip(node)) for node in peers], ranks) == true_paths(daemon.host, peers)
    assert fabric.sent(1, "table") >= 1
    assert fabric.sent(1) <= 128
    assert daemon.memory_mib() <= 48


def test_a_node_with_four_peers_fetches_no_table(host):
    start_acmd(host)
    expected = true_paths(host, PEERS[:4]) * 25
    with hurried():
        stays(lambda: lookups_in_turn(host, BY_GID[:4] * 25), expected, 12)
    assert host.fabric.sent(1, "table") == 0


def test_failed_lookups_fetch_no_table(host):
    start_acmd(host)
    assert lookups_in_turn(host, [path(dgid=node) for node in range(1000, 1100)]) == [None] * 100
    assert host.fabric.sent(1, "table") == 0


def test_refilling_63_paths_after_a_restart_takes_at_most_16_requests(host):
    with start_acmd(host):
        lookups_in_turn(host, BY_GID)
    before = host.fabric.sent(1)
    start_acmd(host)
    assert lookups_in_turn(host, BY_GID) == true_paths(host, PEERS)
    assert host.fabric.sent(1) - before <= 16


def test_each_partition_has_its_own_table(make_fabric):
    members = PEERS[:40]
    fabric = make_fabric(PEERS[-1], partitions=partition(BLUE, [1, *members]))
    host = fabric.host(1)
    start_acmd(host, addresses=address_lines(host.name) + address_lines("blue", pkey=f"{BLUE:x}"))
    assert lookups_in_turn(host, BY_GID) == true_paths(host, PEERS)
    blue = lookups_in_turn(host, [path(dgid=node, pkey=BLUE) for node in PEERS])
    assert blue == true_paths(host, members, pkey=BLUE) + [None] * (len(PEERS) - len(members))
    assert fabric.sent(1, "table") == 2


def test_under_lmc_a_table_gives_only_what_a_single_query_would(make_fabric):
    fabric = make_fabric(PEERS[-1], opensm_options="lmc 2")
    host = start_acmd(fabric.host(1)).host
    assert all(lookups_in_turn(host, BY_GID))
    assert fabric.sent(1, "table") == 1
    base = fabric.lids()[60]
    assert lookup(host, path(dgid=60)) == true_path(host, 60, slid=host.lid)
    for slid, dlid in [(host.lid, base), (host.lid, base + 1), (host.lid + 3, base)]:
        assert lookup(host, path(slid=slid, dlid=dlid)) == true_path(host, slid=slid, dlid=dlid)


@pytest.mark.parametrize("fault", ["refuse", "ignore", "truncate"])
def test_lookups_go_on_singly_when_the_sa_fails_the_table(host, fault):
    start_acmd(host, ready=has_joined)
    host.fabric.set_faults(**{fault: "table"})
    with Client(host) as client:
        answers = within(5, lambda: [within(1, lambda r=request: client.ask(r).path) for request in BY_GID])
    assert answers == true_paths(host, PEERS)
    assert 1 <= host.fabric.sent(1, "table") <= 2


def test_a_table_asked_for_before_an_invalidation_is_discarded(make_fabric):
    fabric = make_fabric(PEERS[-1])
    host = fabric.host(1)
    start_acmd(host, ready=has_joined)
    fabric.set_faults(hold="table")
    lookups_in_turn(host, BY_GID[:12])
    wait_for(fabric.held_replies, "the table")
    fabric.swap_lids(60, 61)
    time.sleep(0.2)
    fabric.set_faults()
    stays(lambda: lookups_in_turn(host, [path(dgid=60), path(dgid=61)]), true_paths(host, [60, 61]), 1)


def test_a_node_that_arrives_after_the_table_is_found_at_once(make_fabric):
    host = make_fabric(PEERS[-1]).host(1)
    host.fabric.unlink(64)
    start_acmd(host)
    assert all(lookups_in_turn(host, BY_GID[:-1]))
    host.fabric.relink(64)
    assert lookup(host, path(dgid=64)) == true_path(host, 64)


def test_many_paths_in_use_are_refreshed_by_table(make_fabric):
    fabric = make_fabric(PEERS[-1])
    host = fabric.host(1)
    start_acmd(host)
    assert lookups_in_turn(host, BY_GID) == true_paths(host, PEERS)
    fabric.restart_sm(lids={node: 200 + node for node in PEERS}, reregister=False)
    before = fabric.sent(1)
    skip_time(10)
    assert lookups_in_turn(host, BY_GID) == true_paths(host, PEERS)
    assert fabric.sent(1) - before <= 20
