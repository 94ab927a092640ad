"""`check`, `status`, `doctor` and the metrics give one verdict, and no fault that is planted here gets an OK."""

import json
import os
import re
import socket
from unittest.mock import Mock

import pytest
import trio

from acmd.addresses.launch import LAUNCH_NEIGHBOURS
from acmd.admin import control, health, history
from acmd.host.interfaces import Link, Neighbour
from acmd.host.os.sockets import Credentials
from acmd.serve.handover import Handover
from acmd.sim.model import node_gid, node_ip
from acmd.sim.subnet import Subnet
from acmd.wire.address import IPV4
from acmd.wire.ib import gid_text
from acmd.wire.rtnetlink import LinkState
from acmd.wire.sa import INVALID_REQUEST
from acmd.wire.text import Trouble
from tests.unit.rig import by_gid, by_ip

BLUE = 0x8001
GBPS_50 = 20  # its rate code


@pytest.fixture
async def rails(start):
    """Eight rails, of which the first has a child interface in the blue partition."""
    subnet = Subnet(300)
    for port in subnet.ports:
        port.pkeys = (0xFFFF, BLUE)
    host = subnet.host(*range(1, 9))
    network = host.network
    child = network.interfaces[0]._replace(ifindex=99, name="ib0.8001", pkey=BLUE)
    addresses = [*network.addresses(), (node_ip(257), child)]
    network.prefix_bits = {address: 24 for address, _ in addresses}
    network.set_addresses(addresses)
    return await start(subnet=subnet, host=host, settle_s=2)


def retrain(rig, number, rate_code):
    rig.subnet.set_link(number, up=False)
    rig.subnet.ports[number].rate_code = rate_code
    rig.subnet.set_link(number, up=True)


def set_link(rig, ifindex, state):
    rig.host.network.links[ifindex] = Link(state, trio.current_time())


def fill_neighbour_table(rig, confirmed_at=0, ifindex=1):
    rig.host.network.table_limit = 4096
    for number in range(1000, 1000 + 4096):
        rig.host.network._neighbours[ifindex, node_ip(number)] = Neighbour(node_gid(number), confirmed_at)


def set_arp(rig, **settings):
    rig.host.network.settings |= settings


FAULTS = {
    "partition taken away": (
        lambda rig: rig.subnet.set_pkeys(1, 0xFFFF),
        "warning",
        "not in partition 0x8001, though ib0.8001 has the address 198.18.1.1",
    ),
    "slow rail": (lambda rig: retrain(rig, 4, GBPS_50), "warning", "runs at 50 Gb/s, and 7 other(s) of this node at"),
    "all rails slow": (
        lambda rig: [retrain(rig, number, GBPS_50) for number in range(1, 9)],
        "warning",
        "runs at 50 Gb/s, and has run at 200",
    ),
    "full table": (fill_neighbour_table, "warning", "neighbour table is full, with 4096 of 4096 entries; sysctl -w"),
    "interface down": (
        lambda rig: set_link(rig, 99, LinkState.DOWN),
        "warning",
        "ib0.8001 is down, though it has the address 198.18.1.1; ip link set ib0.8001 up",
    ),
    "arp_ignore": (lambda rig: set_arp(rig, arp_ignore=0), "warning", "sysctl -w net.ipv4.conf.all.arp_ignore=1"),
    "arp_announce": (lambda rig: set_arp(rig, arp_announce=1), "warning", "-w net.ipv4.conf.all.arp_announce=2"),
    "accept_local": (lambda rig: set_arp(rig, accept_local=0), "warning", "-w net.ipv4.conf.all.accept_local=1"),
    "rp_filter": (lambda rig: set_arp(rig, rp_filter=1), "warning", "sysctl -w net.ipv4.conf.ib1.rp_filter=2"),
    "internal error": (lambda rig: rig.daemon.counters.count_fault(), "warning", "1 internal error(s)"),
    "rail down": (lambda rig: rig.subnet.set_link(3, up=False), "critical", "the port is not active"),
}


