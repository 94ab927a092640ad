"""Stock librdmacm resolves IPoIB peers that run no daemon, while addresses come, go and move."""

import errno

import pytest

from tests.kernel.subnet import FIRST, OTHER_PEER, PARTITION, PEER, SECOND

pytestmark = pytest.mark.usefixtures("getaddrinfo_paths")
MOVE_BOUND_S = 10
PROBE_S = 3  # The kernel tries the old owner for so long, and librdmacm is refused meanwhile.


@pytest.fixture
def getaddrinfo_paths(guest, running):
    """With this option rdma_getaddrinfo waits for acmd, and so shows what acmd itself makes of an address."""
    guest.run("echo getaddrinfo_paths yes >/etc/rdma/ibacm_opts.cfg")
    running.command("reload")
    yield
    guest.run("rm /etc/rdma/ibacm_opts.cfg")
    running.command("reload")


@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
def test_a_peer_with_no_daemon_is_resolved_and_its_af_ib_result_needs_no_arp_and_no_sa(guest, subnet, program, family):
    route = program.getaddrinfo(getattr(PEER, family))
    assert route.leads(FIRST, PEER) and route.seconds < 0.2

    guest.run(f"ip neighbour flush dev {FIRST.interface}")
    subnet.take_path_queries()
    subnet.set_sa(ignore=["acmd", "kernel"])
    assert program.follow("resolve").leads(FIRST, PEER)
    assert program.follow("set").leads(FIRST, PEER)  # rdma_set_option(RDMA_OPTION_IB_PATH)
    assert getattr(PEER, family) not in guest.run("ip neighbour")
    assert subnet.take_path_queries() == []


def test_own_addresses_resolve_without_the_sa(subnet, program):
    subnet.set_sa(ignore=["acmd", "kernel"])
    for port in (FIRST, SECOND):
        for ip in (port.ipv4, port.ipv6):
            assert program.getaddrinfo(ip).leads(port, port, sl=0)


def test_a_link_local_peer_is_resolved(guest):
    own, peer = (
        guest.run(f"{port.ip} -brief address show {port.interface} scope link").split()[2].removesuffix("/64")
        for port in (FIRST, PEER)
    )
    assert f"dgid: {PEER.gid}\n" in guest.run(f"ib_acme -f i -s {own} -d {peer}")


@pytest.mark.parametrize("made_by", ["netlink", "sysfs"])
def test_a_child_interface_gives_its_partition(guest, subnet, program, cleanup, made_by):
    for port in (FIRST, PEER):
        child = f"{port.interface}.{PARTITION:x}"
        if made_by == "sysfs" and port is FIRST:
            guest.run(f"echo {PARTITION:#x} >/sys/class/net/{port.interface}/create_child")
            cleanup.callback(guest.run, f"echo {PARTITION:#x} >/sys/class/net/{port.interface}/delete_child")
        else:
            guest.run(f"{port.ip} link add link {port.interface} name {child} type ipoib pkey {PARTITION:#x}")
            cleanup.callback(guest.run, f"{port.ip} link delete {child}")
        guest.run(f"{port.ip} address add 10.8.0.{port.lid}/24 dev {child}; {port.ip} link set {child} up")
        subnet.wait_for_carrier(port, child)
    route = program.getaddrinfo(f"10.8.0.{PEER.lid}")
    assert route.leads(FIRST, PEER) and route.pkey == PARTITION
    assert program.follow("set").pkey == PARTITION
    assert program.getaddrinfo(PEER.ipv4).pkey == 0xFFFF


def make_bond(guest, cleanup):
    guest.run("modprobe bonding max_bonds=0; ip link add bond type bond mode active-backup miimon 100")
    cleanup.callback(guest.run, "ip link delete bond")
    for port in (FIRST, SECOND):
        guest.run(f"for change in down 'master bond'; do ip link set {port.interface} $change; done")
        guest.run(f"ip address flush dev {port.interface}")
    guest.run(f"ip address add {FIRST.ipv4}/24 dev bond; ip link set bond up")
    guest.sleep(0.5)


def test_a_bond_resolves_from_whichever_port_is_active(guest, subnet, program, cleanup):
    make_bond(guest, cleanup)
    for port in (FIRST, SECOND):
        guest.run(f"ip link set bond type bond active_slave {port.interface}")
        guest.wait_until(lambda port=port: program.getaddrinfo(PEER.ipv4).leads(port, PEER), 1)


def test_a_labelled_address_comes_moves_to_the_other_port_and_goes(guest, program):
    own, peer = "10.9.0.1", "10.9.0.4"
    guest.run(f"{PEER.ip} address add {peer}/24 dev {PEER.interface}")
    assert program.getaddrinfo(peer).errno
    for port in (FIRST, SECOND):
        guest.run(f"ip address add {own}/24 dev {port.interface} label {port.interface}:extra")
        assert program.getaddrinfo(peer).leads(port, PEER)
        assert program.getaddrinfo(own).leads(port, port, sl=0)
        guest.run(f"ip address delete {own}/24 dev {port.interface}")
        assert program.getaddrinfo(peer).errno and program.getaddrinfo(own).errno


