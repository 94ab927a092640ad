"""Tables and multicast pass through the real verbs and umad code, and adapters come and go under the daemon."""

from tests.kernel.guest import Program
from tests.kernel.subnet import FIRST, PEER, SECOND, Port, gid_of


def test_a_launch_of_the_kernels_clients_fetches_a_table(subnet, running, kernel):
    for lid in range(10, 110):
        assert kernel.route_ib(Port(lid)).leads(FIRST, Port(lid))
    assert len(subnet.take_path_queries()) <= 20


def test_a_table_of_2000_paths_arrives_whole_through_the_kernels_rmpp(guest, subnet, running):
    running.shared = False  # it now takes the subnet for a large one
    subnet.set_sa(ports=2000)
    assert {each["paths"] for each in running.command("warm")} == {2000}
    assert {query.dlid for query in subnet.take_path_queries()} == {0}

    lookups = f"ib_acme -f l -s {FIRST.lid} -d '[10-2000]' | awk '/dgid/ {{ gid = $2 }} /dlid/ {{ print gid, $2 }}'"
    assert guest.run(lookups).splitlines() == [f"{gid_of(lid)} {lid}" for lid in range(10, 2001)]
    assert len(subnet.take_path_queries()) < 10  # no path was missing


def test_a_name_is_resolved_by_multicast_to_stock_ibacm(guest, running, cleanup):
    guest.run(f"echo elsewhere {PEER.device} 1 default >/tmp/addr.cfg; echo log_file stderr >/tmp/opts.cfg")
    ibacm = "mount -t tmpfs none /run; exec ibacm -P -A /tmp/addr.cfg -O /tmp/opts.cfg"
    cleanup.callback(Program(guest, f"ip netns exec {PEER.namespace} sh -c '{ibacm}'").close)
    lookup = f"ib_acme -f n -s node-1 -d elsewhere | grep 'dgid: {PEER.gid}$'"
    guest.wait_until(lambda: guest.succeeds(lookup), 20)


def test_the_driver_is_unloaded_and_loaded_again_under_the_running_daemon(guest, subnet, running, program):
    pid = running.pid
    program.use_source(FIRST.ipv4)
    assert program.route(PEER.ipv4).leads(FIRST, PEER)
    assert program.getaddrinfo(PEER.ipv4).leads(FIRST, PEER)
    try:
        subnet.unload_driver()
        route = program.getaddrinfo(PEER.ipv4)
        assert route.errno and route.seconds < 0.05
        guest.wait_until(lambda: "/dev/infiniband" not in guest.run(f"ls -l /proc/{pid}/fd"))
    finally:
        subnet.load_driver()
    guest.wait_until(lambda: program.route(PEER.ipv4).leads(FIRST, PEER))
    assert program.getaddrinfo(PEER.ipv4).leads(FIRST, PEER)
    assert running.pid == pid


def test_an_adapter_that_is_renamed_as_udev_does_is_still_served(guest, running, kernel, cleanup):
    guest.run(f"rdma dev set {SECOND.device} name ibp5s0")
    cleanup.callback(guest.run, f"rdma dev set ibp5s0 name {SECOND.device}")
    guest.wait_until(lambda: kernel.route_ib(PEER, SECOND).leads(SECOND, PEER))


def test_an_adapter_that_appears_later_keeps_its_default_name_and_is_not_the_default_port(guest, running):
    def gid_named(name: str) -> str:
        return guest.run(f"ib_acme -f n -s {name} -d {name} | awk '/sgid/ {{ print $2 }}'").strip()

    running.shared = False
    # An adapter that moves to another network namespace and back leaves this one and appears anew.
    guest.run(f"ip netns attach home 1; rdma dev set {SECOND.device} netns {PEER.namespace}")
    try:
        guest.wait_until(lambda: not gid_named("node-2"))
    finally:
        guest.run(f"ip netns exec {PEER.namespace} rdma dev set {SECOND.device} netns home; ip netns delete home")
        guest.run(f"ip link set ib0 name {SECOND.interface}")  # its new interface took the first free name
    guest.wait_until(lambda: gid_named("node-2"))
    assert [gid_named(name) for name in ("node", "node-1", "node-2")] == [FIRST.gid, FIRST.gid, SECOND.gid]
    assert guest.succeeds(f"ib_acme -f g -d {PEER.gid} | grep 'sgid: {FIRST.gid}$'")


def test_an_idle_daemon_uses_no_processor_and_asks_the_sa_nothing(guest, subnet, running, program):
    def ticks() -> int:
        return sum(map(int, guest.run(f"cat /proc/{running.pid}/stat").split()[13:15]))

    assert program.route(PEER.ipv4).leads(FIRST, PEER)
    subnet.take_path_queries()
    before = ticks()
    guest.sleep(6)
    assert ticks() - before <= 2
    assert subnet.take_path_queries() == []