async def problem_counts(rig, acmctl):
    _, metrics = await acmctl(rig, "metrics")
    return [float(re.search(rf"\nacmd_{name} (.*)", metrics)[1]) for name in ("warnings", "critical_problems")]


async def test_sound_node_is_sound_to_all_four(rails, acmctl, autojump_clock):
    assert (await acmctl(rails, "check"))[0] == 0
    assert "Nothing is degraded" in (await acmctl(rails, "status"))[1]
    assert await acmctl(rails, "doctor", "--quiet") == (0, "")
    assert await problem_counts(rails, acmctl) == [0, 0]


@pytest.mark.parametrize("first", ["check", "status", "doctor", "metrics"])
async def test_whichever_is_asked_first_reads_the_neighbour_table(rig, acmctl, first, autojump_clock):
    fill_neighbour_table(rig)
    _, shown = await acmctl(rig, first)
    assert "table is full" in shown or "\nacmd_warnings 1.0" in shown


@pytest.mark.parametrize("fault", FAULTS)
async def test_all_four_see_the_fault(rails, acmctl, fault, autojump_clock):
    plant, severity, text = FAULTS[fault]
    plant(rails)
    await trio.sleep(3)
    is_critical = severity == "critical"
    code, shown = await acmctl(rails, "check")
    assert code == 1 + is_critical and text in shown, shown
    assert re.search(f"{severity}: .*{re.escape(text)}", (await acmctl(rails, "status"))[1])
    code, shown = await acmctl(rails, "doctor", "--quiet")
    lines = 2 if fault in ("slow rail", "all rails slow", "full table") else 1  # A test of doctor's own sees these too.
    assert code == is_critical and text in shown and shown.count("\n") == lines, shown
    assert list(map(bool, await problem_counts(rails, acmctl))) == [not is_critical, is_critical]


async def test_history_says_what_changed_at_a_port(rails, acmctl, autojump_clock):
    for change in (
        lambda: rails.subnet.set_pkeys(1, 0xFFFF),
        lambda: rails.subnet.set_pkeys(2, 0xFFFF, BLUE & 0x7FFF),
        lambda: retrain(rails, 4, GBPS_50),
        lambda: rails.subnet.set_pkeys(1, 0xFFFF, BLUE),
    ):
        change()
        await trio.sleep(2)
    told = [line.split(maxsplit=1)[1] for line in (await acmctl(rails, "history"))[1].splitlines()[1:]]
    assert [text for text in told if "active" not in text] == [
        "sim0 port 1: no longer in partition 0x8001",
        "sim1 port 1: now a limited member of partition 0x0001",
        "sim3 port 1: the link's rate has changed from 200 to 50 Gb/s",
        "sim0 port 1: now a full member of partition 0x8001",
    ]


async def test_slower_adapters_of_another_model_are_no_fault(start, monkeypatch, autojump_clock):
    subnet = Subnet(16)
    subnet.ports[3].rate_code = GBPS_50
    rig = await start(subnet=subnet, host=subnet.host(1, 2, 3))
    assert "sim2 port 1: the link runs at 50" in rig.problems
    monkeypatch.setattr(health, "board_id", lambda device: "storage" if device == "sim2" else "compute")
    assert rig.problems == ""


async def test_port_that_was_never_up_is_a_warning_only_if_it_has_an_address(start, autojump_clock):
    subnet = Subnet(16)
    subnet.ports[2].up = False
    rig = await start(subnet=subnet, host=subnet.host(1, 2), settle_s=2)
    assert "sim1 port 1: the port is not active, though ib1 has the address 198.18.0.2" in rig.problems
    rig.host.network.set_addresses(rig.host.network.addresses()[:1])
    assert rig.problems == ""


