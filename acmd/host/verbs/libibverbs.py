"""libibverbs through ctypes: the list of adapters, and all that is done with one besides its queue pairs.

Both bindings use these calls. Some are missing from pyverbs, and the others release the GIL only this way.
"""

from __future__ import annotations

import ctypes
import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import POINTER, byref, c_int, c_void_p
from functools import cache
from pathlib import Path

from acmd.host.interfaces import DeviceError
from acmd.host.verbs import abi
from acmd.wire.ib import Gid

_CONSTRUCTORS = ("open_device", "alloc_pd", "reg_mr", "create_comp_channel", "create_cq", "create_qp", "create_ah")


class Pointer(c_void_p):
    """A C pointer. ctypes would return a plain c_void_p as an int, and then pass that int on as 32 bits."""


def load_library(soname: str) -> ctypes.CDLL:
    """Load a library so that its symbols resolve as in a linked program, where LD_PRELOAD comes first."""
    try:
        ctypes.CDLL(soname, ctypes.RTLD_GLOBAL)
    except OSError:
        raise DeviceError(f"{soname} is not installed") from None
    return ctypes.CDLL(None, use_errno=True)


@cache
def library() -> ctypes.CDLL:
    loaded = load_library("libibverbs.so.1")
    loaded.ibv_get_device_list.restype = POINTER(Pointer)
    for name in _CONSTRUCTORS:
        getattr(loaded, f"ibv_{name}").restype = Pointer
    return loaded


def check(result: int, name: str) -> None:
    if result:
        raise DeviceError(f"{name}: {os.strerror(result if result > 0 else ctypes.get_errno())}")


def call(name: str, *arguments: object) -> None:
    check(getattr(library(), name)(*arguments), name)


def create(name: str, *arguments: object) -> Pointer:
    made: Pointer = getattr(library(), name)(*arguments)
    if not made:
        check(-1, name)
    return made


def _fields(device: Pointer) -> abi.Device:
    return ctypes.cast(device, POINTER(abi.Device)).contents


def _kernel_number(device: Pointer) -> int:
    """The N of the adapter's uverbsN. libibverbs' own order depends on when this process first saw each adapter."""
    return int(_fields(device).dev_name.removeprefix(b"uverbs") or 0)


def _refresh_name(device: Pointer) -> str:
    """Store and return the present name: udev renames a new adapter, and libibverbs would keep the first name."""
    fields = _fields(device)
    with suppress(OSError):
        fields.name = Path("/sys/class/infiniband_verbs", fields.dev_name.decode(), "ibdev").read_bytes().strip()
    return str(fields.name.decode())


@contextmanager
def _devices() -> Iterator[dict[str, Pointer]]:
    count = c_int()
    listing = library().ibv_get_device_list(byref(count))
    if not listing:
        yield {}
        return
    try:
        yield {_refresh_name(device): device for device in sorted(listing[: count.value], key=_kernel_number)}
    finally:
        library().ibv_free_device_list(listing)


def device_names() -> list[str]:
    """List the adapters. This also updates the names by which pyverbs opens them."""
    with _devices() as devices:
        return list(devices)


def open_context(name: str) -> Context:
    with _devices() as devices:
        if name not in devices:
            check(errno.ENODEV, "ibv_open_device")
        return Context(create("ibv_open_device", devices[name]))


class Context:
    """An open adapter, which belongs to the binding that opened it. A query may wait for its firmware."""

    def __init__(self, pointer: Pointer) -> None:
        self.pointer = pointer
        self.fields = ctypes.cast(pointer, POINTER(abi.Context)).contents

    def close(self) -> None:
        """Only for a context that `open_context` made. pyverbs closes its own."""
        library().ibv_close_device(self.pointer)

    def was_renamed(self) -> bool:
        """Whether udev has renamed the adapter. libibverbs then looks for its GIDs and P_Keys in the wrong place."""
        device = self.fields.device.contents
        return bool(os.path.basename(device.ibdev_path) != device.name)

    def attributes(self) -> abi.DeviceAttr:
        attributes = abi.DeviceAttr()
        call("ibv_query_device", self.pointer, byref(attributes))
        return attributes

    def port(self, number: int) -> abi.PortAttr:
        attributes = abi.PortAttr()
        call("ibv_query_port", self.pointer, number, byref(attributes))
        return attributes

    def gid(self, port: int, index: int) -> Gid:
        gid = ctypes.create_string_buffer(16)
        call("ibv_query_gid", self.pointer, port, index, gid)
        return gid.raw

    def pkey(self, port: int, index: int) -> int:
        pkey = ctypes.create_string_buffer(2)
        call("ibv_query_pkey", self.pointer, port, index, pkey)
        return int.from_bytes(pkey.raw, "big")

    def read_event(self) -> abi.AsyncEvent | None:
        """Return the next event, or None. The caller must have made the context's descriptor non-blocking."""
        event = abi.AsyncEvent()
        failed = library().ibv_get_async_event(self.pointer, byref(event))
        if failed and ctypes.get_errno() == errno.EAGAIN:
            return None
        check(failed, "ibv_get_async_event")
        library().ibv_ack_async_event(byref(event))
        return event
