"""What acmctl says of sound fabrics, and of ones with a fault planted."""

import json
import os
import re
import struct
from ipaddress import IPv6Address

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from acmd.admin.names import DESCRIPTION_LIFE_S
from acmd.ctl.output import GroupedTable, show
from acmd.host.interfaces import Neighbour
from acmd.host.os import askers
from acmd.sim.model import node_gid, node_ip
from acmd.sim.subnet import Subnet
from acmd.wire.control.entries import MOST_DESCRIPTIONS
from acmd.wire.ib import gid_text
from acmd.wire.sa import INVALID_REQUEST, Attribute, Method
from acmd.wire.switch import link_query
from tests.unit.rig import Stopwatch, by_gid
from tests.unit.test_sharing import NODES, launch_all, start_cluster

BLUE = 0x8123
GREEN = 0x8456
LUSTRE = 0x0106_0000 + 987
SDR_1X = 2  # the rate code of 2.5 Gb/s
GID_9 = gid_text(node_gid(9))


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
    assert await echoes(rig, "lid:6") == {("sim0", 0xFFFF): "echo_peers is off, or the port is Omni-Path"}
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
    for number in range(40, 4, -1):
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
    assert passed - {"table"} == {
        "SA over verbs",
        "SA over umad",
        "switch",
        "speed",
        "echo",
        "multicast",
        "sharing",
        "QoS",
        "neighbours",
    }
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
    "membership lost": (lambda rig: rig.sa.members.clear(), {"multicast": "warning", "sharing": "warning"}),
    "multicast down": (lambda rig: setattr(rig.subnet, "multicast_down", True), {"sharing": "warning"}),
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
    rig.host.network.table_limit = 8192
    assert await troubles(rig) == {}


async def test_doctor_echoes_the_peer_that_is_named(rig, autojump_clock):
    rig.subnet.ports[9].answers_echoes = False
    assert await troubles(rig, dest=["198.18.0.8"]) == {}
    assert await troubles(rig, dest=["198.18.0.9"]) == {"echo": "warning"}
    assert await troubles(rig, dest=["198.18.0.8", "nobody"]) == {"peer": "broken"}


@pytest.mark.parametrize(
    ("policy", "options", "column", "finding"),
    [
        (None, "", "off", "ok +off"),
        ({}, "", "no policy", "ok +on, with no policy: 6 well-known services get the same path"),
        (
            {LUSTRE: 3},
            "",
            "policy",
            "warning +.*QoS policy.*\n.*qos-policy.conf.* share_tables always only if",
        ),
        ({LUSTRE: 3}, "share_tables always", "policy", "ok +on, with a policy"),
    ],
)
async def test_policy_is_named_but_is_no_fault(start, acmctl, policy, options, column, finding, autojump_clock):
    subnet = Subnet(16)
    subnet.sa.sl_by_service = policy
    rig = await start(options, subnet=subnet)
    code, shown = await acmctl(rig, "doctor")
    assert code == 0 and re.search(f"QoS +{finding}", shown), shown
    _, status = await acmctl(rig, "status")
    assert re.search(f"verbs +{column} ", status) and (await acmctl(rig, "check"))[0] == 0
    assert ("A launch gains little on sim0/1: the SA has a QoS policy" in status) == finding.startswith("warning")


@pytest.mark.parametrize("service", [LUSTRE, 0x0106_0000 + 20049, 0x0106_0000 + 50000])
async def test_doctor_finds_out_a_wrong_verdict_of_no_policy(start, acmctl, service, autojump_clock):
    subnet = Subnet(16)
    subnet.sa.sl_by_service = {}
    rig = await start(subnet=subnet)
    await rig.resolve(by_gid(5))
    subnet.sa.sl_by_service = {service: 3}
    code, shown = await acmctl(rig, "doctor", "--quiet")
    assert code == 1 and shown.startswith("broken: sim0/1 QoS: acmd has found no policy, but the SA gives"), shown
    await acmctl(rig, "flush")
    assert (await acmctl(rig, "doctor"))[0] == 0


async def test_unknown_switch_is_named_but_is_no_fault(start, acmctl, autojump_clock):
    subnet = Subnet(16)
    subnet.sa.ignored = {link_query(0).attribute}
    rig = await start(subnet=subnet, host=subnet.host(1, 2))
    code, shown = await acmctl(rig, "doctor", "--quiet")
    assert code == 0 and shown.startswith("warning: sim[0-1]/1 switch: the SA does not name this port's switch"), shown
    assert "A launch gains little on sim[0-1]/1: the SA does not name" in (await acmctl(rig, "status"))[1]
    assert 'acmd_launch_limits{device="sim1",port="1"} 1.0' in (await acmctl(rig, "metrics"))[1]
    assert (await acmctl(rig, "check"))[0] == 0


