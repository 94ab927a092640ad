"""The kernel's requests, on a socket pair: what is held and counted, and orders that the guest cannot arrange."""

import os
import random
import socket
import struct

import pytest
import trio

from acmd.host.interfaces import EventKind, PortEvent
from acmd.host.os.askers import Process
from acmd.lookup import pending
from acmd.lookup.terms import Terms
from acmd.node.inquiry import Inquiry
from acmd.node.resolver import LONGEST_HOLD_S
from acmd.serve import kernel as serving
from acmd.serve.lease import RENEWAL_S, Lease
from acmd.sim.model import node_gid, node_ip
from acmd.sim.subnet import Subnet
from acmd.wire import netlink
from acmd.wire.path import PathRecord
from tests.unit.rig import Stopwatch, by_gid, path_in, path_request
from tests.unit.test_librdmacm import route_request

RESOLVE = 0x1000
SET_TIMEOUT = 0x1001
FAILED = 0x100
FOR_CONNECTION = 0
FOR_IPOIB = 1


class FromKernel(socket.socket):
    def recvfrom(self, size):
        return self.recv(size), (0, 0)


class Kernel:
    """The kernel's end of the netlink socket."""

    def __init__(self, cleanup):
        self._socket, other = socket.socketpair(type=socket.SOCK_DGRAM)
        cleanup.enter_context(self._socket).setblocking(False)
        self.daemons_end = cleanup.enter_context(FromKernel(fileno=other.detach()))
        self.daemons_end.setblocking(False)
        self._sequence = 0
        self._replies = {}
        self._timeouts_s = []

    def send(self, number, path_use=FOR_CONNECTION, service_id=7471):
        """Returns the sequence number. The padding differs each time, as the kernel's may."""
        self._sequence += 1
        header = struct.pack("=64sBBH", b"sim0", 1, path_use, self._sequence)
        attributes = netlink.attribute(0x2004, node_gid(number)) + netlink.attribute(0x2005, node_gid(1))
        attributes += netlink.attribute(0x2007, b"\xff\xff")
        if path_use == FOR_CONNECTION:
            attributes = netlink.attribute(0x2003, struct.pack("=Q", service_id)) + attributes
        self._socket.send(netlink.Message(RESOLVE, 1, self._sequence, header + attributes).encode())
        return self._sequence

    def _read(self):
        while True:
            try:
                message = netlink.message_at(self._socket.recv(999))
            except BlockingIOError:
                return
            if message.kind == SET_TIMEOUT:
                self._timeouts_s.append(struct.unpack("=4xI", message.payload)[0] / 1000)
            else:
                assert message.sequence not in self._replies
                self._replies[message.sequence] = message

    async def reply(self, sequence):
        """The path, or None for a refusal."""
        while self._read() or sequence not in self._replies:
            await trio.lowlevel.wait_readable(self._socket)
        message = self._replies[sequence]
        return None if message.flags & FAILED else PathRecord.decode(message.payload[-64:])

    async def ask(self, number, path_use=FOR_CONNECTION, **service):
        return await self.reply(self.send(number, path_use, **service))

    @property
    def timeouts_s(self):
        """Each value that the daemon has set."""
        self._read()
        return self._timeouts_s


@pytest.fixture
def kernel(cleanup, monkeypatch):
    monkeypatch.setattr(serving, "kernel_hz", lambda: 250)
    return Kernel(cleanup)


@pytest.fixture
async def rig(start, kernel):
    return await start(netlink=kernel.daemons_end)


def counts(rig):
    requests = rig.port_report.requests
    return requests.hits, requests.others, requests.passed_on


def spared(rig):
    requests = rig.port_report.requests
    return requests.spared_kernel, requests.spared_programs


async def test_request_that_follows_an_event_gets_the_new_path(kernel, start, cleanup, autojump_clock):
    subnet = Subnet(8)
    host = subnet.host(1)
    event_fd, raise_event = os.pipe()
    for fd in (event_fd, raise_event):
        cleanup.callback(os.close, fd)

    async def events():
        await trio.lowlevel.wait_readable(event_fd)
        os.read(event_fd, 1)
        return [PortEvent(1, EventKind.LID_CHANGE)]

    host.event_fd, host.devices["sim0"].events = event_fd, events
    await start(subnet=subnet, host=host, netlink=kernel.daemons_end)
    for lid in range(100, 130):
        subnet.set_lids({1: lid})
        os.write(raise_event, b"!")
        assert (await kernel.ask(5, FOR_IPOIB)).slid == lid


