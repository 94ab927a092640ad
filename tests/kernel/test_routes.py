"""The kernel's own rdma_resolve_addr, with no daemon, is the judge of what acmd makes of routes and neighbours."""

import errno
import json
from contextlib import closing
from typing import NamedTuple

import pytest

from tests.kernel.clients import RdmaProgram
from tests.kernel.subnet import FIRST, OTHER_PEER, PEER, SECOND, Port
from tests.kernel.test_addresses import getaddrinfo_paths  # noqa: F401

AT_ONCE_S = 0.05
ONE = FIRST.interface
TWO = SECOND.interface


class Form(NamedTuple):
    """A way to write a route or a neighbour. PEER answers for every destination, so only the form decides."""

    name: str
    commands: list[str]
    source: str | None
    dest: str
    leaves_by: Port | None  # None: the kernel finds no peer
    arrives_at: Port = PEER


def source_routing(own: str, network: str, table: int, how: str) -> list[str]:
    """As on a multi-rail node. `ip` takes the family of a rule from its address only when it is told to."""
    family = "-6" if ":" in own else "-4"
    return [
        f"address add {own}/{network.partition('/')[2]} dev {ONE} noprefixroute",
        f"route add {network} {how} table {table}",
        f"{family} rule add from {own} table {table} priority 100",
    ]


def forms(other_hardware: str) -> list[Form]:
    gateway = f"via {PEER.ipv4} dev {ONE}"
    default = [f"route add 10.31.0.0/16 {gateway}", f"route add fd31:1::/48 via {PEER.ipv6}"]
    return [
        Form("another table", default + source_routing("10.31.1.2", "10.31.1.0/24", 101, f"dev {ONE}"),
             "10.31.1.2", "10.31.1.4", FIRST),
        Form("another table, IPv6", source_routing("fd31:1::2", "fd31:1::/64", 101, f"dev {ONE}"),
             "fd31:1::2", "fd31:1::4", FIRST),
        Form("another table, but no source", [], None, "10.31.1.5", None),
        Form("another table, IPv6 with no source", source_routing("fd31:2::2", "fd31:2::/64", 101, f"dev {ONE}"),
             None, "fd31:2::4", FIRST),
        Form("a gateway in another table",
             [f"route add 10.31.2.0/24 dev {ONE}", *source_routing("10.31.2.2", "10.31.2.0/24", 102, gateway)],
             "10.31.2.2", "10.31.2.4", None),
        Form("a source with no route", [], SECOND.ipv4, "10.32.0.4", SECOND),
        Form("a source with no route, IPv6", [], SECOND.ipv6, "fd31:3::4", None),
        Form("multipath", [f"route add 10.32.1.0/24 nexthop {gateway} nexthop dev {TWO}"],
             SECOND.ipv4, "10.32.1.4", SECOND),
        Form("multipath, by the gateway", [], FIRST.ipv4, "10.32.1.5", None),
        Form("a nexthop object", [f"nexthop add id 1 dev {TWO}", "route add 10.32.2.0/24 nhid 1"],
             None, "10.32.2.4", SECOND),
        Form("a nexthop object with a gateway", [f"nexthop add id 2 {gateway}", "route add 10.32.3.0/24 nhid 2"],
             None, "10.32.3.4", None),
        Form("an onlink gateway", [f"route add 10.32.4.0/24 via 10.32.4.1 dev {ONE} onlink"], None, "10.32.4.4", None),
        Form("an IPv6 gateway", [f"route add 10.32.5.0/24 via inet6 {PEER.ipv6} dev {ONE}"], None, "10.32.5.4", None),
        Form("the other port's source", [f"route add 10.32.6.0/24 dev {TWO} src {FIRST.ipv4}"],
             None, "10.32.6.4", SECOND),
        Form("a source on lo", ["address add 10.33.0.1/32 dev lo", f"route add 10.32.7.0/24 dev {TWO} src 10.33.0.1"],
             None, "10.32.7.4", SECOND),
        Form("unreachable", ["route add unreachable 10.32.8.0/24"], None, "10.32.8.4", None),
        Form("unreachable, from a source", [], FIRST.ipv4, "10.32.8.5", FIRST),
        Form("a permanent neighbour", [f"neighbour add 10.0.1.70 lladdr {other_hardware} dev {ONE} nud permanent"],
             None, "10.0.1.70", FIRST, OTHER_PEER),
        Form("a NOARP neighbour", [f"neighbour add 10.0.1.71 lladdr {other_hardware} dev {ONE} nud noarp"],
             None, "10.0.1.71", FIRST, OTHER_PEER),
        Form("link-local", [], FIRST.ipv6, f"fe80::31%{ONE}", FIRST),
    ]  # fmt: skip


