"""A client that misbehaves costs at most its own connection. Every test ends by checking the others, and the log."""

import contextlib
import random
import resource
import socket
import threading
import time

import pytest

from tests.lab.client import (
    ACME_SOCKET,
    HEADER,
    NODELAY,
    PERF_QUERY,
    RESOLVE,
    TCP_PORT,
    Client,
    dst,
    lookup,
    lookups_at_once,
    path,
    query,
    resolve,
)
from tests.lab.daemons import ACMD, start_acmd
from tests.lab.fabric.nodes import hosts_file, node_ip
from tests.lab.programs import true_path
from tests.lab.waiting import becomes, wait_for, within

REQUEST = resolve(dst(node_ip(2)))
MOST_LOG_LINES = 30
each_door = pytest.mark.parametrize("door", [ACME_SOCKET, TCP_PORT], ids=["unix", "tcp"])


def header(length: int) -> bytes:
    return HEADER.pack(1, RESOLVE, 0, b"", length, 7)


def outcome(client: Client, data: bytes) -> str:
    try:
        client.send(data)
        return "served" if client.receive().path else "refused"
    except ConnectionError:
        return "closed"


@pytest.fixture(scope="module")
def shared_daemon(make_module_fabric):
    fabric = make_module_fabric(32)
    daemon = start_acmd(fabric.host(1), hosts=hosts_file(range(2, 33)))
    # The first echo opens a queue pair, whose descriptors the tests must not take for a leak.
    assert lookup(daemon.host, dst(node_ip(2)))
    fabric.skip_time(11)
    assert lookup(daemon.host, dst(node_ip(2)))
    assert fabric.sent(1, "echo")
    return daemon


@pytest.fixture
def daemon(shared_daemon):
    host, logged = shared_daemon.host, shared_daemon.log().count("\n")
    with Client(host) as bystander:
        assert bystander.ask(dst(node_ip(2))).path
        descriptors = shared_daemon.descriptors()
        yield shared_daemon
        host.fabric.set_faults()
        assert within(2, lambda: bystander.ask(dst(node_ip(2)))).path == true_path(host, 2)
        wait_for(lambda: shared_daemon.descriptors() <= descriptors, "the connections to be released", 10)
    assert shared_daemon.log().count("\n") - logged < MOST_LOG_LINES


@each_door
def test_a_request_split_at_any_byte_is_served(daemon, door):
    expected = true_path(daemon.host, 2)
    with Client(daemon.host, door) as client:
        if door == TCP_PORT:
            client.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for cut in range(1, len(REQUEST)):
            client.send(REQUEST[:cut])
            time.sleep(0.003)
            client.send(REQUEST[cut:])
            assert client.receive().path == expected


@pytest.mark.parametrize(("door", "miss"), [(ACME_SOCKET, 3), (TCP_PORT, 4)], ids=["unix", "tcp"])
def test_requests_in_one_write_are_answered_in_order(daemon, door, miss):
    nodes = [miss, 2, 999, 2, miss]
    requests = [resolve(path(dgid=node), tid=tid) for tid, node in enumerate(nodes)] + [query(PERF_QUERY, tid=5)]
    with Client(daemon.host, door) as client:
        client.send(b"".join(requests))
        replies = [client.receive() for _ in requests]
    assert [reply.tid for reply in replies] == list(range(6))
    assert [reply.path for reply in replies[:5]] == [None if n == 999 else true_path(daemon.host, n) for n in nodes]


@pytest.mark.parametrize(
    "data",
    [header(16), header(56) + bytes(40), header(88) + b"\xff" * 72, header(592) + bytes(576)],
    ids=["no entry", "half an entry", "garbled entry", "eight empty entries"],
)
def test_a_bad_request_that_can_be_framed_gets_an_error(daemon, data):
    with Client(daemon.host) as client:
        assert outcome(client, data) == "refused"
        assert outcome(client, REQUEST) == "served"


@pytest.mark.parametrize(
    "data",
    [header(0), header(15), header(664) + bytes(648), header(65535) + bytes(65519), b"GET / HTTP/1.0\r\n\r\n"],
    ids=["length 0", "length 15", "nine entries", "length 65535", "another protocol"],
)
def test_a_request_of_impossible_size_is_not_left_waiting(daemon, data):
    with Client(daemon.host, timeout_s=2) as client:
        assert outcome(client, data) in ("refused", "closed")


