"""Serving ACM clients: framing, order, the memo, and clients that misbehave."""

import os
from unittest.mock import Mock

import pytest
import trio

from acmd.host.interfaces import EventKind, PortEvent
from acmd.serve.clients import MIN_BATCH, PARTIAL_REQUEST_S
from acmd.serve.handover import Handover
from acmd.sim.model import node_gid
from acmd.sim.subnet import Subnet
from acmd.wire import acm
from acmd.wire.acm import Status
from tests.unit.rig import Rig, Stopwatch, ip_request, path_in, path_request


async def test_request_split_at_any_byte(rig, autojump_clock):
    client, request = await rig.connect(), ip_request(5)
    for at in range(1, len(request)):
        await client.stream.send_all(request[:at])
        await trio.sleep(0.001)
        assert path_in(await client.ask(request[at:])).dlid == rig.lid(5)


async def test_requests_in_one_write_are_answered_in_order(rig, autojump_clock):
    client, numbers = await rig.connect(), [5, 5, 999, 6, 1, 5] * 5
    await client.stream.send_all(b"".join(map(ip_request, numbers)))
    await client.stream.send_eof()
    paths = [path_in(await client.reply()) for _ in numbers]
    assert [path and path.dgid for path in paths] == [None if n == 999 else node_gid(n) for n in numbers]
    assert await client.reply() == b""


async def test_counters_are_exact_through_the_memo(rig, autojump_clock):
    client = await rig.connect()
    for request in [ip_request(5)] * 10 + [path_request(dgid=node_gid(999)), acm.encode_message(acm.RESOLVE)]:
        await client.ask(request)
    counters = acm.decode_counters(await client.ask(acm.encode_message(acm.PERF_QUERY)))
    assert counters == (1, 12, 1, 0, 0, 2, 9)


async def test_memo_is_emptied_by_an_event(rig, autojump_clock):
    client = await rig.connect()
    for _ in range(3):
        await client.ask(ip_request(5))
    rig.subnet.set_lids({1: 400})
    await trio.sleep(0.001)
    assert path_in(await client.ask(ip_request(5))).slid == 400


@pytest.mark.parametrize("count", [1, MIN_BATCH - 1, MIN_BATCH, 150])
async def test_event_behind_waiting_requests_takes_effect_first(start, cleanup, count, autojump_clock):
    subnet = Subnet(8)
    host = subnet.host(1)
    host.event_fd = os.eventfd(0)
    cleanup.callback(os.close, host.event_fd)

    async def events():
        await trio.lowlevel.wait_readable(host.event_fd)
        os.eventfd_read(host.event_fd)
        return [PortEvent(1, EventKind.LID_CHANGE)]

    host.devices["sim0"].events = events
    rig = await start(subnet=subnet, host=host)
    clients = [await rig.connect() for _ in range(count)]
    for lid in range(400, 412):  # trio wakes its tasks in a random order
        for client in clients * 2:
            await client.ask(ip_request(5))
        for client in clients:  # nothing is awaited, so the daemon is stalled
            os.write(client.stream.socket.fileno(), ip_request(5))
        subnet.set_lids({1: lid})
        os.eventfd_write(host.event_fd, 1)
        assert [path_in(await client.reply()).slid for client in clients] == [lid] * count


async def test_trouble_on_one_socket_of_a_batch_touches_no_other(rig, autojump_clock):
    clients = [await rig.connect() for _ in range(8)]
    for client in clients:
        expected = await client.ask(ip_request(5))
    os.write(clients[0].stream.socket.fileno(), ip_request(5))
    await trio.sleep(0.001)
    clients[0].stream.socket.close()  # with a reply unread, so that the daemon's read fails
    for client in clients[1:]:
        os.write(client.stream.socket.fileno(), ip_request(5))
    clients[1].stream.socket.close()  # so that its write fails
    assert [await client.reply() for client in clients[2:]] == [expected] * 6


async def test_librdmacm_never_gets_a_reply_memoized_for_ib_acme(start, autojump_clock):
    subnet = Subnet(8)
    subnet.sa.sl_by_service = {1: 3}
    rig = await start(subnet=subnet)
    ib_acme, librdmacm = await rig.connect(), await rig.connect("ibacm.sock")
    for _ in range(3):
        assert path_in(await ib_acme.ask(ip_request(5)))
        assert (await librdmacm.ask(ip_request(5)))[2] == Status.ENODATA