def hardware_address(guest, port):
    return guest.run(f"{port.ip} -brief link show {port.interface}").split()[2]


def ends(route):
    return None if route.errno else (route.slid, route.dgid)


def ask(program, form, call):
    program.use_source(form.source)
    return call(form.dest)


def acmds_answer(guest, program, form):
    """With a source, rdma_getaddrinfo gets only what is at hand. So ib_acme, which waits, has it looked up first."""
    if form.source:
        guest.run(f"ib_acme -f i -s {form.source} -d {form.dest.partition('%')[0]}", check=False)
    return ask(program, form, program.getaddrinfo)


def without_daemon(guest, *calls):
    """The outcome of each call, in a program of its own: librdmacm looks for the daemon only once."""
    with closing(RdmaProgram(guest)) as alone:
        return [call(alone) for call in calls]


def test_every_form_of_route_and_neighbour_gives_the_kernels_own_answer(guest, service, program, cleanup):
    cases = forms(hardware_address(guest, OTHER_PEER))
    cleanup.callback(
        guest.run,
        "ip rule flush priority 100; ip -6 rule flush priority 100; ip nexthop flush\n"
        "ip route delete unreachable 10.32.8.0/24; ip address delete 10.33.0.1/32 dev lo; ip neighbour flush nud all",
        check=False,
    )
    guest.run("\n".join(f"ip {command}" for form in cases for command in form.commands))
    owned = [form.dest.partition("%")[0] for form in cases]
    guest.run(f"for ip in {' '.join(owned)}; do echo address add $ip dev {PEER.interface}; done | {PEER.ip} -batch -")
    expected = {form.name: form.leaves_by and (form.leaves_by.lid, form.arrives_at.gid) for form in cases}
    with closing(RdmaProgram(guest)) as alone:
        assert {form.name: ends(ask(alone, form, alone.route)) for form in cases} == expected

    guest.run("ip neighbour flush all")
    service.configure("getaddrinfo_paths yes", "timeout 300", "retries 0")  # so that each failure is soon over
    service.start()
    answers = {form.name: acmds_answer(guest, program, form) for form in cases}
    assert {name: ends(route) for name, route in answers.items()} == expected
    # By now the kernel has bound the connection to a port, and a path from another would be of no use to it.
    reached = [form for form in cases if form.leaves_by]
    assert [form.name for form in reached if ends(ask(program, form, program.route)) != expected[form.name]] == []


def test_a_source_in_a_vrf_uses_its_table(guest, subnet, running, program, cleanup):
    guest.run(f"ip link add rail type vrf table 7; ip link set rail up; ip link set {ONE} master rail")
    cleanup.callback(guest.run, "ip link delete rail")
    subnet.wait_for_carrier(FIRST, ONE)
    guest.run(f"ip route add {OTHER_PEER.ipv4} via {PEER.ipv4} dev {ONE} table 7")
    program.use_source(FIRST.ipv4)
    guest.run(f"ib_acme -f i -s {FIRST.ipv4} -d {PEER.ipv4}")
    assert program.getaddrinfo(PEER.ipv4).leads(FIRST, PEER)
    assert program.getaddrinfo(OTHER_PEER.ipv4).errno == errno.ENODATA


@pytest.mark.usefixtures("getaddrinfo_paths")
def test_a_new_rule_ends_a_memoized_answer_at_once(guest, program, cleanup):
    guest.run(f"ip route add default via {OTHER_PEER.ipv4} table 101")
    for _ in range(3):
        assert program.getaddrinfo(PEER.ipv4).leads(FIRST, PEER)
    guest.run(f"ip rule add to {PEER.ipv4} table 101 priority 100")
    cleanup.callback(guest.run, "ip rule flush priority 100")
    assert program.getaddrinfo(PEER.ipv4).errno == errno.ENODATA


