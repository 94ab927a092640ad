"""Under QoS the SA may give each service and class a path of its own, and does not say whether it will."""

import pytest
import trio

from acmd.lookup.timing import SA_WORD_S
from acmd.sim.model import node_gid
from acmd.sim.subnet import Subnet
from acmd.wire import netlink
from acmd.wire.kernel import decode_kernel_request
from acmd.wire.question import Qos
from tests.unit.rig import by_gid, by_ip, launch

DECLARED = "qos_refuse_librdmacm no"


@pytest.fixture
def start_qos(start):
    async def start_qos(options="", **policy):
        subnet = Subnet(64)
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
    await trio.sleep(301)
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
    questions = [decode_kernel_request(netlink.Message(0x1000, 1, 1, each)).question for each in payloads]
    assert [(await rig.as_kernel(question)).sl for question in questions] == [5, 0]


async def test_service_on_a_fixed_port_earns_its_own_table(start_qos, autojump_clock):
    rig = await start_qos(sl_by_service={988: 3}, sl_by_class={7: 5})
    for qos, sl in ((Qos(988, 0), 3), (Qos(20049, 0), 0), (Qos(988, 7), 5)):
        assert {(await rig.as_kernel(by_gid(number, qos=qos))).sl for number in range(2, 65)} == {sl}
    assert rig.tables == 3 and rig.path_queries <= 3 * 8


async def test_services_of_one_connection_each_earn_none(start_qos, autojump_clock):
    rig = await start_qos()
    for number in range(2, 65):
        await launch(rig, [number], qos=Qos(30_000 + number))
    assert rig.tables == 0


async def test_declaration_makes_a_launch_cost_what_it_does_without_qos(start_qos, autojump_clock):
    rig = await start_qos(DECLARED)
    for number in range(2, 65):
        assert (await rig.as_kernel(by_gid(number, qos=Qos(30_000 + number, 0)))).dlid == rig.lid(number)
        assert (await rig.resolve(by_ip(number), librdmacm=True)).dlid == rig.lid(number)
    assert rig.tables == 1 and rig.path_queries <= 8 + 1


@pytest.mark.parametrize("policy", [{"sl_by_service": {988: 3}}, {"sl_by_class": {0: 3}}], ids=["service", "class"])
async def test_answer_that_contradicts_the_declaration_ends_it(start_qos, policy, autojump_clock):
    rig = await start_qos(DECLARED, **policy)
    question = by_gid(5, qos=Qos(988, 0))
    await rig.as_kernel(question)
    await trio.sleep(1)
    assert "service_id 0x3dc, qos_class 0x0" in rig.problems
    rig.subnet.move_sm(0)
    await trio.sleep(0.1)
    assert (await rig.as_kernel(question)).sl == 3
    assert "left to the kernel" in (await rig.attempt(by_ip(5), librdmacm=True)).reason


async def test_drawn_sls_and_a_new_policy_for_all_contradict_no_declaration(start_qos, autojump_clock):
    for change in ({"drawn_sls": 4}, {"default_sl": 2}):
        rig = await start_qos(DECLARED)
        await launch(rig, range(2, 65))
        vars(rig.sa).update(change)
        for number in range(2, 65):
            await launch(rig, [number], qos=Qos(30_000 + number))
            await trio.sleep(1)
        assert rig.problems == "" and rig.port_report.sa_counters.rechecks > 50


@pytest.mark.parametrize(("in_use", "within_s"), [(True, 7), (False, SA_WORD_S)])
async def test_edited_policy_is_noticed(start_qos, in_use, within_s, autojump_clock):
    rig = await start_qos()
    await launch(rig, range(2, 65), qos=Qos(988))
    rig.sa.sl_by_service = {988: 3}
    for _ in range(7):
        await trio.sleep(within_s / 7 + 0.01)
        await launch(rig, [64] if in_use else [], qos=Qos(988))
    assert {(await rig.resolve(by_gid(number, qos=Qos(988)))).sl for number in range(2, 65)} == {3}
