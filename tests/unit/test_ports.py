"""Ports, partitions, adapters and own addresses, as they change."""

import json
import logging
import re
from functools import partial
from unittest.mock import AsyncMock, Mock, patch

import pytest
import trio

from acmd.config.settings import Files
from acmd.host.interfaces import DeviceError, EventKind
from acmd.lookup.errors import ResolveError
from acmd.lookup.terms import Caller
from acmd.paths.answers import Answers
from acmd.sim.channel import SimChannel
from acmd.sim.host import SimDevice, SimHost
from acmd.sim.model import node_gid, node_ip, node_name
from acmd.sim.subnet import Subnet
from acmd.wire.acm import Status
from acmd.wire.address import Address
from acmd.wire.question import Question
from acmd.wire.sa_records import SERVICE_RECORD
from tests.unit.rig import Stopwatch, by_gid, by_ip, gather


@pytest.fixture
async def two_ports(start):
    subnet = Subnet(64)
    return await start(subnet=subnet, host=subnet.host(1, 2))


@pytest.mark.parametrize("kind", EventKind)
async def test_no_path_survives_an_event(rig, kind, autojump_clock):
    await rig.resolve(by_ip(5))
    rig.subnet.set_lids({5: 500})
    rig.host.devices["sim0"].raise_event(kind)
    await trio.sleep(0.001)
    assert (await rig.resolve(by_ip(5))).dlid == 500
    assert rig.subnet.traffic["arp"] == 1


async def test_waiting_client_gets_an_error_and_the_late_reply_is_ignored(rig, autojump_clock):
    rig.sa.latency_s = 0.3

    async def change():
        await trio.sleep(0.1)
        rig.subnet.set_lids({1: 400, 5: 500})

    watch = Stopwatch()
    found, _ = await gather(partial(rig.attempt, by_gid(5)), change)
    assert isinstance(found, ResolveError) and watch.seconds < 0.11
    path = await rig.resolve(by_gid(5))
    assert (path.slid, path.dlid) == (400, 500)


async def test_port_down_at_the_start(start, autojump_clock):
    subnet = Subnet(8)
    subnet.set_link(1, up=False)
    rig = await start(subnet=subnet)
    assert "sim0 port 1: the port is not active" in (await rig.attempt(by_ip(5))).reason
    subnet.set_link(1, up=True)
    await trio.sleep(0.001)
    assert (await rig.resolve(by_ip(5))).dlid == rig.lid(5)


async def test_new_sm_is_found_and_the_group_joined_again(rig, autojump_clock):
    rig.subnet.move_sm(9)
    await trio.sleep(1)
    assert [number for _, number in rig.sa.members] == [1, 1]  # ibacm's group, and the one for sharing tables
    assert (await rig.resolve(by_gid(5))).dlid == rig.lid(5)


async def test_partitions_with_gaps_and_limited_membership(start, autojump_clock):
    subnet = Subnet(8)
    subnet.set_pkeys(1, 0x8002, 0, 0x8000, 0xFFFF, 0x0003)
    subnet.set_pkeys(5, 0xFFFF, 0x8002, 0x8003)
    subnet.set_pkeys(6, 0xFFFF, 0x0003)
    rig = await start(subnet=subnet)
    assert [(await rig.resolve(by_gid(5, pkey=pkey))).pkey for pkey in (0, 2, 0x8003)] == [0xFFFF, 0x8002, 3]
    assert (await rig.attempt(by_gid(6, pkey=3))).status is Status.ENODATA
    assert (await rig.attempt(by_gid(5, pkey=4))).status is Status.ESRCADDR
    assert "names no partition" in (await rig.attempt(by_gid(5), caller=Caller.LIBRDMACM)).reason


async def test_default_names_are_those_of_ib_acme(two_ports, autojump_clock):
    listed = [[str(address) for address in each.own.addresses] for each in two_ports.daemon.node.listed_endpoints()]
    assert listed == [["node00001-2", "198.18.0.2"], ["node00001", "node00001-1", "198.18.0.1"]]


async def test_repeated_line_in_the_address_file_loses_nothing(start, autojump_clock):
    rig = await start(files={"ibacm_addr.cfg": "a SIM0 1 default\nA sim0 1 7fff\nb sim0 1 ffff\nc other0 1 ffff"})
    assert [str(address) for address in rig.daemon.node.listed_endpoints()[0].own.addresses] == ["a", "b", "198.18.0.1"]