async def test_doctor_fails_on_a_peer_that_is_unplugged(start, autojump_clock):
    for options in ("", "echo_peers no"):
        rig = await start(options)
        await rig.resolve(by_gid(9))
        rig.subnet.set_link(9, up=False)
        for dest in ("198.18.0.9", GID_9, "lid:10"):
            assert await troubles(rig, dest=["198.18.0.8", dest]) == {"peer": "broken"}


async def test_slow_link_is_blamed_on_the_cable_and_not_on_min_rate(start, autojump_clock):
    subnet = Subnet(16)
    subnet.ports[1].rate_code = SDR_1X
    path_from = subnet.sa.path
    subnet.sa.path = lambda port, asked, mask=0: path_from(subnet.port_with(asked.sgid) or port, asked, mask)
    subnet.sa._join = lambda port, request: INVALID_REQUEST
    rig = await start(subnet=subnet)
    findings = [each for each in (await result(rig, "doctor"))["findings"] if each["remedy"]]
    assert [each["check"] for each in findings] == ["speed", "sharing", "multicast"]
    for text in (rig.problems, *(each["text"] + each["remedy"] for each in findings)):
        assert "2.5 Gb/s" in text and "cable" in text and "min_rate" not in text


async def test_cause_and_remedy_are_fields_of_their_own(rig, autojump_clock):
    rig.subnet.set_link(1, up=False)
    await trio.sleep(2)
    (problem,) = (await result(rig, "status"))["problems"]
    error = (await result(rig, "resolve", dest="lid:9"))["error"]
    (refusal,) = await rig.control(command="warm")
    for each, whole in ((problem, "text"), (error, "reason"), (refusal, "error")):
        assert each["remedy"] and each[whole] == f"{each['cause']}; {each['remedy']}"


# ---- What acmctl prints ----


@pytest.fixture
def storage(hosts):
    """A host name with an Ethernet address, and one on each of three rails."""
    hosts["storage"] = ["192.0.2.1", "198.18.0.7", "198.18.0.8", "198.18.0.9"]


@pytest.mark.parametrize("command", ["ping", "explain", "doctor"])
async def test_one_unplugged_rail_of_three_is_a_failure(rig, acmctl, storage, command, autojump_clock):
    code, shown = await acmctl(rig, command, "storage")
    assert code == 0 and all(f"198.18.0.{number}" in shown for number in (7, 8, 9))
    rig.subnet.set_link(8, up=False)
    await trio.sleep(60)
    code, shown = await acmctl(rig, command, "storage")
    expected = {
        "ping": r"\(192.0.2.1\).* skipped.*\n.*0.7\).* ms\n.*0.8\).*\n.*0.9\).* ms\n\n2 of 3 answered",
        "explain": r"(?s)0.7\).*LID 2 -> 8.*0.8\).*step failed.*0.9\).*LID 2 -> 10",
        "doctor": r"198.18.0.8 \(storage\)\n +peer +broken",
    }
    assert code == 1 and re.search(expected[command], shown), shown


async def test_explain_as_json_stays_one_object_for_one_host(rig, acmctl, storage, autojump_clock):
    report = json.loads((await acmctl(rig, "explain", "storage", "--json"))[1])
    assert [each["path"]["dlid"] for each in (report, *report["other_addresses"])] == [8, 9, 10]


@pytest.mark.parametrize("nid", ["198.18.0.7@o2ib", "198.18.0.7@O2IB2", "12345-198.18.0.7@o2ib2", "storage@o2ib"])
async def test_lustre_nid_gets_lustres_own_path(start, acmctl, storage, nid, autojump_clock):
    subnet = Subnet(16)
    subnet.sa.sl_by_service = {LUSTRE: 3}
    rig = await start(subnet=subnet)
    (report,) = json.loads((await acmctl(rig, "resolve", nid, "--json"))[1])
    assert (report["dest"], report["path"]["dlid"], report["path"]["sl"]) == (nid, 8, 3)
    assert (await acmctl(rig, "ping", nid))[0] == 0
    await acmctl(rig, "flush", nid)
    assert rig.port_report.paths == 0


def node_queries(rig):
    return rig.sa.requests[Method.GET, Attribute.NODE_RECORD]


