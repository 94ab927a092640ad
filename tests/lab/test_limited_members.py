"""A subnet whose nodes are limited members of the default partition, and reach each other only through another."""

import pytest

from tests.lab.client import dst, lookup, lookups_in_turn, path
from tests.lab.clock import pass_time, skip_time
from tests.lab.daemons import has_joined, listens, start_acmd
from tests.lab.fabric.nodes import LIMITED_DEFAULT_PARTITION, partition, route_heading
from tests.lab.programs import sa_path, true_path
from tests.lab.waiting import becomes, wait_for

TENANT = 0x800B
LIMITED = 0x7FFF


@pytest.fixture
def fabric(make_fabric):
    return make_fabric(default_partition=LIMITED_DEFAULT_PARTITION, partitions=partition(TENANT, [1, 2]))


def start(host, *arguments, **files):
    start_acmd(host, *arguments, ready=listens, **files)
    becomes(lambda: lookup(host, path(dgid=0)), true_path(host, 0, pkey=0))


def test_a_request_with_no_pkey_gets_the_partition_that_the_sa_chooses(fabric):
    host = fabric.host(1)
    assert host.ports[0].pkeys[:2] == [f"{LIMITED:#x}", f"{TENANT:#x}"]
    start(host)
    expected = true_path(host, 2, pkey=0)
    assert expected.pkey == TENANT
    assert sa_path(host, 3, pkey=0) is None
    requests = [path(dgid=2), path(dlid=expected.dlid), path(dgid=3)]
    for _ in ("cold", "warm"):
        assert lookups_in_turn(host, requests) == [expected, expected, None]


def test_a_route_preload_gives_no_path_that_the_sa_denies(fabric):
    host = fabric.host(1)
    lids = fabric.lids()
    rows = "".join(f"{lid:#06x} : 0 : 4 : 3\n" for lid in lids.values())
    dump = "\n".join(route_heading(node, lid) + rows * (node == 1) for node, lid in lids.items())
    start(host, "route_preload opensm_full_v1", files={"ibacm_route.data": dump})
    assert sa_path(host, 3, pkey=LIMITED) is None
    assert lookups_in_turn(host, [path(dgid=3), path(dgid=3, pkey=LIMITED), path(dlid=lids[3])]) == [None] * 3


def test_they_do_not_lock_each_other_out_of_the_multicast_group(fabric):
    nodes = (3, 4, 5)
    for node in nodes:
        start(fabric.host(node))
        wait_for(lambda node=node: fabric.has_joined(node), f"node {node} to join", 10)
    full = start_acmd(fabric.host(0), ready=has_joined).host
    for node in nodes:
        assert lookup(full, dst(fabric.host(node).ip)) == true_path(full, node)

    joins = [fabric.sent(node, "join") for node in nodes]
    skip_time(600)
    pass_time(2)
    assert [fabric.sent(node, "join") for node in nodes] == joins
    assert not [error for error in fabric.sm_errors() if "ERR 1B" in error]
