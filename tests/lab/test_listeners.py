"""Which listeners are open under each option, and what clients find in /run."""

import json
import socket
import stat
from contextlib import closing

import pytest

from tests.lab.client import ACME_SOCKET, RDMACM_SOCKET, TCP_PORT, Client, Reply, dst, lookup, path, resolve, src
from tests.lab.daemons import ACMD, address_lines, start_acmd, write_files
from tests.lab.fabric.nodes import hosts_file, node_ip
from tests.lab.programs import getaddrinfo_command, ib_acme_path, librdmacm_path, true_path
from tests.lab.units import Units

SOCKETS, PORT_FILES = {ACME_SOCKET, RDMACM_SOCKET}, {"ibacm.port", "ibacm-tcp.port"}
AS_NOBODY = ("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups")


def with_umask(mask: str) -> tuple:
    return "sh", "-c", f'umask {mask} && exec "$@"', "sh", *ACMD


@pytest.mark.parametrize(
    ("options", "files", "tcp", "serves_librdmacm"),
    [
        ("", SOCKETS, ["127.0.0.1:6125"], True),
        ("server_mode unix", SOCKETS, [], True),
        ("server_mode loop", PORT_FILES, ["127.0.0.1:6125"], True),
        ("server_mode loop\nserver_port 7000", PORT_FILES, ["127.0.0.1:7000"], True),
        ("server_mode open", PORT_FILES, ["0.0.0.0:6125"], True),
        ("acme_plus_kernel_only yes", {ACME_SOCKET}, [], False),
        ("server_mode loop\nacme_plus_kernel_only yes", {"ibacm-tcp.port"}, ["127.0.0.1:6125"], False),
    ],
    ids=["default", "unix", "loop", "loop on 7000", "open", "acme only", "acme only on loop"],
)
def test_listeners(fabric, options, files, tcp, serves_librdmacm):
    host = fabric.host(1)
    for name in SOCKETS | PORT_FILES:  # left by an earlier daemon
        (host.run_dir / name).write_text("9\n")
    acme = ("-f", "i", "-d", node_ip(2), *(() if ACME_SOCKET in files else ("-S", "127.0.0.1")))
    start_acmd(host, options, hosts=hosts_file([2]), ready=lambda host: ib_acme_path(host, *acme))

    assert {item.name for item in host.run_dir.iterdir()} & (SOCKETS | PORT_FILES) == files
    assert [line.split()[3] for line in host.run("ss", "-Hltn").stdout.splitlines()] == tcp
    assert ib_acme_path(host, *acme) == true_path(host, 2)
    assert librdmacm_path(host, node_ip(2)) == (true_path(host, 2) if serves_librdmacm else None)


def test_a_taken_tcp_port_leaves_the_unix_sockets_serving(fabric):
    host = fabric.host(1)
    with host.open_socket() as other:
        other.bind(("127.0.0.1", TCP_PORT))
        other.listen()
        daemon = start_acmd(host, hosts=hosts_file([2]))
    assert librdmacm_path(host, node_ip(2)) == true_path(host, 2)
    assert str(TCP_PORT) in daemon.log()


def test_nothing_but_sockets_is_world_writable(fabric):
    def answers(host):
        with Client(host, TCP_PORT) as client:
            return client.ask(dst(host.ip)).path

    for number, options in ((1, ""), (2, "server_mode loop")):
        host = start_acmd(fabric.host(number), options, command=with_umask("0"), ready=answers).host
        modes = {
            item.name: item.stat().st_mode for folder in (host.run_dir, host.log_dir) for item in folder.rglob("*")
        }
        assert {"ibacm.pid", "ibacm.log"} <= modes.keys()
        assert not [name for name, mode in modes.items() if mode & stat.S_IWOTH and not stat.S_ISSOCK(mode)]


def test_any_user_can_resolve_whatever_the_umask(fabric):
    host = start_acmd(fabric.host(1), hosts=hosts_file([2]), command=with_umask("077")).host
    for name in SOCKETS:
        done = host.run(*AS_NOBODY, "ib_acme", "-S", f"/run/{name}", "-f", "i", "-d", node_ip(2))
        assert f"dlid: {true_path(host, 2).dlid}\n" in done.stdout


@pytest.mark.parametrize("mode", ["", "server_mode loop", "server_mode open"])
def test_under_socket_activation_the_option_alone_hides_acmd_from_librdmacm(fabric, mode):
    host = fabric.host(1)
    write_files(host, f"acme_plus_kernel_only yes\n{mode}", hosts=hosts_file([2]))
    with closing(Units(host)) as units:
        units.start_daemon()
        for _ in range(3):  # so that a reply for another listener is in the memo
            assert lookup(host, dst(node_ip(2))) == true_path(host, 2)
            assert lookup(host, dst(node_ip(2)), door=TCP_PORT) == (true_path(host, 2) if mode else None)
            assert lookup(host, dst(node_ip(2)), door=RDMACM_SOCKET) is None
        assert librdmacm_path(host, node_ip(2)) is None


def test_librdmacm_in_another_network_namespace_gets_what_it_would_with_no_daemon(fabric):
    def result_in(*namespaces):
        output = host.run("unshare", *namespaces, *getaddrinfo_command(node_ip(2)), check=True).stdout
        return [json.loads(line) for line in output.splitlines()]

    host = fabric.host(1)
    with_no_daemon = result_in("--net")
    start_acmd(host, hosts=hosts_file([2]))
    on_the_host = result_in()
    assert on_the_host != with_no_daemon
    assert result_in("--net") == with_no_daemon
    assert result_in("--user", "--map-root-user", "--pid", "--fork", "--mount", "--ipc") == on_the_host


def test_another_network_namespace_is_refused_just_what_depends_on_the_host_even_if_memoized(fabric):
    host = fabric.host(1)
    containers_ip = "192.0.2.7"
    addresses = address_lines(host.name, host.ip, containers_ip)
    start_acmd(host, "support_ips_in_addr_cfg 1", addresses=addresses, hosts=hosts_file([2]))
    with Client(host, RDMACM_SOCKET) as inside, socket.socket(socket.AF_UNIX) as outside:
        outside.connect(str(host.run_dir / RDMACM_SOCKET))
        for entries in [[dst(node_ip(2))], [src(host.ip), dst(node_ip(2))]] * 3:
            assert inside.ask(*entries).path == true_path(host, 2)
            outside.send(resolve(*entries))
            assert Reply(outside.recv(999)).path is None
        for entries in [path(dgid=2)], [src(containers_ip), dst(node_ip(2))]:
            outside.send(resolve(*entries))
            assert Reply(outside.recv(999)).path == true_path(host, 2)
