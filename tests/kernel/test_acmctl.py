"""What acmctl can only show on a real kernel."""

import json
from contextlib import closing

from tests.kernel.guest import Program
from tests.kernel.service import PeerDaemon
from tests.kernel.subnet import FIRST, PARTITION, PEER, SECOND, SM


def test_top_names_the_clients_from_inside_the_sandbox(guest, running, program):
    program.use_source(FIRST.ipv4)
    assert program.route(PEER.ipv4).leads(FIRST, PEER)
    assert program.getaddrinfo(PEER.ipv4).leads(FIRST, PEER)
    program.ask(f"loop {PEER.ipv4}")
    assert "rdma_program" in guest.run("acmctl top --count 1 --interval 0.2")


def test_doctor_and_history_work_from_inside_the_sandbox(guest, running):
    job = "/sys/fs/cgroup/system.slice/slurmstepd.scope/job_4711/step_0"
    as_job = f"mkdir -p {job}; echo $$ >{job}/cgroup.procs; exec setpriv --reuid 65534 --regid 65534 --clear-groups"
    assert not guest.succeeds(f"sh -c '{as_job} acmctl resolve lid:40000'")
    entries = json.loads(guest.run("acmctl history --json --job 4711"))["entries"]
    (past,) = [each for each in entries if each["kind"] == "lookup"]
    assert (past["command"], past["user"], past["job"]) == ("acmctl", "nobody", "4711")

    findings = json.loads(guest.run(f"acmctl doctor --json {PEER.ipv4}"))["findings"]
    passed = {each["check"] for each in findings if each["outcome"] == "ok"}
    assert passed >= {"SA over verbs", "SA over umad", "echo", "multicast", "netlink", "neighbours", "ibacm"}, findings


def test_doctor_finds_a_second_listener_to_the_kernel(guest, running, cleanup):
    # A raw netlink socket of the RDMA family, in the group that gets path queries.
    script = "import socket; s = socket.socket(16, 3, 20); s.bind((0, 4)); print(1, flush=True); input()"
    cleanup.enter_context(closing(Program(guest, f"python3 -IS -c '{script}'"))).hear()
    (finding,) = [each for each in running.command("doctor")["findings"] if each["check"] == "netlink"]
    assert finding["outcome"] == "warning" and "another program" in finding["text"]


def datagram_to(address):
    return f"bash -c 'echo >/dev/udp/{address}/9'"


def problems(service):
    return " ".join(problem["text"] for problem in service.command("status")["problems"])


def test_two_rails_in_one_subnet_are_a_warning_until_its_sysctl_is_run(guest, running, cleanup):
    settings = guest.run("sysctl -a -r '^net.ipv4.conf.(all|ib.)\\.(arp_|accept_local|rp_filter)' | tr -d ' '")
    cleanup.callback(guest.run, f"sysctl -q -w {' '.join(settings.split())}")
    guest.run(f"sysctl -q -w net.ipv4.conf.all.rp_filter=1; ip address add 10.0.1.77/24 dev {SECOND.interface}")
    guest.wait_until(lambda: "are in one IP subnet" in problems(running))
    (problem,) = running.command("status")["problems"]
    assert all(name in problem["remedy"] for name in ("arp_ignore", "arp_announce", "accept_local", "rp_filter"))
    guest.run(problem["remedy"])
    assert problems(running) == ""
    guest.run(f"ip netns exec {PEER.namespace} {datagram_to('10.0.1.77')}")
    found = f"{PEER.ip} neighbour show 10.0.1.77"
    guest.wait_until(lambda: "lladdr" in guest.run(found))
    assert guest.run(found).split()[4].endswith(f":{SECOND.lid:02x}")


def test_child_interface_is_pinged_by_itself_and_missed_when_its_partition_goes(guest, subnet, running, cleanup):
    for port in (FIRST, PEER):
        child = f"{port.interface}.{PARTITION:x}"
        guest.run(f"{port.ip} link add link {port.interface} name {child} type ipoib pkey {PARTITION:#x}")
        cleanup.callback(guest.run, f"{port.ip} link delete {child}")
        guest.run(f"{port.ip} address add 10.8.0.{port.lid}/24 dev {child}; {port.ip} link set {child} up")
        subnet.wait_for_carrier(port, child)
    dest = f"10.8.0.{PEER.lid}"
    (echo,) = running.command("ping", dest=dest, source=f"{FIRST.device}/1", pkey=PARTITION)["echoes"]
    assert echo["round_trip_s"]
    assert [line.split()[2] for line in guest.run(f"ip neighbour show {dest}").splitlines()] == [
        f"{FIRST.interface}.{PARTITION:x}"
    ]
    subnet.change_port(FIRST, pkey=0x8002)
    guest.wait_until(lambda: "not in partition 0x8001, though" in problems(running))


def test_peer_that_drops_arp_fails_though_its_daemon_answers(guest, running, cleanup):
    cleanup.enter_context(closing(PeerDaemon(guest, PEER)))
    setting = f"ip netns exec {PEER.namespace} sysctl -q -w net.ipv4.conf.all.arp_ignore="
    cleanup.callback(guest.run, f"{setting}0")
    guest.run(f"{setting}8")
    report = running.command("ping", dest=PEER.ipv4)
    assert report["gid"] == PEER.gid and "answers no ARP" in report["failure"]


def test_doctor_beside_ibacm_leaves_it_serving_and_names_the_system(guest, subnet, kernel, cleanup):
    cleanup.callback(guest.run, "systemctl stop ibacm.socket ibacm.service")
    guest.run("systemctl start ibacm")
    guest.wait_until(lambda: guest.succeeds(f"ib_acme -f g -s {FIRST.gid} -d {SM.gid}"))
    guest.sleep(1)
    state = "systemctl show --value --property MainPID ibacm; ls /run; ip -4 neighbour show nud all | cut -d ' ' -f 1"
    guest.run(datagram_to(PEER.ipv4))  # The kernel keeps its entry for a peer that is named.
    before = guest.run(state), {mgid: lids for mgid, lids in subnet.members().items() if lids}
    report = json.loads(guest.run(f"acmd --doctor {PEER.ipv4} --json", timeout_s=60))
    passed = {each["check"] for each in report["findings"] if each["outcome"] == "ok"}
    assert passed >= {"SA over verbs", "SA over umad", "echo", "sharing", "table"}, report["findings"]
    assert (guest.run(state), {mgid: lids for mgid, lids in subnet.members().items() if lids}) == before
    assert kernel.route_ib(PEER).dlid == PEER.lid

    system = report["system"]
    assert system["kernel"] == guest.run("uname -r") and system["rdma_core"] in guest.run(
        "ls /usr/lib/*/libibverbs.so.*"
    )
    assert FIRST.device in [adapter["device"] for adapter in system["adapters"]]
