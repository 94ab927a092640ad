"""The ACM client protocol, as librdmacm and ib_acme speak it: framing, requests and replies.

A message is a header and up to eight entries (`acm_ep_addr_data`). An entry holds one address or one path, and its
flags say whether that is the source or the destination. A resolve takes one of two forms:

- If its first entry is a path, that record is the whole question. With QUERY_SA, it goes to the SA as it is.
- Otherwise it has one destination and at most one source. A path after them is the caller's hint.

`request_size` cuts the stream into requests, by the version, opcode and length at the start of each. `decode_request`
then parses a request's entries with construct. A request that the memo answers needs neither.

A stream that cannot be framed raises `Malformed`, and is lost. A framed request that makes no sense raises
`BadRequest`, with the status that ibacm gives it, and the connection goes on.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from construct import Bytes, Int8ub, Int16ub, Int16un, Int32un, Int64ub

from acmd.wire.address import FIELD_SIZE, IP_SIZES, NAME, Address
from acmd.wire.format import Format, Malformed
from acmd.wire.ib import NO_GID
from acmd.wire.path import DGID, FOR_CONNECTION, SGID, PathRecord
from acmd.wire.question import Question

VERSION = 1
RESOLVE, PERF_QUERY, EP_QUERY = 1, 2, 3
OPERATION_BITS, ACK = 0x0F, 0x80
GID, LID, PATH = 4, 5, 0x10  # entry types, beside those of an Address
SOURCE, DEST, NODELAY, QUERY_SA = 1, 2, 1 << 30, 1 << 31

HEADER = Format(
    "version" / Int8ub,
    "opcode" / Int8ub,
    "status" / Int8ub,
    "data" / Bytes(3),
    "length" / Bytes(2),  # its byte order depends on the opcode
    "tid" / Bytes(8),
)
ENTRY = Format(
    "flags" / Int32un,
    "type" / Int16un,
    "reserved" / Int16un,
    "info" / Bytes(FIELD_SIZE),  # an address or a path
    in_every_lookup=True,
)
COUNTER = Format("value" / Int64ub)
ENDPOINT = Format(
    "guid" / Int64ub,
    "port" / Int8ub,
    "port_count" / Int8ub,
    "reserved" / Int16ub,
    "pkey" / Int16ub,
    "address_count" / Int16ub,
    "provider" / Bytes(FIELD_SIZE),
)
MAX_REQUEST = HEADER.size + 8 * ENTRY.size
MAX_LISTED_ADDRESSES = (0xFFFF - HEADER.size - ENDPOINT.size) // FIELD_SIZE
_DATA = HEADER.span("data")
_LENGTH = HEADER.span("length")
_TID = HEADER.span("tid")
_INFO = ENTRY.span("info")


class Status(IntEnum):
    SUCCESS = 0
    ENOMEM = 1
    EINVAL = 2
    ENODATA = 3
    ENOTCONN = 5
    ETIMEDOUT = 6
    ESRCADDR = 7
    ESRCTYPE = 8
    EDESTADDR = 9
    EDESTTYPE = 10


class BadRequest(Exception):
    """A whole message that asks for something impossible."""

    def __init__(self, status: Status) -> None:
        self.status = status


class BadLength(Malformed):
    """An ACM header whose length no request has. It can be answered, but the stream is lost."""


class Resolve(NamedTuple):
    question: Question
    nodelay: bool
    fits_librdmacm: bool  # librdmacm sends no names, and does not set the number of paths as ib_acme does
    has_hint: bool = False  # the caller has described a path by more than its GIDs, which the kernel would not hear of


class SaQuery(NamedTuple):
    record: PathRecord


class PerfQuery(NamedTuple):
    endpoint: int  # from 1; 0 for the owner of `source`, or else the whole daemon
    source: Address | None


class EndpointQuery(NamedTuple):
    endpoint: int  # from 1
    port: int  # 0 for any


class PerfCounters(NamedTuple):
    """ibacm's counters, in its order. ib_acme has labels for no more than these."""

    errors: int
    resolves: int
    no_data: int
    address_queries: int
    address_cache_hits: int
    route_queries: int
    route_cache_hits: int


class EndpointInfo(NamedTuple):
    guid: int
    port: int
    port_count: int
    pkey: int
    provider: str
    addresses: tuple[str, ...]


