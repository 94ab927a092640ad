"""`acmd --doctor` tries what has never met real hardware, and disturbs nothing."""

import json
from dataclasses import replace

import pytest
import trio

from acmd.config.options import Options
from acmd.config.settings import Settings
from acmd.host import identity
from acmd.host.interfaces import Link
from acmd.sim.model import node_ip
from acmd.sim.subnet import Subnet
from acmd.trial import diagnose
from acmd.wire.control.diagnosis import AdapterFacts, Diagnose, Outcome
from acmd.wire.rtnetlink import LinkState
from acmd.wire.sa import Attribute, Method
from tests.unit.rig import by_gid
from tests.unit.test_commands import run

# With these, a daemon would leave the most behind at the SA.
EAGER = Settings(replace(Options(), addr_prot="sa", subscribe_traps=True))


@pytest.fixture
def subnet(cleanup):
    subnet = Subnet(64)
    subnet.sa.sl_by_service = {}
    return subnet


def left_behind(subnet):
    return [*subnet.sa.members, *subnet.sa.services, *subnet.sa.subscribers, *subnet.channels]


async def test_it_tries_everything_and_leaves_nothing(subnet, autojump_clock):
    host = subnet.host(1, 2)
    peers = tuple(str(node_ip(number)) for number in range(10, 50))  # A daemon would take these for a launch.
    diagnosis = await diagnose(host, EAGER, Diagnose(peers, table=True))
    assert [each for each in diagnosis.findings if each.remedy] == []
    passed = {each.check for each in diagnosis.findings if each.subject == "sim1/1" and each.outcome is Outcome.OK}
    assert passed == {"SA over verbs", "SA over umad", "switch", "QoS", "speed", "sharing", "table"}
    assert sum(each.check == "echo" and each.outcome is Outcome.OK for each in diagnosis.findings) == 2 * len(peers)
    assert diagnosis.sa_requests == subnet.sa.requests.total()
    assert left_behind(subnet) == [] and not host.network.marked and not host.network.announcements
    assert subnet.traffic["unicast"] == 0 and len(subnet.sa.mlids) == 1


@pytest.mark.parametrize("after_s", [0.001, 0.02, 0.05, 0.1, 1])
async def test_interrupt_leaves_nothing_either(subnet, after_s, autojump_clock):
    subnet.multicast_down = True  # It then stays in the group for seconds.
    with trio.move_on_after(after_s) as interrupt:
        await diagnose(subnet.host(1), EAGER, Diagnose(table=True))
    assert interrupt.cancelled_caught and left_behind(subnet) == []


async def test_it_answers_no_peer(subnet, start, nursery, autojump_clock):
    subnet.multicast_delay_s = 0.3
    asker = await start(subnet=subnet, host=subnet.host(2))
    nursery.start_soon(diagnose, subnet.host(1), Settings(), Diagnose(("198.18.3.3",)))
    await trio.sleep(0.1)
    (reply,) = await asker.control(command="resolve", dest="node00001")
    assert "no peer claims" in reply["result"]["error"]["cause"]


async def test_daemon_on_the_same_port_stays_in_its_groups(subnet, start, autojump_clock):
    rig = await start(subnet=subnet)
    members = set(subnet.sa.members)
    await diagnose(subnet.host(1), Settings(), Diagnose())
    assert subnet.sa.members == members and len(members) == 2
    assert (await rig.resolve(by_gid(5))).dlid == rig.lid(5)


@pytest.mark.parametrize(
    ("plant", "expected"),
    [
        (lambda subnet: setattr(subnet.sa, "silent", True), {"SA over verbs", "SA over umad"}),
        (lambda subnet: setattr(subnet.sa, "tables", "ignore"), {"table"}),
        (lambda subnet: setattr(subnet, "multicast_down", True), {"sharing"}),
        (lambda subnet: setattr(subnet.ports[9], "answers_echoes", False), {"echo"}),
        (lambda subnet: setattr(subnet.ports[9], "answers_arp", False), {"peer"}),
        (lambda subnet: subnet.set_link(1, up=False), {"link"}),
    ],
)
async def test_it_finds_a_planted_fault(subnet, plant, expected, autojump_clock):
    plant(subnet)
    diagnosis = await diagnose(subnet.host(1), Settings(), Diagnose(("198.18.0.9",), table=True))
    assert {each.check for each in diagnosis.findings if each.remedy} - {"paths"} == expected


