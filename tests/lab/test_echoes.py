"""No answer rests on a confirmation over 10 s old, and peers' kernels give most confirmations in the SA's place."""

import signal
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.lab.agreement.configurations import QOS, TCP_SERVICES, TORUS, policy, routed_by
from tests.lab.client import Client, launch, lookup, lookups_in_turn, path, resolve
from tests.lab.clock import hurried, pass_time, skip_time
from tests.lab.costs import Cost, start_slowed
from tests.lab.daemons import BIN, address_lines, has_joined, start_acmd
from tests.lab.fabric.nodes import partition
from tests.lab.fabric.topologies import fat_tree
from tests.lab.programs import sa_answers, true_path, true_paths
from tests.lab.waiting import becomes, wait_for

BLUE = 0x8123
PEERS = range(2, 202)
BY_GID = [path(dgid=node) for node in PEERS]
BOUND_S = 10
SA_BOUND_S = 15 * 60
HOUR_S = 3600
UNANSWERED = "echoes go unanswered"

each_transport = pytest.mark.parametrize("transport", ["verbs", "umad"])


def after_a_job(fabric, options="", slower=1):
    """A host that has the path to every peer. An echo waits 45 ms for its reply, unless the clock is `slower`."""
    host = start_slowed(fabric.host(1), options, times=slower).host
    assert lookups_in_turn(host, BY_GID) == true_paths(host, PEERS)
    return host


def reverse_lids(fabric, nodes):
    lids = fabric.lids()
    swapped = {node: lids[other] for node, other in zip(nodes, reversed(nodes), strict=True)}
    fabric.restart_sm(lids=swapped, reregister=False)


# ---- The first answer after a change that nobody announced ----


@each_transport
@pytest.mark.parametrize(
    "fault", [{}, {"delay_s": 0.15}, {"echo_any_gid": True}], ids=["no fault", "slow SA", "lax peers"]
)
def test_100_peers_swap_lids(make_fabric, transport, fault):
    fabric = make_fabric(PEERS[-1])
    host = after_a_job(fabric, f"sa_transport {transport}")
    reverse_lids(fabric, PEERS[:100])
    fabric.set_faults(**fault)
    skip_time(BOUND_S)
    assert launch(host, BY_GID, 16) == true_paths(host, PEERS)
    assert fabric.sent(1, "echo") == fabric.sent(1, "echo", transport=transport) > 0


@each_transport
def test_one_peer_leaves_and_another_loses_the_partition(make_fabric, transport):
    fabric = make_fabric(partitions=partition(BLUE, [1, 2, 3, 4]))
    host = fabric.host(1)
    addresses = address_lines(host.name) + address_lines("blue", pkey=f"{BLUE:x}")
    start_acmd(host, f"sa_transport {transport}", addresses=addresses, ready=has_joined)
    nodes = [2, 3, 4]
    requests = [path(dgid=node, pkey=pkey) for pkey in (0xFFFF, BLUE) for node in nodes]
    requests += [path(dlid=fabric.lids()[node], pkey=BLUE) for node in nodes]
    assert all(lookups_in_turn(host, requests))

    fabric.unlink(2)
    fabric.set_partitions(partition(BLUE, [1, 2, 4]))
    skip_time(BOUND_S)
    blue = [None, None, true_path(host, 4, pkey=BLUE)]
    assert lookups_in_turn(host, requests) == [None, *true_paths(host, [3, 4]), *blue, *blue]


@pytest.mark.parametrize("from_a_table", [False, True], ids=["single", "table"])
def test_aliases_go_with_the_lid_that_they_share(fabric, from_a_table):
    def add_aliases():
        return [fabric.add_alias(2, index, 0xA00 + index) for index in (1, 2, 3)]

    host = start_acmd(fabric.host(1), ready=has_joined).host
    gids = [fabric.gid(2), *add_aliases()]
    if from_a_table:
        host.run(BIN / "acmctl", "warm", check=True)
    requests = [path(dgid=gid) for gid in gids]
    assert [found.dlid for found in lookups_in_turn(host, requests)] == [fabric.lids()[2]] * 4

    for lid, noticed in enumerate(gids[:2], 100):
        fabric.restart_sm(lids={2: lid}, reregister=False)
        add_aliases()
        host.run(BIN / "acmctl", "resolve", "--no-cache", noticed, check=True)
        assert [found.dlid for found in lookups_in_turn(host, requests)] == [lid] * 4