def _byte_order(opcode: int) -> Literal["little", "big"]:
    # librdmacm writes a resolve's length in host order; the other operations are big-endian.
    return sys.byteorder if opcode & OPERATION_BITS == RESOLVE else "big"


def message_length(header: bytes) -> int:
    return int.from_bytes(header[_LENGTH], _byte_order(header[1]))


def request_size(stream: bytes) -> int:
    """The size of the request at the head of `stream`, or 0 while it is incomplete."""
    if len(stream) < HEADER.size:
        return 0
    if stream[0] != VERSION or not RESOLVE <= stream[1] & OPERATION_BITS <= EP_QUERY:
        raise Malformed(f"version {stream[0]} or opcode {stream[1]:#x} is unknown")
    size = message_length(stream)
    if not HEADER.size <= size <= MAX_REQUEST:
        raise BadLength(f"a length of {size} is outside {HEADER.size} to {MAX_REQUEST}")
    return size if len(stream) >= size else 0


# Stock clients all send transaction ID 0, so headers take few values.
@lru_cache(maxsize=64)
def _header(opcode: int, status: int, data: bytes, size: int, tid: bytes) -> bytes:
    length = size.to_bytes(2, _byte_order(opcode))
    return HEADER.build(
        version=VERSION, opcode=opcode, status=status, data=data.ljust(3, b"\0"), length=length, tid=tid
    )


def encode_message(
    opcode: int, body: bytes = b"", *, status: int = 0, data: bytes = b"", tid: bytes = bytes(8)
) -> bytes:
    return _header(opcode, status, data, HEADER.size + len(body), tid) + body


@lru_cache(maxsize=64)
def _entry_start(flags: int, kind: int) -> bytes:
    return ENTRY.build(flags=flags, type=kind)[: _INFO.start]


def address_entry(flags: int, address: Address) -> bytes:
    return _entry_start(flags, address.kind) + address.field


def path_entry(flags: int, path: bytes) -> bytes:
    return _entry_start(flags, PATH) + path


def _entries(message: bytes) -> list[Any]:
    """Each whole entry. Callers read its fields by key, which is several times quicker than by attribute."""
    return ENTRY.parse_all(message, HEADER.size)


def decode_request(message: bytes) -> Resolve | SaQuery | PerfQuery | EndpointQuery:
    """Decode one request as `request_size` framed it."""
    entries = _entries(message)
    if message[1] & OPERATION_BITS != RESOLVE:
        return _decode_query(message, entries)
    if entries and entries[0]["type"] == PATH:
        return _decode_path_request(entries[0]["flags"], entries[0]["info"], len(message))

    source = dest = None
    has_hint = False
    for entry in entries:
        flags, kind, info = entry["flags"], entry["type"], entry["info"]
        if kind == PATH:
            has_hint = _is_hint(info)
        if flags & SOURCE:
            if source or not NAME <= kind <= LID:
                raise BadRequest(Status.ESRCADDR if source else Status.ESRCTYPE)
            source = Address.from_field(kind, info)
        if flags & DEST:
            if dest or not NAME <= kind <= LID:
                raise BadRequest(Status.EDESTADDR if dest else Status.EDESTTYPE)
            dest = flags, kind, info
    if dest is None or not (source or dest[1] in IP_SIZES):
        raise BadRequest(Status.EDESTTYPE)
    flags, kind, info = dest
    if kind == GID:
        question = Question(source, dgid=info[:16])
    elif kind == LID:
        question = Question(source, dlid=int.from_bytes(info[:2], "big"))
    else:
        question = Question(source, Address.from_field(kind, info))
    return _resolve(question, flags, kind in IP_SIZES, has_hint)


def _decode_query(message: bytes, entries: list[Any]) -> PerfQuery | EndpointQuery:
    data = HEADER.parse(message).data
    if message[1] & OPERATION_BITS == EP_QUERY:
        return EndpointQuery(data[0], data[1])
    if not entries:
        return PerfQuery(data[1], None)
    return PerfQuery(data[1], _address_in(entries[0])) if entries[0]["flags"] & SOURCE else PerfQuery(0, None)


def _address_in(entry: Any) -> Address:
    return Address.from_field(entry["type"], entry["info"])


def _is_hint(record: bytes) -> bool:
    """For AF_IB addresses, librdmacm fills in the two GIDs and nothing else."""
    return any(record[: DGID.start]) or any(record[SGID.stop :])