async def test_slow_rails_are_a_warning_however_many_unless_the_site_expects_them(start, acmctl, autojump_clock):
    subnet = Subnet(16)
    subnet.ports[1].rate_code = subnet.ports[2].rate_code = GBPS_50
    rig = await start(subnet=subnet, host=subnet.host(1, 2, 3), settle_s=2)
    code, shown = await acmctl(rig, "check")
    assert code == 1 and "at 50 Gb/s, and 1 other(s) of this node at 200" in shown
    assert (await acmctl(rig, "check", "--rate", "50"))[0] == 0
    set_link(rig, 1, LinkState.DOWN)
    assert (await acmctl(rig, "check", "--rate", "50"))[0] == 1


async def test_carrier_is_given_time_and_is_not_reported_beside_its_port(rails, autojump_clock):
    await trio.sleep(60)
    set_link(rails, 3, LinkState.NO_CARRIER)
    assert rails.problems == ""
    await trio.sleep(health.CARRIER_WITHIN_S + 1)
    assert "sim2 port 1: ib2 has no carrier, though it has the address 198.18.0.3" in rails.problems
    rails.subnet.set_link(3, up=False)
    await trio.sleep(60)
    assert "not active" in rails.problems and "carrier" not in rails.problems
    rails.subnet.set_link(3, up=True)
    await trio.sleep(3)
    assert rails.problems == ""
    set_link(rails, 3, LinkState.UP)
    await trio.sleep(60)
    assert rails.problems == ""


async def test_listener_that_any_user_can_start_drains_no_node(rig, acmctl, monkeypatch, autojump_clock):
    """Nor does its warning hide that the kernel refuses our replies."""
    with socket.socket(socket.AF_UNIX) as ours:
        monkeypatch.setattr(rig.daemon.reporter.health, "netlink", ours)
        monkeypatch.setattr(health, "listening_inodes", lambda: {os.fstat(ours.fileno()).st_ino, 1})
        code, shown = await acmctl(rig, "check", "--critical-only")
        assert code == 0 and shown.startswith("ACMD WARNING: another program") and shown.endswith("netlink -ap\n")
        monkeypatch.setattr(rig.daemon.reporter, "simulated", False)
        monkeypatch.setattr("acmd.admin.doctor.try_a_reply", Mock(side_effect=PermissionError(1, "not permitted")))
        code, shown = await acmctl(rig, "doctor", "--quiet")
        assert code == 1 and "refuses our replies" in shown and "another program" in shown


async def test_warning_in_one_partition_hides_no_finding_in_another(rails, acmctl, autojump_clock):
    rails.subnet.sa.members.clear()
    rails.daemon.node.directory.active[0].endpoints[1].peers.refusal = Trouble("refused")
    findings = json.loads((await acmctl(rails, "doctor", "--json"))[1])["findings"]
    lost, refused = [each["text"] for each in findings if (each["subject"], each["check"]) == ("sim0/1", "multicast")]
    assert "the SA does not list" in lost and "refused" in refused


async def test_sa_that_will_not_name_members_has_not_dropped_us(rig, acmctl, monkeypatch, autojump_clock):
    await trio.sleep(2)
    monkeypatch.setattr(rig.sa, "_join", lambda port, request: INVALID_REQUEST)
    assert re.search(r"multicast +skipped .*the SA does not say", (await acmctl(rig, "doctor"))[1])


async def test_launches_and_changed_paths_push_no_port_event_out_of_the_history(rig, monkeypatch):
    monkeypatch.setattr(history, "MAX_ENTRIES", 32)
    recorder = rig.daemon.recorder
    recorder.port_event("sim0 port 1", "failover")
    for number in range(100):
        recorder.port_event(f"ib{number % 8}", f"launch {number}")
        recorder.path_changed("sim0 port 1", node_gid(number), f"path {number}")
    assert recorder.history.dropped and "sim0 port 1: failover" in [each.text for each in recorder.history.entries()]


async def test_rails_in_their_own_subnets_need_no_arp_settings(start, autojump_clock):
    subnet = Subnet(300)
    host = subnet.host(1, 257)
    host.network.settings = {"rp_filter": 1}
    rig = await start(subnet=subnet, host=host)
    assert "ib0, ib1 are in one IP subnet" in rig.problems
    host.network.prefix_bits = {node_ip(1): 24, node_ip(257): 24}
    assert rig.problems == ""


