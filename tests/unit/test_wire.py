"""The formats. The lab and kernel tiers hold them against other implementations; here they meet arbitrary bytes."""

import contextlib
import importlib
import pkgutil
import socket
import struct

import pytest
from construct import Bytes, StreamError
from hypothesis import example, given
from hypothesis import strategies as st
from pyroute2.netlink.rtnl.ifaddrmsg import ifaddrmsg
from pyroute2.netlink.rtnl.ndmsg import ndmsg

import acmd.wire
from acmd.host.verbs.port_facts import rate_code
from acmd.wire import acm, kernel, netlink, rtnetlink
from acmd.wire.address import Address
from acmd.wire.format import Format, Malformed
from acmd.wire.ib import RATE_GBPS
from acmd.wire.path import PathRecord
from acmd.wire.peer import decode_peer_message
from acmd.wire.question import Qos, Question
from acmd.wire.sa import Method, SaMad, path_query
from acmd.wire.text import printable

FORMATS = {
    f"{module.name}.{name}": value
    for module in pkgutil.iter_modules(acmd.wire.__path__)
    for name, value in vars(importlib.import_module(f"acmd.wire.{module.name}")).items()
    if isinstance(value, Format)
}
GID_A, GID_B = bytes(range(1, 17)), bytes(range(17, 33))


@given(st.sampled_from(sorted(FORMATS)), st.binary(min_size=256, max_size=256))
def test_compiled_formats_agree_with_interpreted_ones(name, data):
    form = FORMATS[name]
    parsed = form.parse(data)
    assert parsed == form.declared.parse(data) == form.declared.compile().parse(data)
    assert form.build(**parsed) == form.declared.compile().build(parsed) == data[: form.size]
    with pytest.raises(Malformed):
        form.parse(data[: form.size - 1])


def test_a_field_of_the_wrong_size_is_not_built():
    form = Format("tid" / Bytes(8))
    for _ in range(100):  # It is compiled on the way.
        with pytest.raises((ValueError, StreamError)):
            form.build(tid=b"short")


def test_path_record_fields_lie_where_the_specification_puts_them():
    tail = bytes.fromhex("0007 0009 0abcde3f 11 81 8001 1235 85 90 92 02 000000000000")
    data = bytes.fromhex("0000000001061d2f") + GID_A + GID_B + tail
    record = PathRecord.decode(data)
    assert record == PathRecord(
        GID_A, GID_B, 7, 9, 0x8001, 5, 0x85, 0x90, 0x92, True, 1, 0x1061D2F, 0x123, 0x11, 0xABCDE, 0x3F, 2
    )
    assert (record.mtu_bytes, record.rate_gbps, round(record.lifetime_s, 2)) == (4096, 100, 1.07)
    assert record.encode() == data


def test_component_masks():
    assert PathRecord(GID_A, GID_B, slid=1, pkey=0xFFFF).mask == 0x202C
    assert path_query(PathRecord(sgid=GID_B, pkey=0xFFFF), method=Method.GET_TABLE).mask == 0x3808
    assert PathRecord(service_id=1, mtu=0x84, rate=3).mask == 0b11 | 0b11 << 16 | 1 << 19


@pytest.mark.parametrize(
    ("width", "speed", "gbps"), [(2, 1, 10), (2, 16, 56), (16, 64, 100), (2, 128, 400), (2, 256, 800), (4, 256, 1600)]
)
def test_link_rates(width, speed, gbps):
    assert RATE_GBPS[rate_code(width, speed)] == gbps


entries = st.builds(
    lambda flags, kind, info: struct.pack("=IHH64s", flags, kind, 0, info),
    st.sampled_from([0, 1, 2, 3, acm.DEST | acm.NODELAY, acm.QUERY_SA]),
    st.sampled_from([0, 1, 2, 3, 4, 5, 16, 99]),
    st.binary(max_size=64),
)
KINDS_OF_REQUEST = {1: (acm.Resolve, acm.SaQuery), 2: acm.PerfQuery, 3: acm.EndpointQuery}


@given(st.sampled_from([1, 2, 3, 0x81]), st.lists(entries, max_size=7), st.binary(max_size=71))
def test_any_framed_request_is_decoded_or_refused(opcode, body, tail):
    message = acm.encode_message(opcode, b"".join(body) + tail, tid=b"12345678")
    assert acm.request_size(message + b"next") == len(message)
    assert acm.request_size(message[:-1]) == 0
    try:
        assert isinstance(acm.decode_request(message), KINDS_OF_REQUEST[opcode & acm.OPERATION_BITS])
    except acm.BadRequest as error:
        reply = acm.refusal(message, error.status)
        assert (acm.message_length(reply), reply[2], reply[8:16]) == (len(reply), error.status, b"12345678")


@pytest.mark.parametrize(("kind", "size"), [(2, 4), (3, 16)])
@given(st.booleans(), st.booleans(), st.binary(min_size=128, max_size=128), st.binary(max_size=71))
def test_a_request_for_an_ip_address_ignores_the_bytes_after_it(kind, size, has_source, nodelay, fields, tail):
    source, dest = fields[:64], fields[64:]
    body = struct.pack("=IHH64s", acm.SOURCE, kind, 7, source) if has_source else b""
    body += struct.pack("=IHH64s", acm.DEST | acm.NODELAY * nodelay, kind, 7, dest)
    question = Question(Address(kind, source[:size]) if has_source else None, Address(kind, dest[:size]))
    assert acm.decode_request(acm.encode_message(acm.RESOLVE, body + tail)) == acm.Resolve(question, nodelay, True)