def _decode_path_request(flags: int, info: bytes, size: int) -> Resolve | SaQuery:
    record = PathRecord.decode(info)
    if not flags & QUERY_SA:
        return _resolve(question_of(record), flags, not record.paths, _is_hint(info))
    if size != HEADER.size + ENTRY.size:
        raise BadRequest(Status.EINVAL)
    return SaQuery(record)


def _resolve(question: Question, flags: int, fits_librdmacm: bool, has_hint: bool) -> Resolve:
    if not (question.dest.value if question.dest else question.dlid or question.dgid != NO_GID):
        raise BadRequest(Status.EDESTADDR)
    return Resolve(question, bool(flags & NODELAY), fits_librdmacm, has_hint)


def question_of(record: PathRecord) -> Question:
    return Question(None, None, record.sgid, record.dgid, record.slid, record.dlid, record.pkey, record.qos)


def path_reply(request: bytes, path: bytes, chosen_source: Address | None) -> bytes:
    # librdmacm crashes without the source if it gave none; its first release rejects one if it did.
    body = path_entry(FOR_CONNECTION, path) + (address_entry(SOURCE, chosen_source) if chosen_source else b"")
    return encode_message(RESOLVE, body, tid=request[_TID])


def error_reply(request: bytes, status: Status, *, ack: bool = True) -> bytes:
    """ibacm sets ACK on a refusal, but not on a lookup that failed."""
    operation = request[1] & OPERATION_BITS
    asked = request[_DATA]
    data = {RESOLVE: b"", PERF_QUERY: b"\0" + asked[1:2], EP_QUERY: asked[:1]}[operation]
    return encode_message(operation | ACK if ack else operation, status=status, data=data, tid=request[_TID])


def sa_query_reply(request: bytes, status: Status, record: bytes | None = None) -> bytes:
    """The request's own entries come back, with the SA's record in the first if there is one."""
    body = request[HEADER.size :] if record is None else path_entry(_entries(request)[0]["flags"], record)
    return encode_message(RESOLVE | ACK, body, status=status, tid=request[_TID])


def refusal(request: bytes, status: Status) -> bytes:
    """The reply to a request that is invalid, or that no endpoint took."""
    if request[1] == RESOLVE and len(request) >= HEADER.size + ENTRY.size:
        first = ENTRY.parse(request, HEADER.size)
        if first["type"] == PATH and first["flags"] & QUERY_SA:
            return sa_query_reply(request, status)
    return error_reply(request, status)


def perf_reply(request: bytes, counters: Sequence[int]) -> bytes:
    header = HEADER.parse(request)
    body = b"".join(COUNTER.build(value=value) for value in counters)
    return encode_message(PERF_QUERY | ACK, body, data=bytes([len(counters), header.data[1]]), tid=header.tid)


def endpoint_reply(request: bytes, info: EndpointInfo) -> bytes:
    header = HEADER.parse(request)
    provider, *addresses = (
        text.encode().ljust(FIELD_SIZE, b"\0") for text in (info.provider, *info.addresses[:MAX_LISTED_ADDRESSES])
    )
    body = ENDPOINT.build(**info._asdict() | {"provider": provider, "address_count": len(addresses)})
    return encode_message(EP_QUERY | ACK, body + b"".join(addresses), data=header.data[:1], tid=header.tid)


def decode_path_reply(reply: bytes) -> tuple[bytes, Address | None]:
    """The path, and the source if the daemon chose it."""
    path, *others = _entries(reply)
    return path["info"], next((_address_in(entry) for entry in others if entry["type"] != PATH), None)


def decode_counters(reply: bytes) -> PerfCounters:
    offsets = (HEADER.size + n * COUNTER.size for n in range(len(PerfCounters._fields)))
    return PerfCounters(*(COUNTER.parse(reply, at).value for at in offsets))


def decode_endpoint(reply: bytes) -> EndpointInfo:
    raw = ENDPOINT.parse(reply, HEADER.size)
    first = HEADER.size + ENDPOINT.size
    fields = [raw.provider, *(reply[first + n * FIELD_SIZE :][:FIELD_SIZE] for n in range(raw.address_count))]
    provider, *addresses = (field.partition(b"\0")[0].decode(errors="replace") for field in fields)
    return EndpointInfo(raw.guid, raw.port, raw.port_count, raw.pkey, provider, tuple(addresses))
