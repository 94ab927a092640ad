"""The real kernel's routes and neighbour table, as far as a machine without IPoIB shows them."""

import threading

import pytest
import trio
import trio.testing

from acmd.host.net.network import KernelNetwork
from acmd.host.net.rtnetlink import Rtnetlink
from acmd.wire import rtnetlink
from acmd.wire.address import IPV4, Address
from acmd.wire.format import Malformed
from acmd.wire.netlink import AttributeReader, Message, attribute
from acmd.wire.rtnetlink import LinkState, NextHop

LOOPBACK = Address.parse("127.0.0.1")


async def test_request_that_waits_for_the_kernels_lock_stalls_no_route_lookup(monkeypatch):
    lock_is_free = threading.Event()
    ask = Rtnetlink.ask
    tables = []

    def ask_under_lock(self, request):
        assert request.kind == rtnetlink.GET_ROUTE or lock_is_free.wait(10)
        return ask(self, request)

    async def read_table():
        tables.append(await network.neighbour_table(IPV4))

    monkeypatch.setattr(Rtnetlink, "ask", ask_under_lock)
    network = KernelNetwork()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(read_table)
        await trio.testing.wait_all_tasks_blocked()
        assert network.route(LOOPBACK).next_hop is NextHop.LOCAL and not tables
        lock_is_free.set()
    assert 0 < tables[0].limit < 1 << 31


async def test_links_are_read_from_the_kernel(nursery):
    network, read = KernelNetwork(), trio.Event()
    nursery.start_soon(network.watch, read.set, lambda *_: None)
    await read.wait()
    assert network.link(1).state is LinkState.UP  # The loopback interface always has this index.


@pytest.mark.parametrize(
    ("kind", "family", "flags", "expected"),
    [
        (rtnetlink.NEW_LINK, 0, 0x11043, (7, LinkState.UP)),
        (rtnetlink.NEW_LINK, 0, 0x1003, (7, LinkState.NO_CARRIER)),
        (rtnetlink.NEW_LINK, 0, 0x1002, (7, LinkState.DOWN)),
        (rtnetlink.DEL_LINK, 0, 0x1002, (7, LinkState.GONE)),
        (rtnetlink.DEL_LINK, 7, 0x11043, None),  # It has only left a bridge.
    ],
)
def test_link_states(kind, family, flags, expected):
    payload = rtnetlink.LINK.build(family=family, ifindex=7, flags=flags)
    assert rtnetlink.decode_link(Message(kind, 0, 0, payload)) == expected


def test_messages_of_one_length_and_unlike_layouts_are_each_read_right():
    reader = AttributeReader(0, 1, 2, 3)
    one, two, three = attribute(1, b"a"), attribute(2, b"bbbbb"), attribute(3, b"ccccc")
    for _ in range(2):
        assert reader.read(one + two) == (b"a", b"bbbbb", b"")
        assert reader.read(three + one) == (b"a", b"", b"ccccc")
        assert reader.read(attribute(1, b"aa") + attribute(9, b"other")) == (b"aa", b"", b"")
    with pytest.raises(Malformed):
        reader.read((one + two)[:-4])


@pytest.mark.parametrize("make", [rtnetlink.marked_request, rtnetlink.unmark_request, rtnetlink.delete_request])
def test_a_request_from_a_template_is_the_request_itself(make):
    for ifindex, ip in ((1, b"abcd"), (1, b"efgh"), (2, b"abcd"), (2, bytes(range(16)))):
        assert rtnetlink.encoded(make, ifindex, ip) == make(ifindex, ip).encode()
