"""The ACM multicast protocol, with stock ibacm and with acmd at the other end."""

import dataclasses
import random
import time
from pathlib import Path

import pytest

from tests.lab.client import NODELAY, SUCCESS, Client, dst, flood, lookup, path, resolve, src
from tests.lab.clock import hurried, skip_time
from tests.lab.daemons import ACMD, BIN, WITHOUT_PYVERBS, has_joined, start_acmd, start_ibacm
from tests.lab.fabric.nodes import hosts_file, node_ip
from tests.lab.programs import saquery, true_path
from tests.lab.tap import REPLY, Tap, peer_reply, peer_request
from tests.lab.waiting import becomes, stays, wait_for, within

each_route_prot = pytest.mark.parametrize("route_prot", ["sa", "acm"])
# A stock peer drops its first reply to a node that it overheard before that node's restart, so a retry is needed.
PROMPT_RETRIES = "timeout 300\n"


def assert_resolves(asker, peer, address, route_prot="sa"):
    """At the first request. Under `route_prot acm` the packet lifetime is the multicast group's, not the SA's."""
    found = lookup(asker, src(asker.name), dst(address))
    expected = true_path(asker, peer.number)
    assert found, f"{asker.name} did not resolve {address}"
    if route_prot == "acm":
        expected = dataclasses.replace(expected, packet_lifetime=found.packet_lifetime)
    assert found == expected


@pytest.mark.parametrize(("ours", "theirs"), [("sa", "sa"), ("acm", "acm"), ("sa", "acm"), ("acm", "sa")])
def test_acmd_and_ibacm_resolve_each_other(shared_fabric, ours, theirs):
    stock = start_ibacm(shared_fabric.host(2), f"route_prot {theirs}").host
    host = start_acmd(shared_fabric.host(1), f"route_prot {ours}", ready=has_joined).host
    for address in (host.name, host.ip, host.ip6):
        assert_resolves(stock, host, address, theirs)
    assert shared_fabric.sent(1, "path") == 0, "answering a peer must not cost the SA a query"
    for address in (stock.name, stock.ip, stock.ip6):
        assert_resolves(host, stock, address, ours)
    assert shared_fabric.sent(1, "path") == (ours == "sa")


@each_route_prot
@pytest.mark.parametrize("change", ["acmd restarts", "ibacm restarts", "acmd's LID changes", "ibacm's LID changes"])
def test_they_resolve_each_other_straight_after(fabric, route_prot, change):
    options = f"route_prot {route_prot}\n{PROMPT_RETRIES}"
    host, stock, overhearing = (fabric.host(number) for number in (1, 2, 3))
    start_ibacm(overhearing, options)
    ibacm = start_ibacm(stock, options)
    acmd = start_acmd(host, options, ready=has_joined)
    assert_resolves(host, stock, stock.ip, route_prot)
    assert_resolves(stock, host, host.ip, route_prot)

    if change == "acmd restarts":
        acmd.stop()
        start_acmd(host, options)
    elif change == "ibacm restarts":
        ibacm.stop()
        start_ibacm(stock, options)
    else:
        fabric.restart_sm(lids={1 if change.startswith("acmd") else 2: 100})
        for peer in (stock, overhearing):  # ibacm refuses everything until it has joined again
            wait_for(lambda peer=peer: has_joined(peer), "ibacm to join")

    for peer, address in [(stock, stock.ip), (stock, stock.ip6), (overhearing, overhearing.ip)]:
        assert_resolves(host, peer, address, route_prot)
    # ibacm never rechecks what it has cached, so it is asked for an address that is new to it.
    assert_resolves(stock, host, host.ip6, route_prot)


def test_min_mtu_and_min_rate_select_the_group(fabric):
    options = "min_mtu 1024\nmin_rate 5"
    stock = start_ibacm(fabric.host(2), options).host
    host = start_acmd(fabric.host(1), options, ready=has_joined).host
    assert_resolves(host, stock, stock.ip)
    assert_resolves(stock, host, host.ip6)
    expected = {"ff15:4001:ffff:5:300::", "ff15:4001:ffff:5:300:0:6163:6d64"}  # ibacm's, and that for shared tables
    becomes(lambda: {group["MGID"] for group in saquery(host, "MCMR") if "ff15" in group["MGID"]}, expected)


@pytest.mark.parametrize("old_owner", ["gives it up", "dies"])
def test_an_address_that_moves_resolves_to_its_new_node_within_10_s(shared_fabric, old_owner):
    moving = "198.18.77.77"
    asker, old, new = (start_acmd(shared_fabric.host(number), ready=has_joined) for number in (1, 2, 3))
    old.host.configure(f"address add {moving}/16 dev ib0")
    becomes(lambda: lookup(asker.host, dst(moving)), true_path(asker.host, 2))
    old.kill() if old_owner == "dies" else old.host.configure(f"address del {moving}/16 dev ib0")
    new.host.configure(f"address add {moving}/16 dev ib0")
    wait_for(lambda: lookup(new.host, src(moving), dst(moving)), "the new owner")
    skip_time(10)
    assert lookup(asker.host, dst(moving)) == true_path(asker.host, 3)