async def test_address_moves_between_ports(two_ports, autojump_clock):
    network, address = two_ports.host.network, Address.parse("10.0.0.1")
    for interface in network.interfaces:
        network.set_addresses([(address, interface)])
        await trio.sleep(0.001)
        assert (await two_ports.resolve(by_ip(5, source=address))).sgid == interface.gid
    network.set_addresses([(address, interface) for interface in network.interfaces])
    await trio.sleep(0.001)
    assert "several ports" in (await two_ports.attempt(by_ip(5, source=address))).reason


async def test_fault_on_one_port_leaves_the_other_serving(two_ports, autojump_clock):
    for channel in two_ports.subnet.channels:
        channel.broken = channel.port.number == 1
    assert isinstance(await two_ports.attempt(by_gid(5, sgid=node_gid(1))), ResolveError)
    assert (await two_ports.resolve(by_gid(5, sgid=node_gid(2)))).slid == two_ports.lid(2)
    await trio.sleep(2.1)
    assert (await two_ports.resolve(by_gid(5, sgid=node_gid(1)))).slid == two_ports.lid(1)


async def test_removed_adapter_is_released_and_may_return(two_ports, autojump_clock):
    question = by_ip(5, source=node_ip(2))
    await two_ports.resolve(question)
    two_ports.host.set_present("sim1", present=False)
    await trio.sleep(0.001)
    assert (await two_ports.attempt(question)).status is Status.ESRCADDR
    assert not two_ports.host.devices["sim1"].is_open
    assert {channel.port.number for channel in two_ports.subnet.channels} == {1}
    two_ports.host.set_present("sim1", present=True)
    await trio.sleep(0.001)
    assert (await two_ports.resolve(question)).sgid == node_gid(2)


async def test_ethernet_port_is_skipped(start, autojump_clock):
    subnet = Subnet(8)
    host = subnet.host(1)
    host.devices["sim0"].infiniband = False
    rig = await start(subnet=subnet, host=host)
    assert (await rig.attempt(by_ip(5))).status is Status.ESRCADDR
    assert not subnet.channels


async def test_reload_changes_names_and_keeps_the_cache(rig, autojump_clock):
    await rig.resolve(by_gid(5))
    (rig.folder / "ibacm_addr.cfg").write_text("other sim0 1 default")
    (rig.folder / "ibacm_opts.cfg").write_text("server_port 7000")
    autojump_clock.autojump_threshold = 5  # the files are read in a thread
    assert await rig.daemon.reloads.reload() == ["server_port has changed, and takes effect when acmd is restarted"]
    await rig.resolve(Question(Address.parse("other"), dgid=node_gid(5)))
    assert (await rig.attempt(Question(node_name(1), dgid=node_gid(5)))).status is Status.ESRCADDR
    assert rig.path_queries == 1


async def test_full_membership_is_used_where_a_port_has_both(start, autojump_clock):
    subnet = Subnet(8)
    subnet.set_pkeys(1, 0x7FFF, 0xFFFF)
    assert (await (await start(subnet=subnet)).resolve(by_gid(5, pkey=0xFFFF))).pkey == 0xFFFF


async def test_failed_multicast_attach_blocks_no_other_lookup(start, monkeypatch, autojump_clock):
    monkeypatch.setattr(SimChannel, "attach", AsyncMock(side_effect=[DeviceError("no room"), None]))
    rig = await start()
    assert (await rig.resolve(by_ip(5))).dlid == rig.lid(5)
    assert "no room" in rig.daemon.reporter.problems()[0].text
    await trio.sleep(60)
    assert (rig.daemon.reporter.problems(), rig.sa_requests) == ([], 6)


async def test_port_without_umad_is_not_restarted_by_every_scan(start, monkeypatch, autojump_clock):
    monkeypatch.setattr(SimDevice, "open_umad", Mock(side_effect=DeviceError("not loaded")))
    rig = await start()
    rig.host.set_present("sim0", present=True)
    await trio.sleep(1)
    assert rig.sa_requests == 5  # A probe, two requests about the switch, and two joins.
    monkeypatch.undo()
    rig.host.set_present("sim0", present=True)
    await trio.sleep(1)
    assert rig.daemon.reporter.problems() == []


