"""A launch against an SA that is slow, crowded or odd. These count what it costs the SA; tests/bench takes the time."""

import pytest

from tests.lab.agreement.configurations import CONFIGURATIONS, FAR_PREFIX
from tests.lab.client import launch, lookup, lookups_at_once, lookups_in_turn, path
from tests.lab.clock import hurried
from tests.lab.daemons import BIN, address_lines, has_joined, start_acmd
from tests.lab.fabric.crowd import launch_limit_s
from tests.lab.fabric.nodes import guid2lid, node_gid, partition
from tests.lab.programs import true_paths

BLUE = 0x8123
CROWD = 1024


def start(fabric, **files):
    return start_acmd(fabric.host(1), ready=has_joined, **files).host


def by_gid(nodes, **fields):
    return [path(dgid=node, **fields) for node in nodes]


@pytest.mark.parametrize(("ranks", "warm", "most"), [(1, False, 2.5), (16, False, 2.5), (4, True, 1.3)])
def test_a_crowd_costs_the_sa_little_more_than_one_table_a_node(share_fabric, ranks, warm, most):
    fabric = share_fabric(CROWD)
    host = start(fabric)
    peers = range(2, CROWD + 1)
    before_s = fabric.sa_seconds(1)
    fabric.set_faults(crowd=CROWD)
    if warm:
        host.run(BIN / "acmctl", "warm", check=True)
    assert launch(host, by_gid(peers), ranks) == true_paths(host, peers)
    assert fabric.sent(1, "table") == 1
    assert (fabric.sa_seconds(1) - before_s) * CROWD <= most * launch_limit_s(CROWD)


def test_a_handful_of_peers_behind_a_long_queue_costs_no_table_and_no_resend(share_fabric):
    fabric = share_fabric(CROWD)
    host = start(fabric)
    peers = range(2, 8)
    before = fabric.sent(1, "path")
    fabric.set_faults(delay_s=1.2)
    assert lookups_at_once(host, by_gid(peers)) == true_paths(host, peers)
    assert fabric.sent(1, "path") - before == len(peers)
    assert fabric.sent(1, "table") == 0


def test_an_sa_that_takes_150_ms_is_asked_for_a_table_all_the_same(make_fabric):
    fabric = make_fabric(256)
    host = start(fabric)
    peers = range(2, 202)
    before = fabric.sent(1)
    fabric.set_faults(delay_s=0.15)
    assert lookups_in_turn(host, by_gid(peers)) == true_paths(host, peers)
    assert fabric.sent(1, "table") == 1
    assert (fabric.sent(1) - before) * 0.15 <= 3


def test_an_sm_at_lid_0xa000_does_not_put_the_table_off(make_fabric):
    peers = range(2, 582)
    queries = {}
    for lid in (1, 0xA000):
        fabric = make_fabric(peers[-1], files={"guid2lid": guid2lid({0: lid})})
        host = start(fabric)
        assert fabric.sm_lid == lid
        assert lookups_in_turn(host, by_gid([0, *peers])) == true_paths(host, [0, *peers])
        assert fabric.sent(1, "table") == 1
        queries[lid] = fabric.sent(1, "path")
    assert queries[0xA000] <= queries[1] + 2


def test_a_tenants_launch_leaves_opensms_log_alone_unless_the_operator_warms(make_fabric):
    members = range(2, 65)
    fabric = make_fabric(200, partitions=partition(BLUE, [1, *members]))
    host = start(fabric, addresses=address_lines(fabric.host(1).name) + address_lines("blue", pkey=f"{BLUE:x}"))
    expected = true_paths(host, members, pkey=BLUE)
    errors = fabric.sm_errors()
    assert launch(host, by_gid(members, pkey=BLUE), 4) == expected
    assert fabric.sm_errors() == errors

    for command in ("flush", "warm"):
        host.run(BIN / "acmctl", command, check=True)
    before = fabric.sent(1, "path")
    assert lookups_in_turn(host, by_gid(members, pkey=BLUE)) == expected
    assert fabric.sent(1, "path") - before <= 2


@pytest.mark.parametrize("transport", ["verbs", "umad"])
def test_an_sa_that_always_redirects_is_asked_under_20_times(share_fabric, transport):
    fabric = share_fabric()
    host = start(fabric, options=f"sa_transport {transport}")
    before = fabric.sent(1)
    fabric.set_faults(always_redirect=True)
    with hurried():
        assert lookup(host, path(dgid=2)) is None
    assert 1 <= fabric.sent(1) - before < 20


def test_a_table_that_is_cut_short_removes_nothing(share_fabric):
    fabric = share_fabric(64)
    host = start(fabric)
    peers = range(2, 65)
    host.run(BIN / "acmctl", "warm", check=True)
    fabric.set_faults(truncate="table")
    host.run(BIN / "acmctl", "warm")
    assert fabric.sent(1, "table") == 2
    before = fabric.sent(1)
    assert lookups_in_turn(host, by_gid(peers)) == true_paths(host, peers)
    assert fabric.sent(1) - before <= 2


def test_peers_behind_a_router_are_asked_for_once_and_fetch_at_most_one_table(make_fabric):
    fabric = make_fabric(**CONFIGURATIONS["router"].subnet)
    host = start(fabric)
    far = by_gid([node_gid(node, FAR_PREFIX) for node in range(200)], sgid=1, pkey=0xFFFF)
    before = fabric.sent(1, "path")
    for _ in range(2):
        assert all(lookups_in_turn(host, far))
    assert fabric.sent(1, "path") - before <= len(far) + 2
    assert fabric.sent(1, "table") <= 1