def test_a_change_of_route_changes_the_source(guest, program):
    for _ in range(3):
        assert program.getaddrinfo(PEER.ipv4).leads(FIRST, PEER)
    guest.run(f"{PEER.ip} route add default dev {PEER.interface}; ip route add {PEER.ipv4} dev {SECOND.interface}")
    guest.wait_until(lambda: program.getaddrinfo(PEER.ipv4).leads(SECOND, PEER), MOVE_BOUND_S)


def test_addresses_added_while_acmd_could_not_keep_up_are_all_found(guest, running, program):
    pid = running.pid
    adding = "for a in $(seq 0 11); do for b in $(seq 250); do echo address add 10.20.$a.$b dev ib2; done; done"
    guest.run(f"kill -STOP {pid}; {adding} | ip -batch -; kill -CONT {pid}")
    guest.wait_until(lambda: program.getaddrinfo("10.20.11.250").leads(SECOND, SECOND, sl=0))
    assert program.getaddrinfo("10.20.0.1").leads(SECOND, SECOND, sl=0)


@pytest.mark.parametrize("ip", ["10.0.1.50/24", "fd00:1::50/64"])
def test_an_ip_that_moves_to_another_node_unannounced_is_followed(guest, program, ip):
    address = ip.partition("/")[0]
    guest.run(f"{PEER.ip} address add {ip} dev {PEER.interface}")
    assert program.getaddrinfo(address).leads(FIRST, PEER)
    guest.run(f"{PEER.ip} address delete {ip} dev {PEER.interface}")
    guest.run(f"{OTHER_PEER.ip} address add {ip} dev {OTHER_PEER.interface}")
    moved_at = guest.now()

    def is_followed():
        is_overdue = guest.now() > moved_at + MOVE_BOUND_S
        route = program.getaddrinfo(address)
        assert route.seconds < 0.3 and not (is_overdue and route.dlid == PEER.lid)
        return route.leads(FIRST, OTHER_PEER)

    guest.wait_until(is_followed, MOVE_BOUND_S + PROBE_S + 0.5)


def test_an_ip_that_moved_while_nobody_asked_is_not_answered_with_its_old_node(guest, running, program, cleanup):
    """The kernel finds the second one while acmd is stalled, so its event is no longer as fresh as it says."""
    ips = ("10.0.1.50", "10.0.1.51")
    for ip in ips:
        guest.run(f"{PEER.ip} address add {ip}/32 dev {PEER.interface}")
    assert program.getaddrinfo(ips[0]).leads(FIRST, PEER)
    pid = running.pid
    guest.run(f"kill -STOP {pid}")
    cleanup.callback(guest.run, f"kill -CONT {pid}")
    guest.run(f"ip neighbour add {ips[1]} dev {FIRST.interface} use")
    guest.wait_until(lambda: "REACHABLE" in guest.run(f"ip neighbour show {ips[1]}"))
    for ip in ips:
        guest.run(f"{PEER.ip} address delete {ip}/32 dev {PEER.interface}")
        guest.run(f"{OTHER_PEER.ip} address add {ip}/32 dev {OTHER_PEER.interface}")
    guest.sleep(MOVE_BOUND_S)
    guest.run(f"kill -CONT {pid}")
    guest.sleep(0.1)
    assert PEER.lid not in [program.getaddrinfo(ip).dlid for ip in ips]


def test_a_gateways_entry_is_never_used(guest, program):
    guest.run(f"ip route add 198.51.100.0/24 via {PEER.ipv4}; ip route add fd00:99::/64 via {PEER.ipv6}")
    # The gateway even answers ARP for this one.
    guest.run(f"{PEER.ip} address add 198.51.100.7/32 dev {PEER.interface}")
    for gateway, behind in ((PEER.ipv4, "198.51.100.7"), (PEER.ipv6, "fd00:99::7")):
        assert program.getaddrinfo(gateway).leads(FIRST, PEER)
        assert program.getaddrinfo(behind).errno == errno.ENODATA


def test_another_interfaces_entry_is_never_used_and_a_dead_address_is_tried_again(guest, program):
    ip, hardware = "10.0.1.60", guest.run(f"{OTHER_PEER.ip} -brief link show {OTHER_PEER.interface}").split()[2]
    guest.run(f"ip neighbour add {ip} lladdr {hardware} dev {SECOND.interface} nud permanent")
    assert program.getaddrinfo(ip).errno == errno.ENODATA
    guest.run(f"{PEER.ip} address add {ip}/24 dev {PEER.interface}")
    guest.wait_until(lambda: program.getaddrinfo(ip).leads(FIRST, PEER), 5)


def test_roce_ethernet_and_loopback_addresses_are_refused_at_once(guest, program, cleanup):
    guest.run("modprobe -a crc32_generic rdma_rxe; ip link add roce type dummy")
    cleanup.callback(guest.run, "ip link delete roce")
    guest.run("ip address add 192.0.2.1/24 dev roce; ip link set roce up; rdma link add rxe0 type rxe netdev roce")
    guest.sleep(1)  # acmd looks at the new adapter
    for ip in ("192.0.2.1", "192.0.2.2", "127.0.0.1", "::1"):
        route = program.getaddrinfo(ip)
        assert route.errno == errno.ENODATA and route.seconds < 0.05
    assert program.getaddrinfo(PEER.ipv4).leads(FIRST, PEER)
    assert '"errno": 0,' in guest.run("echo route 192.0.2.1 7471 | rdma_program")
    guest.run("rdma link delete rxe0", timeout_s=5)  # rxe waits for every process that has it open
