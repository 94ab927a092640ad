"""Fixtures that start ibsim and OpenSM. For a daemon on one of their hosts, see `tests.lab.daemons`."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack

import pytest

from tests.lab.fabric.subnet import Fabric
from tests.lab.fabric.tools import why_unavailable


@pytest.fixture(scope="session", autouse=True)
def lab_available() -> None:
    if reason := why_unavailable():
        pytest.skip(reason)


def check_output(used: Iterable[Fabric]) -> None:
    """Show what the daemons wrote, and fail if any of them printed a traceback."""
    files = [file for one in used for pattern in ("*/output-*", "*/log/*") for file in one.root.glob(pattern)]
    texts = {file: file.read_text(errors="replace") for file in files if file.is_file()}
    for file, text in texts.items():
        print(f"---- {file}\n{text[-3000:]}")
    assert not [file for file, text in texts.items() if "Traceback (most recent call last)" in text]


def fabrics() -> Iterator[Callable[..., Fabric]]:
    made: list[Fabric] = []
    with ExitStack() as stack:

        def make(*args, **options) -> Fabric:
            made.append(stack.enter_context(Fabric(*args, **options)))
            return made[-1]

        yield make
        check_output(made)


@pytest.fixture
def make_fabric() -> Iterator[Callable[..., Fabric]]:
    """Takes the arguments of `Fabric`. The subnet, and all that runs on it, ends with the test."""
    yield from fabrics()


@pytest.fixture(scope="module")
def make_module_fabric() -> Iterator[Callable[..., Fabric]]:
    """The same, for a subnet that a module's tests share."""
    yield from fabrics()


@pytest.fixture
def fabric(make_fabric) -> Fabric:
    """A fresh subnet of eight nodes, with only the default partition."""
    return make_fabric()


@pytest.fixture(scope="module")
def kept_fabrics(make_module_fabric) -> Callable[..., Fabric]:
    return functools.cache(make_module_fabric)


@pytest.fixture
def share_fabric(kept_fabrics) -> Iterator[Callable[..., Fabric]]:
    """As `make_fabric`, for a test that changes no cable and leaves OpenSM alone. Only its hosts and faults are new."""
    used: list[Fabric] = []
    with ExitStack() as stack:

        def share(*args, **options) -> Fabric:
            used.append(kept_fabrics(*args, **options))
            stack.callback(used[-1].clear)
            return used[-1]

        yield share
        check_output(used)


@pytest.fixture
def shared_fabric(share_fabric) -> Fabric:
    return share_fabric()
