"""What a restart, an upgrade, a stop, a crash and a hang do to connected programs. None is killed or left waiting."""

from contextlib import closing

import pytest

from tests.kernel.clients import RdmaProgram, Route, dlid_in, path_request
from tests.kernel.subnet import FIRST, OTHER_PEER, PEER, SL_FROM_KERNEL_QUERY

WATCHDOG_S = 20
ABORT_S = 5
KEEPER = "acmd-keeper.service"


def route_and_look_up(program, peer) -> Route:
    """The kernel finds the route, and then librdmacm asks for it, which a daemon that serves it now has at hand."""
    program.use_source(FIRST.ipv4)
    assert program.route(peer.ipv4).dlid == peer.lid
    return program.getaddrinfo(peer.ipv4)


def is_served(program, peer=PEER) -> bool:
    return route_and_look_up(program, peer).leads(FIRST, peer)


def is_unharmed(program) -> bool:
    """As with no daemon: the kernel finds each route, and rdma_getaddrinfo gives no path."""
    return [route_and_look_up(program, PEER).dlid for _ in range(3)] == [0] * 3


def test_a_program_resolves_in_a_loop_through_ten_restarts(guest, service, program):
    service.configure("getaddrinfo_paths yes")  # so that a lookup waits for its path, and only a stop refuses it
    service.start()
    assert program.getaddrinfo(PEER.ipv4).leads(FIRST, PEER)
    program.ask(f"loop {PEER.ipv4}")
    pids = set()
    for _ in range(10):
        guest.run("systemctl restart acmd")
        pids.add(service.pid)
    counts = program.ask("stop")
    assert len(pids) == 10
    assert counts["answered"] > 10 and counts["different"] == 0
    assert counts["refused"] <= 10  # at most the one that was pending each time
    assert program.getaddrinfo(OTHER_PEER.ipv4).leads(FIRST, OTHER_PEER)


def test_an_upgrade_keeps_every_connection_and_each_half_sent_request(guest, running, make_crowd):
    request, pid = path_request(PEER), running.pid
    crowds = [make_crowd(500), make_crowd(20, "/run/ibacm.sock"), make_crowd(20, "6125")]
    for crowd in crowds:
        crowd.send(request[:30])
    guest.sleep(0.5)
    guest.run("/mnt/package/DEBIAN/postinst configure 0.0.1")
    assert running.pid != pid
    running.wait_for_ports()
    for crowd in crowds:
        crowd.send(request[30:])
    for crowd in (crowds[0], crowds[2]):
        assert [dlid_in(reply) for reply in crowd.receive()] == [PEER.lid]
    assert b"" not in crowds[1].receive()


def test_a_request_that_is_pending_at_a_restart_gets_one_refusal(guest, subnet, running, make_crowd):
    subnet.set_sa(ignore=["acmd"])
    client = make_crowd()
    client.send(path_request(PEER))
    guest.wait_until(subnet.take_path_queries)
    guest.run("systemctl restart acmd")
    [refusal] = client.receive()
    assert len(refusal) == 16 and refusal[2] != 0
    subnet.set_sa(ignore=[])
    client.send(path_request(OTHER_PEER))
    assert [dlid_in(reply) for reply in client.receive()] == [OTHER_PEER.lid]


def test_a_plain_sigterm_keeps_connections_too(guest, running, program):
    assert is_served(program)
    pid = running.pid
    guest.run(f"kill {pid}")
    running.wait_for_successor(pid)
    running.wait_for_ports()
    assert is_served(program)


def test_connections_wait_through_a_stop_and_the_next_client_starts_the_service(guest, running, program, make_crowd):
    assert is_served(program)
    guest.run("systemctl stop acmd")
    guest.sleep(6)
    newcomer = make_crowd()
    newcomer.send(path_request(PEER))
    assert [dlid_in(reply) for reply in newcomer.receive()] == [PEER.lid]
    assert is_served(program)


def test_with_the_sockets_stopped_too_programs_use_the_kernel(guest, running, program):
    with closing(RdmaProgram(guest)) as connected:
        assert is_served(connected)
        guest.run("systemctl stop acmd.socket")
        assert running.show("ActiveState") == "inactive"
        route = program.route_ib(PEER)
        assert route.leads(FIRST, PEER, SL_FROM_KERNEL_QUERY) and route.seconds < 0.1
        assert is_unharmed(program)
        assert not guest.succeeds(f"systemctl stop {KEEPER}")
        guest.run("systemctl stop acmd-keeper.socket")  # as removing the package does
        assert is_unharmed(connected)
    guest.wait_until(lambda: running.show("ActiveState", KEEPER) == "inactive")