async def test_a_repeated_reply_is_no_older_than_its_confirmation(rig, kernel, autojump_clock):
    for _ in range(3):
        assert (await kernel.ask(5)).dlid == rig.lid(5)
    rig.subnet.set_lids({5: 500})
    await trio.sleep(10)
    assert (await kernel.ask(5)).dlid == 500


async def test_under_qos_a_reply_is_repeated_only_for_its_own_service(start, kernel, autojump_clock):
    subnet = Subnet(8)
    subnet.sa.sl_by_service = {1: 3, 2: 4}
    await start(subnet=subnet, netlink=kernel.daemons_end)
    assert (await kernel.ask(5, FOR_IPOIB)).sl == 0
    assert [(await kernel.ask(5, service_id=service_id)).sl for service_id in (1, 2, 3, 2, 1)] == [3, 4, 0, 4, 3]


# ---- Holding ----


async def crowd_the_sa(rig):
    """It slows down in steps, as in a launch. One that is suddenly this slow would be taken to be dead."""
    rig.sa.latency_s = 0.1
    await rig.resolve(by_gid(9))
    rig.sa.latency_s = 1.5


async def test_the_timeout_is_left_at_its_default_while_the_sa_is_quick(rig, kernel, autojump_clock):
    for number in range(2, 8):
        await kernel.ask(number)
        await trio.sleep(0.7)
    assert kernel.timeouts_s == [2]


async def test_the_timeout_is_raised_a_second_at_a_time_and_only_while_a_request_is_held(rig, kernel, autojump_clock):
    await crowd_the_sa(rig)
    sequences = [kernel.send(number) for number in (5, 6, 7, 8)]
    await trio.sleep(0.45)
    assert kernel.timeouts_s == [2]
    assert [(await kernel.reply(sequence)).dlid for sequence in sequences] == [6, 7, 8, 9]
    await trio.sleep(RENEWAL_S + 0.01)
    *raised, last = kernel.timeouts_s
    assert raised == [2 + step / 4 for step in range(len(raised))] and 3 < len(raised) < 8 and last == 2


async def test_a_stop_refuses_what_is_held_and_puts_the_timeout_back(rig, kernel, autojump_clock):
    await crowd_the_sa(rig)
    sequence = kernel.send(5)
    await trio.sleep(1.1)
    rig.daemon.stop()
    await rig.stopped.wait()
    assert await kernel.reply(sequence) is None
    assert kernel.timeouts_s == [2, 2.25, 2]


@pytest.mark.parametrize("hz", [100, 250, 1000])
def test_lease_keeps_each_request_alive_and_little_longer(hz):
    """`expiry` follows the kernel, which gives a new request milliseconds and adds a change to old ones as ticks."""
    chance, lease, held, expiry, longest_hold_s = random.Random(hz), Lease(hz), {}, {}, 0
    for step in range(10_000):
        now = step / 10
        if chance.random() < 0.05:
            held[now] = lease.grant(now), now + chance.choice([0.3, 5, 40, LONGEST_HOLD_S])
            expiry[now] = now + lease.timeout_ms / 1000
        longest_hold_s = max([longest_hold_s, *(now - at for at in held)])
        held = {at: each for at, each in held.items() if now < each[1]}
        if step % 5 == 0:
            before_ms = lease.timeout_ms
            lease.renew([granted for granted, _ in held.values()], now) if held else lease.end()
            expiry = {at: expiry[at] + (lease.timeout_ms - before_ms) / hz for at in held}
        assert all(now < expiry[at] <= at + longest_hold_s + 2.51 for at in held)
        assert lease.timeout_ms / 1000 <= longest_hold_s + 2.51
    assert longest_hold_s > LONGEST_HOLD_S - 1


async def test_ipoib_is_held_like_the_rest(rig, kernel, autojump_clock):
    await crowd_the_sa(rig)
    assert (await kernel.ask(5, FOR_IPOIB)).dlid == rig.lid(5)


