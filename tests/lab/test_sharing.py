"""The ports of one switch share a table on a real OpenSM, and every answer is the SA's own for that port."""

import random
from contextlib import ExitStack
from typing import NamedTuple

import pytest

from tests.lab.agreement.configurations import BLUE, QOS, SIDE, TCP_SERVICES, TORUS_2QOS, policy, routed_by
from tests.lab.client import dst, lookup, path
from tests.lab.cluster import BINDINGS, EPHEMERAL_PORTS, MAGIC, Cluster, Stranger
from tests.lab.daemons import has_joined, memory_mib, start_ibacm
from tests.lab.fabric.nodes import LIMITED_DEFAULT_PARTITION, partition
from tests.lab.fabric.topologies import fat_tree, torus
from tests.lab.programs import true_path

PER_SWITCH = 8
NODES = SIDE * SIDE * PER_SWITCH - 1
TREE = fat_tree(NODES, hosts_per_leaf=PER_SWITCH)
WHOLE_SWITCHES = [*range(8, 24), *range(96, 104)]
SCATTERED = [*range(5, NODES, 12), *range(6, 90, 12)]  # Some have another node of the job on their switch.
PEERS = random.Random(1).sample(range(NODES + 1), 80)
LUSTRE = 987
HIGH_FIXED_PORT = 50000
UNPRIVILEGED_PORTS = range(1024, 61000)  # MVAPICH draws its ranks' ports from all of these.


@pytest.fixture
def make_cluster(make_fabric):
    with ExitStack() as stack:

        def make(nodes=WHOLE_SWITCHES, pkey=0xFFFF, bindings=BINDINGS, options="", cabling=TREE, **subnet):
            fabric = make_fabric(NODES, cabling=cabling, **subnet)
            return stack.enter_context(Cluster(fabric, nodes, pkey, bindings, options))

        yield make


