"""`subscribe_traps`: the SM reports ports that come and go."""

from tests.lab.client import lookup, path
from tests.lab.daemons import has_joined, start_acmd
from tests.lab.programs import saquery, true_path
from tests.lab.waiting import becomes, stays, wait_for

SOONER_THAN_A_RECHECK = 1


def subscribed_traps(host):
    records = saquery(host, "--smkey", 1, "IIR")
    return sorted(int(record["trap_num"]) for record in records if record["SubscriberGID"] == str(host.gid))


def start(host):
    return start_acmd(host, "subscribe_traps yes", ready=lambda host: subscribed_traps(host) == [64, 65])


def test_off_by_default(fabric):
    host = start_acmd(fabric.host(1), ready=has_joined).host
    assert lookup(host, path(dgid=2))
    assert fabric.sent(1, "subscription") == 0


def test_a_departure_and_a_return_are_known_at_once_and_acknowledged(fabric):
    host = start(fabric.host(1)).host
    assert lookup(host, path(dgid=2)) == true_path(host, 2)
    fabric.unlink(2)
    becomes(lambda: lookup(host, path(dgid=2)), None, SOONER_THAN_A_RECHECK)
    fabric.relink(2)
    becomes(lambda: lookup(host, path(dgid=2)), true_path(host, 2), SOONER_THAN_A_RECHECK)
    becomes(lambda: fabric.sent(1, "report") >= 2, True, 2)


def test_subscribes_again_at_a_new_sm_and_cancels_on_exit(fabric):
    daemon = start(fabric.host(1))
    fabric.restart_sm(5)
    wait_for(lambda: subscribed_traps(daemon.host) == [64, 65], "new subscriptions", 10)
    assert daemon.stop() == 0
    assert subscribed_traps(daemon.host) == []


def test_a_table_asked_for_before_a_report_is_discarded(make_fabric):
    fabric = make_fabric(32)
    host = start(fabric.host(1)).host
    fabric.set_faults(hold="table")
    assert any(lookup(host, path(dgid=node)) and fabric.held_replies() for node in range(2, 30))
    fabric.unlink(30)
    wait_for(lambda: fabric.sent(1, "report"), "the report's acknowledgement")
    fabric.set_faults()
    stays(lambda: lookup(host, path(dgid=30)), None, 1)