def test_programs_outlive_a_kill_of_the_whole_service(guest, running, program, make_crowd):
    assert is_served(program)
    waiting = make_crowd(100)
    waiting.send(path_request(PEER))
    assert [dlid_in(reply) for reply in waiting.receive()] == [PEER.lid]
    pid = running.pid
    guest.run(f"kill -STOP {pid}")
    waiting.send(path_request(OTHER_PEER))
    guest.run("systemctl kill --signal KILL acmd")
    assert waiting.receive() == [b""]
    assert is_unharmed(program)
    running.wait_for_successor(pid)
    assert is_unharmed(program)
    with closing(RdmaProgram(guest)) as newcomer:
        assert is_served(newcomer)


def test_a_looping_program_outlives_the_keepers_death_and_then_a_crash(guest, running, program):
    assert is_served(program)
    keeper = running.show("MainPID", KEEPER)
    guest.run(f"kill -KILL {keeper}")
    guest.wait_until(lambda: running.show("MainPID", KEEPER) not in ("0", keeper))
    guest.sleep(1)
    program.ask(f"loop {PEER.ipv4}")
    guest.run(f"kill -SEGV {running.pid}")
    guest.sleep(0.2)
    counts = program.ask("stop")
    assert counts["answered"] and counts["refused"] and not counts["different"]
    assert is_unharmed(program)
    running.wait_for_ports()


def test_a_hung_keeper_is_replaced_and_a_healthy_one_is_not(guest, running, program):
    keeper = running.show("MainPID", KEEPER)
    fed_at = running.show("WatchdogTimestampMonotonic", KEEPER)
    guest.wait_until(lambda: running.show("WatchdogTimestampMonotonic", KEEPER) != fed_at)
    assert running.show("MainPID", KEEPER) == keeper
    guest.run(f"kill -STOP {keeper}")
    assert is_served(program)
    guest.sleep(WATCHDOG_S)
    guest.wait_until(lambda: running.show("MainPID", KEEPER) not in ("0", keeper))
    guest.sleep(1)  # for the new one to get its copies


def test_a_hung_daemon_is_replaced_and_those_who_came_meanwhile_are_served(guest, running, program, kernel, make_crowd):
    with closing(RdmaProgram(guest)) as connected:
        assert is_served(connected)
        pid = running.pid
        guest.run(f"kill -STOP {pid}")
        connected.tell(f"info {PEER.ipv4}")
        program.tell(f"info {PEER.ipv4}")
        patient = make_crowd()
        patient.send(path_request(PEER))
        assert kernel.route_ib(PEER).leads(FIRST, PEER, SL_FROM_KERNEL_QUERY)
        # librdmacm is never kept waiting for a path, so the new daemon may refuse its first lookup.
        program.hear(WATCHDOG_S + ABORT_S + 5)
        assert running.pid != pid
        assert [dlid_in(reply) for reply in patient.receive()] == [PEER.lid]
        assert is_served(program)
        assert not connected.hear()["dlid"]
        assert is_unharmed(connected)


def test_a_kill_while_the_kernels_requests_are_held_leaves_its_timeout_as_it_was(guest, subnet, service, kernel):
    service.override("ExecStart=", "ExecStart=/bin/sh -c 'test -e /run/killed || exec acmd --systemd; sleep infinity'")
    service.start()
    subnet.set_sa(delay_s=1.9)
    kernel.tell(f"route-ib {FIRST.gid} {PEER.gid} 65535 7471")
    guest.sleep(1.5)
    guest.run(f"touch /run/killed; kill -KILL {service.pid}")
    subnet.set_sa(delay_s=0)
    try:
        kernel.hear()
        route = kernel.route_ib(OTHER_PEER)  # acmd.socket still listens, and no daemon replies
        assert route.leads(FIRST, OTHER_PEER, SL_FROM_KERNEL_QUERY) and route.seconds < 2.5
    finally:
        guest.run("rm /run/killed")


def test_a_healthy_daemon_keeps_the_watchdog_fed(guest, service):
    service.override("WatchdogSec=1")
    service.start()
    pid = service.pid
    guest.sleep(3)
    assert service.pid == pid


@pytest.mark.parametrize("failure", ["/bin/false", "/bin/sleep infinity"], ids=["fails", "hangs"])
def test_a_daemon_that_can_never_start_harms_no_program(guest, running, program, make_crowd, failure):
    connected = make_crowd()
    connected.send(path_request(PEER))
    connected.receive()
    running.override("ExecStart=", f"ExecStart={failure}", "TimeoutStartSec=1")
    guest.run("systemctl restart acmd", check=False)
    connected.send(path_request(PEER))
    assert program.route_ib(PEER).leads(FIRST, PEER, SL_FROM_KERNEL_QUERY)
    assert connected.receive() == [b""]
    assert is_unharmed(program)
    guest.wait_until(lambda: running.show("ActiveState", "acmd.socket") == "failed")

    # The way out that docs/service.md gives.
    running.override()
    guest.run("systemctl reset-failed acmd.service")
    running.start()