def assert_spared(cluster, nodes):
    """As the wire has counted it, there was about one table for each switch, and most answers came from those."""
    switches = {node // PER_SWITCH for node in nodes}
    assert len(switches) <= sum(cluster.fabric.sent(node, "table") for node in nodes) <= len(switches) + len(nodes) / 3
    assert sum(cluster.fabric.sent(node, "path") for node in nodes) < len(nodes) * len(PEERS) / 2


def rule_on_ports(first, last):
    return policy(f"service-id: {TCP_SERVICES + first:#x}-{TCP_SERVICES + last:#x}")


class Site(NamedTuple):
    subnet: dict  # the arguments of make_cluster
    shares: bool = True
    varies: str = ""  # a field in which the launch's answers must differ, or the site shows nothing
    ports: range = UNPRIVILEGED_PORTS


ON_A_TORUS = {"cabling": torus(SIDE, PER_SWITCH), "files": {"torus.conf": TORUS_2QOS}}
ALL_CAS = "one=0x1, sl=1 : ALL_CAS=full;\ntwo=0x2, sl=2 : ALL_CAS=full;\n"
SITES = {
    "QoS off": Site({}),
    "no policy": Site({"opensm_options": QOS}),
    "degraded uplinks": Site(
        {
            "opensm_options": QOS,
            "cabling": fat_tree(NODES, hosts_per_leaf=PER_SWITCH, slow_uplinks=[(1, 0), (5, 1), (12, 1)]),
        },
        varies="rate",
    ),
    "torus-2QoS": Site(
        {"opensm_options": QOS + routed_by("torus-2QoS") + "torus_config torus.conf", **ON_A_TORUS}, varies="sl"
    ),
    "lash": Site({"opensm_options": routed_by("lash"), **ON_A_TORUS}, varies="sl"),
    "partitions with SLs": Site({"opensm_options": QOS, "partitions": ALL_CAS, "pkey": 0x8002}),
    "mixed rates, LMC": Site(
        {
            "opensm_options": "lmc 2\nenable_quirks TRUE\nrouting_engine updn",
            "cabling": fat_tree(NODES, hosts_per_leaf=PER_SWITCH, slow_every=25),
        },
        varies="rate",
    ),
    "rule on Lustre, declared": Site(
        {"opensm_options": QOS, "qos_policy": rule_on_ports(LUSTRE, LUSTRE), "options": "share_tables always"},
        ports=EPHEMERAL_PORTS,
    ),
    "rule on a pair of groups": Site(
        {"opensm_options": QOS, "qos_policy": policy("source: a\ndestination: b", a=[17, 18], b=PEERS[-2:])},
        shares=False,
        varies="sl",
    ),
    "rule on high ports": Site(
        {"opensm_options": QOS, "qos_policy": rule_on_ports(HIGH_FIXED_PORT, HIGH_FIXED_PORT + 299)},
        shares=False,
        varies="sl",
        ports=range(49000, 51000),
    ),
}


@pytest.mark.parametrize("site", SITES)
def test_every_answer_of_a_launch_is_the_sas_own(make_cluster, site):
    """One job fills whole switches, and a later one is scattered. Each then makes a few connections at leisure."""
    subnet, shares, varies, ports = SITES[site]
    scattered = [node for node in SCATTERED if node not in WHOLE_SWITCHES][:10]
    whole = WHOLE_SWITCHES[:16]
    cluster = make_cluster(whole + scattered, **subnet)
    for nodes in (whole, scattered):
        cluster.launch(nodes, PEERS, ports, listens=shares)
        if nodes is whole:
            assert not varies or len({getattr(answer.path, varies) for answer in cluster.answers}) > 1
            if shares:
                assert_spared(cluster, whole)
        cluster.pause(120)
        for port in (LUSTRE, HIGH_FIXED_PORT):
            cluster.ask(nodes, PEERS[-3:], [port])
        assert cluster.differences() == []
    assert bool(cluster.users()) == shares


def test_dfsssp_shares_with_qos_off_and_each_sl_is_one_that_the_sa_draws(make_cluster):
    cluster = make_cluster(WHOLE_SWITCHES[:8], opensm_options=routed_by("dfsssp"), **ON_A_TORUS)
    cluster.launch(cluster.nodes, PEERS)
    assert len({answer.path.sl for answer in cluster.answers}) > 1
    assert cluster.differences(any_drawn_sl=True) == []
    assert cluster.users()


def test_the_next_job_costs_the_sa_nothing_and_stock_ibacm_notices_neither(make_cluster):
    cluster = make_cluster(WHOLE_SWITCHES[:16], opensm_options=QOS)
    fabric = cluster.fabric
    ibacm = start_ibacm(fabric.host(30), "log_level 2").wait_until(has_joined)
    log = ibacm.log()
    cluster.launch(cluster.nodes, PEERS)
    assert {cluster.daemons[node] for node in cluster.users()} == set(cluster.daemons.values()), "both bindings"
    assert ibacm.log()[len(log) :] == ""
    cluster.pause(600)
    before = [fabric.sent(node) for node in cluster.nodes]
    cluster.ask(cluster.nodes, [peer for peer in range(100, 160) if peer not in PEERS])
    assert [fabric.sent(node) for node in cluster.nodes] == before
    assert cluster.differences() == []

    assert lookup(ibacm.host, dst(fabric.host(8).ip)) == true_path(ibacm.host, 8)
    assert "acmp_process_recv" in ibacm.log()[len(log) :], "it logs each packet that it gets"
    assert not [error for error in fabric.sm_errors() if "ERR 1B" in error or "ERR 1F" in error]


def test_under_lmc_further_lids_are_left_to_the_sa(make_cluster):
    cluster = make_cluster(WHOLE_SWITCHES[:8], opensm_options="lmc 2")
    cluster.launch(cluster.nodes, PEERS)
    node = min(cluster.users())
    host = cluster.daemons[node].host
    for further in range(4):
        dlid = cluster.fabric.lids()[91] + further
        assert lookup(host, path(sgid=node, dlid=dlid)) == true_path(host, sgid=cluster.fabric.gid(node), dlid=dlid)


def test_a_tenant_shares_within_its_partition_and_its_limited_members_stay_silent(make_cluster):
    """The switches are full members of the default partition, or the SA would not tell a tenant the subnet's size."""
    full = WHOLE_SWITCHES[:8]
    limited = WHOLE_SWITCHES[8:10]
    peers = [*range(100, 177), 73, 80, 0]  # The last two are no members.
    cluster = make_cluster(
        full + limited,
        BLUE,
        default_partition=LIMITED_DEFAULT_PARTITION.replace("SELF=full", "SELF=full, ALL_SWITCHES=full"),
        partitions=partition(BLUE, full=[*full, *peers[:-3]], limited=[*limited, 73]),
    )
    cluster.launch(limited, peers, listens=False)
    cluster.launch(full, peers)
    refused = {(answer.node, answer.peer) for answer in cluster.answers if not answer.path}
    assert refused == {(node, peer) for node in cluster.nodes for peer in (80, 0)} | {(node, 73) for node in limited}
    assert cluster.differences() == []
    assert_spared(cluster, full)
    assert [cluster.fabric.sent(node, "multicast") for node in limited] == [0, 0]


@pytest.mark.parametrize("binding", BINDINGS, ids=["pyverbs", "ctypes"])
def test_a_flood_takes_bounded_memory_and_lookups_go_on(make_cluster, binding):
    node = 1
    cluster = make_cluster([node], bindings=[binding])
    cluster.launch([node], PEERS[:3])
    stranger = Stranger(cluster, node)
    daemon = cluster.daemons[node]
    before_mib = daemon.memory_mib()
    for lid in range(1000, 2000):
        stranger.send(lid, [MAGIC + b"\2\4" + random.randbytes(2042)] * 200)
        cluster.ask([node], [1000 + lid])  # A port that does not exist keeps the burst going, and brings no table.
        if lid % 10 == 0:
            gids = "-s", cluster.fabric.gid(node), "-d", cluster.fabric.gid(PEERS[0])
            output = daemon.host.run("setpriv", "--reuid=54321", "ib_acme", "-f", "g", *gids).stdout
            assert f"dlid: {cluster.fabric.lids()[PEERS[0]]}\n" in output
        if cluster.reporting("the group is flooded"):
            break
    assert cluster.reporting("the group is flooded") and not cluster.sharing_group(node)
    assert memory_mib(daemon.process.pid, "VmHWM") - before_mib < 25, "all of the flood would take 64 MiB"
    cluster.ask([node], PEERS)
    assert cluster.differences() == []
