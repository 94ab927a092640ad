"""usage: sa.py DEVICE

The subnet administrator: a umad agent for ClassPortInfo, paths (single, or a table by RMPP) and multicast joins.
All ports are on one switch, whose LinkRecords and SwitchInfoRecord it gives too.
A port's usual LID is the last group of its GID.

A path's SL says who asked for it: 1 for a single query from QP1, which is how the kernel asks, and 2 for
acmd's own queue pair or its tables. Under a QoS policy, the low three bits of the service ID are added to 8 instead.
A query that demands another SL gets it, unless there is a policy.

Each line of input is answered with one of JSON:
    take      gives the path queries seen since the last "take" or "reset"
    groups    gives the LIDs of each multicast group's members, by MGID
    reset     forgets the path queries, and goes back to DEFAULTS
    {...}     changes these settings
"""

import ctypes
import heapq
import json
import select
import socket
import struct
import sys
import time

GID_PREFIX = bytes.fromhex("fe80 0000 0000 0000 0002 0000 0000")
GET = 0x01
SET = 0x02
GET_TABLE = 0x12
DELETE = 0x15
RESPONSES = {GET: 0x81, SET: 0x81, GET_TABLE: 0x92, DELETE: 0x95}
CLASS_PORT_INFO = 0x01
SWITCH_INFO_RECORD = 0x14
LINK_RECORD = 0x20
PATH_RECORD = 0x35
MEMBER_RECORD = 0x38
UNSUPPORTED = 0x000C
NO_RECORDS = 0x0300
MAD_SIZE = 256
FIRST_MULTICAST_LID = 0xC000
SA_HEADER = struct.Struct(">3xB12xH30xQ")  # method, attribute and component mask
# A PathRecord as its start, the last two bytes of the DGID, the SGID, DLID, SLID and hop limit, and its end.
PATH = struct.Struct(">22sH16sHHI16s")
MTU_RATE_LIFETIME = 0x84, 0x87, 0x8E

SWITCH_LID = 0xB000
QOS_CLASS_BIT = 1 << 14
SL_BIT = 1 << 15
DEFAULTS = {
    "ports": 200,
    "mtu_code": 4,  # of every path; the adapters have 5
    "qos": False,
    "policy": False,  # It needs "qos".
    "class_sl": None,  # with a policy, the SL for a query that names a QoS class, as OpenSM's `qos-class: 0-7` matches
    "ignore": [],  # the askers that get no path
    "delay_s": 0,  # for all but multicast groups, on which IPoIB depends
    "moved": {},  # the LID that a port has now, by its usual one
    "planted": {},  # the same, but untrue, and told only to acmd
    "grh": [],  # the usual LIDs of the ports that require a GRH: paths from and to them get a hop limit
    "outside": [],  # the usual LIDs of the ports that are in the default partition only
}

settings = dict(DEFAULTS)
queries = []
replies = []  # a heap, by the time at which each is due
groups = {}


def paths(question, ports, slid, sl, lids):
    """The records are built from common parts. Each then costs far less than a whole query, as in OpenSM."""
    sgid = bytes(question[24:40]) if any(question[24:40]) else GID_PREFIX + slid.to_bytes(2, "big")
    head = bytes(question[:8]) + GID_PREFIX
    middle = struct.pack(">BHHBBB", 0x80, pkey_in(question), sl, 0x80 | settings["mtu_code"], *MTU_RATE_LIFETIME[1:])
    tail = bytes(question[48:49] + middle + question[57:64])
    with_grh = set(ports if int.from_bytes(sgid[14:], "big") in settings["grh"] else settings["grh"])
    moved = {int(port): lid for port, lid in lids.items()}
    return b"".join(
        [PATH.pack(head, port, sgid, moved.get(port, port), slid, 2 * (port in with_grh), tail) for port in ports]
    )


def pkey_in(question):
    return int.from_bytes(question[50:52], "big") or 0xFFFF


def sl_for(asker, question, mask):
    if not settings["policy"]:
        return 1 if asker == "kernel" else 2
    if mask & QOS_CLASS_BIT and settings["class_sl"] is not None:
        return settings["class_sl"]
    return 8 + (question[7] & 7)


