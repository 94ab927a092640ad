"""Adapters, ports and partitions, as they are at the start and as they come and go."""

import sys

import pytest

from tests.lab.client import dst, lookup, lookups_in_turn, path, src
from tests.lab.daemons import ACMD, WITHOUT_PYVERBS, address_lines, has_joined, listens, start_acmd
from tests.lab.fabric.nodes import hosts_file, node_gid, node_ip, partition
from tests.lab.programs import AS_AF_IB, librdmacm_path, sa_path, sa_paths, true_path
from tests.lab.waiting import becomes, within

BLUE = 0x8123
RED = 0x8456
with_and_without_pyverbs = pytest.mark.parametrize(
    "command", [ACMD, (*WITHOUT_PYVERBS, *ACMD)], ids=["with pyverbs", "without pyverbs"]
)


@with_and_without_pyverbs
def test_the_source_selects_the_port_and_a_fault_on_one_leaves_the_others_serving(fabric, command):
    host = fabric.host(1)
    for index, port in enumerate(host.plug(1, 7, 8), 1):
        host.add_interface(f"ib{index}", port, f"198.19.{index}.1/24")
    start_acmd(host, hosts=hosts_file([2]) + f"198.19.2.2 {node_gid(3)}", command=command)

    for source, port in zip((host.ip, "198.19.1.1", "198.19.2.1"), host.ports, strict=True):
        expected = true_path(host, 2, sgid=port.gid)
        assert lookup(host, src(source), dst(node_ip(2))) == expected
        assert lookup(host, path(sgid=port.node, dgid=2)) == expected
        assert lookup(host, path(slid=port.lid, dlid=expected.dlid)) == expected
    assert librdmacm_path(host, "198.19.2.2") == true_path(host, 3, sgid=node_gid(8))

    fabric.unlink(7)
    becomes(lambda: lookup(host, path(sgid=7, dgid=2)), None)
    for node in (1, 8):
        assert lookup(host, path(sgid=node, dgid=4)) == true_path(host, 4, sgid=node_gid(node))


@with_and_without_pyverbs
def test_ethernet_ports_are_skipped_and_their_addresses_refused_at_once(shared_fabric, command):
    host = shared_fabric.host(1)
    host.unplug(0)
    ethernet, _ = host.plug(0, None, 1)
    host.add_interface("eth0", ethernet, "198.19.0.1/24")
    start_acmd(host, addresses=address_lines(host.name, port=2), hosts=hosts_file([2]), command=command)

    assert librdmacm_path(host, node_ip(2)) == true_path(host, 2)
    for request in ([dst("198.19.0.2")], [src("198.19.0.1"), dst(node_ip(2))], [dst("127.0.0.1")]):
        assert within(1, lambda request=request: lookup(host, *request)) is None
    assert shared_fabric.sent(1, "multicast") == 0


def test_each_lid_under_lmc_has_its_own_path(make_fabric):
    fabric = make_fabric(opensm_options="lmc 2")
    host = start_acmd(fabric.host(1)).host
    base = fabric.lids()[2]
    for slid, dlid in [(host.lid, base), (host.lid, base + 3), (host.lid + 2, base + 1), (host.lid + 2, base)]:
        assert lookup(host, path(slid=slid, dlid=dlid)) == true_path(host, slid=slid, dlid=dlid)
    assert lookup(host, path(dgid=2)) == true_path(host, 2, slid=host.lid)
    assert lookup(host, path(slid=host.lid + 4, dlid=base)) is None


def test_a_limited_member_reaches_full_members_only(make_fabric):
    host = make_fabric(partitions=partition(BLUE, full=[2], limited=[1, 3])).host(1)
    host.add_interface("ib0.8123", host.ports[0], "198.19.0.1/24", pkey=BLUE)
    start_acmd(host, hosts=hosts_file([2, 3]))
    assert lookup(host, src("198.19.0.1"), dst(node_ip(2))) == true_path(host, 2, pkey=BLUE & 0x7FFF)
    assert sa_path(host, 3, pkey=BLUE & 0x7FFF) is None
    assert lookup(host, src("198.19.0.1"), dst(node_ip(3))) is None


def test_a_partition_beyond_a_gap_in_the_table_is_found(make_fabric):
    fabric = make_fabric(partitions=partition(BLUE, [1, 2]) + partition(RED, [1, 2]))
    host = fabric.host(1)
    first, last = (int(pkey, 16) for pkey in host.ports[0].pkeys[1:3])
    fabric.set_partitions(partition(last, [1, 2]))
    assert host.ports[0].pkeys[1:3] == ["0x0000", f"{last:#x}"]
    start_acmd(host, addresses=address_lines(host.name) + address_lines("far", pkey=f"{last:x}"))
    assert lookup(host, path(dgid=2, pkey=last)) == true_path(host, 2, pkey=last)
    assert lookup(host, path(dgid=2, pkey=first)) is None


def test_a_request_with_no_pkey_gets_the_default_partition(make_fabric):
    host = make_fabric(partitions=partition(BLUE, [1, 2])).host(1)
    start_acmd(host, addresses=address_lines("blue", pkey=f"{BLUE:x}") + address_lines(host.name))
    assert lookup(host, path(dgid=2, pkey=BLUE)) == true_path(host, 2, pkey=BLUE)
    assert lookup(host, path(dgid=2)) == true_path(host, 2, pkey=0xFFFF)
    # librdmacm's caller did choose a partition, and the request does not say which; the kernel knows.
    assert librdmacm_path(host, node_gid(2), **AS_AF_IB) is None


