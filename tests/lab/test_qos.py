"""Under a QoS policy a path may depend on the service ID. With QoS on and no policy, all is as with QoS off."""

import random

import pytest

from tests.lab.agreement.configurations import QOS, TCP_SERVICES, policy
from tests.lab.agreement.questions import PATH_RECORD, Record, from_rdma_cm
from tests.lab.client import PATH, Client, dst, entry, lookup, lookups_in_turn, path
from tests.lab.clock import skip_time
from tests.lab.costs import FOR_THE_VERDICT, Cost, start_slowed
from tests.lab.daemons import answers_over_tcp, start_acmd
from tests.lab.fabric.faults import GET
from tests.lab.fabric.nodes import hosts_file, node_gid, node_ip
from tests.lab.programs import AS_AF_IB, ib_acme_path, librdmacm_path, true_path, true_paths

STORAGE = 0x1061D2F
MESSAGES = 0x1060400
OTHER = 0x1060401
POLICY = f"qos-ulps\ndefault : 0\nany, service-id {STORAGE:#x} : 3\nany, service-id {MESSAGES:#x} : 5\nend-qos-ulps\n"
PEERS = range(2, 33)
LUSTRE_PORT = 987
LOW_EPHEMERAL = range(32768, 47000)
HIGH_EPHEMERAL = range(47000, 61000)


@pytest.fixture
def host(share_fabric):
    return share_fabric(PEERS[-1], opensm_options="qos TRUE", qos_policy=POLICY).host(1)


def test_each_service_gets_its_own_sl_even_once_a_table_is_loaded(host):
    start_slowed(host)
    assert lookups_in_turn(host, [path(dgid=node) for node in PEERS]) == true_paths(host, PEERS)
    assert host.fabric.sent(1, "table") == 1
    services = [STORAGE, MESSAGES, OTHER, 0] * 2
    answers = lookups_in_turn(host, [path(dgid=30, service_id=service) for service in services])
    assert answers == [true_path(host, 30, service_id=service) for service in services]
    assert [found.sl for found in answers[:4]] == [3, 5, 0, 0]


def test_librdmacm_is_sent_on_to_the_kernel_and_ib_acme_is_answered(host):
    start_acmd(host, hosts=hosts_file([2]))
    for _ in ("cold", "warm"):
        assert librdmacm_path(host, node_ip(2)) is None
        assert librdmacm_path(host, node_gid(2), **AS_AF_IB) is None
        assert ib_acme_path(host, "-f", "i", "-d", node_ip(2)) == true_path(host, 2)
    assert librdmacm_path(host, host.ip) is None  # the policy applies to a port's path to itself too
    assert lookup(host, dst(host.ip)) == true_path(host, 1)


def test_the_refusal_can_be_turned_off(host):
    start_acmd(host, "qos_refuse_librdmacm no", hosts=hosts_file([2]))
    assert librdmacm_path(host, node_ip(2)) == true_path(host, 2)


def test_without_qos_a_new_service_id_is_not_a_miss(shared_fabric):
    host = start_slowed(shared_fabric.host(1)).host
    cost = Cost(host)
    answers = lookups_in_turn(host, [path(dgid=2, service_id=STORAGE + port) for port in range(20)])
    assert answers == [true_path(host, 2)] * 20
    assert cost.queries == 1


def test_a_service_on_a_fixed_port_earns_a_table_of_its_own(host):
    start_slowed(host)
    for service in (STORAGE, MESSAGES):
        cost = Cost(host)
        answers = lookups_in_turn(host, [path(dgid=node, service_id=service) for node in PEERS])
        assert answers == true_paths(host, PEERS, service_id=service)
        cost.assert_one_table(FOR_THE_VERDICT)