@pytest.fixture
async def described(start):
    """The SA describes node N as "boxN", but node 9 in words that would clear a terminal."""
    subnet = Subnet(100)
    for port in subnet.ports:
        port.description = b"\x1b[2J\n\xff" if port.number == 9 else b"box%d" % port.number
    hosts = f"198.18.0.5 {gid_text(node_gid(5))}\nlisted {gid_text(node_gid(5))}\n"
    options = "addr_preload acm_hosts\naddr_data_file {dir}/hosts"
    return await start(options, subnet=subnet, files={"hosts": hosts})


async def test_names_come_from_the_hosts_file_then_neighbours_then_the_sa(described, acmctl, autojump_clock):
    rig = described
    await acmctl(rig, "resolve", "198.18.0.6")
    assert node_queries(rig) == 0
    _, shown = await acmctl(rig, "resolve", "lid:[6-8]", "lid:10")
    assert re.findall(r"lid:\d+ \((.*)\)", shown) == ["listed", "198.18.0.6", "box7", "\\x1b[2J\\n\ufffd"]
    assert node_queries(rig) == 2


@pytest.mark.parametrize("command", ["resolve", "explain", "ping", "doctor", "cache", "verify", "history"])
async def test_every_command_names_its_peers(described, acmctl, command, autojump_clock):
    rig = described
    gid = gid_text(node_gid(7))
    rig.sa.latency_s = 1.5
    await rig.resolve(by_gid(7))
    rig.sa.latency_s = 0.001
    rig.subnet.set_lids({7: 700})
    _, shown = await acmctl(rig, command, *([] if command == "verify" else [gid]))
    assert f"{gid} (box7)" in shown


async def test_names_cost_the_sa_little(described, acmctl, autojump_clock):
    rig = described
    await acmctl(rig, "warm")
    assert (await acmctl(rig, "cache", "--json"))[1].count('"name": "listed"') == 1
    assert node_queries(rig) == 0
    await acmctl(rig, "cache")
    assert node_queries(rig) == MOST_DESCRIPTIONS
    await acmctl(rig, "cache")
    assert node_queries(rig) <= 101

    await trio.sleep(DESCRIPTION_LIFE_S + 1)
    await rig.resolve(by_gid(7))
    rig.sa.silent = True
    watch = Stopwatch()
    code, shown = await acmctl(rig, "cache", "lid:8")
    assert (code, "box" in shown, "1 path(s)" in shown) == (0, False, True) and watch.seconds < 2


async def test_sa_that_drops_descriptions_delays_one_command_briefly(start, acmctl, autojump_clock):
    subnet = Subnet(1000)
    for port in subnet.ports[700:]:
        port.rate_code = SDR_1X
    subnet.sa.ignored = {Attribute.NODE_RECORD}
    rig = await start(subnet=subnet)
    await acmctl(rig, "warm")
    for most_s in (0.6, 0.01):
        watch = Stopwatch()
        assert "301 of 1000 " in (await acmctl(rig, "slow"))[1] and watch.seconds < most_s
    assert (await acmctl(rig, "check"))[0] == 0


async def test_slow_lists_slower_peers(described, acmctl, autojump_clock):
    rig = described
    rig.subnet.ports[7].rate_code = SDR_1X
    await acmctl(rig, "warm")
    _, shown = await acmctl(rig, "slow")
    assert re.search(r"MOST PEERS\n\S+ \(box7\) +sim0/1 +8 +2.5 Gb/s +200 Gb/s\n\n1 of 100 ", shown), shown


async def test_warm_always_loads_and_slow_counts_each_peer_once(start, acmctl, autojump_clock):
    subnet = Subnet(126)
    rig = await start(subnet=subnet, host=subnet.host(*range(1, 8)))
    await acmctl(rig, "warm")
    assert (await acmctl(rig, "slow"))[1].startswith("0 of 127 ")
    for number in (20, 30, 40):
        subnet.ports[number].rate_code = SDR_1X
    await trio.sleep(100)
    assert "by rates up to 100 s old" in (await acmctl(rig, "slow"))[1]
    assert (await acmctl(rig, "warm"))[1].count("127 paths loaded") == 7 and rig.tables == 14
    _, shown = await acmctl(rig, "slow")
    assert shown.count(" sim[0-6]/1 ") == 3 and "\n3 of 127 " in shown, shown
    subnet.ports[50].rate_code = SDR_1X
    await acmctl(rig, "resolve", "lid:51", "--no-cache")
    report = json.loads((await acmctl(rig, "slow", "--json"))[1])
    assert [(each["path"]["dlid"], len(each["ports"])) for each in report["slow"]] == [
        (21, 7),
        (31, 7),
        (41, 7),
        (51, 1),
    ]


