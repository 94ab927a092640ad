"""The default binding: pyverbs, found where the distribution put it.

pyverbs holds the GIL through every call, so one that waited for a hung adapter would stop all threads. Each call that
needs the firmware therefore follows a query through ctypes, which does the waiting without the GIL.

pyverbs cannot attach to a multicast group, and hides the descriptors on which trio has to wait. For these we need the
C objects behind three of its own: the context, the queue pair and the completion channel. Each keeps its pointer in
the first field after its base class, but pyverbs does not promise that. So `_c_object` has the kernel copy whatever
that field points to, which cannot crash, and accepts the pointer only if the copy agrees with what pyverbs shows.
If it does not, the ctypes binding takes over the adapter or the queue pair. Nothing is ever written to these objects.
"""

from __future__ import annotations

import ctypes
import importlib
import importlib.machinery
import importlib.util
import logging
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import cache, partial
from typing import Any

from acmd.host.interfaces import DeviceError, Remote
from acmd.host.verbs import abi
from acmd.host.verbs.binding import POLL_BATCH, SEND_DEPTH, SPILL_SIZE, Buffers, Completion, RawQueuePair
from acmd.host.verbs.ctypes_binding import CtypesQueuePair
from acmd.host.verbs.libibverbs import Context, Pointer, open_context
from acmd.wire.ib import GSI_QKEY, NO_GID

log = logging.getLogger(__name__)

_PYTHON = f"python3.{sys.version_info.minor}"
_DISTRIBUTION_DIRECTORIES = ["/usr/lib/python3/dist-packages", f"/usr/lib64/{_PYTHON}/site-packages"]
_MODULES = ("base", "device", "pd", "cq", "qp", "mr", "wr", "addr", "pyverbs_error")


class UnknownLayout(Exception):
    """This pyverbs does not keep an object's C pointer where the releases that we know do."""


@cache
def load() -> Any:
    """Import pyverbs, or return None.

    Only the distribution has it. To put that directory on sys.path would let its other packages replace ours, so this
    follows importlib's recipe for importing from a given place.
    """
    spec = importlib.machinery.PathFinder.find_spec("pyverbs", [*sys.path, *_DISTRIBUTION_DIRECTORIES])
    if spec is None or spec.loader is None:
        return None
    try:
        package = sys.modules["pyverbs"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(package)
        for name in _MODULES:
            importlib.import_module(f"pyverbs.{name}")
    except ImportError:  # It was built for another Python, or another libibverbs.
        del sys.modules["pyverbs"]
        return None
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


def _copy(address: int, kind: Any) -> Any:
    """A copy of the C value at this address of our own memory. Raises OSError or ValueError if there is none."""
    with open("/proc/self/mem", "rb", buffering=0) as memory:
        return kind.from_buffer_copy(os.pread(memory.fileno(), ctypes.sizeof(kind), address))


def _c_object(wrapper: object, structure: type[ctypes.Structure], **expected: object) -> Pointer:
    """The C object behind a pyverbs object, if it is a structure with these values. Raises UnknownLayout otherwise."""
    with suppress(OSError, OverflowError, ValueError):
        pointer: Pointer = _copy(id(wrapper) + load().base.PyverbsCM.__basicsize__, Pointer)
        found = _copy(pointer.value or 0, structure)
        if all(getattr(found, name) == value for name, value in expected.items()):
            return pointer
    raise UnknownLayout(type(wrapper).__name__)


@cache
def _note_unknown_layout(kind: str) -> None:
    """Log it once, since every port event makes new queue pairs."""
    log.warning("this pyverbs lays out its %s in an unknown way, so acmd calls libibverbs itself", kind)


class PyverbsBinding:
    """An adapter that pyverbs has opened. `_wrapper` is pyverbs' context, or None if ctypes has taken over."""

    def __init__(self, name: str) -> None:
        with ExitStack() as stack:
            self.context = open_context(name)
            stack.callback(self.context.close)
            self._wrapper = wrapper = _command(self.context, 1, partial(load().device.Context, name=name))
            # Context.context would be the direct way, but reading it crashes pyverbs 44.
            shown = {field: getattr(wrapper, field, None) for field in ("cmd_fd", "num_comp_vectors")}
            try:
                self.context = Context(_c_object(wrapper, abi.Context, **shown))
            except UnknownLayout as error:
                _note_unknown_layout(str(error))
                _command(self.context, 1, wrapper.close)
                self._wrapper = None
                stack.pop_all()

    def create_queue_pair(self, port: int, pkey_index: int, buffers: Buffers) -> RawQueuePair:
        if self._wrapper:
            try:
                return PyverbsQueuePair(self._wrapper, self.context, port, pkey_index, buffers)
            except UnknownLayout as error:
                _note_unknown_layout(str(error))
        return CtypesQueuePair(self.context, port, pkey_index, buffers)

    def close(self) -> None:
        with suppress(DeviceError):
            _command(self.context, 1, (self._wrapper or self.context).close)


class PyverbsQueuePair:
    """Up to pyverbs 64, an SGE or a work request leaks unless it is closed, and must not be closed twice.

    So each slot's request is built once, and closed with the queue pair.
    """

    def __init__(self, wrapper: Any, context: Context, port: int, pkey_index: int, buffers: Buffers) -> None:
        self._verbs = verbs = load()
        # Creating a handle copies its attributes, so one object serves for all peers.
        self._address = verbs.addr.AHAttr(port_num=port)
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
            self._new_handle = partial(verbs.addr.AH, self._pd, attr=self._address)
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

            self.pointer = _c_object(self._qp, abi.Qp, context=context.pointer.value, qp_num=self._qp.qp_num)
            channel = _c_object(self._channel, abi.CompChannel, context=context.pointer.value)
            self.event_fd: int = ctypes.cast(channel, ctypes.POINTER(abi.CompChannel)).contents.fd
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
        address = self._address
        address.dlid = to.lid
        address.sl = to.sl
        address.static_rate = to.rate_code
        # pyverbs ignores the fields of the GRH until this is set.
        address.is_global = has_grh = to.gid != NO_GID
        if has_grh:
            address.dgid = to.gid.hex(":", 2)
            address.flow_label = to.flow_label
            address.hop_limit = to.hop_limit
            address.traffic_class = to.traffic_class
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
        completions: list[Completion] = _call(self._sends.poll, POLL_BATCH)[1]
        return completions

    def poll_receives(self) -> Sequence[Completion]:
        completions: list[Completion] = _call(self._receives.poll, POLL_BATCH)[1]
        return completions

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
