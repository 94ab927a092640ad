"""A launch is spared its ARP broadcasts by the real IPoIB and neighbour table, and nothing else changes."""

import json
import re
from contextlib import closing

import pytest

from tests.kernel.guest import Program
from tests.kernel.launch import (
    CROWD,
    LINUX_DEFAULTS,
    NOBODY,
    OUR_MARK,
    OWN,
    SYSCTLS,
    crowd_subnet,
    event_burst,
    on,
    our_entries,
    packets_sent,
    requests,
    resolve_addresses,
    set_neighbours,
    table_limits,
)
from tests.kernel.subnet import FIRST, OTHER_PEER, PARTITION, PEER, SECOND
from tests.kernel.test_addresses import make_bond
from tests.kernel.test_package import POSTINST

ONE = FIRST.interface
MOVE_BOUND_S = 10
EVENT_S = 50e-6


def set_overhearing(guest, service, *, is_on):
    guest.run("rm /etc/rdma/ibacm_opts.cfg" if is_on else "echo overhear_arp no >/etc/rdma/ibacm_opts.cfg")
    service.command("reload")


@pytest.fixture
def acmd(guest, running):
    """The shared daemon. Turning overhearing off afterwards ends the test's launch, which must leave nothing."""
    yield running
    set_overhearing(guest, running, is_on=False)
    guest.wait_until(lambda: not our_entries(guest), 3)
    set_overhearing(guest, running, is_on=True)


def begin_launch(guest, own=FIRST.ipv4, interface=ONE, **how):
    """Sixteen made-up peers in the /24 of that address ask for it."""
    guest.run(requests(own, own.rpartition(".")[0] + ".200", 16, **how))
    guest.wait_until(lambda: our_entries(guest, interface)["NONE"] > 200, 1)


def entry(guest, ip, interface=ONE):
    return guest.run(f"ip neighbour show {ip} dev {interface} nud all")


def speak(guest, port, ip=None, interface=""):
    """That port asks for some other node, with that address as the sender."""
    guest.run(requests(NOBODY, ip or port.ipv4, own=True, port=port, interface=interface))
    guest.sleep(0.05)


def is_overheard(guest, ip, interface=ONE):
    return f"STALE proto {OUR_MARK}" in entry(guest, ip, interface)


def pings(guest, ip, port=FIRST):
    return guest.succeeds(on(port, f"busybox ping -c 1 -W 1 {ip}"))


def connected_lid(guest, subnet, serve, ip, owner):
    """The LID at which a stock client's messages arrive, with a server on the address's owner alone."""
    serve(owner, f"rdma_server -s {ip}")
    subnet.take_packets("rc")
    assert guest.run(f"rdma_client -s {ip}").endswith("rdma_client: end 0")
    (lid,) = {packet.dlid for packet in subnet.take_packets("rc") if packet.slid == FIRST.lid}
    return lid


def test_ten_thousand_peers_cost_few_broadcasts_and_an_address_that_moves_meanwhile_is_followed(
    guest, subnet, acmd, program, serve, cleanup
):
    """The address is among the last to get an entry, so all the others are swept before it."""
    cleanup.enter_context(crowd_subnet(guest))
    moving = str(CROWD - 10)
    guest.run(f"{OTHER_PEER.ip} address add {moving}/32 dev {OTHER_PEER.interface}")
    sent = packets_sent(guest)
    begun = guest.now()
    guest.run(f"{requests(OWN, CROWD, 50, 200)}; {requests(OWN, CROWD - 1)}; sleep 0.5")
    guest.run(requests(NOBODY, moving, own=True, port=OTHER_PEER))
    guest.run(f"{OTHER_PEER.ip} address delete {moving}/32 dev {OTHER_PEER.interface}")
    moved_at = guest.now()
    guest.run(f"{PEER.ip} address add {moving}/32 dev {PEER.interface}")

    guest.run(requests(NOBODY, CROWD, 10_000))
    assert resolve_addresses(guest, CROWD, 10_000).resolved == 10_000
    assert packets_sent(guest) - sent <= 200
    assert program.route(moving).leads(FIRST, OTHER_PEER) and program.route(moving).leads(FIRST, OTHER_PEER)

    # IP traffic makes the kernel doubt the entry, but it would keep it for 8 s more.
    guest.sleep(begun + 7 - guest.now())
    guest.run(f"ip neighbour replace {moving} dev {ONE} use")
    guest.sleep(moved_at + MOVE_BOUND_S - 0.1 - guest.now())
    assert program.route(moving).leads(FIRST, PEER) and not our_entries(guest)
    assert connected_lid(guest, subnet, serve, moving, PEER) == PEER.lid
    history = guest.call("exchange", "/run/acmd.sock", json.dumps({"command": "history"}))
    assert int(re.findall(rf"{ONE}: overhearing ARP gave (\d+) neighbour", history)[-1]) >= 9_900