def test_a_stalled_daemon_gives_none_of_100_waiting_clients_its_old_lid(fabric):
    daemon = start_acmd(fabric.host(1), ready=has_joined)
    host = daemon.host
    with ExitStack() as stack:
        clients = [stack.enter_context(Client(host)) for _ in range(100)]
        for lid in range(100, 106):  # which of its tasks runs first is chance
            becomes(lambda: {client.ask(path(dgid=2)).path for client in clients}, {true_path(host, 2)})
            daemon.process.send_signal(signal.SIGSTOP)
            wait_for(lambda: "T (stopped)" in Path(f"/proc/{daemon.process.pid}/status").read_text(), "the stop")
            for client in clients:
                client.send(resolve(path(dgid=2)))
            fabric.restart_sm(lids={1: lid}, reregister=False)
            daemon.process.send_signal(signal.SIGCONT)
            assert {client.receive().path for client in clients} <= {None, true_path(host, 2)}


# ---- What it costs ----


@each_transport
def test_a_job_within_15_minutes_costs_the_sa_nothing_and_a_later_one_a_table(share_fabric, transport):
    fabric = share_fabric(PEERS[-1])
    host = after_a_job(fabric, f"sa_transport {transport}", slower=30)
    expected = true_paths(host, PEERS)
    skip_time(SA_BOUND_S - 60)
    cost = Cost(host)
    assert launch(host, BY_GID, 4) == expected
    assert (cost.queries, cost.tables) == (0, 0)
    assert fabric.echoed_lids(1) == sorted(found.dlid for found in expected)
    assert cost.echoes == fabric.sent(1, "echo", transport=transport) <= 2 * len(PEERS)

    skip_time(60)
    cost = Cost(host)
    assert lookups_in_turn(host, BY_GID) == expected
    cost.assert_one_table()
    assert cost.echoes == 0


def test_only_peers_that_were_asked_for_are_echoed_and_an_idle_node_sends_nothing(share_fabric):
    fabric = share_fabric(PEERS[-1])
    host = start_slowed(fabric.host(1)).host
    host.run(BIN / "acmctl", "warm", check=True)
    expected = true_paths(host, PEERS[:5])
    skip_time(BOUND_S)
    assert lookups_in_turn(host, BY_GID[:5]) == expected
    assert fabric.echoed_lids(1) == sorted(found.dlid for found in expected)

    wait_for(lambda: fabric.sent(1, "join") == 2, "the joins of ibacm's group and of acmd's own")
    sent = fabric.sent(1), fabric.sent(1, "echo", "multicast")
    for seconds in (BOUND_S, SA_BOUND_S, HOUR_S):
        skip_time(seconds)
        pass_time(1)
    assert (fabric.sent(1), fabric.sent(1, "echo", "multicast")) == sent


@each_transport
def test_with_the_sm_down_all_peers_are_served_but_one_that_left(make_fabric, transport):
    fabric = make_fabric(PEERS[-1])
    host = after_a_job(fabric, f"sa_transport {transport}", slower=10)
    expected = true_paths(host, PEERS)
    fabric.stop_sm()
    skip_time(HOUR_S)
    with hurried():
        assert lookup(host, path(dgid=999)) is None
    assert launch(host, BY_GID, 4) == expected

    fabric.unlink(PEERS[0])
    skip_time(BOUND_S)
    with hurried():
        assert lookup(host, BY_GID[0]) is None
    assert lookups_in_turn(host, BY_GID[1:]) == expected[1:]


# ---- Where echoes fail ----


@each_transport
def test_where_no_echo_is_answered_the_sa_confirms_for_the_cost_of_a_cold_launch(make_fabric, transport):
    fabric = make_fabric(PEERS[-1])
    fabric.set_faults(echo_loss=1)
    host = after_a_job(fabric, f"sa_transport {transport}", slower=10)
    skip_time(BOUND_S)
    cost = Cost(host)
    assert launch(host, BY_GID, 16) == true_paths(host, PEERS)
    cost.assert_one_table(further_queries=16)
    assert cost.echoes > 0
    assert UNANSWERED in (host.log_dir / "ibacm.log").read_text()

    reverse_lids(fabric, PEERS[100:])
    skip_time(BOUND_S)
    cost = Cost(host)
    assert lookups_in_turn(host, BY_GID) == true_paths(host, PEERS)
    assert (cost.tables, cost.echoes) == (1, 0)


