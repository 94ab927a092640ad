"""The shipped units under real systemd: activation, the sandbox, reloading, and taking ibacm's place."""

from contextlib import closing

import pytest

from tests.kernel.clients import RdmaProgram, dlid_in, path_request
from tests.kernel.guest import Program
from tests.kernel.subnet import FIRST, OTHER_PEER, PEER
from tests.kernel.test_restart import is_served, route_and_look_up
from tests.lab.client import Reply, dst, resolve, src

AS_NOBODY = "setpriv --reuid 65534 --regid 65534 --clear-groups"


@pytest.fixture
def listening(guest, service):
    guest.run("echo 1 >/run/ibacm.port")  # left by ibacm: it would hide the sockets from librdmacm
    guest.run("systemctl start acmd.socket")
    assert service.show("ActiveState") == "inactive"


def test_the_first_librdmacm_client_starts_the_service_and_gets_its_path(listening, service, program):
    program.getaddrinfo(PEER.ipv4)
    assert service.show("ActiveState") != "inactive"
    assert is_served(program)
    assert service.show("SubState") == "running" and service.show("StatusText")


@pytest.mark.parametrize("address", ["/run/ibacm-unix.sock", "6125"])
def test_the_first_client_of_another_socket_does_too(listening, make_crowd, address):
    client = make_crowd(1, address)
    client.send(path_request(PEER))
    assert [dlid_in(reply) for reply in client.receive()] == [PEER.lid]


def test_a_kernel_query_starts_the_service(guest, listening, service, kernel):
    assert kernel.route_ib(PEER).dlid == PEER.lid
    guest.wait_until(lambda: service.show("SubState") == "running")


def test_once_enabled_an_adapter_starts_the_service(guest, subnet, service, cleanup):
    guest.run("systemctl enable acmd")
    cleanup.callback(guest.run, "systemctl disable acmd")
    assert guest.run("systemctl is-enabled acmd.socket") == "enabled"
    subnet.unload_driver()
    try:
        guest.wait_until(lambda: service.show("ActiveState", "rdma-hw.target") == "inactive")
    finally:
        subnet.load_driver()
    guest.wait_until(lambda: service.show("SubState") == "running")
    service.wait_for_ports()


def test_the_sandbox_holds_and_ordinary_users_are_served(guest, running, program):
    pid = running.pid
    status = dict(line.split(":\t") for line in guest.run(f"cat /proc/{pid}/status").splitlines() if ":\t" in line)
    assert (status["CapEff"], status["NoNewPrivs"], status["Seccomp"]) == ("0000000000003000", "1", "2")
    for directory in ("/etc", "/usr/lib/acmd", "/run/systemd"):
        assert "Read-only" in guest.run(f"nsenter --target {pid} --mount touch {directory}/new", check=False)
    assert guest.run("find /run -maxdepth 1 -name '*acm*' -perm -o+w ! -type s") == ""
    assert is_served(program)  # so the path is at hand
    lookups = f"source {FIRST.ipv4}\ninfo {PEER.ipv4}"
    assert f'"dlid": {PEER.lid},' in guest.run(f"echo '{lookups}' | {AS_NOBODY} rdma_program").splitlines()[-1]
    assert FIRST.device in guest.run(f"{AS_NOBODY} acmctl status")
    assert not guest.succeeds(f"{AS_NOBODY} acmctl flush")


def test_the_option_file_that_ibacm_generates_works_in_the_sandbox(guest, service, program):
    guest.run("ib_acme -O; mkdir -p /run/lock; echo lock_file /var/lock/ibacm.pid >>/etc/rdma/ibacm_opts.cfg")
    service.start()
    assert is_served(program)
    assert guest.run("cat /var/lock/ibacm.pid") == str(service.pid)
    assert guest.succeeds("test -s /var/log/ibacm.log")


