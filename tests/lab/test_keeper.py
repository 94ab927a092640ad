"""Programs outlive the daemon, whatever its end, and whatever other programs hold."""

import json
import os
import random
import resource
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from acmd.host.os.sockets import tcp_owner
from acmd.keeper import protocol
from acmd.keeper.keeper import PATIENCE_S
from acmd.serve.admission import user_budget
from tests.lab.client import ACME_SOCKET, TCP_PORT, Client, Reply, dst, lookup, path, resolve
from tests.lab.daemons import ACMD, BIN, start_acmd, write_files
from tests.lab.fabric.nodes import hosts_file, node_gid, node_ip
from tests.lab.programs import true_path
from tests.lab.units import Units
from tests.lab.waiting import wait_for, within
from tests.sockets import readable

LOOKUPS = Path(__file__).with_name("lookups.py")
PEERS = range(2, 8)
REQUEST = resolve(dst(node_ip(2)))
GID = str(node_gid(2))
STOP_TIMEOUT_S = 20
LEAKER = 54321


class Program:
    """One process with stock librdmacm. It connects at its first lookup, and never again."""

    def __init__(self, host, *arguments):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = host.start(sys.executable, LOOKUPS, *(arguments or ["ask"]), text=True, **pipes)

    def tell(self, node=2):
        print(node_ip(node), file=self.process.stdin, flush=True)

    def hear(self):
        line = self.process.stdout.readline()
        return json.loads(line) if line else signal.Signals(-self.process.wait())

    def look_up(self, node=2):
        """The GID in the path; None where it would go on to ask the kernel; or the signal that killed it."""
        self.tell(node)
        return self.hear()

    def is_unharmed(self):
        """It gets what it would with no daemon, more often than its socket could hold requests that nobody read."""
        return [self.look_up() for _ in range(500)] == [None] * 500

    def close(self):
        self.process.kill()
        self.process.communicate()


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def host(fabric):
    write_files(fabric.host(1), hosts=hosts_file(PEERS))
    return fabric.host(1)


@pytest.fixture
def stopped(host, cleanup):
    return cleanup.enter_context(closing(Units(host)))


@pytest.fixture
def units(stopped):
    stopped.start_keeper()
    stopped.start_daemon()
    return stopped


@pytest.fixture
def make_program(host, cleanup):
    return lambda *arguments: cleanup.enter_context(closing(Program(host, *arguments)))


@pytest.fixture
def connect(host, cleanup):
    return lambda door=ACME_SOCKET: cleanup.enter_context(Client(host, door))


