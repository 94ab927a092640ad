"""Overhearing ARP in a whole daemon: when entries come and go, and what is reported. The kernel tier has the rest."""

import errno

import pytest
import trio

from acmd.config.settings import Files
from acmd.host.interfaces import Neighbour
from acmd.host.net import marked_entries
from acmd.sim.model import node_gid, node_ip
from acmd.sim.subnet import Subnet
from acmd.wire.address import Address
from acmd.wire.rtnetlink import NeighbourEntry, NeighbourState, delete_request
from tests.unit.rig import by_ip


async def gain(rig, numbers=range(10, 26), ifindex=1):
    for number in numbers:
        rig.host.network.set_neighbour(ifindex, node_ip(number), Neighbour(node_gid(number), trio.current_time()))
    await trio.sleep(0.01)


async def overhear(rig, number, port=None, ifindex=1):
    """Whether the kernel keeps that address as a neighbour."""
    rig.host.network.hear_request(ifindex, node_ip(number), node_gid(port or number))
    await trio.sleep(0.01)
    return is_known(rig, number, ifindex)


def is_known(rig, number, ifindex=1):
    return rig.host.network.neighbour(ifindex, node_ip(number)) is not None


def history(rig):
    return [entry.text for entry in rig.daemon.recorder.history.entries() if "ARP" in getattr(entry, "text", "")]


async def test_a_launch_is_overheard_for_nine_seconds_and_reported(rig, autojump_clock):
    overhearing = rig.daemon.node.overhearing
    assert not await overhear(rig, 30)
    begun = trio.current_time()
    await gain(rig)
    assert await overhear(rig, 30) and await overhear(rig, 31)
    assert overhearing.active_on == ["ib0"] and rig.host.network.announcements == 1
    await trio.sleep_until(begun + 8.9)
    assert is_known(rig, 30)
    await trio.sleep(0.2)
    assert not (is_known(rig, 30) or rig.host.network.marked or overhearing.active_on)
    assert is_known(rig, 10)
    announcements = rig.host.network.announcements
    await trio.sleep(60)
    assert 4 <= rig.host.network.announcements == announcements <= 9  # They end 2 s after the last neighbour.
    counts = overhearing.counts
    assert (counts.launches, counts.entries_added, counts.neighbours) == (1, 254 - 16, 2)
    assert counts.began_at == begun
    assert history(rig) == [
        "ib0: many new neighbours at once, so ARP is overheard for 9 s",
        "ib0: overhearing ARP gave 2 neighbour(s), from 238 empty entries",
    ]


async def test_static_and_ipv6_neighbours_are_no_launch(rig, autojump_clock):
    for number in range(10, 50):
        rig.host.network.set_neighbour(1, node_ip(number), Neighbour(node_gid(number), None))
        rig.host.network.set_neighbour(1, Address.parse(f"fd00::{number}"), Neighbour(node_gid(number), 0))
    await trio.sleep(1)
    assert not (rig.host.network.marked or rig.host.network.announcements)


async def test_a_launch_that_goes_on_during_the_sweep_keeps_its_new_entries(rig, monkeypatch, autojump_clock):
    withdraw = rig.host.network.withdraw_entries

    async def withdraw_slowly(*arguments):
        await trio.sleep(0.5)
        await withdraw(*arguments)

    monkeypatch.setattr(rig.host.network, "withdraw_entries", withdraw_slowly)
    await gain(rig)
    await trio.sleep(9.1)
    announcements = rig.host.network.announcements
    await gain(rig, range(30, 46))
    assert rig.host.network.announcements == announcements + 1, "the announcement does not wait for the sweep"
    await trio.sleep(2)
    assert await overhear(rig, 50)
    await trio.sleep(8)
    assert not rig.host.network.marked and rig.daemon.node.overhearing.counts.launches == 2


async def test_addresses_that_share_a_gid_are_not_kept(start, autojump_clock):
    subnet = Subnet(64)
    rig = await start(subnet=subnet, host=subnet.host(1, 2))
    await gain(rig, [40], ifindex=2)
    rig.host.network.set_neighbour(1, Address.parse("fe80::30"), Neighbour(node_gid(30), 0))
    await gain(rig)
    assert await overhear(rig, 30)
    assert not await overhear(rig, 31, port=30) and not is_known(rig, 30)
    assert not await overhear(rig, 32, port=30)
    assert not await overhear(rig, 33, port=10) and is_known(rig, 10)
    assert not await overhear(rig, 34, port=40), "the other rail knew that port"