async def test_daemon_without_its_keeper_is_a_warning(start, acmctl, autojump_clock):
    handover = Mock(wraps=Handover(), lacks_keeper=True)
    rig = await start(handover=handover)
    code, shown = await acmctl(rig, "check")
    assert code == 1 and "there is no keeper" in shown
    handover.lacks_keeper = False
    assert (await acmctl(rig, "check"))[0] == 0


@pytest.mark.parametrize("ifindex", [1, 77], ids=["IPoIB", "Ethernet"])
async def test_static_neighbours_do_not_fill_the_table(rig, acmctl, ifindex, autojump_clock):
    fill_neighbour_table(rig, confirmed_at=None, ifindex=ifindex)
    assert (await acmctl(rig, "check"))[0] == 0


async def test_overflow_is_a_warning_for_a_while_or_until_the_limit_is_raised(start, acmctl, autojump_clock):
    """Those from before the start may be of any age, and do not count."""
    subnet = Subnet(16)
    host = subnet.host(1)
    table = (await host.network.neighbour_table(IPV4))._replace(overflows=7)

    async def read(kind):
        return table if kind == IPV4 else None

    host.network.neighbour_table = read
    rig = await start(subnet=subnet, host=host, settle_s=2)
    assert rig.problems == ""
    table = table._replace(overflows=8)
    assert "has overflowed" in (await acmctl(rig, "check"))[1]
    await trio.sleep(health.RECENT_S + 1)
    assert (await acmctl(rig, "check"))[0] == 0
    table = table._replace(overflows=9)
    assert (await acmctl(rig, "check"))[0] == 1
    table = table._replace(limit=2 * table.limit)
    assert (await acmctl(rig, "check"))[0] == 0


async def test_kernel_that_holds_its_lock_does_not_hang_check(rig, acmctl, monkeypatch, autojump_clock):
    monkeypatch.setattr(rig.host.network, "neighbour_table", lambda kind: trio.sleep_forever())
    assert (await acmctl(rig, "check"))[0] == 0


@pytest.mark.parametrize(
    ("arguments", "lack"),
    [
        ("--rate 50 --pkeys 0xffff,1", None),
        ("--rate 200Gb/s --pkeys 8001 --ports sim0:1,sim[4-7]/1", None),
        ("--rate 100", "sim3/1 must run at 100 Gb/s, but runs at 50 Gb/s"),
        ("--pkeys 0x8001", "sim1/1 must be a full member of 0x8001, but is a limited one"),
        ("--pkeys 0x8001 --pkeys 0x8002 --ports sim0/1", "sim0/1 must be in partition 0x8002, but is not"),
    ],
)
async def test_check_holds_the_node_to_what_the_site_expects(rails, acmctl, arguments, lack, autojump_clock):
    retrain(rails, 4, GBPS_50)
    rails.subnet.set_pkeys(2, 0xFFFF, BLUE & 0x7FFF)
    await trio.sleep(2)
    code, shown = await acmctl(rails, "check", "--critical-only", *arguments.split())
    assert code == (2 if lack else 0) and shown.startswith(f"ACMD CRITICAL: {lack}" if lack else "ACMD OK"), shown


async def sa_metrics(rig, acmctl):
    found = re.findall(r"\nacmd_sa_(up|heard_seconds){.*} (.*)", (await acmctl(rig, "metrics"))[1])
    return {name: round(float(value)) for name, value in found}


async def test_idle_node_says_how_old_its_knowledge_of_the_sa_is(rig, acmctl, autojump_clock):
    await acmctl(rig, "check")
    assert "last heard" not in (await acmctl(rig, "status"))[1]
    rig.sa.silent = True
    await trio.sleep(80)
    assert await sa_metrics(rig, acmctl) == {"up": 1, "heard_seconds": 80}
    assert "The SA was last heard 80 s ago" in (await acmctl(rig, "status"))[1]
    assert (await acmctl(rig, "check"))[0] == 1
    assert (await sa_metrics(rig, acmctl))["up"] == 0


