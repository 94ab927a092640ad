"""The route and hosts files."""

import dataclasses

from tests.lab.client import dst, lookup, lookups_in_turn, path
from tests.lab.clock import skip_time
from tests.lab.costs import start_slowed
from tests.lab.daemons import memory_mib, start_acmd
from tests.lab.fabric.nodes import hosts_file, node_gid, node_ip, route_heading
from tests.lab.programs import true_path, true_paths
from tests.lab.waiting import wait_for

OPTIONS = "route_preload opensm_full_v1"


def dump(host, sl: int = 0, bad_row: str = "") -> str:
    """As OpenSM's dump_pr plug-in writes it; the host's section comes first, and the other sections are wrong."""
    lids = host.fabric.lids()
    own = "".join(f"{p.dlid:#06x} : {sl} : {p.mtu} : {p.rate}\n" for p in true_paths(host, lids))
    wrong = "".join(f"{lid:#06x} : 9 : 1 : 2\n" for lid in lids.values())
    others = (route_heading(node, lid) + wrong for node, lid in lids.items() if node != host.number)
    return "\n".join([route_heading(host.number, host.lid) + bad_row + own, *others])


def test_preloaded_paths_need_no_sa_and_a_bad_line_is_reported(shared_fabric):
    host = shared_fabric.host(1)
    shared_fabric.set_faults(ignore="path")
    files = {"ibacm_route.data": dump(host, bad_row="0x0003 : fast\n")}
    daemon = start_acmd(host, OPTIONS, hosts=hosts_file([2]), files=files)
    requests = [dst(node_ip(2)), path(dgid=3), path(dlid=shared_fabric.lids()[4])]
    assert lookups_in_turn(host, requests) == true_paths(host, [2, 3, 4])
    assert "ibacm_route.data:3" in daemon.log()


def test_a_dump_from_before_the_lids_changed_gives_no_wrong_path(fabric):
    host = fabric.host(1)
    files = {"ibacm_route.data": dump(host)}
    fabric.swap_lids(2, 3)
    fabric.unlink(4)
    start_acmd(host, OPTIONS, files=files)
    assert lookups_in_turn(host, [path(dgid=node) for node in (2, 3, 4)]) == [*true_paths(host, [2, 3]), None]


def test_a_preloaded_sl_is_believed_for_15_minutes_like_any_other(shared_fabric):
    host = shared_fabric.host(1)
    start_slowed(host, OPTIONS, times=30, files={"ibacm_route.data": dump(host, sl=5)})
    assert lookup(host, path(dgid=2)) == dataclasses.replace(true_path(host, 2), sl=5)
    skip_time(15 * 60)
    assert lookup(host, path(dgid=2)) == true_path(host, 2)


def test_a_dump_of_10000_nodes_costs_the_memory_of_one_section(shared_fabric):
    """Every node has its heading, and one in 25 its rows: 80 MB, where a whole dump would be 2 GB."""
    host = shared_fabric.host(1)
    big = shared_fabric.root / "route.data"
    real_lids = shared_fabric.lids()  # last, and only a real peer can confirm its path
    lids = {node: 100 + node for node in range(4, 10002)} | {1: host.lid, 3: real_lids[3]}
    rows = "".join(f"{lid:#06x} : 1 : 4 : 3\n" for lid in lids.values())
    with big.open("w") as file:
        file.writelines(route_heading(node, lid) + rows * (node % 25 == 1) + "\n" for node, lid in lids.items())
    without = start_acmd(shared_fabric.host(2))
    shared_fabric.set_faults(ignore="path")
    daemon = start_acmd(host, f"{OPTIONS}\nroute_data_file {big}")

    found = wait_for(lambda: lookup(host, path(dgid=3)), "the preload")
    assert (found.dlid, found.sl) == (lids[3], 1)
    assert memory_mib(daemon.process.pid, "VmHWM") - without.memory_mib() < 16


def test_hosts_file_entries_do_not_expire_and_extra_columns_are_ignored(shared_fabric):
    host = start_acmd(
        shared_fabric.host(1), "addr_timeout 0", hosts=f"{node_ip(2)} {node_gid(2)} 0xffff 0x48 0x80"
    ).host
    assert lookup(host, dst(node_ip(2))) == true_path(host, 2)
    skip_time(3600)
    assert lookup(host, dst(node_ip(2))) == true_path(host, 2)
    assert shared_fabric.sent(1, "multicast") == 0
