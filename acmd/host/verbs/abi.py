"""The structures and constants of libibverbs' ABI.

A structure that libibverbs itself allocates is declared only up to the last field that we use.
"""

from __future__ import annotations

from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_char,
    c_int,
    c_size_t,
    c_uint8,
    c_uint16,
    c_uint32,
    c_uint64,
    c_void_p,
)
from typing import Any

# pyverbs has moved its constants between modules, so both bindings use these.
QPT_UD = 4
SEND_SIGNALED = 2
QPS_INIT = 1
QPS_RTR = 2
QPS_RTS = 3
QP_STATE = 1 << 0
QP_PKEY_INDEX = 1 << 4
QP_PORT = 1 << 5
QP_QKEY = 1 << 6
QP_SQ_PSN = 1 << 16
ACCESS_LOCAL_WRITE = 1
WR_SEND = 2
WC_LOC_LEN_ERR = 1
WC_GRH = 1
PORT_ACTIVE = 4
LINK_LAYER_ETHERNET = 2
QPF_GRH_REQUIRED = 1
EVENT_DEVICE_FATAL = 8


def _each(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Device(Structure):
    _fields_ = (
        ("skipped", c_void_p * 2),
        *_each(c_int, "node_type transport_type"),
        *_each(c_char * 64, "name dev_name"),
        *_each(c_char * 256, "dev_path ibdev_path"),
    )


class ContextOps(Structure):
    """Posting and polling are inline functions in C, which call the provider through this table."""

    _fields_ = (
        ("skipped", c_void_p * 11),
        ("poll_cq", CFUNCTYPE(c_int, c_void_p, c_int, c_void_p)),
        ("req_notify_cq", CFUNCTYPE(c_int, c_void_p, c_int)),
        ("skipped_2", c_void_p * 12),
        *_each(CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p), "post_send post_recv"),
        ("skipped_3", c_void_p * 5),
    )


class Context(Structure):
    _fields_ = (("device", POINTER(Device)), ("ops", ContextOps), *_each(c_int, "cmd_fd async_fd num_comp_vectors"))


class DeviceAttr(Structure):
    _fields_ = (
        ("fw_ver", c_char * 64),
        ("node_guid", c_uint64),
        ("skipped", c_uint8 * 155),
        ("phys_port_cnt", c_uint8),
    )


class PortAttr(Structure):
    _fields_ = (
        *_each(c_int, "state max_mtu active_mtu gid_tbl_len"),
        ("skipped", c_uint32 * 4),
        *_each(c_uint16, "pkey_tbl_len lid sm_lid"),
        *_each(c_uint8, "lmc max_vl_num sm_sl subnet_timeout init_type_reply"),
        *_each(c_uint8, "active_width active_speed phys_state link_layer flags"),
        ("skipped_2", c_uint8 * 32),
    )


class AsyncEvent(Structure):
    _fields_ = (("element", c_int), ("skipped", c_int), ("event_type", c_int), ("skipped_2", c_int))


class CompChannel(Structure):
    _fields_ = (("context", c_void_p), ("fd", c_int))


class Mr(Structure):
    _fields_ = (*_each(c_void_p, "context pd addr"), ("length", c_size_t), *_each(c_uint32, "handle lkey"))


class Qp(Structure):
    _fields_ = (*_each(c_void_p, "context qp_context pd send_cq recv_cq srq"), *_each(c_uint32, "handle qp_num"))


class QpCap(Structure):
    _fields_ = _each(c_uint32, "max_send_wr max_recv_wr max_send_sge max_recv_sge max_inline_data")


class QpInitAttr(Structure):
    _fields_ = (*_each(c_void_p, "qp_context send_cq recv_cq srq"), ("cap", QpCap), *_each(c_int, "qp_type sq_sig_all"))


class GlobalRoute(Structure):
    _fields_ = (
        ("dgid", c_uint64 * 2),
        ("flow_label", c_uint32),
        *_each(c_uint8, "sgid_index hop_limit traffic_class"),
    )


class AhAttr(Structure):
    _fields_ = (
        ("grh", GlobalRoute),
        ("dlid", c_uint16),
        *_each(c_uint8, "sl src_path_bits static_rate is_global port_num"),
    )


class QpAttr(Structure):
    _fields_ = (
        *_each(c_int, "qp_state cur_qp_state path_mtu path_mig_state"),
        *_each(c_uint32, "qkey rq_psn sq_psn dest_qp_num qp_access_flags"),
        ("cap", QpCap),
        *_each(AhAttr, "ah_attr alt_ah_attr"),
        *_each(c_uint16, "pkey_index alt_pkey_index"),
        ("skipped", c_uint8 * 5),
        ("port_num", c_uint8),
        ("skipped_2", c_uint8 * 14),
    )


class Sge(Structure):
    _fields_ = (("addr", c_uint64), *_each(c_uint32, "length lkey"))


class RecvWr(Structure):
    _fields_ = (("wr_id", c_uint64), *_each(c_void_p, "next sg_list"), ("num_sge", c_int))


class SendWr(Structure):
    """A send work request. Of its union, only the UD member is declared."""

    _fields_ = (
        ("wr_id", c_uint64),
        *_each(c_void_p, "next sg_list"),
        *_each(c_int, "num_sge opcode send_flags imm_data"),
        ("ah", c_void_p),
        *_each(c_uint32, "remote_qpn remote_qkey"),
        ("skipped", c_uint8 * 72),
    )


class Wc(Structure):
    _fields_ = (
        ("wr_id", c_uint64),
        *_each(c_int, "status opcode"),
        *_each(c_uint32, "vendor_err byte_len imm_data qp_num src_qp wc_flags"),
        *_each(c_uint16, "pkey_index slid"),
        *_each(c_uint8, "sl dlid_path_bits"),
    )
