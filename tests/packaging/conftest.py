from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.packaging.machine import Machine, throwaway_machine
from tests.packaging.packages import built


@pytest.fixture
def deb(tmp_path_factory) -> Path:
    return built("deb", tmp_path_factory.getbasetemp())


@pytest.fixture
def rpm(tmp_path_factory) -> Path:
    return built("rpm", tmp_path_factory.getbasetemp())


@pytest.fixture
def machine(tmp_path) -> Iterator[Machine]:
    with throwaway_machine(tmp_path) as made:
        yield made
