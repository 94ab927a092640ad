"""What a restart, an upgrade, a stop, a crash and a hang do to connected programs. None is ever left waiting."""

import signal

import pytest

from tests.kernel.clients import Route, dlid_in, path_request
from tests.kernel.guest import Ended
from tests.kernel.subnet import FIRST, OTHER_PEER, PEER, SL_FROM_KERNEL_QUERY

WATCHDOG_S, ABORT_S = 20, 5


def test_a_program_resolves_in_a_loop_through_ten_restarts(guest, running, program):
    assert program.getaddrinfo(PEER.ipv4).leads(FIRST, PEER)
    program.ask(f"loop {PEER.ipv4}")
    pids = set()
    for _ in range(10):
        guest.run("systemctl restart acmd")
        pids.add(running.pid)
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
    assert running.show("NFileDescriptorStore") == "0"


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
    assert program.getaddrinfo(PEER.ipv4).leads(FIRST, PEER)
    pid = running.pid
    guest.run(f"kill {pid}")
    running.wait_for_successor(pid)
    assert program.getaddrinfo(PEER.ipv4).leads(FIRST, PEER)


def test_a_stop_closes_connections_and_the_next_client_starts_the_service_again(guest, running, program, make_crowd):
    assert program.getaddrinfo(PEER.ipv4).leads(FIRST, PEER)
    guest.run("systemctl stop acmd")
    with pytest.raises(Ended) as ended:
        program.getaddrinfo(PEER.ipv4)
    assert ended.value.status == -signal.SIGPIPE
    newcomer = make_crowd()
    newcomer.send(path_request(PEER))
    assert [dlid_in(reply) for reply in newcomer.receive()] == [PEER.lid]


def test_with_the_sockets_stopped_too_programs_use_the_kernel_at_once(guest, running, program):
    guest.run("systemctl stop acmd.socket")
    assert running.show("ActiveState") == "inactive"
    route = program.route_ib(PEER)
    assert route.leads(FIRST, PEER, SL_FROM_KERNEL_QUERY) and route.seconds < 0.1


def test_a_killed_daemon_comes_back_and_leaves_no_client_waiting(guest, subnet, running, program, make_crowd):
    # A connection that has been through the descriptor store must not be kept open by it.
    waiting = make_crowd()
    waiting.send(b"")
    guest.run("systemctl restart acmd")
    running.wait_for_ports()
    subnet.set_sa(ignore=["acmd"])
    waiting.send(path_request(PEER))
    pid = running.pid
    guest.run(f"kill -KILL {pid}")
    assert waiting.receive() == [b""]
    subnet.set_sa(ignore=[])
    running.wait_for_successor(pid)
    assert program.getaddrinfo(PEER.ipv4).leads(FIRST, PEER)


def test_a_hung_daemon_is_replaced_and_those_who_came_meanwhile_are_served(guest, running, program, kernel):
    pid = running.pid
    guest.run(f"kill -STOP {pid}")
    program.tell(f"info {PEER.ipv4}")
    assert kernel.route_ib(PEER).leads(FIRST, PEER, SL_FROM_KERNEL_QUERY)
    assert Route(**program.hear(WATCHDOG_S + ABORT_S + 5)).leads(FIRST, PEER)
    assert running.pid != pid


def test_a_healthy_daemon_keeps_the_watchdog_fed(guest, service):
    service.override("WatchdogSec=1")
    service.start()
    pid = service.pid
    guest.sleep(3)
    assert service.pid == pid


@pytest.mark.parametrize("failure", ["/bin/false", "/bin/sleep infinity"], ids=["fails", "hangs"])
def test_a_daemon_that_can_never_start_leaves_no_client_waiting(guest, running, program, make_crowd, failure):
    connected = make_crowd()
    connected.send(path_request(PEER))
    connected.receive()
    running.override("ExecStart=", f"ExecStart={failure}", "TimeoutStartSec=1")
    guest.run("systemctl restart acmd", check=False)
    connected.send(path_request(PEER))
    assert program.route_ib(PEER).leads(FIRST, PEER, SL_FROM_KERNEL_QUERY)
    assert connected.receive() == [b""]
    assert running.show("ActiveState", "acmd.socket") == "failed"

    # The way out that docs/service.md gives.
    running.override()
    guest.run("systemctl reset-failed acmd.service")
    running.start()
