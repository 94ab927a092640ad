"""Stock clients get the path that saquery gives: on each socket, by each SA transport, however acmd was installed."""

import shutil
import subprocess
import sys

import pytest

from tests.lab.client import PATH, TCP_PORT, Client, Reply, dst, resolve, src, stated_length
from tests.lab.costs import FEWEST_ANSWERS
from tests.lab.daemons import WITHOUT_PYVERBS, answers_over_tcp, start_acmd
from tests.lab.fabric.nodes import hosts_file, node_gid, node_ip, node_ip6, node_name
from tests.lab.fabric.subnet import CHECKOUT
from tests.lab.getaddrinfo import RAI_ROUTEONLY
from tests.lab.programs import AS_AF_IB, ib_acme_path, librdmacm_path, true_path

NODES = 12
HOSTS = hosts_file(range(2, NODES + 1)) + f"{node_ip6(4)} {node_gid(4)}\n"


def first_librdmacm_path(host, node):
    """As the first librdmacm built --with-ib_acm: a fixed port, source then destination, one recv, only paths."""
    with Client(host, TCP_PORT) as client:
        client.send(resolve(src(host.ip), dst(node_ip(node)), tid=0))
        reply = Reply(client.socket.recv(592))
    assert stated_length(reply.raw) == len(reply.raw)
    assert [kind for _, kind, _ in reply.entries] == [PATH]
    return reply.path


def assert_every_client_gets_its_path(host, *, tcp: bool):
    """Each asks for a node of its own, so that each answer is from a query or a table of the SA."""
    acme = ("-S", "127.0.0.1") if tcp else ()
    answers = {
        2: librdmacm_path(host, node_ip(2)),
        3: librdmacm_path(host, node_ip(3), source=host.ip, flags=RAI_ROUTEONLY),
        4: librdmacm_path(host, node_ip6(4)),
        5: librdmacm_path(host, node_gid(5), **AS_AF_IB),
        6: ib_acme_path(host, *acme, "-f", "i", "-d", node_ip(6)),
        7: ib_acme_path(host, *acme, "-f", "n", "-s", host.name, "-d", node_name(7)),
        8: ib_acme_path(host, *acme, "-f", "g", "-d", node_gid(8)),
        9: ib_acme_path(host, *acme, "-f", "l", "-d", host.fabric.lids()[9]),
        10: first_librdmacm_path(host, 10),
    }
    assert answers == {node: true_path(host, node) for node in answers}


@pytest.mark.parametrize("transport", ["verbs", "umad"])
@pytest.mark.parametrize("family", ["unix", "tcp"])
def test_stock_clients_get_the_path_that_the_sa_gives(share_fabric, family, transport):
    fabric = share_fabric(NODES)
    options = f"sa_transport {transport}\n"
    if family == "tcp":
        options += "server_mode loop\n"
    host = start_acmd(fabric.host(1), options, hosts=HOSTS, ready=answers_over_tcp).host
    assert (host.run_dir / "ibacm.sock").exists() == (family == "unix")
    assert_every_client_gets_its_path(host, tcp=family == "tcp")
    assert fabric.sent(1, "path") == fabric.sent(1, "path", transport=transport) >= FEWEST_ANSWERS


def run(*argv, **options):
    done = subprocess.run(argv, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module", params=["wheel", "git URL"])
def installed_acmd(request, tmp_path_factory):
    """The command in a fresh environment, from a copy of the checkout that is then deleted."""
    work = tmp_path_factory.mktemp("install")
    source = work / "source"
    environment = work / "environment"
    shutil.copytree(CHECKOUT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist"))
    if request.param == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", work, source)
        (requirement,) = work.glob("*.whl")
    else:
        for step in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m test"):
            run("git", *step.split(), cwd=source)
        requirement = f"git+{source.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    run(sys.executable, "-m", "pip", "--python", environment / "bin/python", "install", requirement, cwd=work)
    shutil.rmtree(source)
    return environment / "bin/acmd"


@pytest.mark.parametrize("prefix", [(), WITHOUT_PYVERBS], ids=["with pyverbs", "without pyverbs"])
def test_installed_outside_the_checkout(share_fabric, installed_acmd, prefix):
    fabric = share_fabric(NODES)
    command = (*prefix, "env", "--chdir=/", "--unset=PYTHONPATH", installed_acmd, "-P")
    host = start_acmd(fabric.host(1), hosts=HOSTS, command=command).host
    assert_every_client_gets_its_path(host, tcp=False)
    assert ib_acme_path(host, "-S", "127.0.0.1", "-f", "i", "-d", node_ip(11)) == true_path(host, 11)
    assert fabric.sent(1, "path") == fabric.sent(1, "path", transport="verbs") >= FEWEST_ANSWERS
