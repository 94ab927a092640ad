"""The rule for overhearing ARP: what a launch is, which entries it gets, and how many."""

import pytest

from acmd.addresses.launch import LaunchRule, State, number_of, peers_in, room_in
from acmd.wire.address import Address
from acmd.wire.rtnetlink import InterfaceAddress, NeighbourTable


def ip(text):
    return number_of(Address.parse(text))


def own(text, ifindex=1, broadcast=None):
    address, prefix = text.split("/")
    return InterfaceAddress(ifindex, Address.parse(address), int(prefix), broadcast and Address.parse(broadcast))


def test_eight_neighbours_in_three_seconds_are_a_launch_and_each_block_is_named_once():
    rule = LaunchRule()
    assert not any(rule.gained(ip(f"10.0.{n % 2}.{n}"), n * 0.4) for n in range(7))
    assert rule.gained(ip("10.0.7.1"), 3) == [ip("10.0.0.0")]
    assert rule.gained(ip("10.0.1.9"), 4) == [ip("10.0.1.0")]
    assert rule.gained(ip("10.0.1.10"), 4) == []
    assert not any(rule.overheard(5) for _ in range(21))
    assert rule.overheard(5) == [ip("10.0.7.0")]  # With 32 neighbours, one is enough for a block.
    assert rule.gained(ip("10.0.8.2"), 11) == [ip("10.0.8.0")]
    assert (rule.state, rule.sweep_at) == (State.OVERHEARING, 12)


def test_a_trickle_or_one_neighbour_that_keeps_returning_is_no_launch():
    rule = LaunchRule()
    assert not any(rule.gained(ip("10.0.0.0") + n, n * 0.43) for n in range(1000))
    assert not any(rule.gained(ip("10.0.0.1"), 1000) for _ in range(100))
    assert rule.state is State.QUIET


def test_a_launch_that_outlasts_the_sweep_is_detected_anew():
    rule = LaunchRule()
    for now in (0, 9):
        assert [rule.gained(ip("10.0.0.1") + n, now) for n in range(8)] == [[]] * 7 + [[ip("10.0.0.0")]]
        assert rule.sweep_at == now + 9
        for _ in range(256):
            rule.overheard(now + 8)
        rule.end()


def test_a_small_launch_raises_the_threshold_only_while_neighbours_keep_coming():
    rule = LaunchRule()
    for now, needed in ((0, 8), (4, 16), (8, 32), (14, 8)):
        for n in range(needed):
            assert rule.state is State.QUIET
            rule.gained(ip("10.0.0.1") + n, now)
        assert rule.state is State.OVERHEARING
        rule.end()


@pytest.mark.parametrize(
    ("addresses", "first", "last", "but"),
    [
        ([own("10.0.0.1/8")], 0, 255, []),
        ([own("10.0.5.9/24")], 1, 254, [9]),
        ([own("10.0.5.70/26")], 65, 126, [70]),
        ([own("10.0.0.1/16", broadcast="10.0.5.255")], 0, 254, []),
        ([own("10.0.0.1/16"), own("10.0.5.9/16", ifindex=2)], 0, 255, [9]),
        ([own("10.0.5.9/32")], 0, -1, []),
        ([own("10.0.6.1/24"), own("10.0.5.1/24", ifindex=2)], 0, -1, []),
    ],
)
def test_only_addresses_that_a_peer_can_have_get_an_entry(addresses, first, last, but):
    block = ip("10.0.5.0")
    assert peers_in(block, 1, addresses) == [block + n for n in range(first, last + 1) if n not in but]


@pytest.mark.parametrize(
    ("soft_limit", "limit", "most"), [(512, 1024, 0), (32768, 65536, 32256), (2048, 65536, 2048), (8192, 8192, 3584)]
)
def test_most_of_the_table_is_left_to_the_host(soft_limit, limit, most):
    assert room_in(NeighbourTable(100, soft_limit, limit, 0, "")) == most - 100


@pytest.mark.parametrize(("neighbours", "announces"), [(255, False), (256, True)])
def test_only_a_large_launch_is_announced_after_neighbours_have_stopped_coming(neighbours, announces):
    rule = LaunchRule()
    for number in range(neighbours):
        rule.gained(ip("10.0.0.0") + number, 0)
    assert rule.should_announce(2)
    assert rule.should_announce(8) == announces
