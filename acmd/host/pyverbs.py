"""pyverbs, found where the distribution put it, and the C objects behind its wrappers."""

from __future__ import annotations

import ctypes
import importlib
import importlib.machinery
import importlib.util
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from acmd.host.interfaces import DeviceError
from acmd.host.libibverbs import CONTEXT_CMD_FD, int_at
from acmd.wire.ib import Gid, parse_gid

_PYTHON = f"python3.{sys.version_info.minor}"
_DISTRIBUTION_DIRECTORIES = ["/usr/lib/python3/dist-packages", f"/usr/lib64/{_PYTHON}/site-packages"]
_MODULES = ("base", "device", "pd", "cq", "qp", "mr", "wr", "addr", "pyverbs_error")


@cache
def load() -> Any:
    """The package, or None. Only it comes from the distribution's directory: sys.path is left alone."""
    spec = importlib.machinery.PathFinder.find_spec("pyverbs", [*sys.path, *_DISTRIBUTION_DIRECTORIES])
    if spec is None or spec.loader is None:
        return None
    try:
        package = sys.modules["pyverbs"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(package)
        for name in _MODULES:
            importlib.import_module(f"pyverbs.{name}")
    except ImportError:  # built for another Python, or another libibverbs
        return None
    return package


@contextmanager
def device_errors() -> Iterator[None]:
    try:
        yield
    except load().pyverbs_error.PyverbsError as error:
        raise DeviceError(str(error)) from None


def c_pointer(wrapper: object) -> int:
    """The C object of a Context, QP or CompChannel: the first field after the Cython base class."""
    return ctypes.c_void_p.from_address(id(wrapper) + load().base.PyverbsCM.__basicsize__).value or 0


def check_layout(holds: bool) -> None:
    """Callers compare a value behind `c_pointer` with one that pyverbs exposes."""
    if not holds:
        raise DeviceError("this pyverbs lays out its objects in an unknown way")


class PyverbsContext:
    def __init__(self, name: str) -> None:
        with device_errors():
            self.context = load().device.Context(name=name)
        self.pointer = c_pointer(self.context)  # never Context.context: reading that crashes pyverbs 44
        check_layout(int_at(self.pointer + CONTEXT_CMD_FD) == self.context.cmd_fd)

    def identity(self) -> tuple[int, int]:
        with device_errors():
            attributes = self.context.query_device()
        return int.from_bytes(attributes.node_guid.to_bytes(8, sys.byteorder), "big"), attributes.phys_port_cnt

    def port(self, number: int) -> Any:
        with device_errors():
            return self.context.query_port(number)

    def gid(self, port: int, index: int) -> Gid:
        with device_errors():
            return parse_gid(self.context.query_gid(port, index).gid)

    def pkey(self, port: int, index: int) -> int:
        with device_errors():
            return socket.ntohs(self.context.query_pkey(port, index))

    def close(self) -> None:
        with suppress(DeviceError), device_errors():
            self.context.close()