@pytest.mark.parametrize("command", ["verify", "warm", "probe"])
@pytest.mark.parametrize("after_s", [0.0005, 0.0015, 0.003, 0.0085])
async def test_adapter_may_vanish_under_a_command(two_ports, command, after_s, autojump_clock):
    await two_ports.control(command="warm")

    async def remove():
        await trio.sleep(after_s)
        for name in two_ports.host.devices:
            two_ports.host.set_present(name, present=False)

    await gather(partial(two_ports.control, command=command), remove)
    assert (await two_ports.control(command="status"))[-1]["result"]["ports"] == []


async def test_fault_of_ours_restarts_only_its_port(two_ports, monkeypatch, caplog, autojump_clock):
    await two_ports.resolve(by_gid(5, sgid=node_gid(2)))
    with monkeypatch.context() as broken:
        broken.setattr(Answers, "refresh", Mock(side_effect=ZeroDivisionError))
        assert isinstance(await two_ports.attempt(by_gid(5, sgid=node_gid(1))), ResolveError)
    assert "internal error" in two_ports.problems and "ZeroDivisionError" in caplog.text and "Traceback" in caplog.text
    assert (await two_ports.resolve(by_gid(5, sgid=node_gid(2)))).slid == two_ports.lid(2)
    await trio.sleep(2.1)
    assert (await two_ports.resolve(by_gid(5, sgid=node_gid(1)))).slid == two_ports.lid(1)
    assert (two_ports.daemon.reporter.status().faults, two_ports.path_queries) == (1, 2)
    assert two_ports.problems == "acmd has met 1 internal error(s); report the trace in its log"


async def test_ats_follows_removals_that_come_while_it_publishes(start, autojump_clock):
    rig = await start("addr_prot sa")
    network = rig.host.network
    addresses = [(node_ip(1000 + number), network.interfaces[0]) for number in range(300)]
    network.set_addresses(addresses)
    await trio.sleep(5)
    for removed in range(1, 20):
        network.set_addresses(addresses[removed:])
        await trio.sleep(0.0005 * removed)
    await trio.sleep(5)
    published = {SERVICE_RECORD.parse(record).data8[-4:] for record in rig.sa.services.values()}
    assert published == {address.value for address, _ in addresses[19 : 19 + 256]}
    assert rig.daemon.counters.faults == 0


async def test_sm_that_moves_without_an_event_is_found(rig, autojump_clock):
    rig.subnet.move_sm(9, announced=False)
    await rig.attempt(by_gid(5))
    await trio.sleep(0.1)
    assert (await rig.resolve(by_gid(5))).dlid == rig.lid(5)
    assert [number for _, number in rig.sa.members] == [1, 1]  # ibacm's group, and the one for sharing tables


async def test_port_is_read_again_when_a_retry_is_due(rig, autojump_clock):
    for channel in rig.subnet.channels:
        channel.broken = True
    await rig.attempt(by_gid(5))
    rig.subnet.move_sm(9, announced=False)
    await trio.sleep(2.1)
    assert rig.port_report.sm_lid == rig.lid(9)


async def test_port_is_read_again_for_an_interface_whose_gid_no_port_has(rig, autojump_clock):
    network = rig.host.network
    rig.subnet.ports[1].number = 900  # and so its GID, of which the kernel says nothing
    network.set_addresses([(node_ip(1), network.interfaces[0]._replace(gid=node_gid(900)))])
    await trio.sleep(0.1)
    assert (await rig.resolve(by_ip(5))).sgid == node_gid(900)


async def test_adapter_that_hangs_after_an_event_serves_no_old_path_and_stalls_no_other(two_ports, autojump_clock):
    await two_ports.resolve(by_gid(5, sgid=node_gid(1)))
    two_ports.host.devices["sim0"].ports = trio.sleep_forever
    two_ports.subnet.set_lids({1: 400})
    await trio.sleep(0.001)
    watch = Stopwatch()
    assert (await two_ports.resolve(by_gid(5, sgid=node_gid(2)))).slid == two_ports.lid(2)
    assert watch.seconds < 0.01
    assert "has not answered" in (await two_ports.attempt(by_gid(5, sgid=node_gid(1)))).reason
    assert watch.seconds <= 1
    await trio.sleep(0.01)
    assert "has not answered" in two_ports.problems


