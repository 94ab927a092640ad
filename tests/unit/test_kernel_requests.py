"""The order of port events and kernel requests, which the kernel tier cannot control."""

import os
import socket
import struct

import pytest
import trio

from acmd.host.interfaces import EventKind, PortEvent
from acmd.sim.model import node_gid
from acmd.sim.subnet import Subnet
from acmd.wire import netlink
from acmd.wire.path import PathRecord


class FromKernel(socket.socket):
    def recvfrom(self, size):
        return self.recv(size), (0, 0)

    def sendto(self, data, address):
        return self.send(data)


@pytest.fixture
def descriptors():
    pair, pipe = socket.socketpair(type=socket.SOCK_DGRAM), os.pipe()
    with pair[0], FromKernel(fileno=pair[1].detach()) as ours:
        ours.setblocking(False)
        yield pair[0], ours, *pipe
    for fd in pipe:
        os.close(fd)


async def test_request_that_follows_an_event_gets_the_new_path(descriptors, start, autojump_clock):
    (kernel, ours, event_fd, raise_event), subnet = descriptors, Subnet(8)
    host = subnet.host(1)

    async def events():
        await trio.lowlevel.wait_readable(event_fd)
        os.read(event_fd, 1)
        return [PortEvent(1, EventKind.LID_CHANGE)]

    host.event_fd, host.devices["sim0"].events = event_fd, events
    await start(subnet=subnet, host=host, netlink=ours)
    payload = struct.pack("=64sBBH", b"sim0", 1, 1, 0) + netlink.attribute(0x2004, node_gid(5))
    for lid in range(100, 130):
        subnet.set_lids({1: lid})
        os.write(raise_event, b"!")
        kernel.send(netlink.Message(0x1000, 1, lid, payload).encode())
        await trio.lowlevel.wait_readable(kernel)
        assert PathRecord.decode(kernel.recv(999)[-64:]).slid == lid
