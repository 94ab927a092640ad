"""Ports share their tables on a real OpenSM, and a shared table misleads nobody.

In most tests the sixteen nodes that fetch are those from which the subnet looks most uniform, and the peers that differ
are asked for last, so that no check meets them by luck.
"""

from contextlib import ExitStack

import pytest

from tests.lab.agreement.configurations import BLUE, QOS, SIDE, TCP_SERVICES, TORUS_2QOS, policy, routed_by
from tests.lab.client import dst, lookup, path
from tests.lab.cluster import ANSWERS_TO_LISTEN, BINDINGS, CROWDED_S, Cluster, Stranger
from tests.lab.daemons import has_joined, memory_mib, start_ibacm
from tests.lab.fabric.nodes import LIMITED_DEFAULT_PARTITION, partition, port_guid
from tests.lab.fabric.topologies import HOSTS_PER_LEAF, SPINES, fat_tree, torus
from tests.lab.programs import true_path

NODES = 95  # on three leaves
FETCHERS = 16
EARLY = list(range(1, 1 + FETCHERS))
LATE = [17, 18, 40, 70]
PEERS = [*range(20, NODES, 3), 0, *LATE]
LUSTRE = 987
SECOND_SL = "sharing ends for this launch: .* second SL or packet lifetime"
FAILED_CHECK = "a shared table has failed a check"


@pytest.fixture
def make_cluster(make_fabric):
    with ExitStack() as stack:

        def make(nodes=EARLY + LATE, pkey=0xFFFF, bindings=BINDINGS, **subnet):
            return stack.enter_context(Cluster(make_fabric(NODES, **subnet), nodes, pkey, bindings))

        yield make


def assert_spared(cluster, nodes, peers=PEERS):
    """As the wire has counted it, most of these nodes' answers can only have come from other ports' tables."""
    assert cluster.users() == set(nodes)
    for node in nodes:
        assert cluster.fabric.sent(node, "table") == 0
        assert cluster.fabric.sent(node, "path") < len(peers) / 2


def test_a_launch_under_qos_shares_and_stock_ibacm_does_not_notice(make_cluster):
    cluster = make_cluster(opensm_options=QOS)
    fabric = cluster.fabric
    ibacm = start_ibacm(fabric.host(19), "log_level 2").wait_until(has_joined)
    log = ibacm.log()
    cluster.launch(EARLY, LATE, PEERS)
    assert ibacm.log()[len(log) :] == ""
    assert cluster.differences() == []
    assert_spared(cluster, LATE)
    assert {cluster.daemons[node] for node in LATE} == set(cluster.daemons.values()), "both bindings must listen"
    assert lookup(ibacm.host, dst(fabric.host(1).ip)) == true_path(ibacm.host, 1)
    assert "acmp_process_recv" in ibacm.log()[len(log) :], "it logs each packet that it gets"
    assert not [error for error in fabric.sm_errors() if "ERR 1B" in error]


def test_where_chance_picks_the_fetchers_some_fetch_and_the_rest_listen(make_cluster):
    nodes = list(range(60, 86))  # The lab's two daemons have room for 13 ports each.
    peers = range(59, 19, -1)
    cluster = make_cluster(nodes, opensm_options=QOS)
    cluster.fabric.set_faults(delay_s=CROWDED_S)
    cluster.ask(nodes, peers)
    assert cluster.differences() == []
    fetchers = {node for node in nodes if cluster.fabric.sent(node, "table")}
    assert FETCHERS <= len(fetchers) < len(nodes)
    assert_spared(cluster, set(nodes) - fetchers, peers)


def test_a_rule_on_a_fixed_port_is_kept_apart_from_the_ephemeral_ones(make_cluster):
    rule = policy(f"service-id: {TCP_SERVICES + LUSTRE:#x}", "sl: 3")
    cluster = make_cluster(opensm_options=QOS, qos_policy=rule)
    cluster.launch(EARLY, LATE, PEERS)
    assert_spared(cluster, LATE)
    cluster.pause(5)
    cluster.launch(EARLY, LATE, PEERS, LUSTRE)
    assert {answer.path.sl for answer in cluster.answers} == {0, 3}
    assert cluster.differences() == []
    assert_spared(cluster, LATE, 2 * PEERS)


# ---- Routing engines ----


def test_fetchers_in_the_centre_of_a_torus_mislead_no_node_in_a_corner(make_cluster):
    """They see only one SL. The first corner node is in their job, and the second in a later one."""
    per_switch = FETCHERS + 2
    centre = list(range(12 * per_switch, 13 * per_switch))
    corner = [1, 2]
    peers = list(range(3, SIDE * SIDE * per_switch, 14))
    peers = [peer for peer in peers if peer not in centre]
    cluster = make_cluster(
        centre + corner,
        cabling=torus(SIDE, per_switch),
        opensm_options=QOS + routed_by("torus-2QoS") + "torus_config torus.conf",
        files={"torus.conf": f"{TORUS_2QOS}portgroup_max_ports {per_switch + 1}\n"},
    )
    on_sl_0 = [centre[-1], *(node * per_switch for node in (6, 7, 11))]
    cluster.launch(centre[:FETCHERS], [centre[-2], corner[0]], [*on_sl_0, *peers])
    assert {answer.path.sl for answer in cluster.answers if answer.node in centre or answer.peer in on_sl_0} == {0}
    assert len({answer.path.sl for answer in cluster.answers}) > 1
    assert cluster.differences() == []
    assert cluster.reporting("a path between two other ports has a second SL")

    cluster.pause(5)
    cluster.launch([], corner[1:], peers)
    assert cluster.differences() == []
    assert cluster.reporting(SECOND_SL) == {*centre[:-1], *corner}
    assert cluster.users() == set()


