"""Fixtures that start ibsim and OpenSM. For a daemon on one of their hosts, see `tests.lab.daemons`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack

import pytest

from tests.lab.fabric.subnet import Fabric
from tests.lab.fabric.tools import why_unavailable


@pytest.fixture(scope="session", autouse=True)
def lab_available() -> None:
    if reason := why_unavailable():
        pytest.skip(reason)


def fabrics() -> Iterator[Callable[..., Fabric]]:
    """Afterwards, show what the daemons wrote, and fail if any of them printed a traceback."""
    made: list[Fabric] = []
    with ExitStack() as stack:

        def make(*args, **options) -> Fabric:
            made.append(stack.enter_context(Fabric(*args, **options)))
            return made[-1]

        yield make
        files = [file for one in made for pattern in ("*/output-*", "*/log/*") for file in one.root.glob(pattern)]
        texts = {file: file.read_text(errors="replace") for file in files if file.is_file()}
    for file, text in texts.items():
        print(f"---- {file}\n{text[-3000:]}")
    assert not [file for file, text in texts.items() if "Traceback (most recent call last)" in text]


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
