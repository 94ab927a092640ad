"""Under QoS the SA may give each service and class a path of its own, and does not say whether it will."""

import random

import pytest
import trio

from acmd.paths.burst import PAUSE_S
from acmd.paths.keys import SA_AGE_S
from acmd.sim.model import node_gid
from acmd.sim.subnet import Subnet
from acmd.wire import netlink
from acmd.wire.kernel import decode_kernel_request
from acmd.wire.path import PathRecord
from acmd.wire.question import Qos
from tests.unit.rig import by_gid, by_ip, launch

TCP = 0x0106_0000
DECLARED = "qos_refuse_librdmacm no"


@pytest.fixture
def start_qos(start):
    async def start_qos(options="", nodes=64, **policy):
        subnet = Subnet(nodes)
        vars(subnet.sa).update({"sl_by_service": {}} | policy)
        return await start(options, subnet=subnet)

    return start_qos


async def test_service_id_is_part_of_the_key_only_under_qos(rig, autojump_clock):
    for service in (1, 2):
        await rig.resolve(by_gid(5, qos=Qos(service)))
    assert rig.path_queries == 1

    rig.sa.sl_by_service = {1: 3, 2: 4}
    rig.subnet.move_sm(0)
    await trio.sleep(0.01)
    assert [(await rig.resolve(by_gid(5, qos=Qos(service)))).sl for service in (1, 2, 9)] == [3, 4, 0]


async def test_librdmacm_is_left_to_the_kernel_which_is_no_failure(start_qos, autojump_clock):
    rig = await start_qos()
    for number in (5, 1):
        assert "left to the kernel" in (await rig.attempt(by_ip(number), librdmacm=True)).reason
    status = rig.daemon.reporter.status()
    assert (status.requests.failed, status.ports[0].requests.passed_on, rig.path_queries) == (0, 2, 0)


async def test_qos_switched_on_without_an_event_is_noticed(rig, autojump_clock):
    await rig.resolve(by_gid(5))
    rig.sa.sl_by_service = {1: 3}
    await trio.sleep(SA_AGE_S)
    assert (await rig.resolve(by_gid(5, qos=Qos(1)))).sl == 3


@pytest.mark.parametrize("latency_s", [0.001, 2])
async def test_qos_is_noticed_by_a_node_that_only_misses(rig, latency_s, autojump_clock):
    rig.sa.sl_by_service = {1: 3}
    rig.sa.latency_s = latency_s
    await trio.sleep(7200)
    assert (await rig.resolve(by_gid(5, qos=Qos(1)))).sl == 3


async def test_class_0_is_put_to_the_sa_as_the_kernel_gave_it(start_qos, autojump_clock):
    rig = await start_qos(sl_by_class={0: 5})
    payload = b"sim0".ljust(64, b"\0") + b"\1\0\0\0" + netlink.attribute(0x2004, node_gid(5))
    payloads = payload + netlink.attribute(0x2008, bytes(2)), payload
    questions = [decode_kernel_request(netlink.Message(0x1000, 1, 1, each).encode()).question for each in payloads]
    assert [(await rig.as_kernel(question)).sl for question in questions] == [5, 0]


async def test_service_on_a_fixed_port_earns_its_own_table(start_qos, autojump_clock):
    rig = await start_qos(sl_by_service={988: 3}, sl_by_class={7: 5})
    for qos, sl in ((Qos(988, 0), 3), (Qos(20049, 0), 0), (Qos(988, 7), 5)):
        assert {(await rig.as_kernel(by_gid(number, qos=qos))).sl for number in range(2, 65)} == {sl}
    assert rig.tables == 3 and rig.path_queries <= 3 * 8


async def test_edited_policy_is_noticed_within_15_minutes(start_qos, autojump_clock):
    rig = await start_qos()
    await launch(rig, range(2, 65), qos=Qos(988))
    rig.sa.sl_by_service = {988: 3}
    await trio.sleep(SA_AGE_S)
    assert {(await rig.resolve(by_gid(number, qos=Qos(988)))).sl for number in range(2, 65)} == {3}


@pytest.mark.parametrize("policy", [{"sl_by_service": {988: 3}}, {"sl_by_class": {0: 3}}], ids=["service", "class"])
async def test_answer_that_contradicts_the_declaration_ends_it(start_qos, policy, autojump_clock):
    rig = await start_qos(DECLARED, **policy)
    assert (await rig.resolve(by_ip(5), librdmacm=True)).sl == 0
    assert (await rig.as_kernel(by_gid(5, qos=Qos(988, 0)))).sl == 3
    assert "service_id 0x3dc, qos_class 0x0" in rig.problems
    assert "left to the kernel" in (await rig.attempt(by_ip(5), librdmacm=True)).reason