@pytest.mark.parametrize("stall_s", [2.2, 3, 5])
async def test_slow_join_leaves_nothing(subnet, monkeypatch, stall_s, autojump_clock):
    """The SA loses joins for a few seconds, as under load, and the doctor goes on with a peer that is down."""
    take, until = subnet.sa.take, trio.current_time() + stall_s

    def lose_joins(port, lid, data, **how):
        is_join = data[3] == Method.SET and int.from_bytes(data[16:18], "big") == Attribute.MEMBER_RECORD
        return None if is_join and trio.current_time() < until else take(port, lid, data, **how)

    monkeypatch.setattr(subnet.sa, "take", lose_joins)
    subnet.ports[9].answers_arp = False
    await diagnose(subnet.host(1), Settings(), Diagnose(("198.18.0.9",), table=True))
    assert left_behind(subnet) == []


async def test_daemon_that_starts_meanwhile_stays_in_its_groups(subnet, start, nursery, autojump_clock):
    subnet.multicast_delay_s = 1.0
    nursery.start_soon(diagnose, subnet.host(1), Settings(), Diagnose())
    await trio.sleep(0.3)
    await start(subnet=subnet)
    await trio.sleep(60)
    assert len(subnet.sa.members) == 2


@pytest.mark.parametrize("addresses", [(), ("ip:192.0.2.1",)])
async def test_acm_name_is_skipped_with_the_cause(subnet, addresses, autojump_clock):
    diagnosis = await diagnose(subnet.host(1), Settings(), Diagnose(("node00005",), addresses=(addresses,)))
    (finding,) = [each for each in diagnosis.findings if each.check == "peer"]
    assert finding.outcome is Outcome.SKIPPED and "leaves ACM multicast alone" in finding.text


async def test_it_sees_a_small_neighbour_table_and_a_missing_carrier(subnet, autojump_clock):
    host = subnet.host(1)
    host.network.table_limit = 128
    host.network.links[1] = Link(LinkState.NO_CARRIER, trio.current_time())
    diagnosis = await diagnose(host, Settings(), Diagnose(table=True))
    carrier, room = [each.text for each in diagnosis.findings if each.outcome.is_bad]
    assert "ib0 has no carrier" in carrier and "too little room" in room


def test_adapter_is_described_from_sysfs(tmp_path, monkeypatch):
    (tmp_path / "mlx5_0/device").mkdir(parents=True)
    (tmp_path / "mlx5_core").mkdir()
    (tmp_path / "mlx5_0/device/driver").symlink_to(tmp_path / "mlx5_core")
    for name, text in {"hca_type": "MT4129", "board_id": "MT_0000000838", "fw_ver": "28.39.1002"}.items():
        (tmp_path / "mlx5_0" / name).write_text(text + "\n")
    monkeypatch.setattr(identity, "_ADAPTERS", tmp_path)
    assert identity.system_facts(["mlx5_0", "gone"]).adapters == (
        AdapterFacts("mlx5_0", "MT4129", "MT_0000000838", "28.39.1002", "mlx5_core"),
        AdapterFacts("gone", None, None, None, None),
    )


def test_as_a_command(short_dir):
    done = run("acmd", "--simulate", "16", "--run-dir", short_dir, "--doctor", "198.18.0.[4-5]", "--json")
    assert (done.returncode, done.stderr, list(short_dir.iterdir())) == (0, "", [])
    report = json.loads(done.stdout)
    assert {"kernel", "rdma_core", "adapters"} <= report["system"].keys() and report["options"]
    done = run("acmd", "--simulate", "16", "--run-dir", short_dir, "--doctor", "lid:x")
    assert (done.returncode, done.stderr) == (2, "acmd: 'x' is not a LID from 1 to 49151\n")
