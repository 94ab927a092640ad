"""Call rdma_getaddrinfo in stock librdmacm, and print each result as a JSON line. Run as a script on a lab host."""

import argparse
import ctypes
import json
import socket
import struct

RAI_NUMERICHOST = 2
RAI_NOROUTE = 4
RAI_FAMILY = 8
# librdmacm's own flag, missing from its header: skip name resolution, and route the addresses in the hints.
RAI_ROUTEONLY = 0x01000000
AF_IB = 27
RDMA_PS_TCP = 0x106
RDMA_PS_IB = 0x13F
IBV_QPT_RC = 2
SERVICE_PORT = 7471


class AddrInfo(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in ("flags", "family", "qp_type", "port_space", "src_len", "dst_len")),
        *((name, ctypes.c_char_p) for name in ("src", "dst", "src_name", "dst_name")),
        ("route_len", ctypes.c_size_t),
        ("route", ctypes.c_void_p),
        ("connect_len", ctypes.c_size_t),
        ("connect", ctypes.c_void_p),
        ("next", ctypes.c_void_p),
    )

    def contents_of(self, name: str) -> bytes:
        pointer = ctypes.c_void_p.from_buffer(self, getattr(AddrInfo, name).offset)
        return ctypes.string_at(pointer, getattr(self, f"{name}_len"))


def sockaddr_in(ip: str, port: int = 0) -> bytes:
    return struct.pack("=HH4s8x", socket.AF_INET, socket.htons(port), socket.inet_aton(ip))


def print_results(node: str, source: str, flags: int, family: int) -> None:
    hints = AddrInfo(flags, family, IBV_QPT_RC, RDMA_PS_IB if family == AF_IB else RDMA_PS_TCP)
    name = node.encode()
    service = str(SERVICE_PORT).encode()
    if source:
        hints.src = sockaddr_in(source)
        hints.src_len = 16
    if flags & RAI_ROUTEONLY:  # as rdma_resolve_route calls it
        hints.dst = sockaddr_in(node, SERVICE_PORT)
        hints.dst_len = 16
        name = None
        service = None
    found = ctypes.POINTER(AddrInfo)()
    library = ctypes.CDLL("librdmacm.so.1")
    print(json.dumps({"returned": library.rdma_getaddrinfo(name, service, ctypes.byref(hints), ctypes.byref(found))}))
    while found:
        info = found.contents
        parts = {part: info.contents_of(part).hex() for part in ("src", "dst", "route", "connect")}
        print(json.dumps({"family": info.family, "route_len": info.route_len, **parts}))
        found = ctypes.cast(info.next, ctypes.POINTER(AddrInfo))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("node")
    parser.add_argument("--source", default="")
    parser.add_argument("--flags", type=int, default=0)
    parser.add_argument("--family", type=int, default=0)
    print_results(**vars(parser.parse_args()))
