"""One boot serves every test of a pytest process, and each starts with the subnet as `Subnet.reset` leaves it.

Starting acmd takes the guest several seconds. So the tests that ask for `running` share one daemon, which forgets its
paths and addresses between them but keeps its counters. Every other test starts with acmd stopped, and ends so.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from tests.kernel import image
from tests.kernel.clients import Crowd, RdmaProgram, without_socket
from tests.kernel.guest import Guest, Program, boot
from tests.kernel.launch import wait_until_events_are_read
from tests.kernel.platforms import CHOSEN
from tests.kernel.service import Service
from tests.kernel.subnet import Port, Subnet
from tests.packaging.packages import built

DESCRIPTION = pytest.StashKey[str]()
DESCRIBE = (
    "echo $(uname -srm), $(python3 -V), $(systemctl --version | head -1), "
    "$(basename $(realpath /usr/lib/*/libibverbs.so.1))"
)


def pytest_terminal_summary(terminalreporter, config) -> None:
    if DESCRIPTION in config.stash:
        terminalreporter.write_line(f"The guest: {config.stash[DESCRIPTION]}")


def shares_daemon(test: pytest.Item) -> bool:
    return "running" in test.fixturenames


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Puts the tests that share a daemon together."""
    places = [place for place, test in enumerate(items) if test.path.parent == Path(__file__).parent]
    tests = sorted((items[place] for place in places), key=shares_daemon)
    for place, test in zip(places, tests, strict=True):
        items[place] = test


@pytest.fixture(scope="package")
def guest(tmp_path_factory, pytestconfig) -> Iterator[Guest]:
    if reason := image.missing_prerequisite():
        pytest.skip(reason)
    directory = tmp_path_factory.mktemp("guest")
    with image.sole_builder():
        deb = built("deb", tmp_path_factory.getbasetemp())
        prepared = image.prepare()
    package = CHOSEN.install(prepared.tree, deb, directory / "package")
    with boot(prepared, package, directory / "console") as booted:
        pytestconfig.stash[DESCRIPTION] = booted.run(DESCRIBE)
        yield booted


@pytest.fixture(scope="package")
def subnet(guest) -> Subnet:
    return Subnet(guest)


@pytest.fixture(scope="package")
def units(guest, subnet) -> Iterator[Service]:
    units = Service(guest)
    yield units
    units.remove()
    units.check_journal()


@pytest.fixture(autouse=True)
def service(request, units, subnet) -> Iterator[Service]:
    """Afterwards, shows the journal, and fails on a traceback or a kernel fault in it."""
    if units.shared and not shares_daemon(request.node):
        units.remove()
        units.check_journal()
    subnet.reset()
    failures = request.session.testsfailed
    yield units
    if request.session.testsfailed > failures or not units.is_as_shared():
        units.remove()
    units.check_journal()


@pytest.fixture
def running(guest, service, subnet) -> Service:
    """acmd with its defaults and nothing cached. It may have served earlier tests."""
    if service.shared:
        service.forget()
        wait_until_events_are_read(guest)  # The reset may have deleted thousands of the last test's neighbours.
    else:
        service.start()
        service.shared = True
    subnet.take_path_queries()
    return service


@pytest.fixture
def cleanup() -> Iterator[ExitStack]:
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def program(guest, cleanup) -> RdmaProgram:
    """It connects to acmd at its first lookup, and never again."""
    return cleanup.enter_context(closing(RdmaProgram(guest)))


@pytest.fixture
def kernel(guest, cleanup) -> RdmaProgram:
    """It reaches acmd only through the kernel."""
    return cleanup.enter_context(closing(RdmaProgram(guest, kernel_only=True)))


@pytest.fixture
def make_crowd(guest, cleanup) -> Callable[..., Crowd]:
    return lambda *arguments: cleanup.enter_context(closing(Crowd(guest, *arguments)))


@pytest.fixture
def serve(guest, cleanup) -> Callable[..., Program]:
    """Starts a server that uses no daemon, and waits until it listens with rdma_cm, or else on the given TCP port."""

    def serve(port: Port, command: str, tcp_port: int = 0) -> Program:
        server = Program(guest, without_socket(f"stdbuf -oL {command}", port))
        cleanup.callback(server.close)
        listeners = f"ss -ltn sport = {tcp_port}" if tcp_port else f"rdma resource show cm_id link {port.device}"
        guest.wait_until(lambda: "LISTEN" in guest.run(without_socket(listeners, port)))
        return server

    return serve