async def test_ipoib_keeps_its_place_when_it_joins_anothers_lookup(rig, kernel, autojump_clock):
    await crowd_the_sa(rig)
    rig.sa.tables = "refuse"
    for number in range(10, 19):
        kernel.send(number)
        await trio.sleep(0.001)
    watch = Stopwatch()
    assert (await kernel.ask(18, FOR_IPOIB)).dlid == rig.lid(18)
    assert watch.seconds < 2 * 1.5


async def test_request_is_left_to_the_kernel_after_the_longest_hold(start, kernel, autojump_clock):
    rig = await start("sa_depth 2", netlink=kernel.daemons_end)
    await crowd_the_sa(rig)
    watch = Stopwatch()
    for number in range(1000, 1300):
        last = kernel.send(number)
        await trio.sleep(0.001)
    assert await kernel.reply(last) is None and watch.seconds == pytest.approx(LONGEST_HOLD_S, abs=0.5)


async def test_the_kernel_is_held_for_more_peers_than_one_user_may_ask_for(rig, kernel, monkeypatch, autojump_clock):
    monkeypatch.setattr(pending, "MAX_PENDING", 2)
    rig.sa.latency_s = 0.1
    sequences = {number: kernel.send(number) for number in range(5, 11)}
    assert [(await kernel.reply(each)).dlid for each in sequences.values()] == list(map(rig.lid, sequences))


async def test_lookups_through_the_kernel_leave_a_user_room_to_ask_directly(rig, kernel, monkeypatch, autojump_clock):
    await kernel.ask(4)
    monkeypatch.setattr(pending, "MAX_PENDING", 1)
    rig.sa.latency_s = 0.1
    user = Process(1, 1000)
    rig.daemon.resolver.referrals.add(Inquiry(by_gid(5), Terms(user)))
    kernel.send(5)
    await trio.sleep(0.01)
    assert (await rig.resolve(by_gid(6), asker=user)).dlid == rig.lid(6)


@pytest.mark.parametrize("order_of_tasks", range(8))
async def test_request_that_waits_for_an_echo_is_refused_when_its_adapter_goes(
    rig, kernel, order_of_tasks, autojump_clock
):
    await kernel.ask(5)
    await trio.sleep(11)
    rig.subnet.echo_delay_s = 0.01
    sequence = kernel.send(5)
    await trio.sleep(0.002)
    rig.host.set_present("sim0", present=False)
    watch = Stopwatch()
    assert await kernel.reply(sequence) is None and watch.seconds < 0.1


async def test_past_the_limit_a_miss_is_left_to_the_kernel(rig, kernel, monkeypatch, autojump_clock):
    monkeypatch.setattr(serving, "MAX_HELD", 2)
    rig.sa.latency_s = 0.1
    before = rig.path_queries
    sequences = [kernel.send(number) for number in (5, 6, 7)]
    assert [bool(await kernel.reply(sequence)) for sequence in sequences] == [True, True, False]
    await trio.sleep(1)
    assert rig.path_queries == before + 2


async def test_a_user_who_reaches_the_limit_gets_no_other_refused(rig, kernel, monkeypatch, autojump_clock):
    monkeypatch.setattr(serving, "MAX_HELD", 32)
    rig.sa.latency_s = 0.1
    flood = []
    for _ in range(33):
        rig.daemon.resolver.referrals.add(Inquiry(by_gid(5), Terms(Process(1, 1000))))
        flood.append(kernel.send(5))
        await trio.sleep(0.001)
    assert (await kernel.ask(6)).dlid == rig.lid(6)
    assert [bool(await kernel.reply(sequence)) for sequence in flood] == [True] * 32 + [False]


async def hold_some(rig, kernel):
    """Returns the sequence number for each peer. One query is at the SA, and the others wait for their turn."""
    rig.sa.latency_s = 0.1
    sequences = {number: kernel.send(number) for number in range(2, 9)}
    await trio.sleep(0.05)
    return sequences