def test_reload_takes_effect_before_it_returns_and_warns_at_the_right_priority(guest, service, program):
    service.start()
    pid = service.pid
    assert is_served(program)
    guest.run(f"echo 10.0.1.99 {OTHER_PEER.gid} >/etc/rdma/ibacm_hosts.data")
    service.configure("addr_preload acm_hosts")
    guest.run("systemctl reload acmd")
    assert program.getaddrinfo("10.0.1.99").leads(FIRST, OTHER_PEER)
    assert service.journal("--unit acmd --priority warning") == ""

    service.configure("no_such_option 1")
    guest.run("systemctl reload acmd", check=False)
    assert "ibacm_opts.cfg:1" in service.journal("--unit acmd --priority warning")
    assert (service.pid, service.show("SubState")) == (pid, "running")
    assert is_served(program)


def test_from_the_sandbox_another_network_namespace_is_told_from_a_container_on_ours(guest, running, program):
    assert is_served(program)

    def dlid_for(prefix: str) -> int | None:
        with closing(Program(guest, f"{prefix} python3 -I /mnt/inside/crowd.py 1 /run/ibacm.sock")) as client:
            client.ask(f"send {resolve(src(FIRST.ipv4), dst(PEER.ipv4)).hex()}")
            path = Reply(bytes.fromhex(client.ask("receive")[0])).path
            return path and path.dlid

    assert dlid_for(f"unshare --pid --fork --mount --ipc {AS_NOBODY}") == PEER.lid
    assert dlid_for(f"unshare --net {AS_NOBODY}") is None


def test_from_the_sandbox_a_leak_over_tcp_is_put_down_to_its_user(guest, running, make_crowd):
    running.shared = False
    guest.run(f"prlimit --pid {running.pid} --nofile=512")
    with closing(Program(guest, f"{AS_NOBODY} python3 -I /mnt/inside/crowd.py 360 6125")):
        guest.wait_until(lambda: "user 65534 was refused" in running.journal("--unit acmd"))
        other_user = make_crowd(1, "6125")
        other_user.send(path_request(PEER))
        assert [dlid_in(reply) for reply in other_user.receive()] == [PEER.lid]


@pytest.mark.parametrize("socket_too", [False, True], ids=["by the option", "by the socket unit too"])
def test_acmd_can_be_hidden_from_librdmacm_and_still_serve_the_kernel(service, program, socket_too):
    if socket_too:
        service.override("ListenStream=", "ListenStream=/run/ibacm-unix.sock", "ListenNetlink=rdma 4", unit="socket")
    service.configure("acme_plus_kernel_only yes", "server_mode loop")
    service.start()
    assert route_and_look_up(program, PEER).errno
    assert program.route(PEER.ipv4).leads(FIRST, PEER)


def test_the_switch_from_ibacm_and_the_way_back(guest, service, cleanup):
    def fresh_lookup():
        with closing(RdmaProgram(guest)) as program:
            return route_and_look_up(program, FIRST)

    def active() -> list[str]:
        units = ("acmd.socket", "acmd.service", "ibacm.socket", "ibacm.service")
        return [unit for unit in units if service.show("ActiveState", unit) == "active"]

    cleanup.callback(guest.run, "systemctl unmask ibacm ibacm.socket; systemctl disable --now ibacm ibacm.socket acmd")
    guest.run("systemctl enable --now ibacm")
    guest.run("systemctl start acmd")
    assert active() == ["acmd.socket", "acmd.service"]
    guest.run("systemctl start ibacm")
    assert active() == ["ibacm.socket", "ibacm.service"]

    # The commands of docs/install.md.
    guest.run("systemctl mask --now ibacm.socket ibacm.service; systemctl enable --now acmd.service")
    assert active() == ["acmd.socket", "acmd.service"]
    assert fresh_lookup().leads(FIRST, FIRST, sl=0)
    guest.run(
        "systemctl disable --now acmd.socket acmd.service\n"
        "systemctl unmask ibacm.socket ibacm.service\n"
        "systemctl enable --now ibacm.service"
    )
    assert active() == ["ibacm.socket", "ibacm.service"]
    guest.wait_until(lambda: fresh_lookup().leads(FIRST, FIRST, sl=0))
