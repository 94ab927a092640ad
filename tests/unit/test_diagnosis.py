"""ping, explain's suggestion and doctor, on sound fabrics and on ones with a fault planted."""

import pytest
import trio

from acmd.sim.subnet import Subnet
from tests.unit.rig import Stopwatch, by_gid

BLUE = 0x8123
GREEN = 0x8456
LUSTRE = 0x0106_0000 + 987


async def result(rig, command, **request):
    return (await rig.control(command=command, **request))[-1]["result"]


async def echoes(rig, dest, **request):
    """Whether each was answered, or else why not."""
    found = (await result(rig, "ping", dest=dest, **request))["echoes"]
    return {(each["device"], each["pkey"]): each["failure"] or each["round_trip_s"] > 0 for each in found}


@pytest.fixture
async def two_rails(start):
    """Node 5 shares the blue partition with the first rail only."""
    subnet = Subnet(64)
    subnet.set_pkeys(1, 0xFFFF, BLUE, GREEN)
    subnet.set_pkeys(5, 0xFFFF, BLUE)
    return await start(subnet=subnet, host=subnet.host(1, 2))


async def test_ping_tries_every_rail_and_partition(two_rails, autojump_clock):
    rig = two_rails
    expected = {("sim0", 0xFFFF): True, ("sim0", BLUE): True, ("sim1", 0xFFFF): True}
    for dest in ("198.18.0.5", "fe80::2:c903:0:b", "lid:6"):
        assert await echoes(rig, dest) == expected | {("sim0", GREEN): "the SA has no path"}
    assert await echoes(rig, "198.18.0.5", source="sim1/1") == {("sim1", 0xFFFF): True}
    assert await echoes(rig, "198.18.0.5", pkey=BLUE) == {("sim0", BLUE): True}
    assert "no peer claims" in (await result(rig, "ping", dest="nobody"))["failure"]

    rig.subnet.set_link(2, up=False)
    await trio.sleep(2)
    assert "not active" in (await echoes(rig, "lid:6"))["sim1", 0]


async def test_ping_echoes_now_whatever_the_cache_says(rig, autojump_clock):
    await rig.resolve(by_gid(5))
    rig.subnet.ports[5].answers_echoes = False
    assert await echoes(rig, "198.18.0.5") == {("sim0", 0xFFFF): "no reply, though the SA has a path"}
    rig.subnet.ports[5].answers_echoes = True
    rig.subnet.set_lids({5: 500})
    assert (await result(rig, "ping", dest="198.18.0.5"))["echoes"][0]["dlid"] == 500


async def test_ping_needs_no_sa_for_a_cached_path(rig, autojump_clock):
    await rig.resolve(by_gid(5))
    rig.sa.silent = True
    assert await echoes(rig, "198.18.0.5") == {("sim0", 0xFFFF): True}
    assert "no reply from the SA" in (await echoes(rig, "lid:9"))["sim0", 0xFFFF]


async def test_ping_sends_nothing_where_echoes_are_off(start, autojump_clock):
    rig = await start("echo_peers no")
    assert await echoes(rig, "lid:6") == {("sim0", 0xFFFF): "echo_peers is off"}
    assert not rig.subnet.traffic["echo"]


async def test_explain_suggests_the_partition_that_is_shared(two_rails, autojump_clock):
    async def suggestion(dest, **request):
        report = await result(two_rails, "resolve", dest=dest, suggest=True, **request)
        assert report["error"]
        return report["shared_pkey"]

    two_rails.subnet.set_pkeys(6, BLUE)
    assert await suggestion("fe80::2:c903:0:d") == BLUE
    assert await suggestion("lid:7", pkey=GREEN) == BLUE
    assert await suggestion("lid:7", pkey=0x8777) == BLUE
    assert await suggestion("lid:999") is None


async def test_explain_and_cache_say_who_confirmed_last(rig, autojump_clock):
    await rig.control(command="warm")
    await trio.sleep(60)
    for number in range(40, 4, -1):  # the SA samples a few of them, beginning with the first
        await rig.resolve(by_gid(number))
    await trio.sleep(3)
    entry = (await rig.control(command="cache", kind="path", dest="lid:6"))[0]["item"]
    path = (await result(rig, "resolve", dest="fe80::2:c903:0:b"))["path"]
    for each in (path, entry):
        assert (each["origin"], each["confirmed_by"], round(each["age_s"])) == ("table", "echo", 3)


