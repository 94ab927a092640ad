"""Starting, reloading and stopping: the flags, ibacm's files and lock, and what is left behind."""

import os
import signal
import subprocess
import time

import pytest

from acmd.serve.reloads import HOSTS_TIMEOUT_S
from tests.lab.client import Client, dst, lookup, path, resolve, src
from tests.lab.clock import skip_time
from tests.lab.daemons import (
    ACMD,
    BIN,
    IBACM,
    Daemon,
    address_lines,
    has_joined,
    resolves_itself,
    start_acmd,
    start_ibacm,
    write_files,
)
from tests.lab.fabric.nodes import hosts_file, node_gid, node_ip
from tests.lab.programs import librdmacm_path, true_path
from tests.lab.waiting import becomes, wait_for, within


@pytest.mark.parametrize(
    ("start_first", "second"),
    [(start_ibacm, ACMD), (start_acmd, IBACM), (start_acmd, ACMD)],
    ids=["ibacm, acmd", "acmd, ibacm", "acmd, acmd"],
)
def test_a_second_daemon_exits_and_the_first_serves_on(fabric, start_first, second):
    first = start_first(fabric.host(1), hosts=hosts_file([2]))
    host, log = first.host, first.log()
    refused = host.run(*second, timeout=10)
    assert refused.returncode != 0
    assert int((host.run_dir / "ibacm.pid").read_text()) == first.process.pid
    assert librdmacm_path(host, node_ip(2)) == true_path(host, 2)
    if second == ACMD:
        assert "/run/ibacm.pid" in refused.stderr
        assert first.log().startswith(log)


def files_in(folder):
    return {item.name: item.lstat().st_ino for item in folder.iterdir() if item.name != "other.pid"}


@pytest.mark.parametrize("command", [IBACM, ACMD], ids=["ibacm", "acmd"])
@pytest.mark.parametrize("mode", ["unix", "loop"])
def test_a_second_acmd_with_a_lock_of_its_own_takes_no_socket_and_no_port_file(fabric, command, mode):
    host = fabric.host(1)
    own = address_lines(host.name, host.ip)
    options = f"server_mode {mode}\nsupport_ips_in_addr_cfg 1"
    write_files(host, options, own, hosts_file([2]), {"other": "lock_file /run/other.pid"})
    Daemon(host, command).wait_until(lambda host: librdmacm_path(host, host.ip))
    before = files_in(host.run_dir)
    refused = host.run(*ACMD, "-O", "/etc/rdma/other", timeout=20)
    assert refused.returncode == 255 and "already listens" in refused.stderr
    assert files_in(host.run_dir) == before
    assert librdmacm_path(host, node_ip(2)) == true_path(host, 2)


def test_sockets_that_ibacm_has_taken_from_acmd_stay_when_acmd_exits(fabric):
    host = fabric.host(1)
    daemon = start_acmd(host, "lock_file /run/other.pid")
    ours = files_in(host.run_dir)["ibacm.sock"]
    start_ibacm(host, hosts=hosts_file([2]))
    wait_for(lambda: (host.run_dir / "ibacm.sock").exists() and files_in(host.run_dir)["ibacm.sock"] != ours, "ibacm")
    assert daemon.stop() == 0
    becomes(lambda: librdmacm_path(host, node_ip(2)), true_path(host, 2))


@pytest.mark.parametrize(
    ("options", "number"), [("", signal.SIGTERM), ("server_mode loop", signal.SIGINT)], ids=["SIGTERM", "SIGINT"]
)
def test_cleans_up_on_exit(fabric, options, number):
    daemon = start_acmd(fabric.host(1), options, ready=lambda host: librdmacm_path(host, host.ip))
    daemon.process.send_signal(number)
    assert daemon.process.wait(5) == 0
    assert {item.name for item in daemon.host.run_dir.iterdir()} <= {"ibacm.pid"}


def test_waiting_clients_are_refused_on_exit(fabric):
    daemon = start_acmd(fabric.host(1))
    fabric.set_faults(hold="path")
    with Client(daemon.host) as client:
        client.send(resolve(path(dgid=2)))
        wait_for(fabric.held_replies, "the query")
        daemon.process.terminate()
        assert within(2, client.receive).path is None


def test_takes_over_from_a_killed_daemon(fabric):
    host = fabric.host(1)
    for start in (start_ibacm, start_acmd, start_acmd, start_ibacm):
        daemon = start(host, hosts=hosts_file([2]))
        assert librdmacm_path(host, node_ip(2)) == true_path(host, 2)
        daemon.kill()


def test_detaches_by_default_and_reads_the_files_that_it_is_given(fabric):
    host = fabric.host(1)
    write_files(host, files={"names": address_lines("elsewhere"), "options": "lock_file /run/other.pid"})
    started = host.run("env", "--chdir=/etc/rdma", BIN / "acmd", "-D", "-A", "names", "-O", "options", timeout=20)
    assert started.returncode == 0, started.stderr
    pid = int(wait_for(lambda: "".join(file.read_text() for file in host.run_dir.glob("other.pid")), "the pid"))
    try:
        assert os.getsid(pid) != os.getsid(0)
        wait_for(lambda: librdmacm_path(host, host.ip), "the daemon")
        assert lookup(host, src("elsewhere"), dst("elsewhere")) == true_path(host, 1)
    finally:
        os.kill(pid, signal.SIGKILL)


