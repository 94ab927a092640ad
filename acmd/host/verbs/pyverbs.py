"""The default binding: pyverbs, found where the distribution put it.

pyverbs holds the GIL through every call, so one that waited for a hung adapter would stop all threads. Each call that
needs the firmware therefore follows a query through ctypes, which does the waiting without the GIL.
"""

from __future__ import annotations

import ctypes
import importlib
import importlib.machinery
import importlib.util
import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

from acmd.host.interfaces import DeviceError, Remote
from acmd.host.verbs import abi
from acmd.host.verbs.binding import POLL_BATCH, SEND_DEPTH, SPILL_SIZE, Buffers, Completion, set_address
from acmd.host.verbs.ctypes_binding import CtypesBinding
from acmd.host.verbs.libibverbs import Context, Pointer
from acmd.wire.ib import GSI_QKEY

_PYTHON = f"python3.{sys.version_info.minor}"
_DISTRIBUTION_DIRECTORIES = ["/usr/lib/python3/dist-packages", f"/usr/lib64/{_PYTHON}/site-packages"]
_MODULES = ("base", "device", "pd", "cq", "qp", "mr", "wr", "addr", "pyverbs_error")
_SOME_LID = 0xA5C3


@cache
def load() -> Any:
    """Import pyverbs, or return None. sys.path is left alone, so no other package comes from the distribution."""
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
    # Each of its objects looks up a logger when it is made, under a lock, and an echo makes two such objects.
    package.base.logging = SimpleNamespace(**vars(logging) | {"getLogger": cache(logging.getLogger)})
    return package


def _call(function: Callable[..., Any], *arguments: object) -> Any:
    try:
        return function(*arguments)
    except load().pyverbs_error.PyverbsError as error:
        raise DeviceError(str(error)) from None


def _command(context: Context, port: int, function: Callable[..., Any], *arguments: object) -> Any:
    """Make a call that needs the firmware, after a query that shows it is not hung. The query may fail."""
    with suppress(DeviceError):
        context.port(port)
    return _call(function, *arguments)


def _c_pointer(wrapper: object) -> Pointer:
    """The C object of a Context, QP or CompChannel: the first field after the Cython base class."""
    return Pointer(Pointer.from_address(id(wrapper) + load().base.PyverbsCM.__basicsize__).value)


def _check_layout(holds: bool) -> None:
    """Fail unless a value that was read from an object's memory matches the one that pyverbs itself shows."""
    if not holds:
        raise DeviceError("this pyverbs lays out its objects in an unknown way; remove it, and acmd works without")


class PyverbsBinding:
    def __init__(self, name: str) -> None:
        with closing(CtypesBinding(name)) as trial:
            self._wrapper = _command(trial.context, 1, partial(load().device.Context, name=name))
        self.context = Context(_c_pointer(self._wrapper))  # never Context.context: reading that crashes pyverbs 44
        _check_layout(self.context.fields.cmd_fd == self._wrapper.cmd_fd)

    def create_queue_pair(self, port: int, pkey_index: int, buffers: Buffers) -> PyverbsQueuePair:
        return PyverbsQueuePair(self._wrapper, self.context, port, pkey_index, buffers)

    def close(self) -> None:
        with suppress(DeviceError):
            _command(self.context, 1, self._wrapper.close)