async def test_sa_that_has_never_answered_is_not_up(start, acmctl, autojump_clock):
    subnet = Subnet(16)
    subnet.sa.silent = True
    rig = await start(subnet=subnet)
    assert await sa_metrics(rig, acmctl) == {}
    await trio.sleep(10)
    assert await sa_metrics(rig, acmctl) == {"up": 0}


async def test_check_does_not_claim_an_answer_that_it_did_not_ask_for(rig, acmctl, monkeypatch, autojump_clock):
    monkeypatch.setattr(control, "credentials", lambda connected: Credentials(1, 54321))
    monkeypatch.setattr(control, "USER_BURST", 0)
    assert "the SA answers" in (await acmctl(rig, "check"))[1]
    assert "the SA was not asked" in (await acmctl(rig, "check"))[1]


async def test_status_history_and_metrics_show_overhearing(rig, acmctl, autojump_clock):
    assert "Overheard: no launch yet" in (await acmctl(rig, "status"))[1]
    for number in range(2, 2 + LAUNCH_NEIGHBOURS):
        await rig.resolve(by_ip(number))
    await trio.sleep(2)
    for number in range(30, 35):
        rig.host.network.hear_request(1, node_ip(number), node_gid(number))
    status = (await acmctl(rig, "status"))[1]
    assert re.search(r"Overheard: 5 neighbours in 1 launch\(es\), the last began 2.\d s ago, still on ib0\n", status)
    await trio.sleep(20)
    metrics = (await acmctl(rig, "metrics"))[1]
    assert "\nacmd_overheard_neighbours_total 5.0" in metrics and "\nacmd_overhearing_began_seconds 22." in metrics
    assert re.search(r"ib0: .*overhear.*\n(.*\n)*.*ib0: .* 5 ", (await acmctl(rig, "history"))[1])


@pytest.mark.parametrize(
    ("ports", "options", "warns"), [(2000, "", True), (200, "", True), (200, "overhear_arp no", False), (4, "", False)]
)
async def test_doctor_gives_the_sysctl_under_linuxs_default_limits(
    start, acmctl, ports, options, warns, autojump_clock
):
    rig = await start(options, subnet=Subnet(ports))
    rig.host.network.table_limit = 1024
    sysctl = "sysctl -w net.ipv4.neigh.default.gc_thresh2=32768 net.ipv4.neigh.default.gc_thresh3=65536"
    assert (sysctl in (await acmctl(rig, "doctor", "--quiet"))[1]) == warns


# ---- Peers ----


@pytest.mark.parametrize("command", ["explain", "ping", "doctor"])
@pytest.mark.parametrize("known_by", ["multicast", "hosts file"])
async def test_peer_that_drops_arp_fails_though_its_gid_is_known(start, acmctl, command, known_by, autojump_clock):
    hosts = f"198.18.0.9 {gid_text(node_gid(9))}\n" if known_by == "hosts file" else ""
    rig = await start("addr_preload acm_hosts\naddr_data_file {dir}/hosts", files={"hosts": hosts})
    rig.subnet.ports[9].answers_arp = False
    code, shown = await acmctl(rig, command, "198.18.0.9")
    assert code == 1 and "answers no ARP" in shown and "rp_filter" in shown, shown
    assert (await acmctl(rig, command, "name:node00009"))[0] == (await acmctl(rig, "resolve", "198.18.0.9"))[0] == 0
    rig.subnet.ports[9].answers_arp = True
    assert (await acmctl(rig, command, "198.18.0.9"))[0] == 0


async def test_hosts_file_that_arp_contradicts_is_found_out(start, acmctl, autojump_clock):
    hosts = f"198.18.0.9 {gid_text(node_gid(10))}\n"
    rig = await start("addr_preload acm_hosts\naddr_data_file {dir}/hosts", files={"hosts": hosts})
    code, shown = await acmctl(rig, "explain", "198.18.0.9")
    assert code == 1 and f"finds 198.18.0.9 at {gid_text(node_gid(9))}" in shown