@each_transport
def test_where_30_percent_are_lost_answers_are_right_and_echoes_stay_on(make_fabric, transport):
    fabric = make_fabric(PEERS[-1])
    host = after_a_job(fabric, f"sa_transport {transport}", slower=3)
    fabric.set_faults(echo_loss=0.3)
    fabric.swap_lids(50, 150, reregister=False)
    expected = true_paths(host, PEERS)
    for _ in range(3):
        skip_time(BOUND_S)
        cost = Cost(host)
        assert launch(host, BY_GID, 16) == expected
        assert cost.echoes > 0
    assert UNANSWERED not in (host.log_dir / "ibacm.log").read_text()


def test_with_echoes_turned_off_the_sa_confirms(make_fabric):
    fabric = make_fabric(PEERS[-1])
    host = after_a_job(fabric, "echo_peers no")
    reverse_lids(fabric, PEERS[:100])
    fabric.unlink(PEERS[-1])
    skip_time(BOUND_S)
    assert lookups_in_turn(host, BY_GID) == sa_answers(host, PEERS)
    assert fabric.sent(1, "echo") == 0


# ---- What an echo cannot show ----


def assert_follows_within_15_minutes(host, change, requests=BY_GID):
    """A job just before the end must not make the paths any younger."""
    before = true_paths(host, PEERS)
    assert lookups_in_turn(host, requests) == before
    change()
    after = true_paths(host, PEERS)
    assert after != before, "the test changed nothing"
    skip_time(SA_BOUND_S - 60)
    assert all(lookups_in_turn(host, requests))
    skip_time(60)
    assert lookups_in_turn(host, requests) == after


def test_qos_that_is_switched_on_and_a_policy_that_is_edited(make_fabric):
    fabric = make_fabric(PEERS[-1], qos_policy=policy("pkey: 0x7fff"))
    host = after_a_job(fabric)
    assert_follows_within_15_minutes(host, lambda: fabric.set_opensm_options(QOS))
    assert_follows_within_15_minutes(host, lambda: fabric.set_qos_policy(policy("pkey: 0x123")))


def test_a_few_peers_get_a_lower_mtu_and_are_mended(make_fabric):
    """ibsim cannot retrain a link, so it is OpenSM that starts and stops giving some adapters a lower MTU."""
    fabric = make_fabric(cabling=fat_tree(PEERS[-1], slow_every=7))
    host = after_a_job(fabric)
    assert_follows_within_15_minutes(host, lambda: fabric.set_opensm_options("enable_quirks TRUE"))
    assert_follows_within_15_minutes(host, lambda: fabric.set_opensm_options(""))


def test_one_peer_of_an_mpi_job_gets_a_lower_rate_and_is_mended(make_fabric):
    """The table for ephemeral ports goes on passing its checks, since they hardly ever meet that peer."""
    fabric = make_fabric(PEERS[-1], opensm_options=QOS, qos_policy=policy("pkey: 0x123"))
    host = start_acmd(fabric.host(1), ready=has_joined).host
    requests = [path(dgid=node, service_id=TCP_SERVICES + 40000 + node) for node in PEERS]
    lower = policy("destination: slow", "sl: 0\nrate-limit: 2", slow=[150])
    assert_follows_within_15_minutes(host, lambda: fabric.set_qos_policy(lower), requests)
    assert_follows_within_15_minutes(host, lambda: fabric.set_qos_policy(policy("pkey: 0x123")), requests)


def test_dfsssps_random_sls_are_no_change(make_fabric):
    fabric = make_fabric(cabling=TORUS, opensm_options=QOS + routed_by("dfsssp"))
    host = start_acmd(fabric.host(1), ready=has_joined).host
    peers = range(2, fabric.nodes + 1)
    first_draw = [found.sl for found in true_paths(host, peers)]
    assert first_draw != [found.sl for found in true_paths(host, peers)]
    assert all(lookups_in_turn(host, [path(dgid=node) for node in peers]))
    for _ in range(3):
        done = host.run(BIN / "acmctl", "verify")
        assert done.returncode == 0, done.stdout