@pytest.mark.parametrize("late_peer", ["new in a small launch", "known in a large launch"])
def test_a_peer_that_waits_for_our_reply_is_resolved_though_the_sa_is_stalled(guest, subnet, acmd, cleanup, late_peer):
    cleanup.enter_context(crowd_subnet(guest))
    subnet.set_sa(ignore=["acmd", "kernel"])
    assert not resolve_addresses(guest, FIRST.ipv4, 1, PEER).resolved, "outside a launch"
    with closing(Program(guest, on(OTHER_PEER, f"address_timer {FIRST.ipv4} 1 1"))) as peer:
        guest.wait_until(lambda: "STALE" in entry(guest, OTHER_PEER.ipv4))
        begin_launch(guest)
        assert peer.hear()["resolved"]
    if late_peer == "known in a large launch":
        guest.run(requests(OWN, CROWD, 300))
    else:
        guest.run(f"ip neighbour delete {PEER.ipv4} dev {ONE}")
    guest.sleep(5)  # The kernel by itself would have given the dummy address up by now.
    guest.run(f"{PEER.ip} neighbour flush all")
    late = resolve_addresses(guest, FIRST.ipv4, 1, PEER)
    assert late.resolved and late.seconds < 0.6


@pytest.mark.parametrize("own_address", ["known before", "heard last"])
def test_an_address_that_is_sent_from_another_port_is_not_kept(guest, subnet, acmd, serve, own_address):
    """The two peers stand for one host's two rails, of which each answers only for its own address."""
    if own_address == "known before":
        assert pings(guest, PEER.ipv4)
    begin_launch(guest)
    speak(guest, PEER, OTHER_PEER.ipv4)
    if own_address == "heard last":
        assert is_overheard(guest, OTHER_PEER.ipv4)
        speak(guest, PEER)
    assert connected_lid(guest, subnet, serve, OTHER_PEER.ipv4, OTHER_PEER) == OTHER_PEER.lid


def test_nothing_is_left_after_an_upgrade_a_kill_or_a_stop(guest, service):
    """What the host's own traffic has confirmed meanwhile stays, as the kernel's."""
    service.override("Restart=no")
    guest.run(f"ip neighbour add 10.0.1.60 dev {ONE} nud none protocol {OUR_MARK}")
    service.start()
    assert not our_entries(guest), "an earlier process's entry"
    for ending in (f"{POSTINST} 0.3.0", "systemctl kill --signal KILL acmd.service", "systemctl stop acmd.service"):
        service.start()
        guest.run(f"ip neighbour flush dev {ONE}; {OTHER_PEER.ip} neighbour flush all")
        begin_launch(guest)
        speak(guest, PEER)
        assert is_overheard(guest, PEER.ipv4) and pings(guest, OTHER_PEER.ipv4)
        guest.run(ending)
        guest.wait_until(lambda: service.show("ActiveState") != "deactivating" and not our_entries(guest), 5)
        assert not entry(guest, PEER.ipv4) and not entry(guest, "192.0.0.8")
        assert "REACHABLE" in entry(guest, OTHER_PEER.ipv4)


def test_an_administrators_entries_are_neither_overwritten_nor_swept(guest, acmd, kernel):
    hardware = guest.run(f"{OTHER_PEER.ip} -brief link show {OTHER_PEER.interface}").split()[2]
    kinds = ("nud permanent", "nud stale extern_learn", "nud stale managed")
    guest.run(f"for n in 62 65; do {OTHER_PEER.ip} address add 10.0.1.$n/32 dev {OTHER_PEER.interface}; done")

    def set_entries(first):
        for last, kind in enumerate(kinds, first):
            guest.run(f"ip neighbour replace 10.0.1.{last} dev {ONE} lladdr {hardware} {kind}")

    set_entries(60)
    begin_launch(guest)
    set_entries(63)  # These replace empty entries, and so keep acmd's mark.
    for ip in ("10.0.1.60", "10.0.1.63"):
        speak(guest, PEER, ip)
    set_overhearing(guest, acmd, is_on=False)
    guest.wait_until(lambda: our_entries(guest).total() == len(kinds), 3)
    set_overhearing(guest, acmd, is_on=True)
    for last, word in enumerate(("PERMANENT", "extern_learn", "managed") * 2, 60):
        assert word in entry(guest, f"10.0.1.{last}") and kernel.route(f"10.0.1.{last}").leads(FIRST, OTHER_PEER)
        guest.run(f"ip neighbour delete 10.0.1.{last} dev {ONE}")