def answer_path(method, question, mask, qpn, slid):
    asker = "kernel" if qpn == 1 and method == GET else "acmd"
    dlid = int.from_bytes(question[40:42], "big") or int.from_bytes(question[22:24], "big")
    queries.append({"asker": asker, "slid": slid, "dlid": dlid, "mask": mask, "record": question[:64].hex()})
    if asker in settings["ignore"]:
        return None
    lids = settings["moved"] | (settings["planted"] if asker == "acmd" else {})
    outside = settings["outside"] if pkey_in(question) & 0x7FFF != 0x7FFF else []
    wanted = range(1, settings["ports"] + 1) if method == GET_TABLE and not dlid else [dlid]
    ports = [port for port in wanted if 0 < port <= settings["ports"] and port not in outside]
    sl = sl_for(asker, question, mask)
    if mask & SL_BIT and sl != question[53] & 0xF:
        ports = [] if settings["policy"] else ports
        sl = question[53] & 0xF
    records = paths(question, ports, slid, sl, lids)
    return (0 if records or method == GET_TABLE else NO_RECORDS), records


def answer_membership(method, record, slid):
    """Any MGID names a group, which keeps its MLID for good and has the Q_Key and P_Key that a member asks for."""
    mgid = socket.inet_ntop(socket.AF_INET6, record[:16])
    group = groups.setdefault(mgid, {"mlid": FIRST_MULTICAST_LID + len(groups), "members": []})
    if method == SET:
        group["members"] = sorted({*group["members"], slid})
    elif method == DELETE:
        group["members"] = sorted({*group["members"]} - {slid})
    elif any(record[16:32]) and slid not in group["members"]:  # A Get that names a port asks whether it is a member.
        return NO_RECORDS, b""
    qkey = int.from_bytes(record[32:36], "big") or 0xB1B
    pkey = int.from_bytes(record[40:42], "big") or 0xFFFF
    mtu, rate, lifetime = MTU_RATE_LIFETIME
    struct.pack_into(">IHBBHBB", record, 32, qkey, group["mlid"], mtu, 0, pkey, rate, lifetime)
    return 0, record


def answer(mad, qpn, slid):
    method, attribute, mask = SA_HEADER.unpack_from(mad)
    question = bytearray(mad[SA_HEADER.size :])
    if attribute == PATH_RECORD:
        outcome = answer_path(method, question, mask, qpn, slid)
    elif attribute == MEMBER_RECORD and method != GET_TABLE:
        outcome = answer_membership(method, question, slid)
    elif attribute == LINK_RECORD:
        outcome = 0, bytes(question[:2]) + struct.pack(">BBH", 1, 1, SWITCH_LID)
    elif attribute == SWITCH_INFO_RECORD:
        outcome = 0, struct.pack(">H8xH", SWITCH_LID, settings["ports"])
    elif attribute == CLASS_PORT_INFO:
        outcome = 0, struct.pack(">BBHI", 1, 2, 0x0200, settings["qos"] << 6 | 18)
    else:
        outcome = UNSUPPORTED, b""
    if outcome is None:
        return None
    status, records = outcome
    header = bytearray(mad[: SA_HEADER.size])
    struct.pack_into(">BH", header, 3, RESPONSES[method], status)
    if method != GET_TABLE:
        return bytes(header + records).ljust(MAD_SIZE, b"\0")
    struct.pack_into(">BBB", header, 24, 1, 1, 1)  # RMPP version, DATA, active: the kernel cuts it into segments
    struct.pack_into(">H", header, 44, 64 // 8)
    return bytes(header + records)


def obey(line):
    if line == "groups":
        return {mgid: group["members"] for mgid, group in groups.items()}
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
        while replies and replies[0][0] <= time.monotonic():
            reply = heapq.heappop(replies)[1]
            umad.umad_send(port, agent, ctypes.create_string_buffer(reply), len(reply) - address_size, 0, 0)
        timeout_s = max(0, replies[0][0] - time.monotonic()) if replies else None
        if sys.stdin in select.select([sys.stdin, port], [], [], timeout_s)[0]:
            print(json.dumps(obey(sys.stdin.readline().strip())), flush=True)
            continue
        request = ctypes.create_string_buffer(address_size + MAD_SIZE)
        if umad.umad_recv(port, request, ctypes.byref(ctypes.c_int(MAD_SIZE)), 0) < 0 or umad.umad_status(request):
            continue
        qpn, _, slid = struct.unpack_from(">IIH", request, 20)
        question = request.raw[address_size:]
        if mad := answer(question, qpn, slid):
            address = bytearray(request.raw[:address_size])
            struct.pack_into(">I", address, 24, 0x80010000)  # the rest of the address is the sender's
            delay_s = settings["delay_s"] if SA_HEADER.unpack_from(question)[1] != MEMBER_RECORD else 0
            heapq.heappush(replies, (time.monotonic() + delay_s, bytes(address) + mad))


main()