async def test_failures_and_changed_paths_reach_the_log_with_names(described, acmctl, caplog, autojump_clock):
    rig = described
    gid = gid_text(node_gid(5))
    for number in (5, 7):
        await rig.resolve(by_gid(number))
    rig.subnet.set_lids({5: 500, 7: 700})
    await acmctl(rig, "verify")
    rig.subnet.set_link(5, up=False)
    await trio.sleep(60)
    for _ in range(10):
        await rig.attempt(by_gid(5))
        await trio.sleep(2)
    assert f"sim0 port 1: the path to {gid} (listed) has changed: LID 6 to 500" in caplog.text
    assert caplog.text.count(f"failed lookup: {gid} (listed) failed after") == 1
    _, shown = await acmctl(rig, "history")
    assert f"{gid} (listed) has changed" in shown and "(box7) has changed" in shown


async def test_failure_just_before_a_stop_reaches_the_log(rig, caplog, autojump_clock):
    for number in (998, 999):
        await rig.attempt(by_gid(number))
    rig.daemon.stop()
    await rig.stopped.wait()
    assert caplog.text.count("failed lookup: ") == 2


async def test_grouped_listing_is_the_same_as_the_plain_one(start, acmctl, autojump_clock):
    subnet = Subnet(1500)
    subnet.ports[7].rate_code = SDR_1X
    rig = await start(subnet=subnet, host=subnet.host(1, 2))
    await rig.resolve(by_gid(8))
    await acmctl(rig, "warm")
    await trio.sleep(600)
    await acmctl(rig, "resolve", "198.18.0.[5-9]", "lid:30")
    await acmctl(rig, "resolve", "198.18.0.6", "--no-cache")
    await trio.sleep(600)

    def in_order(entries):
        return sorted(
            (json.dumps(each | {"age_s": round(each["age_s"]), "name": 0}, sort_keys=True)) for each in entries
        )

    plain = [line["item"] for line in (await rig.control(command="cache"))[:-1]]
    listed = json.loads((await acmctl(rig, "cache", "--json"))[1])
    assert in_order(listed) == in_order(plain) and len(plain) == 2 * 1501 + 5
    assert {each["name"] for each in listed if each["dest"] == gid_text(node_gid(7))} == {"198.18.0.7"}

    rows = [line.split() for line in (await acmctl(rig, "cache", "--kind", "path"))[1].splitlines()]
    few = [line.split() for line in (await acmctl(rig, "cache", "--kind", "path", "198.18.0.[5-9]"))[1].splitlines()]
    assert len(rows) == 2 * 1501 + 3 and len(few) == 2 * 5 + 3 and all(row in rows for row in few[:-1])


async def test_long_listing_keeps_each_address_with_its_own_gid_age_and_name(start, acmctl, autojump_clock):
    subnet = Subnet(1500)
    host = subnet.host(1)
    host.network.table_limit = 2000
    rig = await start(subnet=subnet, host=host)
    await acmctl(rig, "warm")
    ages_s = {number: number % 5 or None for number in range(2, 1400)}
    for number, age_s in ages_s.items():
        host.network.set_neighbour(
            1, node_ip(number), Neighbour(node_gid(number), age_s and trio.current_time() - age_s)
        )
    expected = {(str(node_ip(number)), gid_text(node_gid(number)), age_s) for number, age_s in ages_s.items()}

    listed = json.loads((await acmctl(rig, "cache", "--json"))[1])
    addresses = [each for each in listed if each["kind"] == "address"]
    assert {(each["dest"], each["gid"], each["age_s"] and round(each["age_s"])) for each in addresses} == expected
    names = {each["dest"]: each["name"] for each in listed if each["kind"] == "path"}
    assert all(names[gid] == address for address, gid, _ in expected)

    heading, *rows, _, total = (await acmctl(rig, "cache", "--kind", "address"))[1].splitlines()
    assert total == "1398 address(es), 0 path(s)"
    assert {(row.split()[0], row[heading.index("GID") :].split()[0], row[heading.index("CONF") :]) for row in rows} == {
        (address, gid, f"neighbour, {age_s}.0 s" if age_s else "-") for address, gid, age_s in expected
    }


def test_long_table_escapes_control_characters_and_stays_aligned(capsys):
    show(GroupedTable(["A", "B", "C"], [[["a"] * 1000, "\x1b", "c"], [["\n", "a"], "b", ["c", "\a"]]]))
    lines = capsys.readouterr().out.splitlines()
    assert lines == ["A   B     C", *[r"a   \x1b  c"] * 1000, r"\n  b     c", r"a   b     \x07"]