def assert_ip_and_rdma_work(guest, kernel, source, heard, unheard, interface, peers_interface=""):
    """In a launch, with one peer that is overheard and one whose entry stays empty."""
    speak(guest, PEER, heard, peers_interface)
    assert is_overheard(guest, heard, interface) and "lladdr" not in entry(guest, unheard, interface)
    routes = [kernel.route(heard), kernel.route(unheard)]
    assert routes[0].leads(source, PEER) and routes[1].leads(source, OTHER_PEER)
    assert pings(guest, heard) and pings(guest, unheard)
    return routes


def test_a_bond_overhears(guest, acmd, kernel, cleanup):
    make_bond(guest, cleanup)
    guest.run(f"ip link set bond type bond active_slave {ONE}")
    begin_launch(guest, interface="bond")
    assert_ip_and_rdma_work(guest, kernel, FIRST, PEER.ipv4, OTHER_PEER.ipv4, "bond")
    guest.run(f"ip link set bond type bond active_slave {SECOND.interface}")
    guest.wait_until(lambda: kernel.route(PEER.ipv4).leads(SECOND, PEER), 2)


def test_a_child_partition_overhears_though_its_peers_have_other_addresses_on_the_parent(
    guest, subnet, acmd, kernel, cleanup
):
    children = {port: f"{port.interface}.{PARTITION:x}" for port in (FIRST, PEER, OTHER_PEER)}
    for port, child in children.items():
        guest.run(f"{port.ip} link add link {port.interface} name {child} type ipoib pkey {PARTITION:#x}")
        cleanup.callback(guest.run, f"{port.ip} link delete {child}")
        guest.run(f"{port.ip} address add 10.8.0.{port.lid}/24 dev {child}; {port.ip} link set {child} up")
        subnet.wait_for_carrier(port, child)
    assert pings(guest, PEER.ipv4)
    guest.run(requests("10.8.0.2", "10.8.0.200", 16, interface=children[PEER]))
    guest.wait_until(lambda: our_entries(guest, children[FIRST])["NONE"] > 200, 1)
    routes = assert_ip_and_rdma_work(guest, kernel, FIRST, "10.8.0.4", "10.8.0.5", children[FIRST], children[PEER])
    assert {route.pkey for route in routes} == {PARTITION} and not our_entries(guest, ONE)


@pytest.mark.parametrize("network", [1, 2], ids=["in one subnet", "in two subnets"])
def test_two_rails_overhear_at_once(guest, acmd, kernel, network):
    own, heard, unheard = (f"10.0.{network}.{last}" for last in (3, 14, 15))
    if network == 1:
        guest.run(f"ip address flush dev {SECOND.interface}; ip address add {own}/24 dev {SECOND.interface}")
        guest.run(f"for ip in {heard} {unheard}; do ip route add $ip dev {SECOND.interface}; done")
    guest.run(f"{PEER.ip} address add {heard}/24 dev {PEER.interface}")
    guest.run(f"{OTHER_PEER.ip} address add {unheard}/24 dev {OTHER_PEER.interface}")
    begin_launch(guest)
    begin_launch(guest, own, SECOND.interface)
    assert not entry(guest, own) and not entry(guest, FIRST.ipv4, SECOND.interface)
    assert_ip_and_rdma_work(guest, kernel, SECOND, heard, unheard, SECOND.interface)
    assert kernel.route(PEER.ipv4).leads(FIRST, PEER) and pings(guest, PEER.ipv4)