def test_an_address_in_use_is_rechecked_without_waking_every_node(shared_fabric):
    stock = start_ibacm(shared_fabric.host(2)).host
    host = start_acmd(shared_fabric.host(1), ready=has_joined).host
    expected = true_path(host, 2)
    assert lookup(host, dst(stock.ip)) == expected
    with hurried():
        stays(lambda: lookup(host, dst(stock.ip)), expected, 7)
    assert shared_fabric.sent(1, "multicast") == 1


def test_a_dead_address_delays_nothing_fails_in_bounded_time_and_is_tried_again(shared_fabric):
    alive = start_ibacm(shared_fabric.host(2)).host
    late = shared_fabric.host(3)
    host = start_acmd(shared_fabric.host(1), "resolve_depth 1\nsa_depth 1", ready=has_joined).host
    with Client(host, timeout_s=12) as waiting:
        waiting.send(resolve(dst(late.ip)))
        wait_for(lambda: shared_fabric.sent(1, "multicast"), "the query")
        assert within(1.5, lambda: lookup(host, dst(alive.ip))) == true_path(host, 2)
        assert waiting.receive().path is None
    start_ibacm(late)
    becomes(lambda: lookup(host, dst(late.ip)), true_path(host, 3), 4)


def test_a_flood_of_unknown_addresses_is_bounded(shared_fabric):
    stock = start_ibacm(shared_fabric.host(2)).host
    daemon = start_acmd(shared_fabric.host(1), PROMPT_RETRIES, ready=has_joined)
    host = daemon.host
    memory_mib = daemon.memory_mib()
    begun = time.monotonic()
    with Client(host) as client:
        assert SUCCESS not in flood(client, [dst(node_ip(n), NODELAY) for n in range(1000, 31000)])
    time.sleep(1)
    # The kernel's table holds 1,024 by default, for all interfaces together.
    assert len(host.run("ip", "neighbour", "show", "nud", "all").stdout.splitlines()) < 512
    assert shared_fabric.sent(1, "multicast") < 500 + 200 * (time.monotonic() - begun)
    assert daemon.memory_mib() - memory_mib < 32
    becomes(lambda: lookup(host, dst(stock.ip)), true_path(host, 2))


def test_a_failed_join_blocks_no_other_lookup_and_is_retried(shared_fabric):
    stock = start_ibacm(shared_fabric.host(2)).host
    shared_fabric.set_faults(refuse="join")
    host = start_acmd(shared_fabric.host(1), hosts=hosts_file([3])).host
    wait_for(lambda: shared_fabric.sent(1, "join"), "a join")
    assert within(1, lambda: lookup(host, dst(node_ip(3)))) == true_path(host, 3)
    assert within(1, lambda: lookup(host, path(dgid=4))) == true_path(host, 4)
    assert not shared_fabric.has_joined(1)
    shared_fabric.set_faults()
    becomes(lambda: lookup(host, dst(stock.ip)), true_path(host, 2))


def test_without_pyverbs_nothing_is_lost_and_nothing_is_warned_of(fabric):
    stock = start_ibacm(fabric.host(2)).host
    daemon = start_acmd(fabric.host(1), command=(*WITHOUT_PYVERBS, *ACMD), ready=has_joined)
    host = daemon.host
    assert "pyverbs" not in Path(f"/proc/{daemon.process.pid}/maps").read_text()
    assert lookup(stock, src(stock.name), dst(host.name)).dlid == host.lid
    assert lookup(host, src(host.name), dst(stock.name)) == true_path(host, 2)
    assert host.run(BIN / "acmctl", "check").returncode == 0
    assert "warning" not in daemon.log()


def test_forged_and_malformed_packets_change_nothing(shared_fabric):
    stock = start_ibacm(shared_fabric.host(2)).host
    daemon = start_acmd(shared_fabric.host(1), "timeout 200\nretries 0", ready=has_joined)
    host = daemon.host
    unowned = node_ip(77)
    chance = random.Random(1)
    assert_resolves(host, stock, stock.ip)
    with Tap(shared_fabric.host(6)) as tap:
        tap.send(peer_request("tap", host.ip, tid=99))
        lid, qpn, reply = tap.receive()
        assert (lid, reply[3], reply[15]) == (host.lid, REPLY, 99)

        # By unicast, so that the stock peer, which believes what it overhears, stays a fair witness.
        messages = [peer_request(claimed, host.ip) for claimed in (host.ip, host.name, stock.ip, stock.ip6, unowned)]
        messages += [peer_reply(tid) for tid in range(100)]
        messages += [peer_request("tap", host.ip)[:size] for size in range(0, 256, 5)]
        messages += [messages[0][:16] + chance.randbytes(240) for _ in range(200)] + [bytes(1000)]
        for message in messages:
            tap.send(message, lid, qpn)
        tap.send(peer_request("tap", host.ip, tid=98), lid, qpn)
        while tap.receive()[2][15] != 98:
            pass

    for address in (stock.ip, stock.ip6):
        assert_resolves(host, stock, address)
    for address in (host.ip, host.name):
        assert_resolves(host, host, address)
    assert lookup(host, dst(unowned)) is None
    assert daemon.log().count("\n") < 30