async def troubles(rig, **request):
    findings = (await result(rig, "doctor", **request))["findings"]
    found = [each for each in findings if each["outcome"] in ("warning", "broken")]
    assert all(each["remedy"] for each in found)
    return {each["check"]: each["outcome"] for each in found}


@pytest.mark.parametrize(("table", "most_requests"), [(False, 11), (True, 11 + 1 + 32)])
async def test_doctor_changes_nothing_and_states_its_cost(rig, table, most_requests, autojump_clock):
    before = rig.sa_requests
    diagnosis = await result(rig, "doctor", table=table)
    passed = {each["check"] for each in diagnosis["findings"] if each["outcome"] == "ok"}
    assert passed - {"table"} == {"SA over verbs", "SA over umad", "speed", "echo", "multicast", "QoS", "neighbours"}
    assert ("table" in passed, rig.tables) == (table, table)
    assert diagnosis["sa_requests"] == rig.sa_requests - before <= most_requests
    assert diagnosis["status"]["ports"][0]["paths"] == 0


def silence_echoes(rig):
    rig.subnet.echo_loss = 1


def falsify_tables(rig):
    true_table = rig.sa.table
    rig.sa.table = lambda *asked: true_table(*asked).replace(b"\x00\x07\x00\x02", b"\x00\x08\x00\x02")


FAULTS = {
    "QP 1 only": (lambda rig: setattr(rig.sa, "answers_queue_pairs", False), {"SA over verbs": "warning"}),
    "no SA": (lambda rig: setattr(rig.sa, "silent", True), {"SA over verbs": "broken", "SA over umad": "broken"}),
    "no echoes": (silence_echoes, {"echo": "warning"}),
    "membership lost": (lambda rig: rig.sa.members.clear(), {"multicast": "warning"}),
    "tables refused": (lambda rig: setattr(rig.sa, "tables", "refuse"), {"table": "warning"}),
    "tables cut": (lambda rig: vars(rig.sa).update(tables="cut", cut_to=128), {"table": "warning"}),
    "table wrong": (falsify_tables, {"table": "broken"}),
    "SLs drawn": (lambda rig: setattr(rig.sa, "drawn_sls", 8), {}),
    "few neighbours": (lambda rig: setattr(rig.host.network, "table_limit", 8), {"neighbours": "warning"}),
    "port down": (lambda rig: rig.subnet.set_link(1, up=False), {"link": "broken"}),
}


@pytest.mark.parametrize("fault", FAULTS)
async def test_doctor_finds_a_planted_fault_and_no_other(start, fault, autojump_clock):
    subnet = Subnet(16)
    subnet.sa.answers_queue_pairs = fault != "QP 1 only"
    rig = await start(subnet=subnet, settle_s=2)
    plant, expected = FAULTS[fault]
    plant(rig)
    await trio.sleep(0.1)
    watch = Stopwatch()
    assert await troubles(rig, table=True) == expected
    assert watch.seconds < 5


async def test_doctor_sizes_the_subnet_without_a_table(start, autojump_clock):
    rig = await start(subnet=Subnet(2000))
    rig.host.network.table_limit = 1024
    assert (await troubles(rig), rig.tables) == ({"neighbours": "warning"}, 0)
    rig.host.network.table_limit = 4096
    assert await troubles(rig) == {}


async def test_doctor_echoes_the_peer_that_is_named(rig, autojump_clock):
    rig.subnet.ports[9].answers_echoes = False
    assert await troubles(rig, dest=["198.18.0.8"]) == {}
    assert await troubles(rig, dest=["198.18.0.9"]) == {"echo": "warning"}
    assert await troubles(rig, dest=["198.18.0.8", "nobody"]) == {"peer": "broken"}


@pytest.mark.parametrize(("policy", "expected"), [(None, "off"), ({}, "on"), ({LUSTRE: 3}, "on")])
async def test_doctor_says_whether_qos_is_on_and_advises_nothing(start, policy, expected, autojump_clock):
    subnet = Subnet(16)
    subnet.sa.sl_by_service = policy
    findings = (await result(await start(subnet=subnet), "doctor"))["findings"]
    assert [each["text"] for each in findings if each["check"] == "QoS"] == [expected]
    assert not any(each["remedy"] for each in findings)
