"""A QoS policy that selects the SL by service ID."""

import pytest

from tests.lab.client import dst, lookup, lookups_in_turn, path
from tests.lab.clock import hurried
from tests.lab.daemons import BIN, has_joined, start_acmd
from tests.lab.fabric.nodes import hosts_file, node_gid, node_ip
from tests.lab.programs import AS_AF_IB, ib_acme_path, librdmacm_path, true_path, true_paths
from tests.lab.waiting import becomes

STORAGE = 0x1061D2F
MESSAGES = 0x1060400
OTHER = 0x1060401
POLICY = f"qos-ulps\ndefault : 0\nany, service-id {STORAGE:#x} : 3\nany, service-id {MESSAGES:#x} : 5\nend-qos-ulps\n"
PEERS = range(2, 33)


@pytest.fixture
def host(share_fabric):
    return share_fabric(PEERS[-1], opensm_options="qos TRUE", qos_policy=POLICY).host(1)


def test_each_service_gets_its_own_sl_even_once_a_table_is_loaded(host):
    start_acmd(host)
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


def test_without_qos_a_new_service_id_is_not_a_miss(fabric):
    host = start_acmd(fabric.host(1), ready=has_joined).host
    answers = lookups_in_turn(host, [path(dgid=2, service_id=STORAGE + port) for port in range(20)])
    assert answers == [true_path(host, 2)] * 20
    assert fabric.sent(1, "path") == 1


def test_a_service_on_a_fixed_port_earns_a_table_of_its_own(host):
    start_acmd(host, ready=has_joined)
    for tables, service in enumerate((STORAGE, MESSAGES), 1):
        before = host.fabric.sent(1, "path")
        answers = lookups_in_turn(host, [path(dgid=node, service_id=service) for node in PEERS])
        assert answers == true_paths(host, PEERS, service_id=service)
        assert host.fabric.sent(1, "table") == tables
        assert host.fabric.sent(1, "path") - before <= 12


def test_a_false_declaration_is_found_out_and_reported(host):
    start_acmd(host, "qos_refuse_librdmacm no", ready=has_joined)
    requests = [path(dgid=2, service_id=service) for service in (OTHER, STORAGE)]
    expected = [true_path(host, 2, service_id=service) for service in (OTHER, STORAGE)]
    with hurried():
        becomes(lambda: lookups_in_turn(host, requests), expected, 30)
    assert lookup(host, path(dgid=3, service_id=OTHER)).sl == 0
    assert lookup(host, path(dgid=3, service_id=MESSAGES)).sl == 5
    assert "qos_refuse_librdmacm" in host.run(BIN / "acmctl", "check").stdout
