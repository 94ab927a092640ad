"""The header that the kernel's umad device puts before each MAD."""

from __future__ import annotations

from construct import Bytes, Int8ub, Int16ub, Int16un, Int32ub, Int32un

from acmd.wire.format import Format

UMAD_HEADER = Format(
    *(name / Int32un for name in ("agent", "status", "timeout_ms", "retries", "length")),
    "qpn" / Int32ub,
    "qkey" / Int32ub,
    "lid" / Int16ub,
    *(name / Int8ub for name in ("sl", "path_bits", "has_grh", "gid_index", "hop_limit", "traffic_class")),
    "gid" / Bytes(16),
    "flow_label" / Int32ub,
    "pkey_index" / Int16un,
    "reserved" / Bytes(6),
)