async def test_peer_behind_a_router_needs_no_arp(start, acmctl, autojump_clock):
    hosts = f"198.18.0.9 {gid_text(node_gid(9))}\n"
    rig = await start("addr_preload acm_hosts\naddr_data_file {dir}/hosts", files={"hosts": hosts})
    rig.host.network.behind_gateway.add(node_ip(9))
    assert (await acmctl(rig, "ping", "198.18.0.9"))[0] == 0 and not rig.subnet.traffic["arp"]


@pytest.mark.parametrize("command", ["resolve", "explain", "ping", "doctor"])
@pytest.mark.parametrize("dest", ["198.18.0.9", "gid:fe80::2:c903:0:13"])
async def test_own_unplugged_port_is_not_blamed_on_the_peer(start, acmctl, command, dest, autojump_clock):
    """The second rail is up, but does not lead to the peer."""
    subnet = Subnet(16)
    subnet.ports[2].pkeys = (0x7FFF,)
    subnet.ports[9].pkeys = (0x7FFF,)
    rig = await start(subnet=subnet, host=subnet.host(1, 2))
    subnet.set_link(1, up=False)
    await trio.sleep(2)
    code, shown = await acmctl(rig, command, dest)
    assert code == 1 and "check its cable" in shown and "peer's port" not in shown, shown


@pytest.mark.parametrize("command", ["resolve", "explain", "ping", "doctor"])
async def test_name_with_only_an_ethernet_address_is_said_to_be_that(rig, acmctl, hosts, command, autojump_clock):
    hosts["login"] = hosts["node00009"] = ["192.0.2.1"]
    code, shown = await acmctl(rig, command, "login")
    assert code == 1 and "login stands for 192.0.2.1, which this node does not route over InfiniBand" in shown, shown
    assert "cable" not in shown
    assert (await acmctl(rig, command, "node00009"))[0] == 0  # That peer has the name in its address file.
    code, shown = await acmctl(rig, command, "192.0.2.1")
    assert code == 1 and "route" in shown and "cable" not in shown, shown


@pytest.mark.parametrize("command", ["resolve", "explain", "ping"])
@pytest.mark.parametrize("source", ["ib0", "sim0/1", "198.18.0.1"])
async def test_source_does_not_put_an_address_on_infiniband(rig, acmctl, hosts, command, source, autojump_clock):
    hosts["login"] = ["192.0.2.1"]
    for dest in ("login", "192.0.2.1"):
        code, shown = await acmctl(rig, command, dest, "--source", source)
        assert code == 1 and "does not route" in shown and "check that it is up" not in shown, shown
    assert "does not route" not in (await acmctl(rig, command, "198.18.9.9", "--source", source))[1]


async def test_service_with_a_lower_rate_makes_no_peer_slow(start, acmctl, autojump_clock):
    subnet = Subnet(16)
    subnet.sa.sl_by_service = {0x0106_0000 + 987: 3}
    rig = await start(subnet=subnet)
    await acmctl(rig, "warm")
    subnet.ports[9].rate_code = GBPS_50  # Only the next answer has it, as if the policy had set it.
    assert "50 Gb/s" in (await acmctl(rig, "resolve", "198.18.0.9:987"))[1]
    assert (await acmctl(rig, "slow"))[1].startswith("0 of ")


