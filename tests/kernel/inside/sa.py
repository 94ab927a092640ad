"""usage: sa.py DEVICE

The subnet administrator: a umad agent for ClassPortInfo, paths (single, or a table by RMPP) and multicast joins.
A port's LID is the last group of its GID, up to HIGHEST_LID.

A path's SL says who asked for it: 1 for a single query from QP1, which is how the kernel asks, and 2 for
acmd's own queue pair or its tables. With QoS on, the low three bits of the service ID are added to 8 instead.

Each line of input is answered with one of JSON:
    take      gives the path queries seen since the last "take" or "reset"
    reset     forgets them, and goes back to DEFAULTS
    {...}     changes these settings
"""

import ctypes
import json
import select
import struct
import sys

HIGHEST_LID = 200
GID_PREFIX = bytes.fromhex("fe80 0000 0000 0000 0002 0000 0000")
GET, SET, GET_TABLE, DELETE = 0x01, 0x02, 0x12, 0x15
RESPONSES = {GET: 0x81, SET: 0x81, GET_TABLE: 0x92, DELETE: 0x95}
CLASS_PORT_INFO, PATH_RECORD, MEMBER_RECORD = 0x01, 0x35, 0x38
UNSUPPORTED, NO_RECORDS = 0x000C, 0x0300
SA_HEADER_SIZE, MAD_SIZE = 56, 256
MTU_RATE_LIFETIME = 0x84, 0x87, 0x8E

DEFAULTS = {"qos": False, "ignore": []}

settings = dict(DEFAULTS)
queries = []
multicast_lids = {}


def path(question, dlid, slid, sl):
    record = bytearray(question[:64])
    record[8:24] = GID_PREFIX + dlid.to_bytes(2, "big")
    if not any(record[24:40]):
        record[24:40] = GID_PREFIX + slid.to_bytes(2, "big")
    if settings["qos"]:
        sl = 8 + (record[7] & 7)
    pkey = int.from_bytes(record[50:52], "big") or 0xFFFF
    struct.pack_into(">HH", record, 40, dlid, slid)
    struct.pack_into(">BHHBBB", record, 49, 0x80, pkey, sl, *MTU_RATE_LIFETIME)
    return record


def answer_path(method, question, qpn, slid):
    asker = "kernel" if qpn == 1 and method == GET else "acmd"
    dlid = int.from_bytes(question[40:42], "big") or int.from_bytes(question[22:24], "big")
    queries.append({"asker": asker, "slid": slid, "dlid": dlid, "record": question[:64].hex()})
    if asker in settings["ignore"]:
        return None
    sl = 1 if asker == "kernel" else 2
    if method == GET_TABLE:
        return 0, b"".join(path(question, lid, slid, sl) for lid in ([dlid] if dlid else range(1, HIGHEST_LID + 1)))
    return (0, path(question, dlid, slid, sl)) if 0 < dlid <= HIGHEST_LID else (NO_RECORDS, b"")


def answer_join(record):
    mlid = multicast_lids.setdefault(bytes(record[:16]), 0xC000 + len(multicast_lids))
    qkey = int.from_bytes(record[32:36], "big") or 0xB1B
    pkey = int.from_bytes(record[40:42], "big") or 0xFFFF
    mtu, rate, lifetime = MTU_RATE_LIFETIME
    struct.pack_into(">IHBBHBB", record, 32, qkey, mlid, mtu, 0, pkey, rate, lifetime)
    return 0, record


def answer(mad, qpn, slid):
    method, attribute, question = mad[3], int.from_bytes(mad[16:18], "big"), bytearray(mad[SA_HEADER_SIZE:])
    if attribute == PATH_RECORD:
        outcome = answer_path(method, question, qpn, slid)
    elif attribute == MEMBER_RECORD and method != GET_TABLE:
        outcome = answer_join(question)
    elif attribute == CLASS_PORT_INFO:
        outcome = 0, struct.pack(">BBHI", 1, 2, 0x0200, settings["qos"] << 6 | 18)
    else:
        outcome = UNSUPPORTED, b""
    if outcome is None:
        return None
    status, records = outcome
    header = bytearray(mad[:SA_HEADER_SIZE])
    struct.pack_into(">BH", header, 3, RESPONSES[method], status)
    if method != GET_TABLE:
        return bytes(header + records).ljust(MAD_SIZE, b"\0")
    struct.pack_into(">BBB", header, 24, 1, 1, 1)  # RMPP version, DATA, active: the kernel cuts it into segments
    struct.pack_into(">H", header, 44, 64 // 8)
    return bytes(header + records)


def obey(line):
    if line not in ("take", "reset"):
        return settings.update(json.loads(line))
    taken = queries.copy()
    queries.clear()
    return taken if line == "take" else settings.update(DEFAULTS)


def main():
    umad = ctypes.CDLL("libibumad.so.3")
    port = umad.umad_open_port(sys.argv[1].encode(), 1)
    agent = umad.umad_register(port, 3, 2, 1, (ctypes.c_long * 2)(sum(1 << method for method in RESPONSES)))
    assert port >= 0 and agent >= 0, (port, agent)
    address_size = umad.umad_size()
    while True:
        if sys.stdin in select.select([sys.stdin, port], [], [])[0]:
            print(json.dumps(obey(sys.stdin.readline().strip())), flush=True)
            continue
        request = ctypes.create_string_buffer(address_size + MAD_SIZE)
        if umad.umad_recv(port, request, ctypes.byref(ctypes.c_int(MAD_SIZE)), 0) < 0 or umad.umad_status(request):
            continue
        qpn, _, slid = struct.unpack_from(">IIH", request, 20)
        if mad := answer(request.raw[address_size:], qpn, slid):
            reply = ctypes.create_string_buffer(request.raw[:address_size] + mad)
            struct.pack_into(">I", reply, 24, 0x80010000)  # the rest of the address is the sender's
            umad.umad_send(port, agent, reply, len(mad), 0, 0)


main()
