"""Which doors are open under each option, and what clients find in /run."""

import stat

import pytest

from tests.lab.client import ACME_SOCKET, RDMACM_SOCKET, TCP_PORT, Client, dst
from tests.lab.daemons import ACMD, start_acmd
from tests.lab.fabric.nodes import hosts_file, node_ip
from tests.lab.programs import ib_acme_path, librdmacm_path, true_path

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
def test_doors(fabric, options, files, tcp, serves_librdmacm):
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
