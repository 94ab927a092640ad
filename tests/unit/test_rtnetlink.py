"""The real kernel's routes and neighbour table, as far as a machine without IPoIB shows them."""

import threading

import trio
import trio.testing

from acmd.host.net.network import KernelNetwork
from acmd.host.net.rtnetlink import Rtnetlink
from acmd.wire import rtnetlink
from acmd.wire.address import IPV4, Address
from acmd.wire.rtnetlink import NextHop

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
