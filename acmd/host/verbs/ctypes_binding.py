"""The binding for a node without pyverbs: libibverbs' own calls, through ctypes."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import POINTER, addressof, byref, c_size_t, c_void_p, cast
from struct import Struct
from typing import Any

from acmd.host.interfaces import DeviceError, Remote
from acmd.host.verbs import abi
from acmd.host.verbs.binding import POLL_BATCH, SEND_DEPTH, SPILL_SIZE, Buffers, Completion
from acmd.host.verbs.libibverbs import Context, Pointer, call, check, create, library, open_context
from acmd.wire.ib import GSI_QKEY, NO_GID

# This fills in an `abi.AhAttr` in one call, since a launch needs one for each peer. It leaves the source GID's index
# and the path bits zero.
_AH_ATTR = Struct("=16sIxBBxHBxBBB")


class CtypesBinding:
    def __init__(self, name: str) -> None:
        self.context = open_context(name)

    def create_queue_pair(self, port: int, pkey_index: int, buffers: Buffers) -> CtypesQueuePair:
        return CtypesQueuePair(self.context, port, pkey_index, buffers)

    def close(self) -> None:
        self.context.close()


class _CompletionQueue:
    def __init__(self, context: Context, pointer: Pointer) -> None:
        self.pointer = pointer
        self._poll = context.fields.ops.poll_cq
        self._array = (abi.Wc * POLL_BATCH)()
        self._completions: list[Any] = list(self._array)

    def poll(self) -> Sequence[Completion]:
        count = self._poll(self.pointer, POLL_BATCH, self._array)
        if count < 0:
            raise DeviceError("ibv_poll_cq failed")
        return self._completions[:count]


class CtypesQueuePair:
    """A work request is copied when it is posted, so there is one for all sends and one for all receives."""

    def __init__(self, context: Context, port: int, pkey_index: int, buffers: Buffers) -> None:
        self._operations = context.fields.ops
        self._port = port
        self._address = buffers.address
        self._slot_size = buffers.slot_size
        with ExitStack() as stack:

            def own(constructor: str, destructor: str, *arguments: object) -> Pointer:
                made = create(constructor, *arguments)
                stack.callback(call, destructor, made)
                return made

            def completion_queue(depth: int, channel: Pointer | None) -> _CompletionQueue:
                made = own("ibv_create_cq", "ibv_destroy_cq", context.pointer, depth, None, channel, 0)
                return _CompletionQueue(context, made)

            self._pd = own("ibv_alloc_pd", "ibv_dealloc_pd", context.pointer)
            self._channel = own("ibv_create_comp_channel", "ibv_destroy_comp_channel", context.pointer)
            self._sends = completion_queue(SEND_DEPTH, None)
            self._receives = completion_queue(buffers.receive_depth, self._channel)
            span = (c_void_p(buffers.address), c_size_t(buffers.size))
            region = own("ibv_reg_mr", "ibv_dereg_mr", self._pd, *span, abi.ACCESS_LOCAL_WRITE)
            initial = abi.QpInitAttr(
                send_cq=self._sends.pointer,
                recv_cq=self._receives.pointer,
                cap=abi.QpCap(SEND_DEPTH, buffers.receive_depth, max_send_sge=1, max_recv_sge=2),
                qp_type=abi.QPT_UD,
            )
            self.pointer = own("ibv_create_qp", "ibv_destroy_qp", self._pd, byref(initial))
            self._make_ready(pkey_index)
            self._resources = stack.pop_all()

        self.event_fd: int = cast(self._channel, POINTER(abi.CompChannel)).contents.fd
        key = cast(region, POINTER(abi.Mr)).contents.lkey
        self._send_buffer = abi.Sge(lkey=key)
        self._send = abi.SendWr(sg_list=addressof(self._send_buffer), num_sge=1, opcode=abi.WR_SEND)
        self._receive_buffers = (abi.Sge * 2)(
            abi.Sge(0, buffers.slot_size, key), abi.Sge(buffers.spill_address, SPILL_SIZE, key)
        )
        self._receive = abi.RecvWr(sg_list=addressof(self._receive_buffers), num_sge=2)
        self._refused = byref(c_void_p())

    def _make_ready(self, pkey_index: int) -> None:
        attributes = abi.QpAttr(qkey=GSI_QKEY, pkey_index=pkey_index, port_num=self._port)
        for state, fields in (
            (abi.QPS_INIT, abi.QP_PKEY_INDEX | abi.QP_PORT | abi.QP_QKEY),
            (abi.QPS_RTR, 0),
            (abi.QPS_RTS, abi.QP_SQ_PSN),
        ):
            attributes.qp_state = state
            call("ibv_modify_qp", self.pointer, byref(attributes), abi.QP_STATE | fields)

    def create_handle(self, to: Remote) -> Pointer:
        attributes = abi.AhAttr()
        lid, _, sl, gid, _, rate_code, traffic_class, flow_label, hop_limit = to
        grh = gid, flow_label, hop_limit, traffic_class
        _AH_ATTR.pack_into(attributes, 0, *grh, lid, sl, rate_code, gid != NO_GID, self._port)
        return create("ibv_create_ah", self._pd, byref(attributes))

    def destroy_handle(self, handle: Pointer) -> None:
        call("ibv_destroy_ah", handle)

    def post_send(self, slot: int, size: int, flags: int, handle: Pointer, to: Remote) -> None:
        self._send_buffer.addr = self._address + slot * self._slot_size
        self._send_buffer.length = size
        self._send.send_flags = flags
        self._send.ah = handle
        self._send.remote_qpn = to.qpn
        self._send.remote_qkey = to.qkey
        check(self._operations.post_send(self.pointer, byref(self._send), self._refused), "ibv_post_send")

    def post_receive(self, slot: int) -> None:
        self._receive_buffers[0].addr = self._address + slot * self._slot_size
        self._receive.wr_id = slot
        check(self._operations.post_recv(self.pointer, byref(self._receive), self._refused), "ibv_post_recv")

    def poll_sends(self) -> Sequence[Completion]:
        return self._sends.poll()

    def poll_receives(self) -> Sequence[Completion]:
        return self._receives.poll()

    def request_event(self) -> None:
        check(self._operations.req_notify_cq(self._receives.pointer, 0), "ibv_req_notify_cq")

    def take_event(self) -> None:
        call("ibv_get_cq_event", self._channel, byref(c_void_p()), byref(c_void_p()))
        library().ibv_ack_cq_events(self._receives.pointer, 1)

    def close(self) -> None:
        self._resources.close()
