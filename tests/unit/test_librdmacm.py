"""librdmacm never waits where acmd hears the kernel, unless the kernel could not do the lookup."""

import socket

import pytest
import trio

from acmd.sim.model import node_gid, node_ip
from acmd.wire import acm
from acmd.wire.address import Address
from acmd.wire.ib import gid_text
from tests.unit.rig import Stopwatch, by_gid, by_ip, ip_request, path_in, path_request


def route_request(number, source=None):
    """What rdma_resolve_route sends."""
    entries = acm.address_entry(acm.SOURCE, source or node_ip(1)) + acm.address_entry(acm.DEST, node_ip(number))
    return acm.encode_message(acm.RESOLVE, entries)


def af_ib_request(number):
    return path_request(sgid=node_gid(1), dgid=node_gid(number))


@pytest.fixture
async def start_with_kernel(start, cleanup):
    async def start_with_kernel(options="", **more):
        _, ours = map(cleanup.enter_context, socket.socketpair(type=socket.SOCK_DGRAM))
        ours.setblocking(False)
        return await start(options, netlink=ours, **more)

    return start_with_kernel


@pytest.fixture
async def rig(start_with_kernel):
    return await start_with_kernel()


async def ask(rig, request, name="ibacm.sock"):
    return path_in(await (await rig.connect(name)).ask(request))


async def assert_refused_at_no_cost(rig, request):
    before = rig.subnet.traffic.copy(), rig.sa_requests
    watch = Stopwatch()
    assert await ask(rig, request) is None and watch.seconds == 0
    await trio.sleep(5)
    assert (rig.subnet.traffic, rig.sa_requests) == before


@pytest.mark.parametrize("request_for", [route_request, af_ib_request])
async def test_a_path_that_is_at_hand_is_given(rig, request_for, autojump_clock):
    await rig.resolve(by_ip(5))
    await rig.resolve(by_gid(5))
    assert (await ask(rig, request_for(5))).dlid == rig.lid(5)


@pytest.mark.parametrize("request_for", [route_request, af_ib_request])
async def test_a_path_that_needs_the_sa_is_refused(rig, request_for, autojump_clock):
    await rig.host.network.solicit(1, node_ip(5))
    await trio.sleep(1)
    await assert_refused_at_no_cost(rig, request_for(5))


async def test_an_address_that_needs_arp_is_refused(rig, autojump_clock):
    await rig.resolve(by_gid(5, pkey=0xFFFF))
    await assert_refused_at_no_cost(rig, route_request(5))


async def test_a_path_that_needs_an_echo_is_refused(rig, autojump_clock):
    await rig.resolve(by_ip(5))
    await trio.sleep(12)
    watch = Stopwatch()
    assert await ask(rig, route_request(5)) is None and watch.seconds == 0


async def test_an_old_neighbour_is_taken_as_it_is(rig, autojump_clock):
    await rig.resolve(by_ip(5))
    await trio.sleep(60)
    await rig.as_kernel(by_gid(5, pkey=0xFFFF))
    arps = rig.subnet.traffic["arp"]
    assert (await ask(rig, route_request(5))).dlid == rig.lid(5)
    await trio.sleep(5)
    assert rig.subnet.traffic["arp"] == arps


@pytest.mark.parametrize("number", [1, 5], ids=["own", "peer"])
async def test_getaddrinfo_gets_no_path_without_a_source(rig, number, autojump_clock):
    await rig.resolve(by_ip(number))
    await assert_refused_at_no_cost(rig, ip_request(number))


async def test_an_option_gives_getaddrinfo_its_path(start_with_kernel, autojump_clock):
    rig = await start_with_kernel("getaddrinfo_paths yes")
    assert (await ask(rig, ip_request(5))).dlid == rig.lid(5)


async def test_an_address_that_only_the_hosts_file_knows_is_waited_for(start_with_kernel, autojump_clock):
    hosts = {"hosts": f"{node_ip(5)} {gid_text(node_gid(5))}"}
    rig = await start_with_kernel("addr_preload acm_hosts\naddr_data_file {dir}/hosts", files=hosts)
    assert (await ask(rig, route_request(5))).dlid == rig.lid(5)
    assert rig.subnet.traffic["arp"] == 0


async def test_a_source_that_is_on_no_interface_is_waited_for(start_with_kernel, autojump_clock):
    own = Address.parse("10.9.9.1")
    rig = await start_with_kernel("support_ips_in_addr_cfg 1", files={"ibacm_addr.cfg": f"{own} sim0 1 default"})
    assert (await ask(rig, route_request(5, own))).dlid == rig.lid(5)


async def test_an_address_beyond_the_reach_of_arp_is_waited_for(rig, autojump_clock):
    rig.host.network.behind_gateway.add(node_ip(5))
    assert (await ask(rig, route_request(5))).dlid == rig.lid(5)


@pytest.mark.parametrize("hint", [{"pkey": 0xFFFF}, {"service_id": 7}, {"reversible": True}])
async def test_a_path_that_the_caller_describes_is_waited_for(rig, hint, autojump_clock):
    assert (await ask(rig, path_request(dgid=node_gid(5), **hint))).dlid == rig.lid(5)


async def test_ib_acme_waits(rig, autojump_clock):
    assert (await ask(rig, ip_request(5), "ibacm-unix.sock")).dlid == rig.lid(5)


async def test_librdmacm_waits_where_acmd_does_not_hear_the_kernel(start, autojump_clock):
    rig = await start()
    assert (await ask(rig, ip_request(5))).dlid == rig.lid(5)
    assert (await ask(rig, route_request(6))).dlid == rig.lid(6)
