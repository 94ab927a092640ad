"""The few libibverbs calls that pyverbs lacks, and the port queries for a node that lacks pyverbs."""

from __future__ import annotations

import ctypes
import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import POINTER, byref, c_char, c_int, c_uint8, c_uint16, c_uint32, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from acmd.host.interfaces import DeviceError
from acmd.wire.ib import Gid

# Offsets in libibverbs' structures on LP64, which its ABI fixes.
CONTEXT_CMD_FD, CONTEXT_ASYNC_FD, CHANNEL_FD, QP_NUMBER = 264, 268, 8, 52
_DEVICE_ATTR_SIZE, _NODE_GUID, _PORT_COUNT = 232, slice(64, 72), 227


class _PortAttr(ctypes.Structure):
    """struct ibv_port_attr, with pyverbs' names for its fields."""

    _fields_ = (
        *((name, c_int) for name in ("state", "max_mtu", "active_mtu", "gid_tbl_len")),
        ("counters", c_uint32 * 4),
        *((name, c_uint16) for name in ("pkey_tbl_len", "lid", "sm_lid")),
        *((name, c_uint8) for name in ("lmc", "max_vl_num", "sm_sl", "subnet_timeout", "init_type_reply")),
        *((name, c_uint8) for name in ("active_width", "active_speed", "phys_state", "link_layer", "flags")),
        ("later_fields", c_uint8 * 32),
    )


class _Device(ctypes.Structure):
    _fields_ = (
        ("operations", c_void_p * 2),
        ("types", c_int * 2),
        *((name, c_char * 64) for name in ("name", "dev_name")),
        *((name, c_char * 256) for name in ("dev_path", "ibdev_path")),
    )


class _AsyncEvent(ctypes.Structure):
    _fields_ = (("port", c_int), ("rest_of_union", c_int), ("kind", c_int), ("padding", c_int))


def load_library(soname: str) -> ctypes.CDLL:
    """Calls resolve as they do in a linked program, so that a preloaded library comes first."""
    try:
        ctypes.CDLL(soname, ctypes.RTLD_GLOBAL)
    except OSError:
        raise DeviceError(f"{soname} is not installed") from None
    return ctypes.CDLL(None, use_errno=True)


@cache
def _library() -> ctypes.CDLL:
    library = load_library("libibverbs.so.1")
    library.ibv_get_device_list.restype = POINTER(c_void_p)
    library.ibv_open_device.restype = c_void_p
    return library


def _check(result: int, call: str) -> None:
    if result:
        raise DeviceError(f"{call}: {os.strerror(result if result > 0 else ctypes.get_errno())}")


def int_at(address: int) -> int:
    return c_int.from_address(address).value


def read_event(context: int) -> tuple[int, int] | None:
    """The kind and port of the next waiting event. The context's descriptor must not block."""
    event = _AsyncEvent()
    failed = _library().ibv_get_async_event(c_void_p(context), byref(event))
    if failed and ctypes.get_errno() == errno.EAGAIN:
        return None
    _check(failed, "ibv_get_async_event")
    _library().ibv_ack_async_event(byref(event))
    return event.kind, event.port


def attach_multicast(queue_pair: int, mgid: Gid, mlid: int) -> None:
    _check(_library().ibv_attach_mcast(c_void_p(queue_pair), mgid, mlid), "ibv_attach_mcast")


def detach_multicast(queue_pair: int, mgid: Gid, mlid: int) -> None:
    _check(_library().ibv_detach_mcast(c_void_p(queue_pair), mgid, mlid), "ibv_detach_mcast")


def _refresh_name(device: c_void_p) -> str:
    """udev renames an adapter just after it appears, and libibverbs would keep the first name for ever."""
    fields = ctypes.cast(device, POINTER(_Device)).contents
    with suppress(OSError):
        fields.name = Path("/sys/class/infiniband_verbs", fields.dev_name.decode(), "ibdev").read_bytes().strip()
    return str(fields.name.decode())


@contextmanager
def _devices() -> Iterator[dict[str, c_void_p]]:
    count = c_int()
    listing = _library().ibv_get_device_list(byref(count))
    devices = [c_void_p(listing[n]) for n in range(count.value)] if listing else []
    try:
        yield {_refresh_name(device): device for device in devices}
    finally:
        if listing:
            _library().ibv_free_device_list(listing)


def device_names() -> list[str]:
    """This also brings up to date the names by which pyverbs opens them."""
    with _devices() as devices:
        return list(devices)


def was_renamed(context: int) -> bool:
    """If so, libibverbs looks for the adapter's GIDs and P_Keys in the wrong place."""
    fields = POINTER(_Device).from_address(context).contents
    return bool(os.path.basename(fields.ibdev_path) != fields.name)


class PlainContext:
    """An open adapter that can be queried, but has no queue pairs."""

    def __init__(self, name: str) -> None:
        ctypes.set_errno(errno.ENODEV)
        with _devices() as devices:
            self.pointer: int = _library().ibv_open_device(devices[name]) if name in devices else 0
        _check(0 if self.pointer else -1, "ibv_open_device")

    def _query(self, call: str, *arguments: object) -> None:
        _check(getattr(_library(), call)(c_void_p(self.pointer), *arguments), call)

    def identity(self) -> tuple[int, int]:
        attributes = ctypes.create_string_buffer(_DEVICE_ATTR_SIZE)
        self._query("ibv_query_device", attributes)
        return int.from_bytes(attributes.raw[_NODE_GUID], "big"), attributes.raw[_PORT_COUNT]

    def port(self, number: int) -> Any:
        attributes = _PortAttr()
        self._query("ibv_query_port", number, byref(attributes))
        return attributes

    def gid(self, port: int, index: int) -> Gid:
        gid = ctypes.create_string_buffer(16)
        self._query("ibv_query_gid", port, index, gid)
        return gid.raw

    def pkey(self, port: int, index: int) -> int:
        pkey = ctypes.create_string_buffer(2)
        self._query("ibv_query_pkey", port, index, pkey)
        return int.from_bytes(pkey.raw, "big")

    def close(self) -> None:
        _library().ibv_close_device(c_void_p(self.pointer))