@pytest.mark.parametrize("engine", ["lash", "dfsssp"])
def test_an_sl_that_depends_on_both_ends_leaves_each_port_with_its_own_table(make_cluster, engine):
    nodes = list(range(1, 41, 2))
    peers = [*range(2, 50, 2), *range(41, 50, 2)]
    cluster = make_cluster(nodes, cabling=torus(SIDE, 2), opensm_options=QOS + routed_by(engine))
    cluster.launch(nodes[:FETCHERS], nodes[FETCHERS:], peers)
    assert len({answer.path.sl for answer in cluster.answers}) > 1
    assert cluster.differences(any_drawn_sl=engine == "dfsssp") == []
    assert cluster.reporting(SECOND_SL) == set(nodes)
    assert cluster.users() == cluster.reporting("ephemeral") == set()
    assert [cluster.fabric.sent(node, "table") for node in nodes] == [1] * len(nodes)


# ---- QoS rules. One cluster meets them in turn. ----

NAMED_PEER = PEERS[-8]
LEVELS = {"sl": "sl: 3", "lifetime": "sl: 0\npacket-life: 12", "rate": "sl: 0\nrate-limit: 2"}
RULES = {
    "destination": ("destination: peers", {"peers": [NAMED_PEER]}),
    "source": ("source: nodes", {"nodes": LATE[:2]}),
    "both": ("source: nodes\ndestination: peers", {"nodes": [EARLY[-1], *LATE[:2]], "peers": [NAMED_PEER]}),
}


@pytest.fixture(scope="module")
def qos_cluster(make_module_fabric):
    with Cluster(make_module_fabric(NODES, opensm_options=QOS), EARLY + LATE) as cluster:
        yield cluster


@pytest.mark.parametrize("field", LEVELS)
@pytest.mark.parametrize("rule", RULES)
def test_a_qos_rule(qos_cluster, rule, field):
    cluster = qos_cluster
    match, groups = RULES[rule]
    cluster.fabric.set_qos_policy(policy(match, LEVELS[field], **groups))
    cluster.start_afresh()
    cluster.launch(EARLY, LATE, PEERS)
    values = {getattr(answer.path, field) for answer in cluster.answers if answer.node != answer.peer}
    assert len(values) == 2, "the rule must apply to some paths"
    assert cluster.differences() == []
    if rule == "source":  # The nodes that it names are the only ones to see it at first.
        assert cluster.users().isdisjoint(LATE[:2])
        assert cluster.reporting("sharing ends for this launch") >= set(LATE[:2])
    elif field == "rate":
        assert cluster.users() == set(LATE)
    else:
        assert cluster.users() == set()
        assert cluster.reporting(SECOND_SL) == {*EARLY, *LATE}


# ---- Links and partitions ----


def test_slower_peers_and_further_lids_are_left_to_the_sa(make_cluster):
    cluster = make_cluster(
        cabling=fat_tree(NODES, slow_every=19), opensm_options="lmc 2\nenable_quirks TRUE\nrouting_engine updn"
    )
    cluster.launch(EARLY, LATE, [*PEERS, 19, 57, 76])
    assert len({answer.path.rate for answer in cluster.answers}) > 2
    assert len({answer.path.mtu for answer in cluster.answers}) > 1
    assert cluster.differences() == []
    assert_spared(cluster, LATE)
    host = cluster.daemons[LATE[0]].host
    for further in range(4):
        ends = {"sgid": LATE[0], "dlid": cluster.fabric.lids()[91] + further}
        assert lookup(host, path(**ends)) == true_path(host, sgid=cluster.fabric.gid(LATE[0]), dlid=ends["dlid"])


def test_behind_slower_uplinks_a_table_serves_only_its_own_leaf(make_cluster):
    uplinks = [(leaf, spine) for leaf in range(3) for spine in range(SPINES)]
    cluster = make_cluster(cabling=fat_tree(NODES, slow_uplinks=uplinks))
    near = [node for node in LATE if node < HOSTS_PER_LEAF]
    cluster.launch(EARLY, LATE, [*range(19, HOSTS_PER_LEAF), 41, 42, 71, 72])
    assert len({answer.path.rate for answer in cluster.answers}) == 2
    assert cluster.differences() == []
    assert cluster.users() == set(near)
    assert cluster.reporting("few peers are reached at the full speed") == set(LATE) - set(near)