def descriptors(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


def is_asleep(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "S"


def is_half_closed(client):
    """Writing to a closed connection raises."""
    return [client.exchange(REQUEST) for _ in range(3)] == [b""] * 3


def run_crowd(make_program, meanwhile):
    crowd = make_program("crowd", *(f"{node_ip(node)}={node_gid(node)}" for node in PEERS))
    crowd.hear()
    meanwhile()
    crowd.tell()
    return crowd.hear()


def test_with_no_daemon_programs_are_unharmed(make_program):
    assert make_program().is_unharmed()
    assert run_crowd(make_program, lambda: time.sleep(0.2)).keys() == {"refused"}


def test_with_no_keeper_a_crash_kills_an_idle_program(stopped, make_program):
    stopped.start_daemon()
    program = make_program()
    assert program.look_up() == GID
    wait_for(lambda: "there is no keeper" in stopped.daemon.output(), "the warning")
    stopped.daemon.end(signal.SIGKILL)
    assert program.look_up() == signal.SIGPIPE


def test_200_kills_at_random_moments_under_load(units, make_program):
    chance = random.Random(1)
    idle = make_program()
    assert idle.look_up() == GID
    before = descriptors(units.keeper.pid)

    def kill_again_and_again():
        for _ in range(200):
            units.daemon.end(signal.SIGKILL)
            moment = chance.choice(["starting", "serving", "serving", "stopping"])
            if moment == "starting":
                units.launch_daemon()
            else:
                units.start_daemon()
            time.sleep(chance.uniform(0, 0.06))
            if moment == "stopping":
                units.daemon.signal(signal.SIGTERM)
                time.sleep(chance.uniform(0, 0.01))
        units.daemon.end(signal.SIGKILL)
        units.start_daemon()

    fates = run_crowd(make_program, kill_again_and_again)
    print(fates)
    assert fates.keys() <= {"served", "cut off", "refused"}
    assert fates["served"] > 20 and fates["cut off"] > 20  # the kills did strike programs
    assert idle.is_unharmed()
    assert make_program().look_up() == GID
    wait_for(lambda: descriptors(units.keeper.pid) <= before + 1, "the keeper to let go of those who left")


def test_a_kill_with_4096_clients_leaves_none_closed_or_waiting(fabric, units, connect):
    clients = [connect(TCP_PORT if number % 64 == 0 else ACME_SOCKET) for number in range(4096)]
    assert all(client.exchange(REQUEST) for client in clients)
    fabric.set_faults(hold="path")
    read = clients[:100]
    unread = clients[100::2]
    for client in read:
        client.send(resolve(path(dgid=3)))
    wait_for(fabric.held_replies, "the query")
    units.daemon.signal(signal.SIGSTOP)
    for client in unread:
        client.send(resolve(path(dgid=3)))
    units.daemon.end(signal.SIGKILL)
    assert {client.socket.recv(999) for client in unread} == {b""}
    for client in read:  # the daemon may have given up on the SA by then
        reply = client.socket.recv(999)
        assert not reply or Reply(reply).path is None
    assert all(map(is_half_closed, clients))
    fabric.set_faults()
    units.start_daemon()
    assert all(map(is_half_closed, clients))
    assert connect().ask(path(dgid=3)).path == true_path(units.host, 3)


def test_a_connection_that_the_daemon_never_saw_is_served_by_the_next(units, connect):
    units.daemon.signal(signal.SIGSTOP)
    client = connect()
    wait_for(lambda: not readable(units.listeners), "the keeper to accept")
    client.send(REQUEST)
    units.daemon.end(signal.SIGKILL)
    units.launch_daemon()
    assert client.receive().path == true_path(units.host, 2)


def test_the_history_has_an_unclean_stop_with_its_time(units):
    def unclean_stops():
        shown = units.host.run(BIN / "acmctl", "history", "--json", check=True).stdout
        return [each["time"] for each in json.loads(shown)["entries"] if "did not stop cleanly" in str(each)]

    units.daemon.end(signal.SIGKILL)
    killed = time.time()
    time.sleep(1)
    units.start_daemon()
    assert unclean_stops() == [pytest.approx(killed, abs=0.9)]
    units.daemon.end(signal.SIGTERM)
    units.start_daemon()
    assert unclean_stops() == []
    units.keeper.end(signal.SIGKILL)
    units.daemon.end(signal.SIGKILL)
    units.start_keeper()
    units.start_daemon()
    assert len(unclean_stops()) == 1


def test_a_restart_keeps_a_users_whole_budget_of_clients_and_their_half_sent_requests(units, connect):
    expected = connect().exchange(REQUEST)
    clients = [connect() for _ in range(user_budget().served - 8)]
    for client in clients:
        client.send(REQUEST[:30])
    assert connect().exchange(REQUEST) == expected
    assert within(STOP_TIMEOUT_S / 4, lambda: units.daemon.end(signal.SIGTERM)) == 0
    for client in clients:
        client.send(REQUEST[30:])
    units.launch_daemon()
    assert {Reply(client.socket.recv(999)).path for client in clients} == {true_path(units.host, 2)}


def test_failed_starts_cost_no_connection_and_keep_nobody_waiting(units, make_program, connect):
    idle = make_program()
    busy = make_program()
    assert idle.look_up() == busy.look_up() == GID
    units.daemon.end(signal.SIGTERM)
    write_files(units.host, "lock_file /nowhere/pid")
    for _ in range(3):
        units.launch_daemon()
        assert units.daemon.wait() == 255
    for listener in units.listeners:
        listener.setblocking(True)  # what is left by a start that fails before it reaches the keeper
    late = make_program()
    busy.tell()
    late.tell()
    assert within(PATIENCE_S + 3, lambda: [busy.hear(), late.hear()]) == [None, None]
    assert busy.is_unharmed() and late.is_unharmed()
    write_files(units.host, hosts=hosts_file(PEERS))
    units.start_daemon()
    assert idle.look_up() == GID
    assert busy.is_unharmed()


def test_stopping_the_sockets_harms_nobody_and_the_keeper_goes_with_the_last_program(units, make_program, connect):
    program = make_program()
    assert program.look_up() == GID
    units.daemon.end(signal.SIGTERM)
    queued = [connect(), connect(TCP_PORT)]
    units.stop_sockets()
    assert not units.host.run("ss", "-Hltn").stdout
    assert all(map(is_half_closed, queued))
    units.host.fabric.skip_time(int(PATIENCE_S))
    for client in queued:
        client.socket.close()
    assert program.is_unharmed()
    program.process.kill()
    assert units.keeper.wait() == 0


def test_a_keeper_that_hangs_or_dies_harms_nobody_and_the_next_one_protects_everybody(units, make_program):
    programs = [make_program() for _ in range(3)]
    assert programs[0].look_up() == GID
    units.keeper.signal(signal.SIGSTOP)
    assert programs[1].look_up() == GID
    units.keeper.end(signal.SIGKILL)
    assert [program.look_up() for program in programs] == [GID] * 3
    units.start_keeper()
    wait_for(lambda: descriptors(units.keeper.pid) >= 12, "the daemon to share its connections")
    units.daemon.end(signal.SIGKILL)
    assert all(program.is_unharmed() for program in programs)


def test_a_keeper_that_is_killed_while_500_connect_to_a_busy_daemon_costs_no_connection(units, connect):
    expected = connect().exchange(REQUEST)
    units.daemon.signal(signal.SIGSTOP)
    clients = [connect() for _ in range(500)]
    wait_for(lambda: is_asleep(units.keeper.pid), "the keeper to accept all that it will")
    units.keeper.end(signal.SIGKILL)
    units.daemon.signal(signal.SIGCONT)
    closed = readable([client.socket for client in clients])
    assert len(closed) == 0
    assert {client.exchange(REQUEST) for client in clients} == {expected}


def test_a_daemon_that_dies_while_it_informs_a_new_keeper_leaves_nobody_waiting(stopped, connect):
    client = connect()
    stopped.start_keeper()
    with (
        stopped.listeners[0].accept()[0] as served,
        protocol.connect(str(stopped.host.run_dir / "acmd-keeper.sock"), 5) as link,
    ):
        protocol.send(link, protocol.COPY, sockets=[served])
    assert is_half_closed(client)


def test_a_daemon_with_no_descriptor_left_leaves_no_newcomer_waiting(units, connect):
    wait_for(lambda: lookup(units.host, dst(node_ip(2))), "the start-up, which needs descriptors, to end")
    limits = resource.prlimit(units.daemon.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(units.daemon.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    assert is_half_closed(connect())
    resource.prlimit(units.daemon.pid, resource.RLIMIT_NOFILE, limits)
    assert connect().ask(dst(node_ip(2))).path
    wait_for(lambda: "no descriptor left" in units.daemon.output(), "the warning")


def test_a_client_that_the_daemon_drops_is_dropped_by_the_keeper_too(units, connect):
    client = connect()
    assert client.exchange(b"GET / HTTP/1.0\r\n\r\n") == b""
    with pytest.raises(BrokenPipeError):
        client.send(REQUEST)


LEAK = """
import os, resource, socket, sys
count, tcp = int(sys.argv[1]), sys.argv[2] == "tcp"
resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
os.setuid(int(sys.argv[3]))
held = [socket.socket(socket.AF_INET if tcp else socket.AF_UNIX) for _ in range(count)]
for each in held:
    each.connect(("127.0.0.1", 6125) if tcp else "/run/ibacm.sock")
held[-1].recv(1)
print(flush=True)
sys.stdin.read()
"""


def leak(host, cleanup, count, door, uid):
    """Returns once the last connection has been refused."""
    leaker = host.start(sys.executable, "-c", LEAK, count, door, uid, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    cleanup.enter_context(leaker)
    cleanup.callback(leaker.kill)
    assert leaker.stdout.readline()


def test_one_users_whole_budget_of_idle_connections_harms_no_other_user(units, cleanup, make_program):
    leak(units.host, cleanup, user_budget().held + 1, "unix", LEAKER)
    assert make_program().look_up() == GID
    assert lookup(units.host, dst(node_ip(2)), door=TCP_PORT)
    wait_for(lambda: f"user {LEAKER} was refused" in units.daemon.output(), "the warning")


@pytest.mark.parametrize("door", ["unix", "tcp"])
def test_a_leak_past_the_descriptor_limit_harms_no_other_user(host, cleanup, make_program, door):
    start_acmd(host, hosts=hosts_file(PEERS), command=("prlimit", "--nofile=1024", *ACMD))
    leak(host, cleanup, 2000, door, LEAKER)
    assert make_program().look_up() == GID
    assert lookup(host, dst(node_ip(2)), door=TCP_PORT)


def test_a_leak_kills_no_program_of_its_own_user_either(units, cleanup, make_program):
    resource.prlimit(units.daemon.pid, resource.RLIMIT_NOFILE, (1024, 1024))
    early = make_program()
    assert early.look_up() == GID
    leak(units.host, cleanup, 2000, "unix", 0)
    late = make_program()
    assert late.is_unharmed()
    leak(units.host, cleanup, 2000, "unix", 0)
    assert late.is_unharmed()
    assert early.look_up() == GID


def test_slow_starts_that_fail_keep_a_newcomer_waiting_only_once(units, connect):
    units.daemon.end(signal.SIGTERM)
    write_files(units.host, "lock_file /nowhere/pid")
    client = connect()
    client.send(REQUEST)
    for _ in range(4):
        units.launch_daemon()
        assert units.daemon.wait() == 255
        time.sleep(PATIENCE_S / 2)
    write_files(units.host)
    begun = time.monotonic()
    assert client.socket.recv(999) == b""
    assert time.monotonic() - begun < 0.5


def test_a_request_that_was_read_but_not_begun_is_refused_at_a_stop(fabric, units, connect):
    """A fault of ours leaves librdmacm's only request in the same place as the second one here."""
    fabric.set_faults(hold="path")
    client = connect()
    client.send(resolve(path(dgid=3)) * 2)
    wait_for(fabric.held_replies, "the query")
    units.daemon.end(signal.SIGTERM)
    assert client.socket.recv(999)
    assert within(PATIENCE_S + 2, lambda: client.socket.recv(999)) == b""


def test_a_tcp_client_that_has_left_is_not_taken_for_root():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        socket.create_connection(listener.getsockname()).close()
        with listener.accept()[0] as accepted:
            assert tcp_owner(accepted) is None
