"""Under a QoS policy each service and class may have a path of its own. With QoS on there is mostly no policy."""

import random

import pytest
import trio

from acmd.lookup.terms import Caller
from acmd.paths.keys import SA_AGE_S
from acmd.paths.qos import Verdict
from acmd.sim.model import node_gid
from acmd.sim.subnet import Subnet
from acmd.wire import netlink
from acmd.wire.kernel import decode_kernel_request
from acmd.wire.path import MASK_BITS, PathRecord
from acmd.wire.question import Qos
from acmd.wire.sa import SaMad
from tests.unit.rig import Stopwatch, by_gid, by_ip, launch
from tests.unit.test_sharing import qos_subnet

TCP = 0x0106_0000
LUSTRE_RULE = {TCP + 987: 3}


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
    rig = await start_qos(sl_by_service=LUSTRE_RULE)
    for number in (1, 5):
        assert "left to the kernel" in (await rig.attempt(by_ip(number), caller=Caller.LIBRDMACM)).reason
    status = rig.daemon.reporter.status()
    assert (status.requests.failed, status.ports[0].requests.passed_on, rig.path_queries) == (0, 2, 3)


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
    assert rig.tables == 3 and rig.path_queries <= 3 + 3 * 6


async def test_edited_policy_is_noticed_within_15_minutes(start_qos, autojump_clock):
    rig = await start_qos()
    await launch(rig, range(2, 65), qos=Qos(988))
    rig.sa.sl_by_service = {988: 3}
    await trio.sleep(SA_AGE_S)
    assert {(await rig.resolve(by_gid(number, qos=Qos(988)))).sl for number in range(2, 65)} == {3}


async def test_option_gives_librdmacm_the_path_for_no_service(start_qos, autojump_clock):
    rig = await start_qos("qos_refuse_librdmacm no", sl_by_service={988: 3})
    for _ in range(2):
        assert (await rig.resolve(by_ip(5), caller=Caller.LIBRDMACM)).sl == 0
        assert (await rig.as_kernel(by_gid(5, qos=Qos(988, 0)))).sl == 3


async def mpi_job(rig, peers, ports=range(32768, 61000)):
    """Each peer listens on a port of its own. Every answer must be the SA's own to that very question."""
    for number in peers:
        service = TCP + random.choice(ports)
        path = await rig.resolve(by_gid(number, qos=Qos(service, 0)))
        asked = PathRecord(node_gid(number), pkey=0xFFFF, service_id=service)
        true = PathRecord.decode(rig.sa.path(rig.subnet.ports[1], asked))
        assert path._replace(service_id=0) == true._replace(service_id=0)


async def test_with_no_policy_all_is_as_with_qos_off(start_qos, autojump_clock):
    rig = await start_qos(nodes=582)
    await mpi_job(rig, range(2, 582), ports=range(1024, 61000))
    assert rig.tables == 1 and rig.path_queries <= 2 + 2 * 583 / 32
    await trio.sleep(SA_AGE_S - 30)
    before = rig.sa_requests
    await mpi_job(rig, range(2, 582), ports=[987])
    assert (await rig.as_kernel(by_gid(7, qos=Qos(traffic_class=0)), ipoib=True)).dlid == rig.lid(7)
    assert (await rig.resolve(by_ip(8), caller=Caller.LIBRDMACM)).dlid == rig.lid(8)
    assert rig.sa_requests == before


@pytest.mark.parametrize("number", [1, 5], ids=["own address", "peer"])
async def test_with_no_policy_librdmacm_is_served_from_its_first_request(start_qos, number, autojump_clock):
    rig = await start_qos(sl_by_partition={0x7FFF: 2})
    assert (await rig.resolve(by_ip(number), caller=Caller.LIBRDMACM)).sl == 2


async def test_verdict_costs_one_query_more_than_no_daemon(start_qos, autojump_clock):
    rig = await start_qos()
    for _ in range(3):
        before = rig.sa_requests
        await mpi_job(rig, [5, 6])
        assert rig.sa_requests - before == 3
        await trio.sleep(SA_AGE_S)


async def test_verdict_is_reached_although_the_first_peer_is_gone(start_qos, autojump_clock):
    rig = await start_qos()
    assert "no path" in (await rig.as_kernel(by_gid(999))).reason
    assert rig.daemon.node.directory.active[0].paths.qos.verdict is Verdict.NO_POLICY


async def test_no_service_gets_anothers_path_while_the_verdict_is_unknown(start_qos, autojump_clock):
    rig = await start_qos(sl_by_service=LUSTRE_RULE)
    take = rig.sa.take

    def answer_only_once(*request, **options):
        rig.sa.silent = rig.path_queries > 0
        return take(*request, **options)

    rig.sa.take = answer_only_once
    assert not isinstance(await rig.attempt(by_gid(5, qos=Qos(TCP + 987))), PathRecord)
    assert rig.port_report.paths == 1