def test_garbled_requests_never_fill_the_log(daemon):
    chance = random.Random(1)
    for _ in range(2000):
        garbled = bytearray(resolve(path(NODELAY, dgid=2)))
        for _ in range(chance.randint(1, 8)):
            garbled[chance.randrange(len(garbled))] = chance.randrange(256)
        with Client(daemon.host) as client, contextlib.suppress(ConnectionError):
            client.send(garbled + chance.randbytes(chance.choice([0, 0, 700])))


def test_half_a_request_stalls_nobody(daemon):
    with Client(daemon.host) as slow:
        slow.send(REQUEST[:30])
        assert within(2, lambda: lookup(daemon.host, path(dgid=5))) == true_path(daemon.host, 5)
        assert outcome(slow, REQUEST[30:]) == "served"


@each_door
def test_a_client_that_never_reads_costs_little_and_stalls_nobody(daemon, door):
    memory_mib = daemon.memory_mib()
    with Client(daemon.host, door, timeout_s=1) as deaf:
        with pytest.raises((TimeoutError, ConnectionError)):  # the daemon stops reading, or drops it
            for _ in range(2000):
                deaf.send(REQUEST * 1000)
        assert within(2, lambda: lookup(daemon.host, path(dgid=6))) == true_path(daemon.host, 6)
        assert daemon.memory_mib() - memory_mib < 16
        daemon.assert_idle(in_use=True)


def test_clients_that_leave_do_not_cancel_the_lookup_of_one_that_stays(daemon):
    host, fabric, request = daemon.host, daemon.host.fabric, resolve(path(dgid=7))
    fabric.set_faults(hold="path")
    with Client(host) as staying:
        with Client(host) as first:
            first.send(request)
            wait_for(fabric.held_replies, "the query")
            staying.send(request)
        for _ in range(200):
            with Client(host) as leaving:
                leaving.send(request)
        fabric.set_faults()
        assert staying.receive().path == true_path(host, 7)


@each_door
def test_a_client_that_shuts_its_sending_side_still_gets_its_reply(daemon, door):
    node = 8 if door == TCP_PORT else 9
    with Client(daemon.host, door) as client:
        client.send(resolve(path(dgid=node)))
        client.socket.shutdown(socket.SHUT_WR)
        assert client.receive().path == true_path(daemon.host, node)


def test_a_flood_starves_nobody(daemon):
    def repeat(action):
        with contextlib.suppress(OSError):
            while action() != b"":
                pass

    with Client(daemon.host) as flooder:
        actions = (lambda: flooder.send(REQUEST * 1000), lambda: flooder.socket.recv(1 << 20))
        threads = [threading.Thread(target=repeat, args=(action,)) for action in actions]
        for thread in threads:
            thread.start()
        try:
            for node in range(10, 30):
                assert within(2, lambda node=node: lookup(daemon.host, path(dgid=node))) == true_path(daemon.host, node)
            assert all(thread.is_alive() for thread in threads)
        finally:
            flooder.socket.shutdown(socket.SHUT_RDWR)
            for thread in threads:
                thread.join()


def test_4096_clients_at_once_are_served(fabric):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    host = start_acmd(fabric.host(1), command=("prlimit", "--nofile=1024:", *ACMD)).host
    assert lookups_at_once(host, [path(dgid=2)] * 4096) == [true_path(host, 2)] * 4096


def test_running_out_of_descriptors_refuses_only_newcomers(fabric):
    daemon = start_acmd(fabric.host(1), hosts=hosts_file([2]), command=("prlimit", "--nofile=256", *ACMD))
    host = daemon.host
    with Client(host) as early:
        with contextlib.ExitStack() as stack:
            crowd = [stack.enter_context(Client(host, timeout_s=5)) for _ in range(400)]
            outcomes = [outcome(client, REQUEST) for client in crowd]
            assert outcomes[:50] == ["served"] * 50
            assert "served" not in outcomes[256:]
            daemon.assert_idle(in_use=True)
            # Rebuilding the port takes descriptors too.
            fabric.restart_sm(lids={1: 100})
            becomes(lambda: early.ask(path(dgid=3)).path, true_path(host, 3))
        wait_for(lambda: daemon.descriptors() < 100, "the crowd to be released")
    assert lookup(host, dst(node_ip(2))) == true_path(host, 2)
    assert daemon.log().count("\n") < MOST_LOG_LINES
