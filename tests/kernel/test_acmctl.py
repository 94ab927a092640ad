"""What acmctl can only show on a real kernel."""

import json
from contextlib import closing

from tests.kernel.guest import Program
from tests.kernel.subnet import FIRST, PEER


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
    assert finding["outcome"] == "broken" and "another program" in finding["text"]