class PyverbsQueuePair:
    """Up to pyverbs 64, an SGE or a work request leaks unless it is closed, and must not be closed twice.

    So each slot's request is built once, and closed with the queue pair.
    """

    def __init__(self, wrapper: Any, context: Context, port: int, pkey_index: int, buffers: Buffers) -> None:
        self._verbs = verbs = load()
        self._port = port
        address = verbs.addr.AHAttr(dlid=_SOME_LID, port_num=port)
        # The C structure is the object's last field. Setting its GID through pyverbs would parse text for each peer.
        self._address = abi.AhAttr.from_address(id(address) + type(address).__basicsize__ - ctypes.sizeof(abi.AhAttr))
        _check_layout((self._address.dlid, self._address.port_num) == (_SOME_LID, port))
        self._buffers = buffers
        self._send_requests: dict[tuple[int, int, int], Any] = {}
        command = partial(_command, context, port)
        depth = buffers.receive_depth
        with ExitStack() as stack:

            def own(constructor: Callable[..., Any], *arguments: object) -> Any:
                made = command(constructor, *arguments)
                stack.callback(command, made.close)
                return made

            self._pd = own(verbs.pd.PD, wrapper)
            self._new_handle = partial(verbs.addr.AH, self._pd, attr=address)
            self._channel = own(verbs.cq.CompChannel, wrapper)
            self._sends = own(verbs.cq.CQ, wrapper, SEND_DEPTH)
            self._receives = own(verbs.cq.CQ, wrapper, depth, None, self._channel, 0)
            self._key = own(verbs.mr.MR, self._pd, buffers.size, abi.ACCESS_LOCAL_WRITE, buffers.address).lkey
            attributes = verbs.qp.QPAttr(port_num=port)
            attributes.qkey = GSI_QKEY
            attributes.pkey_index = pkey_index
            sizes = verbs.qp.QPCap(SEND_DEPTH, depth, max_recv_sge=2)
            initial = verbs.qp.QPInitAttr(abi.QPT_UD, scq=self._sends, rcq=self._receives, cap=sizes, sq_sig_all=0)
            self._qp = own(verbs.qp.QP, self._pd, initial, attributes)

            self.pointer = _c_pointer(self._qp)
            channel = ctypes.cast(_c_pointer(self._channel), ctypes.POINTER(abi.CompChannel)).contents
            _check_layout(ctypes.cast(self.pointer, ctypes.POINTER(abi.Qp)).contents.qp_num == self._qp.qp_num)
            _check_layout(channel.context == context.pointer.value)
            self.event_fd: int = channel.fd
            self._receive_requests = [self._receive_request(slot) for slot in range(depth)]
            self._resources = stack.pop_all()

    def _buffer(self, slot: int, size: int) -> Any:
        return self._verbs.wr.SGE(self._buffers.address + slot * self._buffers.slot_size, size, self._key)

    def _receive_request(self, slot: int) -> Any:
        with (
            closing(self._buffer(slot, self._buffers.slot_size)) as buffer,
            closing(self._verbs.wr.SGE(self._buffers.spill_address, SPILL_SIZE, self._key)) as spill,
        ):
            return self._verbs.wr.RecvWR(slot, 2, [buffer, spill])

    def create_handle(self, to: Remote) -> Any:
        set_address(self._address, to, self._port)
        return _call(self._new_handle)

    def destroy_handle(self, handle: Any) -> None:
        _call(handle.close)

    def post_send(self, slot: int, size: int, flags: int, handle: Any, to: Remote) -> None:
        request = self._send_requests.get((slot, size, flags))
        if request is None:
            with closing(self._buffer(slot, size)) as buffer:
                request = self._verbs.wr.SendWR(num_sge=1, sg=[buffer], send_flags=flags)
            self._send_requests[slot, size, flags] = request
        request.set_wr_ud(handle, to.qpn, to.qkey)
        _call(self._qp.post_send, request)

    def post_receive(self, slot: int) -> None:
        _call(self._qp.post_recv, self._receive_requests[slot])

    def poll_sends(self) -> Sequence[Completion]:
        return list(_call(self._sends.poll, POLL_BATCH)[1])

    def poll_receives(self) -> Sequence[Completion]:
        return list(_call(self._receives.poll, POLL_BATCH)[1])

    def request_event(self) -> None:
        _call(self._receives.req_notify)

    def take_event(self) -> None:
        _call(self._channel.get_cq_event, self._receives)
        self._receives.ack_events(1)

    def close(self) -> None:
        while self._receive_requests:
            self._receive_requests.pop().close()
        while self._send_requests:
            self._send_requests.popitem()[1].close()
        self._resources.close()