async def test_a_tool_gets_an_overheard_address_only_once_it_is_confirmed(rig, autojump_clock):
    await gain(rig)
    assert await overhear(rig, 30, port=31)
    assert (await rig.resolve(by_ip(30))).dgid == node_gid(30)


async def test_a_small_table_gets_no_entries_and_the_history_says_so(rig, autojump_clock):
    rig.host.network.table_limit = 1024
    await gain(rig)
    assert not rig.host.network.marked and rig.host.network.announcements == 1
    await trio.sleep(10)
    assert "no room for 254 more" in history(rig)[-1]


async def test_turning_it_off_sweeps_at_once_and_for_good(rig, autojump_clock):
    await gain(rig)
    (rig.folder / "ibacm_opts.cfg").write_text("overhear_arp no")
    await rig.daemon.node.apply(Files(directory=rig.folder).read())
    await gain(rig, range(30, 60))
    assert not rig.host.network.marked and rig.host.network.announcements == 1


@pytest.mark.parametrize("options", ["", "overhear_arp no"])
async def test_what_an_earlier_process_left_is_swept_at_the_start(start, options, autojump_clock):
    subnet = Subnet(8)
    host = subnet.host(1)
    host.network.marked.add((1, node_ip(5)))
    await start(options, subnet=subnet, host=host)
    assert not host.network.marked


async def test_a_stop_sweeps(rig, autojump_clock):
    await gain(rig)
    assert rig.host.network.marked
    rig.daemon.stop()
    await rig.stopped.wait()
    assert not rig.host.network.marked


async def test_the_kernels_refusal_is_logged_once_a_launch_and_stops_nothing(rig, monkeypatch, caplog, autojump_clock):
    async def refuse(ifindex):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(rig.host.network, "announce", refuse)
    for first in (10, 30, 50):
        await gain(rig, range(first, first + 16))
    assert caplog.messages.count("cannot overhear ARP on ib0: Operation not permitted") == 1
    assert not rig.host.network.marked
    assert (await rig.resolve(by_ip(5))).dgid == node_gid(5)


async def test_no_entry_outlasts_a_failure_to_add_more(start, monkeypatch, autojump_clock):
    async def refuse(ifindex, ips):
        raise OSError(errno.ENOBUFS, "No buffer space available")

    rig = await start(subnet=Subnet(600))
    await gain(rig)
    assert await overhear(rig, 30)
    monkeypatch.setattr(rig.host.network, "add_empty_entries", refuse)
    await gain(rig, range(300, 306))
    assert not (rig.host.network.marked or await overhear(rig, 31, port=30))


async def test_server_with_steady_arrivals_is_not_always_in_a_launch(rig, autojump_clock):
    """Three new clients a second ask for it for ten minutes, from 40 blocks."""
    for number in (256 + n * 997 % 10_000 for n in range(1800)):
        if (1, node_ip(number)) in rig.host.network.marked:
            await overhear(rig, number)
        else:
            await gain(rig, [number])
        await trio.sleep(1 / 3)
    assert rig.daemon.node.overhearing.counts.launches == 1 and rig.host.network.announcements < 40


async def test_small_job_across_many_blocks_gets_no_entries(rig, autojump_clock):
    await gain(rig, range(263, 16 * 257 + 7, 256))
    await trio.sleep(10)
    assert rig.daemon.node.overhearing.counts.entries_added == 0 and rig.host.network.announcements <= 9


async def test_sweep_that_fails_is_tried_again(rig, monkeypatch, autojump_clock):
    network = rig.host.network
    withdraw, failures = network.withdraw_entries, [OSError(errno.ENOBUFS, "No buffer space available")]

    async def fail_once(*arguments):
        if failures:
            raise failures.pop()
        await withdraw(*arguments)

    monkeypatch.setattr(network, "withdraw_entries", fail_once)
    await gain(rig)
    assert network.marked
    await trio.sleep(10)
    assert not (failures or network.marked)


@pytest.mark.parametrize(("confirmed_s_ago", "is_deleted"), [(0.01, False), (60, True)])
def test_sweep_keeps_an_entry_that_tcp_has_just_confirmed(confirmed_s_ago, is_deleted):
    """A confirmation sets the entry's time at once, but its state stays DELAY until a timer fires."""
    entry = NeighbourEntry(1, bytes([10, 0, 0, 9]), node_gid(9), NeighbourState.DELAY, -confirmed_s_ago, marked=True)
    assert (marked_entries._withdrawal(entry) == delete_request(1, entry.ip).encode()) == is_deleted