def test_on_a_machine_with_no_rdma_at_all_it_stays_up_and_refuses(shared_fabric):
    host = shared_fabric.host(1)
    host.unplug(0)
    daemon = start_acmd(host, hosts=hosts_file([2]), command=("env", "--unset=LD_PRELOAD", *ACMD), ready=listens)
    for request in (dst(node_ip(2)), dst(host.ip), path(dgid=2), path(dlid=3)):
        assert within(1, lambda request=request: lookup(host, request)) is None
    daemon.assert_idle()


@with_and_without_pyverbs
def test_an_adapter_may_appear_vanish_and_return(fabric, command):
    host = fabric.host(1)
    host.unplug(0)
    daemon = start_acmd(host, hosts=hosts_file([2]), command=command, ready=listens)
    assert lookup(host, dst(node_ip(2))) is None

    (port,) = host.plug(0, 1)
    becomes(lambda: lookup(host, dst(node_ip(2))), true_path(host, 2))

    host.unplug(0)
    becomes(lambda: lookup(host, dst(node_ip(2))), None, 3)
    becomes(lambda: fabric.open_handles(port), 0, 3)
    daemon.assert_idle()

    fabric.swap_lids(2, 3)
    host.plug(0, 1)
    becomes(lambda: lookup(host, dst(node_ip(2))), true_path(host, 2))


def test_a_second_adapter_comes_and_goes_while_the_first_serves(shared_fabric):
    host = start_acmd(shared_fabric.host(1), ready=has_joined).host
    (port,) = host.plug(1, 8)
    host.add_interface("ib1", port, "198.19.0.1/24")
    becomes(lambda: lookup(host, path(sgid=8, dgid=2)), true_path(host, 2, sgid=port.gid))
    host.unplug(1)
    becomes(lambda: shared_fabric.open_handles(port), 0, 3)
    assert lookup(host, path(sgid=8, dgid=2)) is None
    assert lookup(host, path(dgid=2)) == true_path(host, 2)


def test_a_failover_is_one_event_in_the_log_and_the_history(fabric):
    daemon = start_acmd(fabric.host(1), ready=has_joined)
    old = fabric.sm_lid
    fabric.restart_sm(5)
    text = f"lab0 port 1: failover from the SM at LID {old} to the SM at LID {fabric.sm_lid}, whose SA answered after"
    becomes(lambda: daemon.log().count(text), 1)
    history = daemon.host.run(sys.executable, "-m", "acmd.ctl", "history").stdout
    assert (history.count("failover"), history.count("active, at LID")) == (1, 1)


@pytest.fixture(params=["the SM's prefix", "fe80::"])
def host_under_another_prefix(request, share_fabric):
    """Its port shows that prefix, and the SM's is not fe80::."""
    host = share_fabric(64, opensm_options="qos TRUE\nsubnet_prefix 0xfec0000000000001").host(1)
    if request.param == "fe80::":
        host.ports[0].gid = host.gid = node_gid(1)
        host.ports[0].write_sysfs()
    daemon = start_acmd(host)
    if request.param == "fe80::":  # OpenSM gives such a port paths, but lets it join no group
        becomes(lambda: "has the SM's subnet prefix" in daemon.log(), True)
    return host


def test_either_end_may_be_named_by_its_fe80_gid(host_under_another_prefix):
    host = host_under_another_prefix
    fabric = host.fabric
    for sgid in (None, node_gid(1), fabric.gid(1)):
        for dgid in (node_gid(2), fabric.gid(2)):
            expected = true_path(host, dgid=dgid, sgid=sgid or host.gid)
            assert lookup(host, path(sgid=sgid, dgid=dgid)) == expected
            requests = fabric.sent(1, "path")
            assert lookup(host, path(sgid=sgid, dgid=dgid, service_id=1)) == expected
            assert fabric.sent(1, "path") == requests > 0
    assert lookup(host, dst(host.ip)).dlid == host.lid
    foreign = node_gid(2, 0xFEC1 << 48)
    assert sa_path(host, dgid=foreign) is None
    assert lookup(host, path(dgid=foreign)) is None


@pytest.mark.parametrize("link_local", [True, False], ids=["by fe80::", "by the SM's prefix"])
def test_a_table_and_a_flush_take_either_spelling_of_a_gid(host_under_another_prefix, link_local):
    host = host_under_another_prefix
    gids = [node_gid(node) if link_local else host.fabric.gid(node) for node in range(2, 65)]
    truth = {each.dgid: each for each in sa_paths(host)}
    expected = [truth[str(host.fabric.gid(node))] for node in range(2, 65)]
    assert lookups_in_turn(host, [path(dgid=gid) for gid in gids]) == expected
    queries = host.fabric.sent(1, "path")
    assert host.fabric.sent(1, "table") >= 1 and queries < 48
    host.run(sys.executable, "-m", "acmd.ctl", "flush", f"gid:{gids[-1]}", check=True)
    assert lookup(host, path(dgid=gids[-1])) == expected[-1]
    assert host.fabric.sent(1, "path") > queries
