"""An upgrade from each release with a keeper keeps every connection. The releases' own code runs, on the lab."""

import signal
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from tests.lab.client import ACME_SOCKET, TCP_PORT, Client, dst, resolve
from tests.lab.conftest import fabric, lab_available, make_fabric  # noqa: F401
from tests.lab.daemons import write_files
from tests.lab.fabric.nodes import hosts_file, node_gid, node_ip
from tests.lab.programs import true_path
from tests.lab.test_keeper import Program, is_half_closed
from tests.lab.units import Service, Units
from tests.lab.waiting import wait_for
from tests.packaging.packages import PROJECT, output_of

RELEASES = Path(__file__).with_name("releases")
REQUEST = resolve(dst(node_ip(2)))
GID = str(node_gid(2))
DAEMON = ("acmd.main", "--systemd")
KEEPER = ("acmd.keeper.main",)


class Installed:
    """One version of acmd on a lab host. `Service` takes it in place of the host, and so runs that version."""

    def __init__(self, host, version, code):
        self._host = host
        self._environment = ["env", f"PYTHONPATH={code}"]
        self.root = host.fabric.root / version
        self.root.mkdir()
        found = output_of(
            "env", "-C", "/", *self._environment, sys.executable, "-c", "import acmd; print(acmd.__file__)"
        )
        assert found.strip() == str(code / "acmd/__init__.py")

    def start(self, *argv, **popen):
        # With -I, Python would ignore PYTHONPATH.
        return self._host.start(*self._environment, *(word for word in argv if word != "-I"), **popen)


class Users:
    """What is connected to a busy node's daemon: stock librdmacm, and clients on both listeners in mid-request."""

    def __init__(self, host, cleanup):
        self._host = host
        self.program = cleanup.enter_context(closing(Program(host)))
        self.clients = [cleanup.enter_context(Client(host, where)) for where in [ACME_SOCKET, TCP_PORT] * 50]
        self.assert_served()

    def send(self, data):
        for client in self.clients:
            client.send(data)

    def assert_served(self, rest=REQUEST):
        self.send(rest)
        expected = true_path(self._host, 2)
        assert [client.receive().path for client in self.clients] == [expected] * len(self.clients)
        assert self.program.look_up() == GID

    def begin_requests(self):
        """Sends half of each client's request, and returns the other half once the daemon has had time to read."""
        self.send(REQUEST[:30])
        assert self.program.look_up() == GID
        return REQUEST[30:]


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def host(fabric):  # noqa: F811
    write_files(fabric.host(1), hosts=hosts_file([2]))
    return fabric.host(1)


@pytest.fixture
def units(host, cleanup):
    return cleanup.enter_context(closing(Units(host)))


@pytest.fixture
def release(host, tmp_path):
    def unpack(version):
        output_of("tar", "-xf", RELEASES / f"acmd-{version}.tar.xz", "-C", tmp_path)
        return Installed(host, version, tmp_path)

    return unpack


def replace(service, installed, command):
    service.close()
    return Service(installed, *command)


def assert_a_crash_harms_nobody(units, users):
    """This holds only for connections of which the keeper has a copy."""
    units.daemon.end(signal.SIGKILL)
    assert users.program.is_unharmed()
    assert all(is_half_closed(client) for client in users.clients)
    units.start_daemon()


@pytest.mark.parametrize("version", ["0.2.0", "0.3.0"])
def test_an_upgrade_goes_on_with_the_earlier_releases_keeper(host, units, release, cleanup, version):
    old = release(version)
    units.daemon = replace(units.daemon, old, DAEMON)
    units.keeper = replace(units.keeper, old, KEEPER)
    units.start_keeper()
    units.start_daemon()
    wait_for(lambda: f"acmd {version} serves" in units.daemon.output(), "the old daemon to name its version")
    users = Users(host, cleanup)

    # The first restart is the upgrade. In the second, today's daemon hands its connections to the old keeper.
    today = Installed(host, "today", PROJECT)
    for _ in range(2):
        rest = users.begin_requests()
        assert units.daemon.end(signal.SIGTERM) == 0
        units.daemon = replace(units.daemon, today, DAEMON)
        units.start_daemon()
        users.assert_served(rest)
        assert "no keeper" not in units.daemon.output()

    newcomers = Users(host, cleanup)
    assert_a_crash_harms_nobody(units, users)
    assert newcomers.program.is_unharmed()

    # Today's `acm-keeper --release` makes the old keeper let go of the listeners.
    units.daemon.end(signal.SIGTERM)
    units.stop_sockets()
    assert not host.run("ss", "-Hltn").stdout
