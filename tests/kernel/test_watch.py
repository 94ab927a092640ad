"""`acmd --watch` counts the kernel's path queries, and changes nothing about them, with ibacm or with no daemon."""

import json
from contextlib import closing

import pytest

from tests.kernel.guest import Program
from tests.kernel.subnet import FIRST, OTHER_PEER, PEER, SECOND, SL_FROM_KERNEL_QUERY

UNDELAYED_S = 0.1  # by the guest's clock; a query that is left unanswered takes 2 s
AS_NOBODY = "setpriv --reuid 65534 --regid 65534 --clear-groups"


@pytest.fixture
def watch(guest, cleanup):
    started = cleanup.enter_context(closing(Program(guest, "acmd --watch --json --ports 16")))
    assert started.hear()["ports"] == []
    return started


def final_counts(guest, watch):
    guest.run(f"kill -TERM {watch.pid}; kill -CONT {watch.pid}")
    report = json.loads(watch.rest()[-1])
    assert report["final"] and report["missed"] == 0
    return {port["port"]: (port["queries"], port["repeats"], port["by_tables"]) for port in report["ports"]}


def is_undelayed(route, source=FIRST):
    return route.leads(source, PEER, SL_FROM_KERNEL_QUERY) and route.seconds < UNDELAYED_S


def test_with_no_daemon_it_delays_nobody_even_while_suspended(guest, subnet, kernel, watch):
    assert not guest.succeeds(f"ls -l /proc/{watch.pid}/fd | grep -E 'infiniband|/run/'")
    for _ in range(3):
        assert is_undelayed(kernel.route_ib(PEER, source=SECOND), SECOND)
    guest.run(f"kill -STOP {watch.pid}")
    assert is_undelayed(kernel.route_ib(PEER))
    assert kernel.routes(range(10, 60)) == 50
    assert [query.asker for query in subnet.take_path_queries()] == ["kernel"] * 54
    # On so small a subnet the fifth query would fetch a table.
    assert final_counts(guest, watch) == {f"{FIRST.device}/1": (51, 0, 46), f"{SECOND.device}/1": (3, 2, 0)}


def test_ibacm_starts_answers_and_stops_under_the_watch(guest, subnet, kernel, watch, cleanup):
    assert is_undelayed(kernel.route_ib(PEER))
    cleanup.callback(guest.run, "systemctl stop ibacm.socket ibacm.service")
    guest.run("systemctl start ibacm")
    guest.wait_until(lambda: guest.succeeds(f"ib_acme -f g -s {FIRST.gid} -d fe80::2:0:0:1"))
    subnet.take_path_queries()
    subnet.set_sa(delay_s=0.3)  # so ibacm's reply is slow, and any other would come first
    assert [kernel.route_ib(OTHER_PEER).dlid for _ in range(3)] == [OTHER_PEER.lid] * 3
    assert [query.dlid for query in subnet.take_path_queries()] == [OTHER_PEER.lid]
    subnet.set_sa(delay_s=0)
    guest.run("systemctl stop ibacm.socket ibacm.service")
    assert is_undelayed(kernel.route_ib(PEER))
    assert final_counts(guest, watch) == {f"{FIRST.device}/1": (5, 3, 0)}


def test_two_watches_report_in_words_at_each_interval_and_at_the_end(guest, kernel, watch, cleanup):
    cleanup.callback(guest.run, "rm /tmp/watch")
    second = cleanup.enter_context(closing(Program(guest, "acmd --watch --interval 1 >/tmp/watch")))
    guest.wait_until(lambda: "no path queries" in guest.run("cat /tmp/watch"))
    for _ in range(2):
        assert is_undelayed(kernel.route_ib(PEER))
    counted = f"{FIRST.device}/1: 2 path queries, of which acmd would have spared 1 (50%)"
    guest.wait_until(lambda: counted in guest.run("cat /tmp/watch"))
    guest.run(f"kill -TERM {second.pid}")
    guest.wait_until(lambda: "The watch cannot see" in guest.run("cat /tmp/watch"))


def test_an_ordinary_user_is_told_to_run_it_as_root(guest):
    assert "run it as root" in guest.run(f"{AS_NOBODY} acmd --watch", check=False)