def test_finding_the_policy_costs_one_line_in_the_sms_log_even_under_lmc(make_fabric):
    fabric = make_fabric(PEERS[-1], opensm_options=QOS + "lmc 2", qos_policy=POLICY)
    host = start_slowed(fabric.host(1)).host
    before = len(fabric.sm_errors())
    for node in (2, 3):
        assert lookup(host, path(dgid=node, service_id=STORAGE)).sl == 3
        skip_time(3600)
    assert len(fabric.sm_errors()) == before + 1


@pytest.mark.parametrize("options", ["", "server_mode loop"], ids=["unix socket", "TCP"])
def test_with_no_policy_librdmacm_is_served(share_fabric, options):
    host = share_fabric(PEERS[-1], opensm_options=QOS).host(1)
    start_acmd(host, options, hosts=hosts_file([2]), ready=answers_over_tcp)
    assert librdmacm_path(host, host.ip) == true_path(host, 1)
    assert librdmacm_path(host, node_ip(2)) == true_path(host, 2)
    assert librdmacm_path(host, node_gid(2), **AS_AF_IB) == true_path(host, 2)


# ---- MPI jobs, whose ranks listen on ephemeral ports ----


def run_job(host, *port_ranges):
    """Connect to every node, on a port from each range in turn. Every byte must be as the SA gives it.

    Returns the SLs that occurred.
    """
    fabric = host.fabric
    chance = random.Random(1)
    sls = set()
    with Client(host) as client, fabric.observer(host.number) as sa:
        for node in range(2, fabric.nodes + 1):
            service = TCP_SERVICES + chance.choice(port_ranges[node % len(port_ranges)])
            mask, record = from_rdma_cm(host.gid.packed, fabric.gid(node).packed, 0xFFFF, service)
            reply = client.ask(entry(0, PATH, record.packed()))
            assert Record.parse(reply.entries[0][2]) == Record.parse(sa.ask(GET, PATH_RECORD, mask, record.packed()))
            sls.add(reply.path.sl)
    return sls


def with_a_rule_on(share_fabric, ports, options=""):
    """A daemon on a subnet that gives these TCP ports SL 3, and another MTU, rate and packet lifetime."""
    rule = f"service-id: {TCP_SERVICES + ports[0]:#x}-{TCP_SERVICES + ports[-1]:#x}"
    return start_slowed(share_fabric(64, opensm_options=QOS, qos_policy=policy(rule)).host(1), options)


def test_with_no_policy_580_peers_cost_one_table_and_a_later_job_nothing(make_fabric):
    host = start_slowed(make_fabric(581, opensm_options=QOS).host(1)).host
    cost = Cost(host)
    assert run_job(host, range(1024, 61000)) == {0}
    cost.assert_one_table(FOR_THE_VERDICT)

    skip_time(600)
    cost = Cost(host)
    assert run_job(host, [LUSTRE_PORT], HIGH_EPHEMERAL) == {0}
    assert (cost.queries, cost.tables) == (0, 0)


def test_a_rule_on_half_the_ephemeral_ports_is_never_missed(share_fabric):
    host = with_a_rule_on(share_fabric, LOW_EPHEMERAL).host
    assert run_job(host, HIGH_EPHEMERAL) == {0}
    assert run_job(host, LOW_EPHEMERAL, HIGH_EPHEMERAL) == {3, 0}


def test_a_declared_rule_on_lustres_port_is_kept_apart_from_the_ephemeral_ports(share_fabric):
    host = with_a_rule_on(share_fabric, [LUSTRE_PORT], "share_tables always").host
    assert run_job(host, HIGH_EPHEMERAL) == {0}
    assert run_job(host, [LUSTRE_PORT], LOW_EPHEMERAL) == {3, 0}
    assert host.fabric.sent(1, "table") == 2


def test_a_declared_rule_on_all_tcp_ports_leaves_one_table(share_fabric):
    host = with_a_rule_on(share_fabric, range(65536), "share_tables always").host
    cost = Cost(host)
    assert run_job(host, LOW_EPHEMERAL, HIGH_EPHEMERAL) == {3}
    cost.assert_one_table(FOR_THE_VERDICT)