def test_librdmacm_is_not_stalled_where_it_would_not_be_with_no_daemon(guest, service, program):
    nobody = "10.0.1.99"
    behind_gateway = "198.51.100.7"
    guest.run(f"ip route add 198.51.100.0/24 via {OTHER_PEER.ipv4}")
    calls = (
        lambda program: program.getaddrinfo(nobody),
        lambda program: program.getaddrinfo(behind_gateway),
        lambda program: program.route(PEER.ipv4),
    )
    without_daemon(guest, calls[-1])
    guest.run(f"{PEER.ip} link set {PEER.interface} down")
    down_at = guest.now()
    alone = without_daemon(guest, *calls)
    assert [ends(route) for route in alone] == [None, None, (FIRST.lid, PEER.gid)]
    assert max(route.seconds for route in alone) < AT_ONCE_S

    service.start()
    guest.sleep(max(0, down_at + 12 - guest.now()))
    served = [call(program) for call in calls]
    assert [ends(route) for route in served] == [ends(route) for route in alone]
    assert max(route.seconds for route in served[:2]) < AT_ONCE_S
    assert served[2].seconds < 3 * AT_ONCE_S  # this one waits for acmd's echo, but in the kernel
    program.use_source(FIRST.ipv4)
    assert program.getaddrinfo(nobody).seconds < AT_ONCE_S
    assert guest.run(f"ip neighbour show {nobody}") == ""


@pytest.mark.usefixtures("getaddrinfo_paths")
def test_confirming_a_neighbour_leaves_its_flags_alone(guest, program):
    hardware = hardware_address(guest, PEER)
    guest.run(f"ip neighbour replace {PEER.ipv4} lladdr {hardware} dev {ONE} nud stale router")
    guest.run(f"ip neighbour replace 10.0.1.70 lladdr {hardware} dev {ONE} nud stale extern_learn")
    guest.run(f"{PEER.ip} address add 10.0.1.71/32 dev {PEER.interface}")
    guest.run(f"ip neighbour add 10.0.1.71 lladdr {hardware} dev {ONE} nud stale managed")
    for ip in (PEER.ipv4, "10.0.1.70", "10.0.1.71"):
        assert program.getaddrinfo(ip).leads(FIRST, PEER)
    assert "router REACHABLE" in guest.run(f"ip neighbour show {PEER.ipv4}")
    assert "extern_learn" in guest.run("ip neighbour show 10.0.1.70")
    assert "managed" in guest.run("ip neighbour show 10.0.1.71")


def neighbour_table_overflows(guest):
    names, *rows = (line.split() for line in guest.run("cat /proc/net/stat/arp_cache").splitlines())
    return sum(int(row[names.index("table_fulls")], 16) for row in rows)


@pytest.mark.usefixtures("getaddrinfo_paths")
def test_more_live_addresses_than_the_neighbour_table_holds(guest, program, cleanup):
    limit = "/proc/sys/net/ipv4/neigh/default/gc_thresh3"
    cleanup.callback(guest.run, f"echo {guest.run(f'cat {limit}')} >{limit}")
    guest.run(f"echo 1024 >{limit}")
    guest.run(f"ip route add 10.40.0.0/16 dev {ONE}; {PEER.ip} route add local 10.40.0.0/16 dev {PEER.interface}")
    overflows = neighbour_table_overflows(guest)
    asking = "for a in $(seq 6); do for b in $(seq 200); do echo info 10.40.$a.$b; done; done | rdma_program"
    routes = [json.loads(line) for line in guest.run(asking, timeout_s=120).splitlines()]
    assert [route["dgid"] for route in routes] == [PEER.gid] * 1200
    assert neighbour_table_overflows(guest) == overflows
    assert int(guest.run("ip -4 neighbour show nud reachable | wc -l")) <= 1024 * 5 / 8
    assert program.getaddrinfo("10.40.1.1").leads(FIRST, PEER)

    # With no entries of our own to give up, a full table is not the peer's fault.
    guest.run("ip neighbour flush all")
    hardware = hardware_address(guest, PEER)
    filling = f"for b in $(seq 30); do echo neighbour add 10.40.9.$b lladdr {hardware} dev {ONE} nud reachable; done"
    guest.run(f"{filling} | ip -batch -; echo 32 >{limit}")
    assert "raise net.ipv4.neigh.default.gc_thresh3" in guest.run("acmctl resolve 10.40.8.1", check=False)
    assert guest.run("ip -4 neighbour show nud reachable | wc -l") == "30"
