"""rdma_cm and IPoIB get their paths from acmd over netlink, and wait for it only while it waits for the SA."""

import errno
import json
import re
from contextlib import closing

import pytest

from acmd.serve.lease import RENEWAL_S
from tests.kernel.clients import path_request
from tests.kernel.guest import Program
from tests.kernel.subnet import FIRST, OTHER_PEER, PARTITION, PEER, SECOND, SL_FROM_KERNEL_QUERY, Event, PathQuery, Port
from tests.kernel.timing import RouteTimer

BOUND_S = 0.5
KERNEL_TIMEOUT_S = 2
SERVICE_ID_BITS = 0b11
SLID_BIT = 1 << 5
SLID = slice(42, 44)


def askers(subnet, destination: Port) -> list[str]:
    return [query.asker for query in subnet.take_path_queries() if query.dlid == destination.lid]


def without_source_lid(query: PathQuery) -> tuple[int, bytes]:
    """The mask and the record. acmd names the LID of the source GID too, which leaves the question the same."""
    record = bytearray.fromhex(query.record)
    assert int.from_bytes(record[SLID], "big") in (0, query.slid)
    del record[SLID]
    return query.mask & ~SLID_BIT, bytes(record)


def test_without_acmd_the_kernel_asks_the_sa_each_time(subnet, kernel):
    for _ in range(3):
        assert kernel.route_ib(PEER).leads(FIRST, PEER, SL_FROM_KERNEL_QUERY)
    assert askers(subnet, PEER) == ["kernel"] * 3


@pytest.mark.parametrize("family", ["ib", "ipv4", "ipv6"])
def test_rdma_cm_gets_its_route_from_acmd_and_repeats_cost_the_sa_nothing(subnet, running, kernel, family):
    def resolve(service: int):
        return (
            kernel.route_ib(PEER, service=service) if family == "ib" else kernel.route(getattr(PEER, family), service)
        )

    for service in range(7000, 7020):
        assert resolve(service).leads(FIRST, PEER)
    assert askers(subnet, PEER) == ["acmd"]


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


def test_under_a_policy_librdmacm_is_sent_to_the_kernel_and_each_service_gets_its_sl(subnet, running, program):
    subnet.set_sa(qos=True, policy=True)
    running.forget()
    assert program.getaddrinfo(PEER.ipv4).errno == errno.ENODATA
    for port in (1, 2, 3, 1):
        assert program.route(PEER.ipv4, port).leads(FIRST, PEER, sl=8 + port)
        assert program.route_ib(PEER, service=port).leads(FIRST, PEER, sl=8 + port)
    assert "kernel" not in askers(subnet, PEER)


def test_with_qos_on_and_no_policy_one_path_serves_librdmacm_ipoib_and_every_service(guest, subnet, running, program):
    subnet.set_sa(qos=True)
    running.forget()
    for port in (1, 2, 3):
        assert program.route(PEER.ipv4, port).leads(FIRST, PEER)
    assert askers(subnet, PEER) == ["acmd"]
    before = running.command("status")["kernel"]
    assert program.route(PEER.ipv4, 4).leads(FIRST, PEER)
    assert running.command("status")["kernel"] == before, "librdmacm must be served on its socket"


def test_under_a_policy_the_sa_gets_the_question_that_the_kernel_would_have_put(subnet, service, kernel):
    def ask_each_way(asker: str) -> list[tuple[int, int, bytes]]:
        routes = [kernel.route(PEER.ipv4), kernel.route(PEER.ipv6), kernel.route_ib(PEER, service=7472)]
        # IPoIB asks too, with no service ID.
        queries = [query for query in subnet.take_path_queries() if query.mask & SERVICE_ID_BITS]
        assert {query.asker for query in queries} == {asker}
        return [(route.sl, *without_source_lid(query)) for route, query in zip(routes, queries, strict=True)]

    # Only with IPv4 does the kernel name a QoS class, which is 0.
    subnet.set_sa(qos=True, policy=True, class_sl=3)
    without_acmd = ask_each_way("kernel")
    assert [sl for sl, _, _ in without_acmd] == [3, 8 + 7471 % 8, 8 + 7472 % 8]
    service.start()
    assert ask_each_way("acmd") == without_acmd


def time_that_the_kernel_waits(guest, service, kernel) -> float:
    """The kernel's timeout cannot be read, but a daemon that does not answer shows it."""
    pid = service.pid
    guest.run(f"kill -STOP {pid}")
    try:
        route = kernel.route_ib(OTHER_PEER)
    finally:
        guest.run(f"kill -CONT {pid}")
    assert route.leads(FIRST, OTHER_PEER, SL_FROM_KERNEL_QUERY)
    return route.seconds


def crowd_the_sa(subnet, kernel):
    """It slows down in steps, as in a launch. One that is suddenly this slow would be taken to be dead."""
    subnet.set_sa(delay_s=0.1)
    assert kernel.route_ib(PEER).leads(FIRST, PEER)
    subnet.set_sa(delay_s=KERNEL_TIMEOUT_S + BOUND_S)


def test_a_request_is_held_past_the_kernels_timeout_while_a_slow_sa_answers(guest, subnet, running, kernel):
    crowd_the_sa(subnet, kernel)
    route = kernel.route_ib(Port(10))
    assert route.leads(FIRST, Port(10)) and route.seconds > KERNEL_TIMEOUT_S
    assert "kernel" not in askers(subnet, Port(10))

    subnet.set_sa(delay_s=0)
    guest.sleep(RENEWAL_S)
    assert time_that_the_kernel_waits(guest, running, kernel) == pytest.approx(KERNEL_TIMEOUT_S, abs=0.3)


