"""A pyverbs UD queue pair as a trio channel. pyverbs blocks holding the GIL, so it is called only when ready."""

from __future__ import annotations

import ctypes
from collections import deque
from contextlib import ExitStack, suppress
from typing import Any

import trio

from acmd.host import pyverbs
from acmd.host.interfaces import DeviceError, Packet, Remote
from acmd.host.libibverbs import CHANNEL_FD, QP_NUMBER, attach_multicast, detach_multicast, int_at
from acmd.wire.ib import GSI_QKEY, NO_GID, Gid

# pyverbs has moved its constants between modules, so these few are our own.
_QPT_UD, _ACCESS_LOCAL_WRITE, _WC_GRH, _WC_LENGTH_ERROR = 4, 1, 1, 1
_GRH_SIZE, _GRH_SGID = 40, slice(8, 24)
_SLOT = _GRH_SIZE + 256
# A packet that does not fit can fail the queue pair, so all receives share one area for what is too long.
_SPILL = 4096
_SEND_DEPTH, _POLL_BATCH, _MOST_HANDLES = 256, 32, 64


class UdQueuePair:
    def __init__(self, context: pyverbs.PyverbsContext, port: int, pkey_index: int, depth: int) -> None:
        self._verbs = verbs = pyverbs.load()
        self._port, self._depth = port, depth
        self._group: tuple[Gid, int] | None = None
        self._arrived: deque[Packet] = deque()
        self._handles: dict[Remote, Any] = {}
        self._sending: deque[Any] = deque()  # the address handles of sends in flight, which must outlive them
        self._sent = 0
        self._closed = False
        with pyverbs.device_errors(), ExitStack() as stack:
            self._pd = stack.enter_context(verbs.pd.PD(context.context))
            self._channel = stack.enter_context(verbs.cq.CompChannel(context.context))
            self._send_cq = stack.enter_context(verbs.cq.CQ(context.context, _SEND_DEPTH))
            self._receive_cq = stack.enter_context(verbs.cq.CQ(context.context, depth, None, self._channel, 0))
            self._memory = stack.enter_context(
                verbs.mr.MR(self._pd, (depth + _SEND_DEPTH) * _SLOT + _SPILL, _ACCESS_LOCAL_WRITE)
            )
            attributes = verbs.qp.QPAttr(port_num=port)
            attributes.qkey, attributes.pkey_index = GSI_QKEY, pkey_index
            sizes = verbs.qp.QPCap(_SEND_DEPTH, depth, max_recv_sge=2)
            initial = verbs.qp.QPInitAttr(_QPT_UD, scq=self._send_cq, rcq=self._receive_cq, cap=sizes, sq_sig_all=1)
            self._qp = stack.enter_context(verbs.qp.QP(self._pd, initial, attributes))

            self._pointer, channel = pyverbs.c_pointer(self._qp), pyverbs.c_pointer(self._channel)
            pyverbs.check_layout(int_at(self._pointer + QP_NUMBER) == self._qp.qp_num)
            pyverbs.check_layout(ctypes.c_void_p.from_address(channel).value == context.pointer)
            self._fd = int_at(channel + CHANNEL_FD)
            for slot in range(depth):
                self._post_receive(slot)
            self._receive_cq.req_notify()
            self._resources = stack.pop_all()

    def _check_open(self) -> None:
        """A task that was already awake may get here after `close`, and pyverbs would follow a freed pointer."""
        if self._closed:
            raise DeviceError("the queue pair is closed")

    def _buffer(self, slot: int, size: int) -> Any:
        return self._verbs.wr.SGE(self._memory.buf + slot * _SLOT, size, self._memory.lkey)

    def _post_receive(self, slot: int) -> None:
        buffers = [self._buffer(slot, _SLOT), self._buffer(self._depth + _SEND_DEPTH, _SPILL)]
        self._qp.post_recv(self._verbs.wr.RecvWR(slot, 2, buffers))

    def _handle(self, to: Remote) -> Any:
        if to not in self._handles:
            if len(self._handles) >= _MOST_HANDLES:
                self._handles.clear()
            addr, route = self._verbs.addr, None
            if to.gid != NO_GID:
                route = addr.GlobalRoute(addr.GID(to.gid.hex(":", 2)), to.flow_label, 0, to.hop_limit, to.traffic_class)
            attributes = addr.AHAttr(to.lid, to.sl, 0, to.rate_code, int(route is not None), self._port, route)
            self._handles[to] = addr.AH(self._pd, attr=attributes)
        return self._handles[to]

    @staticmethod
    def _completions(queue: Any) -> list[Any]:
        completions: list[Any] = queue.poll(_POLL_BATCH)[1]
        for completion in completions:
            if completion.status not in (0, _WC_LENGTH_ERROR):
                raise DeviceError(f"a work request failed with status {completion.status}")
        return completions

    def send(self, data: bytes, to: Remote, reply_within_s: float = 0) -> None:
        self._check_open()
        with pyverbs.device_errors():
            if len(self._sending) >= _POLL_BATCH:
                for _ in self._completions(self._send_cq):
                    self._sending.popleft()
            if len(self._sending) == _SEND_DEPTH:
                return  # lost, as the link might lose it
            slot, handle = self._depth + self._sent % _SEND_DEPTH, self._handle(to)
            ctypes.memmove(self._memory.buf + slot * _SLOT, data, len(data))
            request = self._verbs.wr.SendWR(num_sge=1, sg=[self._buffer(slot, len(data))])
            request.set_wr_ud(handle, to.qpn, to.qkey)
            self._qp.post_send(request)
            self._sending.append(handle)
            self._sent += 1

    def _collect(self) -> None:
        for done in self._completions(self._receive_cq):
            if not done.status and done.byte_len <= _SLOT:
                packet = ctypes.string_at(self._memory.buf + done.wr_id * _SLOT, done.byte_len)
                gid = packet[_GRH_SGID] if done.wc_flags & _WC_GRH else NO_GID
                self._arrived.append(Packet(packet[_GRH_SIZE:], Remote(done.slid, done.src_qp, done.sl, gid)))
            self._post_receive(done.wr_id)

    async def receive(self) -> Packet:
        self._check_open()
        with pyverbs.device_errors():
            if not self._arrived:
                self._collect()
                if self._arrived:
                    await trio.lowlevel.checkpoint()  # once a batch, so that a flood starves no one
            while not self._arrived:
                await trio.lowlevel.wait_readable(self._fd)
                self._check_open()
                self._channel.get_cq_event(self._receive_cq)
                self._receive_cq.ack_events(1)
                self._receive_cq.req_notify()
                self._collect()
        return self._arrived.popleft()

    def attach(self, mgid: Gid, mlid: int) -> None:
        self._check_open()
        if self._group != (mgid, mlid):
            self._detach()
            attach_multicast(self._pointer, mgid, mlid)
            self._group = mgid, mlid

    def _detach(self) -> None:
        group, self._group = self._group, None
        if group:
            detach_multicast(self._pointer, *group)

    def close(self) -> None:
        self._closed = True
        # On a removed adapter these fail, and the kernel has freed everything already.
        with suppress(DeviceError):
            self._detach()
        trio.lowlevel.notify_closing(self._fd)
        with suppress(DeviceError), pyverbs.device_errors():
            self._resources.close()
