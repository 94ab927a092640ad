"""rdma_cm and IPoIB get their paths from acmd over netlink, and never wait long for it."""

import errno

import pytest

from tests.kernel.clients import path_request
from tests.kernel.subnet import FIRST, OTHER_PEER, PARTITION, PEER, SECOND, SL_FROM_KERNEL_QUERY, Event, Port

BOUND_S = 0.5
RECHECK_AGE_S = 5


def askers(subnet, destination: Port) -> list[str]:
    return [query.asker for query in subnet.take_path_queries() if query.dlid == destination.lid]


def test_without_acmd_the_kernel_asks_the_sa_each_time(subnet, kernel):
    for _ in range(3):
        assert kernel.route_ib(PEER).leads(FIRST, PEER, SL_FROM_KERNEL_QUERY)
    assert askers(subnet, PEER) == ["kernel"] * 3


@pytest.mark.parametrize("family", ["ib", "ipv4", "ipv6"])
def test_rdma_cm_gets_its_route_from_acmd_and_repeats_cost_the_sa_nothing(guest, subnet, running, kernel, family):
    def resolve(service: int):
        return (
            kernel.route_ib(PEER, service=service) if family == "ib" else kernel.route(getattr(PEER, family), service)
        )

    started = guest.now()
    for service in range(7000, 7020):
        assert resolve(service).leads(FIRST, PEER)
    rechecks = (guest.now() - started) // RECHECK_AGE_S
    asked = askers(subnet, PEER)
    assert set(asked) == {"acmd"} and len(asked) <= 1 + rechecks


def test_ipoib_gets_its_path_from_acmd_and_a_repeat_costs_the_sa_nothing(guest, subnet, running):
    ping = f"busybox ping -c 1 -W 1 {PEER.ipv4}"
    guest.run(ping)
    assert askers(subnet, PEER) == ["acmd"]

    # Taking the interface down empties IPoIB's own table of paths.
    guest.run(f"ip link set {FIRST.interface} down; ip link set {FIRST.interface} up")
    subnet.wait_for_carrier(FIRST, FIRST.interface)
    guest.run(ping)
    assert askers(subnet, PEER) == []


def test_the_port_and_the_partition_are_honoured(running, kernel):
    for source in (FIRST, SECOND):
        for pkey in (0xFFFF, PARTITION):
            route = kernel.route_ib(PEER, source, pkey)
            assert route.leads(source, PEER) and route.pkey == pkey


def test_under_qos_librdmacm_is_sent_to_the_kernel_and_each_service_gets_its_sl(subnet, service, program):
    subnet.set_sa(qos=True)
    service.start()
    assert program.getaddrinfo(PEER.ipv4).errno == errno.ENODATA
    for port in (1, 2, 3, 1):
        assert program.route(PEER.ipv4, port).leads(FIRST, PEER, sl=8 + port)
        assert program.route_ib(PEER, service=port).leads(FIRST, PEER, sl=8 + port)
    assert "kernel" not in askers(subnet, PEER)


def test_a_destination_that_does_not_exist_fails_promptly(running, kernel):
    route = kernel.route_ib(Port(999))
    assert route.errno and route.seconds < BOUND_S


def test_when_the_sa_is_silent_the_kernel_is_answered_within_the_bound(subnet, running, kernel):
    assert kernel.route_ib(PEER).leads(FIRST, PEER)
    # The SA still answers the kernel's own query, so the time to a route is the time that acmd took to refuse.
    subnet.set_sa(ignore=["acmd"])
    for lid in range(10, 30):
        route = kernel.route_ib(Port(lid))
        assert route.leads(FIRST, Port(lid), SL_FROM_KERNEL_QUERY) and route.seconds < BOUND_S
    assert kernel.route_ib(PEER).leads(FIRST, PEER)


def test_when_acmd_is_overloaded_the_kernel_is_answered_within_the_bound(guest, running, kernel, make_crowd):
    crowd = make_crowd(600)
    crowd.flood(path_request(PEER))
    guest.sleep(0.5)
    for lid in range(10, 20):
        route = kernel.route_ib(Port(lid))
        assert (route.errno, route.dlid) == (0, lid) and route.seconds < BOUND_S
    with pytest.raises(TimeoutError):  # the flood went on throughout
        crowd.hear(0)


def test_no_path_from_before_a_port_event_is_served_after_it(guest, subnet, running, kernel, cleanup):
    assert kernel.route_ib(PEER).leads(FIRST, PEER)
    cleanup.callback(subnet.raise_event, FIRST, Event.LID_CHANGE, FIRST.lid)
    subnet.raise_event(FIRST, Event.PORT_DOWN)
    assert kernel.route_ib(PEER, SECOND).leads(SECOND, PEER)
    subnet.raise_event(FIRST, Event.PORT_ACTIVE, lid=77)

    def served_by_acmd(lid: int) -> bool:
        route = kernel.route_ib(PEER)
        assert route.errno or route.slid == lid
        return route.leads(Port(lid), PEER)

    guest.wait_until(lambda: served_by_acmd(77))
    subnet.raise_event(FIRST, Event.LID_CHANGE, lid=78)
    guest.wait_until(lambda: served_by_acmd(78))


def test_ip_resolve_is_answered_when_the_gid_is_known_and_never_with_the_gateways(guest, service, kernel):
    known, unknown = "198.51.100.7", "198.51.100.8"
    guest.run(f"echo {known} {OTHER_PEER.gid} >/etc/rdma/ibacm_hosts.data")
    service.configure("addr_preload acm_hosts")
    service.start()
    guest.run(f"ip route add 198.51.100.0/24 via {PEER.ipv4}; busybox ping -c 1 {PEER.ipv4}")
    assert kernel.route(known).leads(FIRST, OTHER_PEER)
    assert kernel.route(unknown).errno == errno.ETIMEDOUT