async def mpi_job(rig, peers, ports=range(32768, 61000)):
    """Each peer listens on a port of its own. Every answer must be the SA's own to that very question."""
    for number in peers:
        service = TCP + random.choice(ports)
        path = await rig.resolve(by_gid(number, qos=Qos(service, 0)))
        asked = PathRecord(node_gid(number), pkey=0xFFFF, service_id=service)
        assert path == PathRecord.decode(rig.sa.path(rig.subnet.ports[1], asked))


async def test_under_the_declaration_unprivileged_ports_share_one_table(start_qos, autojump_clock):
    rig = await start_qos(DECLARED, nodes=582, sl_by_service={TCP + 988: 3})
    await mpi_job(rig, range(2, 582), ports=range(1024, 61000))
    assert rig.path_queries <= 8 + 1 and rig.tables == 1
    await mpi_job(rig, [7], ports=[988])


async def test_declaration_ends_at_a_failed_check(start_qos, autojump_clock):
    rig = await start_qos(DECLARED, nodes=582, sl_by_service={TCP + 988: 3, TCP + 4420: 2})
    await mpi_job(rig, [7], ports=[4420])
    await mpi_job(rig, range(2, 582))
    assert "qos_refuse_librdmacm no is ignored" in rig.problems and rig.path_queries < 30
    await mpi_job(rig, [8, 9], ports=[988, 4420])


async def test_ephemeral_ports_share_one_table(start_qos, autojump_clock):
    rig = await start_qos(nodes=582, sl_by_service={TCP + 988: 3})
    await mpi_job(rig, range(2, 582))
    assert rig.path_queries <= 8 + 1 and rig.tables == 1
    await mpi_job(rig, [7], ports=[988])
    await trio.sleep(60)
    before = rig.path_queries
    await mpi_job(rig, range(2, 582))
    assert (rig.path_queries - before, rig.tables) == (4 + 1, 1)  # Each job brings its own checks.


async def test_lookup_at_leisure_gets_the_sas_own_answer(start_qos, autojump_clock):
    rig = await start_qos(sl_by_service={TCP + 62_000: 3})
    await mpi_job(rig, range(2, 65))
    await trio.sleep(PAUSE_S)
    await mpi_job(rig, [30, 31], ports=[62_000])


async def test_checks_last_a_minute_at_most(start_qos, autojump_clock):
    rig = await start_qos()
    await mpi_job(rig, range(2, 65))
    rig.sa.default_sl = 2
    for number in range(2, 62):
        await rig.as_kernel(by_gid(number, qos=Qos(TCP + 40_000, 0)))
        await trio.sleep(1)
    await mpi_job(rig, range(2, 65))


@pytest.mark.parametrize("ruled", [range(65536), range(32768, 47000)], ids=["all TCP ports", "half the ephemeral ones"])
async def test_rule_on_a_range_of_ports_gives_the_sas_own_answers(start_qos, ruled, caplog, autojump_clock):
    rig = await start_qos(nodes=582, sl_by_service={TCP + port: 3 for port in ruled})
    with caplog.at_level("INFO", "acmd"):
        for _ in range(2):
            await mpi_job(rig, range(2, 582))
            await trio.sleep(60)
    differ = len(ruled) < 65536
    assert ("ephemeral TCP ports different paths" in caplog.text, rig.path_queries > 1000) == (differ, differ)
    assert rig.tables == 1


async def test_checked_table_stays_in_use_while_the_sa_is_silent(start_qos, autojump_clock):
    rig = await start_qos()
    await mpi_job(rig, range(2, 65))
    await trio.sleep(3600)
    rig.sa.silent = True
    await mpi_job(rig, range(2, 65))


async def test_sa_that_draws_its_sls_still_gives_one_table_for_all_ephemeral_ports(start_qos, autojump_clock):
    rig = await start_qos(drawn_sls=8)
    for number in range(2, 65):
        await launch(rig, [number], qos=Qos(TCP + 40_000 + number, 0))
    assert rig.tables == 1 and rig.path_queries < 20


async def test_option_keeps_each_ephemeral_port_to_itself(start_qos, autojump_clock):
    rig = await start_qos("share_tables no")
    await mpi_job(rig, range(2, 65))
    assert (rig.path_queries, rig.tables) == (63, 0)