@given(st.lists(st.sampled_from([0, 0, 0, 1, 0x10, 0xFE80]), min_size=8, max_size=8))
def test_gid_is_written_as_ipaddress_writes_it(groups):
    gid = struct.pack(">8H", *groups)
    assert gid_text(gid) == str(IPv6Address(gid))


async def test_history_names_the_local_port_and_finds_a_job_by_its_step(two_rails, acmctl, monkeypatch, autojump_clock):
    rig = two_rails
    monkeypatch.setattr(askers, "job_in", lambda cgroups: "41")
    await rig.attempt(by_gid(999, port=("sim1", 1)), asker=askers.Process(os.getpid(), 0))
    await trio.sleep(1)
    for job in ("41", "41.0", "41.batch"):
        _, shown = await acmctl(rig, "history", "--job", job)
        assert re.search(r"sim1/1 +fe80.* 41 +path step failed: .*this node's sim1/1 was up", shown), shown
    assert "no lookup of job 42" in (await acmctl(rig, "history", "--job", "42"))[1]


async def test_status_is_degraded_as_soon_as_check_has_found_the_sa_dead(rig, acmctl, autojump_clock):
    assert "Nothing is degraded" in (await acmctl(rig, "status"))[1]
    rig.sa.silent = True
    assert (await acmctl(rig, "check"))[0] == 1
    for _ in range(20):
        assert "warning: sim0 port 1: no reply from the SA" in (await acmctl(rig, "status"))[1]
        await trio.sleep(3)


@pytest.mark.parametrize("tables", ["ignore", "refuse"])
async def test_status_is_degraded_while_the_sa_gives_no_tables(rig, acmctl, tables, autojump_clock):
    rig.sa.tables = tables
    assert (await acmctl(rig, "warm"))[0] == 1
    assert re.search("warning: sim0 port 1: .*table", (await acmctl(rig, "status"))[1])
    rig.sa.tables = "yes"
    assert (await acmctl(rig, "warm"))[0] == 0
    assert "Nothing is degraded" in (await acmctl(rig, "status"))[1]


async def test_status_and_metrics_show_the_queries_spared(rig, acmctl, autojump_clock):
    for _ in range(4):
        await rig.as_kernel(by_gid(5))
    for _ in range(2):
        await rig.resolve(by_gid(5))
    assert re.search(r"SPARED: KERNEL +PROGRAMS.*\nsim0/1 +\d+ +3 +2 ", (await acmctl(rig, "status"))[1])
    metrics = (await acmctl(rig, "metrics"))[1]
    assert 'acmd_spared_kernel_total{device="sim0",port="1"} 3.0' in metrics
    assert 'acmd_spared_programs_total{device="sim0",port="1"} 2.0' in metrics


async def test_shared_table_is_shown_as_such_and_verified(start, acmctl, autojump_clock):
    subnet = Subnet(NODES)
    subnet.sa.sl_by_service = {}
    rigs = await start_cluster(start, subnet)
    await launch_all(rigs)
    subnet.sa.latency_s = 0.001
    rig = next(each for each in rigs if each.port_report.sa_counters.shared_tables_used)
    entries = json.loads((await acmctl(rig, "cache", "--origin", "shared-table", "--json"))[1])
    assert {(each["origin"], each["confirmed_by"]) for each in entries} == {
        ("shared table", "echo"),
        ("shared table", None),
    }
    assert all(0 <= each["age_s"] < 60 for each in entries)
    used = next(each["dest"] for each in entries if each["confirmed_by"])
    unused = next(each["path"] for each in entries if not (each["confirmed_by"] or each["uses"]))

    _, shown = await acmctl(rig, "cache", "--origin", "shared table", used, unused["dgid"])
    assert re.search(rf"{used} .* shared table +1 +echo, ", shown)
    assert re.search(rf"{unused['dgid']} .* shared table +0 +-\n", shown)
    _, shown = await acmctl(rig, "explain", used, "--service-id", "0x106a000")
    assert "cached from a shared table; confirmed by the peer's echo" in shown
    assert re.search(r"USED\nsim0/1 .* 0 +0 +1\n", (await acmctl(rig, "status"))[1])

    subnet.set_lids({subnet.port_at(unused["dlid"]).number: 4000})
    code, shown = await acmctl(rig, "verify")
    assert code == 1 and re.search(
        rf"{unused['dgid']} .* shared table .*-> {unused['dlid']},.*-> 4000,.*\n\n1 of", shown
    )
