"""At a job's launch, one table takes the place of thousands of queries, and never changes an answer."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.lab.agreement.configurations import QOS
from tests.lab.client import dst, launch, lookup, lookups_in_turn, path
from tests.lab.clock import skip_time
from tests.lab.costs import FOR_THE_VERDICT, Cost, start_slowed
from tests.lab.daemons import BIN, has_joined, start_acmd
from tests.lab.fabric.nodes import hosts_file, node_ip, partition
from tests.lab.programs import true_path, true_paths
from tests.lab.waiting import stays, wait_for

BLUE = 0x8123
PEERS = range(2, 65)
BY_GID = [path(dgid=node) for node in PEERS]
# A table is asked for again after 0.25 to 0.38 s. Misses stop waiting for it after 0.63 s.
TABLE_RESEND_S = 0.4


@pytest.fixture
def host(share_fabric):
    return share_fabric(PEERS[-1]).host(1)


@pytest.mark.parametrize("ranks", [1, 16])
def test_a_launch_on_2048_nodes_costs_one_table_and_48_mib(share_fabric, ranks):
    host = share_fabric(2048).host(1)
    peers = range(2, 2049)
    daemon = start_slowed(host, hosts=hosts_file(peers))
    cost = Cost(host)
    assert launch(host, [dst(node_ip(node)) for node in peers], ranks) == true_paths(host, peers)
    cost.assert_one_table(further_queries=ranks - 1)
    assert daemon.memory_mib() <= 48


def test_three_peers_and_failed_lookups_fetch_no_table(host):
    start_acmd(host)
    requests = BY_GID[:3] * 25 + [path(dgid=node) for node in range(1000, 1100)]
    expected = true_paths(host, PEERS[:3]) * 25 + [None] * 100
    for _ in range(3):
        assert lookups_in_turn(host, requests) == expected
        skip_time(10)
    assert host.fabric.sent(1, "table") == 0


def test_each_partition_has_its_own_table(make_fabric):
    members = PEERS[:40]
    host = start_slowed(make_fabric(PEERS[-1], partitions=partition(BLUE, [1, *members])).host(1)).host
    assert lookups_in_turn(host, BY_GID) == true_paths(host, PEERS)
    blue = lookups_in_turn(host, [path(dgid=node, pkey=BLUE) for node in PEERS])
    assert blue == true_paths(host, members, pkey=BLUE) + [None] * (len(PEERS) - len(members))
    assert host.fabric.sent(1, "table") == 2


@pytest.mark.parametrize("opensm_options", ["", QOS], ids=["QoS off", "QoS on"])
def test_the_third_of_several_partitions_gets_a_table_and_leaves_opensms_log_alone(make_fabric, opensm_options):
    """ALL_CAS leaves the switches out, and OpenSM logs an error for each of them if a table names the partition."""
    partitions = "".join(f"p{number}={number:#x} : ALL_CAS=full;\n" for number in (1, 2, 3))
    fabric = make_fabric(PEERS[-1], partitions=partitions, opensm_options=opensm_options)
    host = start_slowed(fabric.host(1)).host
    errors = fabric.sm_errors()
    cost = Cost(host)
    answers = lookups_in_turn(host, [path(dgid=node, pkey=0x8003) for node in PEERS])
    assert fabric.sm_errors() == errors
    cost.assert_one_table(FOR_THE_VERDICT)
    assert answers == true_paths(host, PEERS, pkey=0x8003)
    assert fabric.sm_errors() != errors, "saquery has just named the partition"


def test_under_lmc_a_table_gives_only_what_a_single_query_would(make_fabric):
    fabric = make_fabric(PEERS[-1], opensm_options="lmc 2")
    host = start_slowed(fabric.host(1)).host
    assert all(lookups_in_turn(host, BY_GID))
    assert fabric.sent(1, "table") == 1
    base = fabric.lids()[60]
    assert lookup(host, path(dgid=60)) == true_path(host, 60, slid=host.lid)
    for slid, dlid in [(host.lid, base), (host.lid, base + 1), (host.lid + 3, base)]:
        assert lookup(host, path(slid=slid, dlid=dlid)) == true_path(host, slid=slid, dlid=dlid)


# ---- Tables that fail ----


@pytest.mark.parametrize("fault", ["refuse", "truncate"])
def test_lookups_go_on_singly_when_the_sa_fails_the_table(host, fault):
    start_slowed(host)
    host.fabric.set_faults(**{fault: "table"})
    cost = Cost(host)
    assert lookups_in_turn(host, BY_GID) == true_paths(host, PEERS)
    assert (cost.tables, cost.queries) == (1, len(PEERS))


def test_a_lost_table_request_is_sent_again(host):
    start_slowed(host)
    host.fabric.set_faults(ignore="table")
    cost = Cost(host)
    with ThreadPoolExecutor() as threads:
        job = threads.submit(lookups_in_turn, host, BY_GID)
        wait_for(lambda: cost.tables, "the request that is lost")
        host.fabric.set_faults()
        skip_time(TABLE_RESEND_S)
        assert job.result() == true_paths(host, PEERS)
    assert cost.tables == 2
    assert cost.queries <= 8


def test_an_sa_that_drops_every_table_is_asked_three_times_and_reported(host):
    start_slowed(host)
    host.fabric.set_faults(ignore="table")
    cost = Cost(host)
    with ThreadPoolExecutor() as threads:
        job = threads.submit(lookups_in_turn, host, BY_GID)
        for tries in (1, 2):
            wait_for(lambda tries=tries: cost.tables == tries, f"try {tries}")
            skip_time(TABLE_RESEND_S)
        assert job.result() == true_paths(host, PEERS)
    skip_time(1)
    wait_for(lambda: cost.tables == 3, "the last try")
    for _ in range(20):  # After one long leap, acmd would think that it had been stalled, and wait on.
        skip_time(0.5)
        assert lookup(host, BY_GID[0])
    assert "sa_enhanced_trust_model" in host.run(BIN / "acmctl", "check").stdout
    assert cost.tables == 3


# ---- Changes ----


def test_a_table_asked_for_before_an_invalidation_is_discarded(make_fabric):
    fabric = make_fabric(PEERS[-1])
    host = start_acmd(fabric.host(1), ready=has_joined).host
    fabric.set_faults(hold="table")
    assert any(lookup(host, request) and fabric.held_replies() for request in BY_GID[:50])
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


def test_when_all_peers_have_moved_a_table_finds_them(make_fabric):
    fabric = make_fabric(PEERS[-1])
    host = start_slowed(fabric.host(1), times=5).host  # Each query follows two echoes, which must time out.
    assert lookups_in_turn(host, BY_GID) == true_paths(host, PEERS)
    lids = fabric.lids()
    fabric.restart_sm(lids={node: lids[PEERS[index - 1]] for index, node in enumerate(PEERS)}, reregister=False)
    skip_time(10)
    cost = Cost(host)
    assert lookups_in_turn(host, BY_GID) == true_paths(host, PEERS)
    cost.assert_one_table()