def test_entries_are_built_as_c_lays_them_out():
    assert acm.address_entry(acm.DEST, Address.parse("10.0.0.2")) == struct.pack("=IHH64s", 2, 2, 0, b"\x0a\0\0\2")
    assert acm.path_entry(acm.QUERY_SA, GID_A * 4) == struct.pack("=IHH64s", 1 << 31, 16, 0, GID_A * 4)


@given(st.binary(max_size=300), st.sampled_from([b"", b"\1\3\2\x81", b"\1\x2c\1\1\0\0\0\1"]))
@example(bytes(66), b"")
def test_decoders_raise_only_malformed(data, start):
    def from_kernel(kind):
        return lambda data: kernel.decode_kernel_request(netlink.Message(kind, 1, 0, data).encode())

    others = SaMad.decode, decode_peer_message, lambda data: list(netlink.messages(data))
    for decode in (from_kernel(kernel.RESOLVE), from_kernel(kernel.IP_RESOLVE), *others):
        with contextlib.suppress(Malformed):
            assert decode(start + data) is not None


@given(st.binary(min_size=64, max_size=64))
def test_a_path_request_asks_what_its_record_says(data):
    record = data[:40] + b"\0\7" + data[42:]
    service, dgid, sgid, dlid, slid, tclass, count, pkey, qos_and_sl = struct.unpack(">Q16s16sHH4xBBHH10x", record)
    qos = Qos(service or None, qos_and_sl >> 4 or None, tclass or None)
    request = acm.decode_request(acm.encode_message(acm.RESOLVE, acm.path_entry(0, record)))
    assert request.question == Question(None, None, sgid, dgid, slid, dlid, pkey, qos)
    assert request.fits_librdmacm == (count & 0x7F == 0)


def kernel_request(path_use, *attributes):
    payload = struct.pack("=64sBBH", b"mlx5_0\0junk", 2, path_use, 0xFFFF)
    return netlink.Message(0x1000, 1, 77, payload + b"".join(netlink.attribute(*each) for each in attributes)).encode()


def test_kernel_request_keeps_every_field():
    numbers = [
        (0x2003, struct.pack("=Q", 5)),
        (0x2006, b"\7"),
        (0x2007, struct.pack("=H", 0x8001)),
        (0x2008, struct.pack("=H", 6)),
    ]
    wanted = kernel.decode_kernel_request(
        kernel_request(1, (0x2004, GID_A), (0x2005, GID_B), *numbers, (99, b"optional"))
    )
    question = wanted.question
    assert (question.dgid, question.sgid, question.pkey, question.port) == (GID_A, GID_B, 0x8001, ("mlx5_0", 2))
    assert (question.qos, wanted.flags) == (Qos(5, 6, 7), 0x0A)


def test_kernel_request_means_the_same_in_any_order():
    attributes = [(0x2003, struct.pack("=Q", 5)), (0x2004, GID_A), (0x2005, GID_B), (0x2007, b"\1\1"), (0x2006, b"\7")]
    usual = kernel.decode_kernel_request(kernel_request(0, *attributes))
    assert usual == kernel.decode_kernel_request(kernel_request(0, *reversed(attributes)))


@pytest.mark.parametrize(
    "message",
    [
        kernel_request(0),
        kernel_request(3, (0x2004, GID_A)),
        kernel_request(0, (0x2004, GID_A), (0x2063, b"")),
        kernel_request(0, (0x2004, b"x")),
    ],
)
def test_unknown_or_incomplete_kernel_request(message):
    with pytest.raises(Malformed):
        kernel.decode_kernel_request(message)


def from_pyroute2(message, kind, attributes, **fields):
    message.update(fields)
    message["header"]["type"], message["attrs"] = kind, attributes
    message.encode()
    return next(netlink.messages(bytes(message.data)))


def test_point_to_point_address_is_the_local_one():
    attributes = [("IFA_ADDRESS", "10.0.0.2"), ("IFA_LOCAL", "10.0.0.1")]
    message = from_pyroute2(ifaddrmsg(), 20, attributes, family=socket.AF_INET, prefixlen=32, index=4)
    assert rtnetlink.decode_address(message) == ((4, Address.parse("10.0.0.1"), 32, None), True)


def test_ethernet_neighbour_has_no_gid():
    attributes = [("NDA_DST", "2001:2::1"), ("NDA_LLADDR", "02:00:00:00:00:01"), ("NDA_CACHEINFO", {"ndm_used": 1})]
    message = from_pyroute2(ndmsg(), 28, attributes, family=socket.AF_INET6, ifindex=3, state=2)
    assert rtnetlink.decode_neighbour(message.encode())[:3] == (3, Address.parse("2001:2::1").value, None)


def test_control_characters_become_escapes():
    assert printable("a\n\x1b[31mé\u202e") == "a\\n\\x1b[31mé\\u202e"