async def test_policy_is_tested_once_until_a_flush(start_qos, autojump_clock):
    """Each refusal costs a line in the SM's log."""
    rig = await start_qos(sl_by_service=LUSTRE_RULE)
    await mpi_job(rig, [5], ports=[987])
    rig.sa.sl_by_service = {}
    await trio.sleep(86400)
    before = rig.path_queries
    await mpi_job(rig, [6], ports=[987])
    assert rig.path_queries == before + 1
    await rig.control(command="flush")
    assert (await rig.resolve(by_ip(5), caller=Caller.LIBRDMACM)).dlid == rig.lid(5)


async def test_new_policy_is_noticed_within_15_minutes_even_for_a_younger_path(start_qos, autojump_clock):
    rig = await start_qos()
    await mpi_job(rig, [5])
    rig.sa.sl_by_service = LUSTRE_RULE
    await trio.sleep(SA_AGE_S - 60)
    await mpi_job(rig, [6])
    await trio.sleep(60)
    await mpi_job(rig, [6], ports=[987])


@pytest.mark.parametrize("ruled", [range(50_000, 50_300), range(32768, 47000)], ids=["a few", "half"])
async def test_rule_on_ephemeral_ports_gives_the_sas_own_answers(start_qos, ruled, autojump_clock):
    rig = await start_qos(nodes=582, sl_by_service={TCP + port: 3 for port in ruled})
    await mpi_job(rig, range(2, 582))
    assert rig.tables == 0


async def test_declared_policy_has_one_table_for_all_ephemeral_ports(start_qos, autojump_clock):
    rig = await start_qos("share_tables always", nodes=582, sl_by_service=LUSTRE_RULE)
    await mpi_job(rig, range(2, 582))
    assert rig.tables == 1 and rig.path_queries <= 4 + 2 * 583 / 32
    await mpi_job(rig, [7], ports=[987])
    assert (await rig.as_kernel(by_gid(500, qos=Qos(TCP + 40_001, 0)))).service_id == TCP + 40_001


async def test_table_stays_in_use_for_every_service_while_the_sa_is_silent(start_qos, autojump_clock):
    rig = await start_qos()
    await rig.control(command="warm")
    await trio.sleep(3600)
    rig.sa.silent = True
    await mpi_job(rig, range(2, 65))


async def test_flush_notices_qos_switched_on(rig, autojump_clock):
    await rig.as_kernel(by_gid(5, qos=Qos(1)))
    rig.sa.sl_by_service = {1: 3}
    await rig.control(command="flush")
    await trio.sleep(60)
    assert (await rig.as_kernel(by_gid(6, qos=Qos(1)))).sl == 3


@pytest.mark.parametrize("qos", [None, {}], ids=["off", "no policy"])
async def test_week_old_path_is_not_served_by_a_live_sa(start, qos, autojump_clock):
    subnet = Subnet(2000)
    subnet.sa.sl_by_service = qos
    rig = await start(subnet=subnet)
    await rig.as_kernel(by_gid(5, qos=Qos(1)))
    subnet.ports[5].rate_code = 7
    subnet.sa.sl_by_service = {1: 3}
    await trio.sleep(7 * 86400)
    subnet.sa.latency_s = 0.5
    path = await rig.as_kernel(by_gid(5, qos=Qos(1)))
    assert (path.sl, path.rate_gbps) == (3, 40)


async def test_peer_that_leaves_during_the_test_is_no_policy(start, autojump_clock):
    subnet = qos_subnet()
    rig = await start(subnet=subnet)
    subnet.sa.latency_s = 0.1
    async with trio.open_nursery() as nursery:
        nursery.start_soon(rig.as_kernel, by_gid(5))
        await trio.sleep(0.15)
        subnet.ports[5].up = False
    await trio.sleep(7 * 86400)
    await rig.as_kernel(by_gid(6))
    assert rig.daemon.node.directory.active[0].paths.qos.verdict is Verdict.NO_POLICY


async def test_sa_that_drops_the_demand_still_serves(start, autojump_clock):
    subnet = qos_subnet()
    take = subnet.sa.take

    def dropping(port, lid, data, **more):
        mad = SaMad.decode(data)
        return None if mad.attribute == 0x35 and mad.mask & MASK_BITS["sl"] else take(port, lid, data, **more)

    subnet.sa.take = dropping
    rig = await start(subnet=subnet)
    subnet.sa.latency_s = 0.03
    results = []
    for number in range(5, 10):
        watch = Stopwatch()
        results.append((type(await rig.as_kernel(by_gid(number))).__name__, round(watch.seconds, 1)))
        await trio.sleep(60)
    assert results[-1][0] == "PathRecord" and results[-1][1] < 1, results
