"""What a `Device` promises while its adapter hangs. It is used as contract.py is, but only on a lab host.

A call that held up the serving thread would never return, since only that thread ends the hang.
"""

import faulthandler
import sys
import threading
from contextlib import asynccontextmanager
from pathlib import Path

import trio

from acmd.host.interfaces import Remote
from acmd.wire.ib import GSI_QPN
from acmd.wire.path import PathRecord
from acmd.wire.sa import MAD_SIZE, Method, path_query
from tests.lab.inside.contract import main, refused, settle

CHECKS = {}
GROUP = b"\xff" * 16


def check(function):
    CHECKS[function.__name__] = function
    return function


@asynccontextmanager
async def hung(machine, end):
    await settle(machine)  # a hang that began just as pyverbs was called would stop every thread
    marker = Path("/sys/class/infiniband", end.port.device, "lab_hung")
    marker.write_text("1\n")
    try:
        yield
    finally:
        marker.unlink()


def commands(machine, end):
    return [
        lambda: machine.open_device(end.port.device),
        end.device.ports,
        lambda: end.device.open_queue_pair(end.port, 0, 16),
        lambda: end.queue_pair.attach(GROUP, 0xC000),
    ]


async def abandon(command, after_s):
    with trio.move_on_after(after_s) as scope:
        await command()
    assert scope.cancelled_caught


async def assert_serves(end):
    assert await end.device.ports() == [end.port]
    (await end.device.open_queue_pair(end.port, 0, 16)).close()
    end.queue_pair.send(b"x", end.at())
    assert (await end.queue_pair.receive()).data == b"x"


@check
async def each_command_can_be_abandoned_while_the_other_adapter_serves(machine, one, other):
    for command in commands(machine, one):
        async with hung(machine, one):
            await abandon(command, 0.05)
            await assert_serves(other)
        await assert_serves(one)


@check
async def a_table_arrives_while_a_command_hangs(machine, one, other):
    umad = await one.device.open_umad(one.port)
    request = path_query(PathRecord(sgid=one.gid, pkey=0xFFFF), method=Method.GET_TABLE)
    async with hung(machine, one):
        await abandon(one.device.ports, 0.05)
        umad.send(request.encode(), Remote(one.port.sm_lid, GSI_QPN), 5)
        assert len((await umad.receive()).data) > MAD_SIZE


@check
async def closing_does_not_wait(machine, one, other):
    async with hung(machine, one):
        one.queue_pair.close()
        one.device.close()
        await trio.sleep(0.05)
        await assert_serves(other)


@check
async def what_is_opened_after_its_adapter_was_closed_is_refused_and_freed(machine, one, other):
    async def open_too_late():
        with refused():
            await one.device.open_queue_pair(one.port, 0, 16)

    async with trio.open_nursery() as nursery, hung(machine, one):
        nursery.start_soon(open_too_late)
        nursery.start_soon(open_too_late)
        await trio.sleep(0.05)
        one.device.close()


@check
async def retries_pile_up_neither_threads_nor_jobs(machine, one, other):
    async with hung(machine, one):
        await abandon(one.device.ports, 0.05)
        for command in commands(machine, one) * 100:
            await abandon(command, 0)
        assert sum(thread.name == one.port.device for thread in threading.enumerate()) == 1
        assert len(machine._workers[one.port.device]._jobs) <= 1


if __name__ == "__main__":
    faulthandler.dump_traceback_later(60, exit=True)
    trio.run(main, CHECKS, *sys.argv[1:])