@pytest.mark.parametrize("length", [0, 15, 593, 65535])
async def test_impossible_length_is_answered_and_closed(rig, length, autojump_clock):
    client = await rig.connect()
    request = ip_request(5)
    assert (await client.ask(request[:6] + length.to_bytes(2, "little") + request[8:]))[2] == Status.EINVAL
    assert await client.reply() == b""


async def test_garbage_costs_only_its_own_connection(rig, autojump_clock):
    bad, good = await rig.connect(), await rig.connect()
    assert await bad.ask(b"GET / HTTP/1.0\r\n\r\n") == b""
    assert path_in(await good.ask(ip_request(5)))


async def test_request_that_is_never_finished_is_answered(rig, autojump_clock):
    client, watch = await rig.connect(), Stopwatch()
    assert (await client.ask(ip_request(5)[:40]))[2] == Status.EINVAL
    assert PARTIAL_REQUEST_S < watch.seconds < PARTIAL_REQUEST_S + 2


async def test_idle_connection_is_kept(rig, autojump_clock):
    client = await rig.connect()
    await trio.sleep(1e6)
    assert path_in(await client.ask(ip_request(5)))


async def test_client_that_reads_late_loses_nothing_and_stalls_no_one(rig, autojump_clock):
    slow, good, request = await rig.connect(), await rig.connect(), ip_request(5)
    expected, sent = await good.ask(request), 0
    with trio.move_on_after(1):
        while True:
            await slow.stream.send_all(request)
            sent += 1
    assert await good.ask(request) == expected
    assert [await slow.reply() for _ in range(sent)] == [expected] * sent


async def test_client_that_leaves_is_forgotten_at_once(rig, autojump_clock):
    client = await rig.connect()
    await client.stream.send_all(ip_request(999))
    await trio.sleep(0.01)
    await client.stream.aclose()
    await trio.sleep(0.01)
    assert rig.daemon.reporter.status().clients.connected == 0


async def test_stop_refuses_what_is_waiting(rig, autojump_clock):
    client = await rig.connect()
    await client.stream.send_all(ip_request(999))
    await trio.sleep(0.01)
    rig.daemon.stop()
    assert (await client.reply())[2] == Status.ENODATA


async def test_internal_error_leaves_no_request_unaccounted_for(cleanup, short_dir, monkeypatch, autojump_clock):
    """The one that struck it is refused, and those read with it go to the next process."""
    subnet = Subnet(8)
    handover = Mock(wraps=Handover(), end=Mock())
    rig = Rig(cleanup, short_dir, subnet, subnet.host(1), {}, handover=handover)
    clients = [await rig.connect() for _ in range(8)]
    for client in clients:
        await client.stream.send_all(ip_request(5))
    monkeypatch.setattr(acm, "decode_request", Mock(side_effect=ZeroDivisionError))
    with pytest.RaisesGroup(ZeroDivisionError, flatten_subgroups=True):
        await rig.daemon.run()
    [handed_over] = handover.end.call_args.args
    assert [connection.inbox for connection in handed_over] == [b""] + [ip_request(5)] * 7
    assert (await clients[0].reply())[2] == Status.ENODATA
    for connection in handed_over:
        connection.socket.close()


@pytest.fixture
async def paused(start):
    """A client whose request waits for an echo, which node 5 will not answer."""
    rig = await start()
    client = await rig.connect()
    for number in (5, 6):
        await client.ask(ip_request(number))
    await trio.sleep(60)
    assert path_in(await client.ask(ip_request(6)))
    rig.subnet.ports[5].answers_echoes = False
    await client.stream.send_all(path_request(dgid=node_gid(5)) + ip_request(6))
    await trio.sleep(0.015)
    assert rig.lid(5) in rig.subnet.echoed_lids
    return rig, client


async def test_request_whose_echo_is_lost_goes_on_to_the_sa_and_keeps_its_place(paused, autojump_clock):
    _, client = paused
    assert [path_in(await client.reply()).dgid for _ in range(2)] == [node_gid(5), node_gid(6)]


async def test_request_that_waits_for_an_echo_outlives_its_port(paused, autojump_clock):
    rig, client = paused
    rig.subnet.set_lids({1: 400})
    with trio.fail_after(1):
        assert [path_in(await client.reply()).slid for _ in range(2)] == [400, 400]


async def test_client_may_leave_while_it_waits_for_an_echo(paused, autojump_clock):
    rig, client = paused
    client.stream.socket.close()
    await trio.sleep(0.001)
    newcomer = await rig.connect()  # it gets the same descriptor
    await trio.sleep(1)
    assert path_in(await newcomer.ask(ip_request(7))).dgid == node_gid(7)