@pytest.mark.parametrize("command", ["ping", "explain"])
@pytest.mark.parametrize(
    ("arguments", "ifindex"),
    [
        ("198.18.1.9 --source sim0/1 --pkey 0x8001", 99),
        ("198.18.1.9 --source sim0/1", 99),
        ("198.18.1.9 --source lid:2", 99),
        ("198.18.1.9 --source ib0.8001", 99),
        ("198.18.1.9 --pkey 0x8001", 99),
        ("198.18.0.20 --source sim0", 1),
        ("198.18.0.20 --source ib2", 3),
        ("198.18.0.20 --source 0x0002c90300000007", 3),
    ],
)
async def test_arp_leaves_by_the_interface_that_was_meant(
    rails, acmctl, monkeypatch, command, arguments, ifindex, autojump_clock
):
    network = rails.host.network
    solicited = []

    async def solicit(ifindex, address):
        solicited.append(ifindex)
        network.set_neighbour(ifindex, address, Neighbour(rails.subnet.owner(address).gid, trio.current_time()))

    monkeypatch.setattr(network, "solicit", solicit)
    code, shown = await acmctl(rails, command, *arguments.split())
    assert (code, solicited) == (0, [ifindex]), shown


async def test_partition_without_a_path_has_its_row(rails, acmctl, autojump_clock):
    rails.subnet.set_pkeys(9, 0xFFFF)
    _, shown = await acmctl(rails, "ping", "lid:10", "--source", "sim0")
    assert re.search(r"0xffff +10 +[\d.]+ ms\n.* 0x8001 +- +the SA has no path\n", shown), shown
    _, shown = await acmctl(rails, "doctor", "lid:10", "--verbose")
    assert re.search(r"echo +skipped +from sim7/1 in partition 0x8001: the SA has no path", shown), shown


# ---- Eight rails and four partitions ----


@pytest.fixture
async def big_node(start, hosts):
    """Its peer has eight rails too. One lacks a partition, and one answers no echo."""
    subnet = Subnet(64)
    for port in subnet.ports:
        port.pkeys = (0xFFFF, 0x8001, 0x8002, 0x8003)
    subnet.ports[21].pkeys = (0xFFFF, 0x8001, 0x8002)
    subnet.ports[26].answers_echoes = False
    hosts["storage"] = [str(node_ip(number)) for number in range(20, 28)]
    rig = await start(subnet=subnet, host=subnet.host(*range(1, 9)), settle_s=2)
    subnet.set_link(4, up=False)
    await trio.sleep(2)
    return rig


async def test_ping_fits_on_a_screen_with_its_failures_first(big_node, acmctl, autojump_clock):
    code, shown = await acmctl(big_node, "ping", "storage")
    lines = shown.splitlines()
    assert code == 1 and len(lines) <= 24
    assert lines[:3] == [
        "storage (198.18.0.26) from sim[0-2,4-7]/1 in 0xffff,0x8001,0x8002,0x8003: no reply, though the SA has a path",
        "sim3/1: the port is not active; check its cable and the subnet manager with ibstat",
        "storage (198.18.0.21) from sim[0-2,4-7]/1 in 0x8003: the SA has no path",
    ]
    assert re.search(r"\n.*0.21\) +3/4 +3/4 +3/4 +down( +3/4){4}\n", shown) and max(map(len, lines[3:])) <= 80, shown
    assert (await acmctl(big_node, "ping", "storage", "--verbose"))[1].count(" ms\n") == 7 * (7 * 4 - 1)
    assert [len(each["echoes"]) for each in json.loads((await acmctl(big_node, "ping", "storage", "--json"))[1])] == [
        7 * 4 + 1
    ] * 8


async def test_doctor_fits_on_a_screen_with_its_failures_first(big_node, acmctl, autojump_clock):
    code, shown = await acmctl(big_node, "doctor", "storage")
    lines = shown.splitlines()
    assert code == 1 and len(lines) <= 26, shown
    assert lines[0].startswith("broken: sim3/1 link: the port is not active")
    assert lines[1].startswith("warning: 198.18.0.26 (storage) from sim[0-2,4-7]/1 in 0xffff,0x8001,0x8002,0x8003 echo")
    assert re.search(r"\nlink +- +- +- +FAIL", shown) and re.search(r"\n198.18.0.26 .* warn +warn +warn +- ", shown)
    assert (await acmctl(big_node, "doctor", "storage", "--verbose"))[1].count("answered in") >= 7 * (7 * 4 - 1)


# ---- Arguments ----


