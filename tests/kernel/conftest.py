"""One boot serves every test. Each starts with acmd stopped, and the subnet as `Subnet.reset` leaves it."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing

import pytest

from tests.kernel import image
from tests.kernel.clients import Crowd, RdmaProgram
from tests.kernel.guest import Guest, boot
from tests.kernel.service import Service
from tests.kernel.subnet import Subnet
from tests.packaging.packages import built, unpack_deb


@pytest.fixture(scope="package")
def guest(tmp_path_factory) -> Iterator[Guest]:
    if reason := image.missing_prerequisite():
        pytest.skip(reason)
    directory = tmp_path_factory.mktemp("guest")
    package = unpack_deb(built("deb", tmp_path_factory.getbasetemp()), directory / "package")
    with boot(image.prepare(), package, directory / "console") as booted:
        yield booted


@pytest.fixture(scope="package")
def subnet(guest) -> Subnet:
    return Subnet(guest)


@pytest.fixture(autouse=True)
def service(guest, subnet) -> Iterator[Service]:
    """Afterwards, shows the journal, and fails on a traceback or a kernel fault in it."""
    service = Service(guest)
    service.remove()
    subnet.reset()
    yield service
    guest.run("systemctl stop acmd.socket acmd.service")
    journal = service.journal()
    print(journal[-20000:])
    assert not re.search(r"Traceback \(most recent|kernel: (BUG|WARNING|Oops)", journal)


@pytest.fixture
def running(service, subnet) -> Service:
    service.start()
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
