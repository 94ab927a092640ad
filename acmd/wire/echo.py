"""An echo: a Get of the connection manager's ClassPortInfo, sent to a peer's QP 1.

No agent takes it, so the peer's kernel refuses it. It can do that only if the port has the GID in the GRH.
"""

from __future__ import annotations

from construct import Bytes, Int8ub, Int16ub, Int32ub

from acmd.wire.format import Format
from acmd.wire.sa import MAD_SIZE, Attribute, Method

CM_CLASS = 7
CM_VERSION = 2

HEADER = Format(
    "base_version" / Int8ub,
    "management_class" / Int8ub,
    "class_version" / Int8ub,
    "method" / Int8ub,
    "status" / Int32ub,
    "agent" / Int32ub,  # the upper half of the transaction ID, which the kernel's MAD layer overwrites
    "tid" / Bytes(4),
    "attribute" / Int16ub,
)
_CLASS = HEADER.span("management_class").start
_METHOD = HEADER.span("method").start
_TID = HEADER.span("tid")
TID_SIZE = _TID.stop - _TID.start
_RESPONSE = Method.GET.response
_REQUEST = HEADER.build(
    base_version=1,
    management_class=CM_CLASS,
    class_version=CM_VERSION,
    method=Method.GET,
    attribute=Attribute.CLASS_PORT_INFO,
).ljust(MAD_SIZE, b"\0")


def echo_request(tid: bytes) -> bytes:
    return _REQUEST[: _TID.start] + tid + _REQUEST[_TID.stop :]


def echoed_tid(mad: bytes) -> bytes | None:
    """The transaction ID of a reply to an echo, whatever its status."""
    is_reply = len(mad) >= HEADER.size and mad[_CLASS] == CM_CLASS and mad[_METHOD] == _RESPONSE
    return mad[_TID] if is_reply else None