@pytest.mark.parametrize(
    "guid",
    [
        "0x0002c90300000013",
        "0X0002C90300000013",
        "0x2c90300000013",
        "0002c90300000013",
        "2c90300000013",
        "0002c90300000013_1",
        "0002:c903:0000:0013",
        "00:02:c9:03:00:00:00:13",
        "guid:0x0002c90300000013",
        "fe80:0000:0000:0000:0002:c903:0000:0013",
        "0xfe800000000000000002c90300000013",
        "80:00:02:08:fe:80:00:00:00:00:00:00:00:02:c9:03:00:00:00:13",
    ],
)
async def test_port_is_found_by_its_guid_as_any_tool_prints_it(rig, acmctl, guid, autojump_clock):
    (report,) = json.loads((await acmctl(rig, "resolve", guid, "--json"))[1])
    assert report["path"]["dlid"] == 10
    assert "Flushed 1 path" in (await acmctl(rig, "flush", guid))[1]


@pytest.mark.parametrize(
    ("arguments", "sl"),
    [
        ("198.18.0.9 --service-id 987", 3),
        ("198.18.0.9 --service-id 0x10603db", 3),
        ("198.18.0.9 --service-id 0x3db", 5),
        ("198.18.0.9:987", 3),
        ("198.18.0.[9]:987 --service-id 987", 3),
        ("storage:987", 3),
        ("lid:10:987", 3),
        ("0x0002c90300000013:987", 3),
        ("[fe80::2:c903:0:13]:987", 3),
        ("storage:988", 0),
        ("lid:10", 0),
    ],
)
async def test_service_is_named_by_its_tcp_port(start, acmctl, hosts, arguments, sl, autojump_clock):
    hosts["storage"] = ["198.18.0.9"]
    subnet = Subnet(16)
    subnet.sa.sl_by_service = {0x0106_0000 + 987: 3, 987: 5}
    (report,) = json.loads((await acmctl(await start(subnet=subnet), "resolve", "--json", *arguments.split()))[1])
    assert (report["path"]["dlid"], report["path"]["sl"]) == (10, sl)


@pytest.mark.parametrize(("device", "count"), [("sim0", 2), ("sim0/1", 2), ("sim0:1", 2), ("ib0", 1), ("sim1/1", 0)])
async def test_cache_takes_an_adapter_a_port_or_an_interface(rails, acmctl, device, count, autojump_clock):
    for pkey in (0xFFFF, BLUE):
        await rails.resolve(by_gid(20, pkey=pkey))
    assert len(json.loads((await acmctl(rails, "cache", "--device", device, "--json"))[1])) == count


async def test_all_means_everything_and_a_list_may_come_in_one_argument(rig, acmctl, autojump_clock):
    assert (await acmctl(rig, "resolve", "lid:5\nlid:6 lid:7\n"))[0] == 0
    await rig.resolve(by_ip(9))
    assert "1 address(es), 4 path(s)" in (await acmctl(rig, "cache", "all"))[1]
    assert "Flushed 4 path(s)" in (await acmctl(rig, "flush", "ALL"))[1]


@pytest.mark.parametrize("command", ["flush", "cache", "history"])
async def test_misspelt_name_is_refused_among_good_ones(rig, acmctl, hosts, command, autojump_clock):
    hosts["storage"] = ["198.18.0.9"]
    assert (await acmctl(rig, command, "storage", "198.18.0.4"))[0] == 0
    for dests in (["nosuch"], ["198.18.0.4", "nosuch", "storage"]):
        code, shown = await acmctl(rig, command, *dests)
        assert code == 2 and "'nosuch' is neither a host name" in shown


async def test_history_knows_a_name_that_has_only_failed(rig, acmctl, autojump_clock):
    await acmctl(rig, "resolve", "nosuch")
    code, shown = await acmctl(rig, "history", "nosuch")
    assert code == 0 and "no peer claims" in shown


async def test_empty_device_is_refused(rig, acmctl, autojump_clock):
    assert (await acmctl(rig, "cache", "--device", ""))[0] == 2