async def test_limited_members_all_join_the_multicast_group(start, autojump_clock):
    subnet = Subnet(8)
    for number in (1, 2):
        subnet.set_pkeys(number, 0x7FFF)
        await start(subnet=subnet, host=subnet.host(number))
    assert {number for _, number in subnet.sa.members} == {1, 2}


@pytest.mark.parametrize("line", ["a mlx5_0 1 default", "a sim0 2 default", "a sim0 1 8001"])
async def test_address_file_in_which_no_line_fits_is_reported_once_and_until_one_does(
    start, line, caplog, autojump_clock
):
    rig = await start(files={"ibacm_addr.cfg": line})
    rig.host.devices["sim0"].raise_event(EventKind.PKEY_CHANGE)
    await trio.sleep(1)
    assert "no line of the address file fits a port and partition of this node (sim0 port 1)" in rig.problems
    assert caplog.text.count("no line of the address file") == 1
    (rig.folder / "ibacm_addr.cfg").write_text(f"{line}\nb sim0 1 default")
    await rig.daemon.node.apply(Files(directory=rig.folder).read())
    assert rig.problems == ""


@pytest.mark.parametrize("text", ["# none", "a sim0 1 8001"], ids=["no lines", "a port that is down"])
async def test_address_file_that_may_be_right_is_not_reported(start, text, autojump_clock):
    subnet = Subnet(8)
    subnet.set_link(1, up=False)
    assert "address file" not in (await start(subnet=subnet, files={"ibacm_addr.cfg": text})).problems


def notices(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno > logging.INFO]


async def test_failover_is_one_event_however_many_the_adapter_raises(rig, caplog, autojump_clock):
    caplog.clear()
    rig.subnet.move_sm(9)
    await trio.sleep(0.0001)
    rig.host.devices["sim0"].raise_event(EventKind.SM_CHANGE)
    await trio.sleep(60)
    (text,) = notices(caplog)
    assert text.startswith(f"sim0 port 1: failover from the SM at LID 1 to the SM at LID {rig.lid(9)}, ")
    history = json.dumps(await rig.control(command="history"))
    assert history.count(text) == 1 and history.count("active, at LID") == 1


async def test_failover_is_timed_from_the_silence_that_led_to_it(rig, caplog, autojump_clock):
    async def lose_sm():
        rig.sa.lid = 999  # where no request goes
        await rig.attempt(by_gid(5))

    with patch.object(Subnet, "sm_lid", rig.sa.lid):
        await lose_sm()
        rig.sa.lid = 1  # it comes back, so this silence is not part of the failover
        await trio.sleep(100)
        await lose_sm()
        await trio.sleep(20)
    rig.subnet.move_sm(9)
    await trio.sleep(5)
    assert 20 <= float(re.search(r"answered after (\S+) s", notices(caplog)[-1])[1]) < 21


@pytest.fixture
async def two_fabrics(start):
    """Both have the prefix fe80::. The first port is in the small one."""
    small, large = Subnet(8), Subnet(64)
    devices = [SimDevice(small, "sim0", small.ports[1]), SimDevice(large, "sim1", large.ports[2])]
    small.devices[1], large.devices[2] = devices
    return await start(subnet=small, host=SimHost(small, devices))


@pytest.mark.parametrize("ask", [by_gid, lambda number: Question(dest=node_name(number))], ids=["GID", "name"])
async def test_lookup_with_no_source_tries_each_fabric(two_fabrics, ask, autojump_clock):
    assert (await two_fabrics.resolve(ask(5))).sgid == node_gid(1)
    assert (await two_fabrics.resolve(ask(50))).sgid == node_gid(2)
    assert "on sim1 port 1, the last of 2 ports that were tried" in (await two_fabrics.attempt(ask(500))).reason


async def test_lookup_with_a_source_or_by_lid_stays_in_one_fabric(two_fabrics, autojump_clock):
    for question in (by_gid(50, sgid=node_gid(1)), Question(dlid=51)):
        assert (await two_fabrics.attempt(question)).status is Status.ENODATA