def test_with_no_address_file_it_has_the_names_that_ib_acme_would_write(fabric, tmp_path):
    host = fabric.host(1)
    host.plug(1, 7, 8)
    host.run("ib_acme", "-A", "-D", tmp_path, check=True)
    lines = [line.split() for line in (tmp_path / "ibacm_addr.cfg").read_text().splitlines() if line[:1] not in "#"]
    gids = {(port.device, str(port.number)): str(port.gid) for port in host.ports}
    start_acmd(host)

    assert len(lines) == 4
    for name, device, port, _ in lines:
        becomes(lambda name=name: getattr(lookup(host, src(name), dst(name)), "sgid", None), gids[device, port], 2)
    assert not list(host.etc.iterdir())


def test_the_files_that_ib_acme_generates_give_no_warning(fabric):
    host = fabric.host(1)
    host.run("ib_acme", "-A", "-O", check=True)
    checked = host.run(BIN / "acmd", "--check-config")
    assert checked.returncode == 0, checked.stderr
    daemon = Daemon(host, ACMD).wait_until(resolves_itself)
    assert lookup(host, path(dgid=2)) == true_path(host, 2)
    assert ".cfg" not in daemon.output()


def test_files_work_as_people_save_them(fabric):
    host = fabric.host(1)
    start_acmd(
        host,
        "\ufeff# saved on Windows\r\n\tADDR_PRELOAD\tAcm_Hosts  # trailing comment\r\n",
        addresses=f"\ufeff{host.name} lab0 1 default\r\n{host.name} lab0 1 default\r\n\r\nAlias LAB0 1 0xFFFF\r\n",
        files={"ibacm_hosts.data": f"\ufeffPeer {node_gid(2)} 0xffff 0x48 extra\r\n"},
    )
    assert lookup(host, src("aLIAS"), dst("pEER")) == true_path(host, 2)


def test_a_bad_option_is_reported_with_its_line_and_the_daemon_serves(fabric):
    daemon = start_acmd(fabric.host(1), "log_level 0\nroute_prot carrier-pigeon\nretrys 3\n")
    checked = daemon.host.run(BIN / "acmd", "--check-config")
    assert checked.returncode != 0
    for report in (daemon.log(), daemon.output(), checked.stdout + checked.stderr):
        assert "ibacm_opts.cfg:2" in report
        assert "ibacm_opts.cfg:3" in report
    assert lookup(daemon.host, path(dgid=2)) == true_path(daemon.host, 2)


def test_sighup_rereads_the_files_and_drops_no_client(fabric):
    host = fabric.host(1)
    daemon = start_acmd(host, addresses=address_lines(host.name, "old"), hosts=f"peer {node_gid(2)}")
    with Client(host) as client:
        assert client.ask(src("old"), dst("peer")).path == true_path(host, 2)
        write_files(host, "sa_transport umad", address_lines(host.name, "new"), f"peer {node_gid(3)}")
        daemon.process.send_signal(signal.SIGHUP)
        becomes(lambda: client.ask(src("new"), dst("peer")).path, true_path(host, 3))
        assert client.ask(src("old"), dst("peer")).path is None
    assert fabric.sent(1, "path", transport="umad")


def test_forty_sighups_are_one_reload_or_two(fabric):
    daemon = start_acmd(fabric.host(1))
    for _ in range(40):
        daemon.process.send_signal(signal.SIGHUP)
        time.sleep(0.001)
    assert daemon.host.run(BIN / "acmctl", "reload").returncode == 0
    daemon.stop()
    assert 1 <= daemon.log().count("read again") <= 3


def test_a_file_that_blocks_hangs_neither_the_start_nor_a_reload_nor_the_exit(fabric):
    host = fabric.host(1)
    write_files(host, "addr_preload acm_hosts", address_lines(host.name, "alias"))
    os.mkfifo(host.etc / "ibacm_hosts.data")
    daemon = Daemon(host, ACMD)
    with open(host.etc / "ibacm_hosts.data", "w"):  # this returns once the daemon reads, and gives it nothing
        skip_time(HOSTS_TIMEOUT_S)
        daemon.wait_until(resolves_itself)
    assert lookup(host, src("alias"), dst("alias"))
    assert "ibacm_hosts.data is not used" in daemon.log()

    write_files(host, "addr_preload acm_hosts")
    os.mkfifo(host.etc / "ibacm_hosts.data")
    with (
        host.start(BIN / "acmctl", "reload", stderr=subprocess.PIPE, text=True) as blocked,
        open(host.etc / "ibacm_hosts.data", "w"),
    ):
        skip_time(HOSTS_TIMEOUT_S)
        assert "the old settings stay" in blocked.stderr.read() and blocked.wait()
        write_files(host, hosts=hosts_file([2]))
        assert host.run(BIN / "acmctl", "reload").returncode == 0
        assert librdmacm_path(host, node_ip(2)) == true_path(host, 2)
        assert within(3, daemon.stop) == 0


def test_an_idle_daemon_uses_no_cpu_and_sends_nothing(fabric):
    daemon = start_acmd(fabric.host(1), ready=has_joined)
    with Client(daemon.host) as client:
        assert client.ask(path(dgid=2)).path
        daemon.assert_idle()


def test_a_simulated_subnet_is_not_offered_where_programs_look(fabric, tmp_path):
    host = fabric.host(1)
    command = (*ACMD, "--simulate", 8, "--run-dir", tmp_path)
    start_acmd(host, command=command, ready=lambda host: (tmp_path / "ibacm-unix.sock").exists())
    assert not list(host.run_dir.iterdir())
    assert ":6125 " not in host.run("ss", "-Hltn").stdout
    assert fabric.sent(1) == 0
