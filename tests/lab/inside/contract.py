"""What a real `Device` and its channels promise, whichever the binding. It needs two adapters on one subnet.

Usage: python contract.py BINDING [CHECK...]. It prints each check's outcome as JSON: "ok", or a trace.
It imports nothing from the tests, so that it runs on any machine where acmd can be imported.
"""

import ctypes
import json
import os
import sys
import traceback
from contextlib import ExitStack, contextmanager

import trio

from acmd.host.interfaces import DeviceError, Remote
from acmd.host.machine import Machine
from acmd.host.verbs import abi as verbs_abi
from acmd.wire.ib import GSI_QPN, MULTICAST_QPN, NO_GID
from acmd.wire.sa import SaMad
from acmd.wire.sa_records import Group, join_request

CHECKS = {}
WINDOW = 32
LEVEL_KIB = 1024  # over 200,000 packets, so 5 bytes each


def check(function):
    CHECKS[function.__name__] = function
    return function


@contextmanager
def refused():
    try:
        yield
    except DeviceError:
        return
    raise AssertionError("no DeviceError")


def echo(tid):
    """A Get of the connection manager's ClassPortInfo."""
    return (bytes([1, 7, 2, 1, 0, 0, 0, 0]) + tid.to_bytes(8, "big") + bytes([0, 1])).ljust(256, b"\0")


def tid_of(packet):
    return int.from_bytes(packet.data[12:16], "big")


def memory_kib():
    with open("/proc/self/status") as status:
        return int(status.read().partition("RssAnon:")[2].split()[0])


def descriptors():
    return len(os.listdir("/proc/self/fd"))


async def settle(machine):
    """Until each adapter's thread has done what was handed to it."""
    for worker in machine._workers.values():
        await worker.run(lambda: None)


class End:
    """An adapter, its first port, and a queue pair on that."""

    @classmethod
    async def open(cls, machine, name, stack):
        self = cls()
        self.device = await machine.open_device(name)
        stack.callback(self.device.close)
        self.port = (await self.device.ports())[0]
        self.gid = self.port.gids[0]
        await self.new_queue_pair()
        return self

    async def new_queue_pair(self, **options):
        self.queue_pair = await self.device.open_queue_pair(self.port, 0, 2 * WINDOW, **options)
        self.qpn = ctypes.cast(self.queue_pair._raw.pointer, ctypes.POINTER(verbs_abi.Qp)).contents.qp_num
        # The lab's wire learns of a queue pair a moment after it is made, and surely has once this is back.
        self.queue_pair.send(b"x", self.at())
        await self.queue_pair.receive()

    def at(self, **fields):
        return Remote(self.port.lid, self.qpn)._replace(**fields)


@check
async def a_packet_arrives_whole_and_names_its_sender(machine, one, other):
    for size, sl, grh in ((256, 0, False), (1, 3, True), (100, 5, False), (256, 0, True)):
        data = os.urandom(size)
        one.queue_pair.send(data, other.at(sl=sl, gid=other.gid if grh else NO_GID))
        assert await other.queue_pair.receive() == (data, one.at(sl=sl, gid=one.gid if grh else NO_GID))


@check
async def packets_of_2048_bytes_arrive_whole_and_a_smaller_queue_pair_drops_them(machine, one, other):
    await one.new_queue_pair(packet_size=2048)
    one.queue_pair.send(bytes(2048), other.at())
    one.queue_pair.send(b"small", other.at())
    assert (await other.queue_pair.receive()).data == b"small"

    await other.new_queue_pair(packet_size=2048)
    for _ in range(3):  # every receive slot is filled, and some twice
        packets = [os.urandom(2048) for _ in range(WINDOW)]
        for data in packets:
            one.queue_pair.send(data, other.at(gid=other.gid))
        assert [(await other.queue_pair.receive()).data for _ in packets] == packets


async def join(end):
    umad = await end.device.open_umad(end.port)
    umad.send(join_request(end.gid, 0xFFFF, 2, 4).encode(), Remote(end.port.sm_lid, GSI_QPN), 5)
    reply = SaMad.decode((await umad.receive()).data)
    assert reply.status == 0
    return Group.decode(reply.data)


@check
async def a_group_is_received_only_while_it_is_attached(machine, one, other):
    async def is_received():
        """The unicast packets mark the start and the end, so that nothing is waited for in vain."""
        other.queue_pair.send(b"start", other.at())
        await other.queue_pair.receive()
        one.queue_pair.send(b"group", Remote(group.mlid, MULTICAST_QPN, group.sl, group.mgid))
        one.queue_pair.send(b"end", other.at())
        arrived = []
        while (data := (await other.queue_pair.receive()).data) != b"end":
            arrived.append(data)
        return arrived == [b"group"]

    await join(one)
    group = await join(other)
    assert not await is_received()
    for _ in range(2):
        await other.queue_pair.attach(group.mgid, group.mlid)
        assert await is_received()
        await other.queue_pair.attach(group.mgid[:-1] + b"x", group.mlid + 1)  # It takes the first one's place.
        assert not await is_received()


