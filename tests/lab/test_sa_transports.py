"""One contract for both ways to the SA, a pyverbs queue pair and libibumad, and the choice between them."""

import pytest

from tests.lab.client import QUERY_SA, Client, lookup, lookups_at_once, path, resolve
from tests.lab.costs import Cost, start_slowed
from tests.lab.daemons import has_joined, start_acmd
from tests.lab.programs import true_path, true_paths
from tests.lab.waiting import becomes, wait_for, within

PEERS = range(2, 42)


@pytest.fixture(params=["verbs", "umad"])
def host(request, share_fabric):
    """Afterwards, checks that every single request took the transport that was asked for."""
    fabric = share_fabric(PEERS[-1])
    yield start_acmd(fabric.host(1), f"sa_transport {request.param}", ready=has_joined).host
    assert fabric.sent(1, "path", "join") == fabric.sent(1, "path", "join", transport=request.param)


def test_each_reply_reaches_the_request_that_it_answers(host):
    requests = [path(dgid=node) for node in (*PEERS, 999)] + [path(QUERY_SA, sgid=1, dgid=5)]
    host.fabric.set_faults(refuse="table")
    assert lookups_at_once(host, requests) == [*true_paths(host, PEERS), None, true_path(host, 5)]


def test_identical_lookups_cost_one_request(share_fabric):
    host = start_slowed(share_fabric(PEERS[-1]).host(1)).host
    host.fabric.set_faults(delay_s=0.05)
    cost = Cost(host)
    assert lookups_at_once(host, [path(dgid=2)] * 50) == [true_path(host, 2)] * 50
    assert cost.queries == 1


@pytest.mark.parametrize("fault", [{"ignore": "path"}, {"busy": 1}, {"hold": "path"}], ids=["lost", "busy", "late"])
def test_a_request_is_repeated_until_it_is_answered(host, fault):
    host.fabric.set_faults(**fault)
    with Client(host) as client:
        client.send(resolve(path(dgid=2)))
        wait_for(lambda: host.fabric.sent(1, "path") >= 2, "a second attempt", 5)
        host.fabric.set_faults()
        assert client.receive().path == true_path(host, 2)
        assert client.ask(path(dgid=3)).path == true_path(host, 3)


def test_an_error_that_echoes_the_request_is_not_a_path(host):
    host.fabric.set_faults(refuse="path")
    assert within(10, lambda: lookup(host, path(dgid=2, dlid=host.fabric.lids()[2]))) is None
    host.fabric.set_faults()
    becomes(lambda: lookup(host, path(dgid=2)), true_path(host, 2))


@pytest.mark.parametrize("fault", [{"busy": 0.5}, {"redirect": True}, {"loss": 0.3}], ids=["busy", "redirect", "loss"])
def test_nine_in_ten_succeed_within_10_s_and_none_is_wrong(host, fault):
    host.fabric.set_faults(**fault)
    answers = within(10, lambda: lookups_at_once(host, [path(dgid=node) for node in PEERS]))
    assert all(found in (None, true) for found, true in zip(answers, true_paths(host, PEERS), strict=True))
    assert answers.count(None) <= len(PEERS) // 10


@pytest.mark.parametrize(("only_qp1", "transport"), [(False, "verbs"), (True, "umad")])
def test_auto_takes_verbs_unless_the_sa_answers_only_umad(shared_fabric, only_qp1, transport):
    shared_fabric.set_faults(only_qp1=only_qp1)
    host = start_acmd(shared_fabric.host(1)).host
    becomes(lambda: lookup(host, path(dgid=2)), true_path(host, 2))
    cost = Cost(host)
    before = shared_fabric.sent(1, "path", transport=transport)
    assert lookup(host, path(dgid=3)) == true_path(host, 3)
    assert shared_fabric.sent(1, "path", transport=transport) - before == cost.queries > 0
    wait_for(lambda: shared_fabric.has_joined(1), "the join", 10)