@pytest.mark.parametrize(
    "ending", ["systemctl restart acmd", "systemctl kill --signal KILL acmd"], ids=["stop", "crash"]
)
def test_the_kernels_timeout_is_put_back_after_a_stop_or_a_crash(guest, subnet, running, kernel, ending):
    pid = running.pid
    timer = RouteTimer(guest, Port(10).gid, 1, kernel_only=True, timeout_ms=5000)
    crowd_the_sa(subnet, kernel)
    timer.go()
    guest.sleep(1.2)
    subnet.set_sa(delay_s=0)
    guest.run(ending)
    assert timer.result().found == 1
    running.wait_for_successor(pid)
    assert time_that_the_kernel_waits(guest, running, kernel) == pytest.approx(KERNEL_TIMEOUT_S, abs=0.3)


def hold_a_route(guest, subnet, kernel, held_s: float) -> RouteTimer:
    """Returns once acmd has held the route for that long. The SA answers any later query at once."""
    timer = RouteTimer(guest, Port(10).gid, 1, kernel_only=True, timeout_ms=5000)
    subnet.set_sa(delay_s=0.1)
    assert kernel.route_ib(PEER).leads(FIRST, PEER)
    subnet.set_sa(delay_s=0, ignore=["acmd"])
    timer.go()
    guest.sleep(held_s)
    return timer


HELD_S = 4
LEASE_S = 3  # After acmd's end, nothing waits longer than the longest hold and this.


@pytest.mark.parametrize("signal", ["KILL", "STOP"])
def test_a_daemon_that_dies_or_hangs_outside_systemd_leaves_no_long_wait(guest, subnet, kernel, cleanup, signal):
    daemon = cleanup.enter_context(closing(Program(guest, "acmd -P")))
    cleanup.callback(guest.run, f"kill -KILL {daemon.pid} || true; rm -f /run/acmd.sock; acmd --restore-kernel-timeout")
    guest.wait_until(lambda: guest.succeeds(f"ib_acme -f g -s {FIRST.gid} -d {OTHER_PEER.gid}"), 30)
    timer = hold_a_route(guest, subnet, kernel, HELD_S)
    guest.run(f"kill -{signal} {daemon.pid}")
    later = kernel.route_ib(Port(11))
    held = timer.result()
    assert held.found == 1 and HELD_S < held.seconds < HELD_S + LEASE_S
    assert later.leads(FIRST, Port(11), SL_FROM_KERNEL_QUERY) and later.seconds < HELD_S + LEASE_S


def test_a_crash_after_a_held_program_has_left_leaves_no_long_wait(guest, subnet, running, kernel):
    """The kernel sets its timer only while a request waits. One that is cancelled must not leave it far ahead."""
    pid = running.pid
    guest.run(f"kill -KILL {hold_a_route(guest, subnet, kernel, HELD_S).pid}")
    guest.sleep(5)
    subnet.set_sa(ignore=[])
    guest.run("systemctl kill --signal KILL acmd")
    route = kernel.route_ib(Port(11))
    assert (route.errno, route.dlid) == (0, 11) and route.seconds < HELD_S + LEASE_S
    running.wait_for_successor(pid)


def test_120_routes_behind_anothers_queue_take_3_s_and_let_a_mount_through(guest, subnet, running, kernel):
    """The subnet is so large that no table comes to help."""
    subnet.set_sa(qos=True, ports=40_000)
    running.forget()
    running.shared = False
    timer = RouteTimer(guest, Port(100).gid, 120, kernel_only=True)
    subnet.set_sa(delay_s=0.25)
    timer.go()
    guest.sleep(0.3)
    beside = kernel.route_ib(Port(20))
    routes = timer.result()
    print(f"120 routes: {routes}\nanother program's route: {beside.seconds} s")
    assert routes.found == 120 and routes.seconds <= 3
    assert beside.leads(FIRST, Port(20)) and beside.seconds <= 3


def test_a_burst_of_16000_requests_loses_none(guest, subnet, running, kernel):
    assert kernel.route_ib(PEER).leads(FIRST, PEER)
    timer = RouteTimer(guest, PEER.gid, 1, rounds=16000, kernel_only=True)
    before = running.command("status")["kernel"]
    pid = running.pid
    guest.run(f"kill -STOP {pid}")  # so that all are in the socket's buffer together
    try:
        timer.go()
        guest.wait_until(lambda: guest.run(f"cut -d' ' -f3 /proc/{timer.pid}/stat") == "S")
    finally:
        guest.run(f"kill -CONT {pid}")
    assert timer.result().found == 16000
    after = running.command("status")["kernel"]
    assert after == {**before, "answered": before["answered"] + 16000}


def test_a_lookup_that_comes_through_the_kernel_is_put_down_to_its_program(guest, subnet, running, program):
    def requests() -> int:
        return running.command("status")["requests"]["total"]

    before = requests()
    assert program.route_ib(PEER).leads(FIRST, PEER)
    assert askers(subnet, PEER) == ["acmd"]
    subnet.set_sa(ports=PEER.lid)
    assert program.route_ib(OTHER_PEER).errno
    assert requests() == before + 2
    history = json.dumps({"command": "history"})
    guest.wait_until(lambda: re.search(rf'"pid": ?{program.pid}\b', guest.call("exchange", "/run/acmd.sock", history)))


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
    known = "198.51.100.7"
    unknown = "198.51.100.8"
    guest.run(f"echo {known} {OTHER_PEER.gid} >/etc/rdma/ibacm_hosts.data")
    service.configure("addr_preload acm_hosts")
    service.start()
    guest.run(f"ip route add 198.51.100.0/24 via {PEER.ipv4}; busybox ping -c 1 {PEER.ipv4}")
    assert kernel.route(known).leads(FIRST, OTHER_PEER)
    assert kernel.route(unknown).errno == errno.ETIMEDOUT