@pytest.mark.parametrize("events", [1, 3])
async def test_held_requests_outlast_a_failover_and_get_the_new_sms_paths(rig, kernel, events, autojump_clock):
    sequences = await hold_some(rig, kernel)
    rig.subnet.set_lids({5: 500})
    for _ in range(events):
        rig.subnet.move_sm(9)
        await trio.sleep(0.05)
    paths = [await kernel.reply(sequence) for sequence in sequences.values()]
    assert [path and path.dlid for path in paths] == [rig.lid(number) for number in sequences]


@pytest.mark.parametrize(
    "fault",
    [
        lambda rig: rig.subnet.set_link(1, up=False),
        lambda rig: rig.host.set_present("sim0", present=False),
        lambda rig: setattr(rig.host.devices["sim0"], "ports", trio.sleep_forever) or rig.subnet.move_sm(9),
        lambda rig: setattr(rig.sa, "silent", True) or rig.subnet.move_sm(9),
    ],
    ids=["port down", "adapter removed", "adapter hangs", "new SA silent"],
)
async def test_held_requests_are_refused_soon_if_no_working_port_follows(rig, kernel, fault, autojump_clock):
    sequences = await hold_some(rig, kernel)
    watch = Stopwatch()
    fault(rig)
    assert [await kernel.reply(sequence) for sequence in sequences.values()] == [None] * len(sequences)
    assert watch.seconds < 1.1


# ---- Counting ----


async def test_an_answer_after_an_echo_is_a_hit(rig, kernel, autojump_clock):
    await kernel.ask(5)
    assert (counts(rig), spared(rig)) == ((0, 1, 0), (0, 0))
    await trio.sleep(12)
    for _ in range(3):
        await kernel.ask(5)
    assert (counts(rig), spared(rig)) == ((3, 1, 0), (3, 0))
    await trio.sleep(12)
    client = await rig.connect()
    for _ in range(2):
        await client.ask(path_request(dgid=node_gid(5), pkey=0xFFFF))
    assert (counts(rig), spared(rig)) == ((5, 1, 0), (3, 2))


async def test_requests_that_share_a_query_are_no_hits_but_spare_the_sa(rig, kernel, autojump_clock):
    rig.sa.latency_s = 0.1
    for sequence in [kernel.send(5) for _ in range(4)]:
        await kernel.reply(sequence)
    assert (counts(rig), spared(rig)) == ((0, 4, 0), (3, 0))


async def refuse_on_the_socket(rig, number):
    client = await rig.connect("ibacm.sock")
    assert path_in(await client.ask(route_request(number))) is None


def askers_of_the_sa(rig):
    return {who.uid for who, _ in rig.daemon.recorder.accounts.busiest(trio.current_time())} - {None}


async def test_a_refused_request_that_returns_through_the_kernel_is_one_lookup(rig, kernel, autojump_clock):
    await refuse_on_the_socket(rig, 5)
    await rig.host.network.solicit(1, node_ip(5))  # the news of the neighbour may come after the request
    await trio.sleep(0.01)
    await kernel.ask(5)
    while not askers_of_the_sa(rig):  # a thread finds out who it is
        await trio.sleep(0.01)
    await trio.sleep(5)
    assert askers_of_the_sa(rig) == {os.getuid()}
    assert counts(rig) == (0, 1, 0)


async def test_under_qos_a_repeated_lookup_is_one_hit(start, kernel, autojump_clock):
    subnet = Subnet(8)
    subnet.sa.sl_by_service = {1: 3}
    rig = await start(subnet=subnet, netlink=kernel.daemons_end)
    await rig.host.network.solicit(1, node_ip(5))
    await trio.sleep(0.01)
    for _ in range(3):
        await refuse_on_the_socket(rig, 5)
        await kernel.ask(5)
    await trio.sleep(5)
    assert counts(rig) == (2, 1, 0)


@pytest.mark.parametrize(("number", "path_use"), [(6, FOR_CONNECTION), (5, FOR_IPOIB)])
async def test_another_request_of_the_kernel_is_another_lookup(rig, kernel, number, path_use, autojump_clock):
    await rig.host.network.solicit(1, node_ip(5))
    await trio.sleep(0.01)
    await refuse_on_the_socket(rig, 5)
    for _ in range(2):
        await kernel.ask(number, path_use)
    await trio.sleep(5)
    assert counts(rig) == (1, 2, 1)
    assert not askers_of_the_sa(rig)