@check
async def a_packet_with_another_qkey_does_not_arrive(machine, one, other):
    one.queue_pair.send(b"wrong", other.at(qkey=0x1234))
    one.queue_pair.send(b"right", other.at())
    assert (await other.queue_pair.receive()).data == b"right"


@check
async def a_failed_send_fails_the_receiver_too(machine, one, other):
    """Neither simulated adapter can fail a datagram, so the completion is made up."""

    async def receive():
        with refused():
            await one.queue_pair.receive()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(receive)
        await trio.sleep(0.01)
        one.queue_pair._raw.poll_sends = lambda: [verbs_abi.Wc(status=verbs_abi.WC_LOC_LEN_ERR)]
        with refused():
            one.queue_pair.send(b"x", other.at())


@check
async def a_cancelled_receive_loses_nothing(machine, one, other):
    for number in range(WINDOW):
        one.queue_pair.send(bytes([number]), other.at())
        with trio.CancelScope(deadline=0) as scope:
            packet = await other.queue_pair.receive()
        if scope.cancelled_caught:
            packet = await other.queue_pair.receive()
        assert packet.data == bytes([number])


async def echo_many(channel, other, count):
    """Each to another `Remote`."""
    for first in range(0, count, WINDOW):
        tids = range(first, first + WINDOW)
        for tid in tids:
            channel.send(echo(tid), other.at(qpn=GSI_QPN, gid=other.gid, flow_label=tid), 5)
        replies = [await channel.receive() for _ in tids]
        assert sorted(map(tid_of, replies)) == list(tids)
        assert {(reply.sender.lid, reply.sender.gid) for reply in replies} == {(other.port.lid, other.gid)}


@check
async def a_peers_kernel_answers_the_queue_pair(machine, one, other):
    await echo_many(one.queue_pair, other, 640)


@check
async def a_peers_kernel_answers_umad(machine, one, other):
    await echo_many(await one.device.open_echo_umad(one.port, 0), other, 640)


@check
async def an_unanswered_request_is_not_taken_for_a_reply(machine, one, other):
    channel = await one.device.open_echo_umad(one.port, 0)
    channel.send(echo(1), other.at(qpn=GSI_QPN, lid=0x999), 0.01)
    await trio.sleep(0.1)
    channel.send(echo(2), other.at(qpn=GSI_QPN, gid=other.gid), 5)
    assert tid_of(await channel.receive()) == 2


@check
async def closing_fails_those_that_wait_and_all_later_use(machine, one, other):
    async def wait(call):
        with refused():
            await call()

    umad = await one.device.open_umad(one.port)
    async with trio.open_nursery() as nursery:
        for call in (one.queue_pair.receive, umad.receive, one.device.events):
            nursery.start_soon(wait, call)
        await trio.sleep(0.01)
        one.device.close()
    for channel in (one.queue_pair, umad):
        channel.close()
        await wait(channel.receive)
        with refused():
            channel.send(echo(1), other.at())
    await wait(one.device.ports)
    await wait(lambda: one.device.open_umad(one.port))
    await wait(lambda: one.queue_pair.attach(b"\xff" * 16, 0xC000))


@check
async def memory_is_level_over_200_000_packets(machine, one, other):
    async def exchange(count):
        """Each packet is sent and received here, and one in eight needs a new address handle."""
        for first in range(0, count, WINDOW):
            for number in range(first, first + WINDOW):
                one.queue_pair.send(bytes(256), other.at(gid=other.gid, flow_label=number // 8))
            for _ in range(WINDOW):
                await other.queue_pair.receive()

    await exchange(5000)
    before = memory_kib()
    await exchange(200_000)
    assert memory_kib() - before < LEVEL_KIB, f"grew by {memory_kib() - before} KiB"


@check
async def reopening_leaks_nothing(machine, one, other):
    async def reopen(count):
        for _ in range(count):
            queue_pair = await one.device.open_queue_pair(one.port, 0, 1024)
            queue_pair.send(b"x", one.at(qkey=1))
            queue_pair.close()
            (await one.device.open_umad(one.port)).close()
        await settle(machine)
        return memory_kib(), descriptors()

    memory, fds = await reopen(10)
    memory_after, fds_after = await reopen(50)
    assert fds_after == fds
    assert memory_after - memory < LEVEL_KIB, f"grew by {memory_after - memory} KiB"


async def run(function, machine, binding):
    """Whatever a check leaves open, the closing of its adapters frees."""
    before = descriptors()
    with trio.fail_after(60), ExitStack() as stack:
        ends = [await End.open(machine, name, stack) for name in machine.device_names()[:2]]
        assert {type(end.queue_pair._raw).__name__ for end in ends} == {f"{binding.title()}QueuePair"}
        await function(machine, *ends)
    await settle(machine)
    assert descriptors() == before


async def main(checks, binding, *names):
    machine = Machine()
    outcomes = {}
    for name in names or checks:
        try:
            await run(checks[name], machine, binding)
            outcomes[name] = "ok"
        except Exception:
            outcomes[name] = traceback.format_exc()
    print(json.dumps(outcomes))


if __name__ == "__main__":
    trio.run(main, CHECKS, *sys.argv[1:])