def test_addresses_behind_a_proxy_are_found_and_its_answer_for_the_dummy_address_is_swept(guest, acmd, kernel, cleanup):
    behind = ("10.0.1.70", "10.0.1.71")
    guest.run(f"{PEER.ip} link add behind type dummy; {PEER.ip} link set behind up")
    cleanup.callback(guest.run, f"{PEER.ip} link delete behind")
    guest.run(f"for ip in default {' '.join(behind)}; do {PEER.ip} route add $ip dev behind; done")
    settings = f"net.ipv4.conf.{PEER.interface}.proxy_arp={{0}} net.ipv4.conf.{PEER.interface}.forwarding={{0}}"
    guest.run(on(PEER, f"sysctl {settings.format(1)} net.ipv4.neigh.{PEER.interface}.proxy_delay=0"))
    cleanup.callback(guest.run, on(PEER, f"sysctl {settings.format(0)}"))
    begin_launch(guest)
    guest.wait_until(lambda: "REACHABLE" in entry(guest, "192.0.0.8"), 1)
    assert all(kernel.route(ip).leads(FIRST, PEER) for ip in (*behind, PEER.ipv4))
    assert pings(guest, PEER.ipv4) and kernel.route(OTHER_PEER.ipv4).leads(FIRST, OTHER_PEER)
    set_overhearing(guest, acmd, is_on=False)
    guest.wait_until(lambda: not our_entries(guest), 3)
    set_overhearing(guest, acmd, is_on=True)
    assert not entry(guest, "192.0.0.8") and all("REACHABLE" in entry(guest, ip) for ip in behind)


def test_a_slash_8_gets_only_the_blocks_in_use_and_keeps_its_broadcast_address(guest, acmd, kernel):
    for port in (FIRST, PEER, OTHER_PEER):
        guest.run(f"{port.ip} address add 11.255.255.{port.lid}/8 dev {port.interface}")
    begin_launch(guest, "11.255.255.2")
    assert our_entries(guest).total() <= 256 and not entry(guest, "11.255.255.255")
    assert_ip_and_rdma_work(guest, kernel, FIRST, "11.255.255.4", "11.255.255.5", ONE)


def test_with_linuxs_limits_a_first_ping_is_immediate_and_doctor_gives_the_sysctls(guest, subnet, acmd, cleanup):
    cleanup.enter_context(table_limits(guest, LINUX_DEFAULTS))
    cleanup.enter_context(crowd_subnet(guest))
    guest.run(f"{requests(OWN, CROWD, 50, 200)}; sleep 0.2; {requests(NOBODY, CROWD, 2000)}")
    assert entry(guest, "192.0.0.8") and our_entries(guest, ONE).total() == 1
    assert float(re.search(r"time=([\d.]+) ms", guest.run(f"busybox ping -c 1 -W 1 {OTHER_PEER.ipv4}"))[1]) < 50
    subnet.set_sa(ports=2000)
    findings = json.loads(guest.run("acmctl doctor --table --json", check=False))["findings"]
    remedies = " ".join(each["remedy"] for each in findings if each["check"] == "neighbours")
    settings = re.findall(r"(?m)^(net\S+) = (\d+)$", SYSCTLS.read_text())
    assert len(settings) == 2 and all(f"{name}={value}" in remedies for name, value in settings)


def test_a_node_in_no_job_sends_nothing_and_adds_nothing(guest, acmd, cleanup):
    cleanup.enter_context(crowd_subnet(guest))
    guest.run(f"sysctl net.ipv6.conf.{ONE}.disable_ipv6=1")  # IPv6 has announcements of its own to send.
    cleanup.callback(guest.run, f"sysctl net.ipv6.conf.{ONE}.disable_ipv6=0")
    guest.sleep(0.1)
    received = f"cat /sys/class/net/{ONE}/statistics/rx_packets"
    before = packets_sent(guest), int(guest.run(received))
    guest.run(f"{requests(NOBODY, CROWD, 2000)}; sleep 0.5")
    assert int(guest.run(received)) - before[1] >= 2000
    assert packets_sent(guest) == before[0] and not guest.run(f"ip -4 neighbour show dev {ONE} nud all")


def test_events_are_cheap_and_twenty_thousand_at_once_are_all_read_and_hold_up_no_hit(guest, running, cleanup):
    cleanup.enter_context(crowd_subnet(guest))
    set_overhearing(guest, running, is_on=False)
    cleanup.callback(set_overhearing, guest, running, is_on=True)
    pid = running.pid
    assert event_burst(guest, pid, set_neighbours(900, "reachable"), with_hits=False).cpu_s < 900 * EVENT_S
    assert event_burst(guest, pid, set_neighbours(900, "stale"), with_hits=False).cpu_s < 900 * EVENT_S
    # A deletion makes two events.
    assert 0 < event_burst(guest, pid, f"ip neighbour flush dev {ONE}", with_hits=False).cpu_s < 1800 * EVENT_S

    burst = event_burst(guest, pid, set_neighbours(20_000, "reachable"))
    assert burst.lost == 0 and burst.hits > 50 and burst.longest_hit_s < 0.02
    assert f"dgid: {PEER.gid}\n" in guest.run(f"ib_acme -f i -s {OWN} -d {CROWD + 19_999}")