def test_across_one_degraded_link_only_the_rate_can_be_higher(make_cluster):
    """The link is one of the two from the last leaf, so no fetcher crosses it on the way to the other leaves."""
    cluster = make_cluster(cabling=fat_tree(NODES, slow_uplinks=[(2, 0)]))
    cluster.launch(EARLY, LATE, [*range(19, 40), 65, 66, 67, 68])
    full_rate = cluster.answers[0].path.rate
    assert len({answer.path.rate for answer in cluster.answers}) == 2
    differences = cluster.differences()
    for node, _, fields in differences:
        assert node >= HOSTS_PER_LEAF and list(fields) == ["rate"] and fields["rate"][0] == full_rate
    assert 70 in cluster.reporting(FAILED_CHECK) | {each.node for each in differences}, "it must meet the link"
    assert cluster.users() >= {node for node in LATE if node < HOSTS_PER_LEAF}


def test_a_tenant_shares_within_its_partition_and_its_limited_members_stay_silent(make_cluster):
    limited = [71, 72]
    members = [*EARLY, *LATE, *range(20, 60)]
    cluster = make_cluster(
        EARLY + LATE + limited,
        BLUE,
        default_partition=LIMITED_DEFAULT_PARTITION,
        partitions=partition(BLUE, full=members, limited=[*limited, 73]),
    )
    peers = [*range(20, 50), 73, 80, 0]  # The last two are no members.
    cluster.begin(limited, peers)
    cluster.launch(EARLY, LATE, peers)
    cluster.ask(limited, peers[ANSWERS_TO_LISTEN:])
    refused = {(answer.node, answer.peer) for answer in cluster.answers if not answer.path}
    assert refused == {(node, peer) for node in cluster.nodes for peer in (80, 0)} | {(71, 73), (72, 73)}
    assert cluster.differences() == []
    assert_spared(cluster, LATE, peers)
    assert [cluster.fabric.sent(node, "multicast") for node in limited] == [0, 0]


# ---- Ports that share what is not so ----

LISTENER = 1
AS_ANOTHER_USER = "setpriv", "--reuid=54321"
STRANGERS = range(1000, 1000 + FETCHERS)  # their LIDs


def start_listener(make_cluster, binding=()):
    cluster = make_cluster([LISTENER], bindings=[binding])
    cluster.begin([LISTENER], PEERS)
    cluster.wait_until_listening([LISTENER])
    return cluster, Stranger(cluster, LISTENER), {lid: port_guid(node) for node, lid in cluster.fabric.lids().items()}


@pytest.mark.parametrize("liars", [FETCHERS // 2 - 1, FETCHERS])
def test_wrong_lids_and_sizes_are_never_served(make_cluster, liars):
    """One lie is about the listener itself, whose own paths need no echo."""
    cluster, stranger, truth = start_listener(make_cluster)
    lids = cluster.fabric.lids()
    lies = truth | {lids[LISTENER]: 0, lids[NAMED_PEER]: 0, 200: port_guid(LISTENER), 201: port_guid(NAMED_PEER)}
    whole = stranger.table(lies)
    misshapen = [whole[:size] for size in (0, 5, 31, 32, 2040, 2047)] + [stranger.part([1] * 252, 300, 301)]
    for index, lid in enumerate(STRANGERS):
        stranger.send(lid, [*misshapen, whole if index < liars else stranger.table(truth)])
    cluster.ask([LISTENER], [*PEERS[ANSWERS_TO_LISTEN:8], LISTENER, *PEERS[8:]])
    assert cluster.differences() == []
    if liars < FETCHERS:
        assert_spared(cluster, [LISTENER])
    else:
        assert cluster.reporting(FAILED_CHECK) == {LISTENER}


@pytest.mark.parametrize("binding", BINDINGS, ids=["pyverbs", "ctypes"])
def test_a_flood_takes_bounded_memory_and_lookups_go_on(make_cluster, binding):
    cluster, stranger, _ = start_listener(make_cluster, binding)
    daemon = cluster.daemons[LISTENER]
    before_mib = daemon.memory_mib()
    parts = 195
    for lid in range(1000, 2000):
        stranger.send(lid, (stranger.part([lid << 16 | part] * 252, part, parts) for part in range(parts)))
        cluster.ask([LISTENER], [1000 + lid])  # A port that does not exist keeps the burst going, and brings no table.
        if lid % 10 == 0:
            gids = "-s", cluster.fabric.gid(LISTENER), "-d", cluster.fabric.gid(20)
            output = daemon.host.run(*AS_ANOTHER_USER, "ib_acme", "-f", "g", *gids).stdout
            assert f"dlid: {cluster.fabric.lids()[20]}\n" in output
        if cluster.reporting("the group is flooded"):
            break
    assert cluster.reporting("the group is flooded") and not cluster.sharing_group(LISTENER)
    assert memory_mib(daemon.process.pid, "VmHWM") - before_mib < 25, "all of the flood would take 64 MiB"
    cluster.ask([LISTENER], PEERS)
    assert cluster.differences() == []
