"""The cases: one list for each start of the daemon, run in this order."""

from collections.abc import Mapping

from tests.lab.client import (
    DEST,
    EDESTADDR,
    EDESTTYPE,
    EINVAL,
    ENODATA,
    EP_QUERY,
    ESRCADDR,
    ESRCTYPE,
    ETIMEDOUT,
    NODELAY,
    PERF_QUERY,
    QUERY_SA,
    SOURCE,
    dst,
    entry,
    path,
    query,
    resolve,
    src,
)
from tests.lab.conformance import views
from tests.lab.conformance.kinds import Program, Raw, acme, rdmacm
from tests.lab.fabric.nodes import node_gid, node_ip, node_ip6, node_name
from tests.lab.getaddrinfo import RAI_NOROUTE, RAI_NUMERICHOST
from tests.lab.programs import AS_AF_IB

NODES = 16
HOST = 1
ABSENT = 999
PEERS = (2, 3, 4)  # nodes 5 and up run no daemon
BLUE = 0x8123
BLUE_NODES = (1, 2, 5)
MY_NAME = node_name(HOST)
MY_IP = node_ip(HOST)
MY_IP6 = node_ip6(HOST)
FOUND = "Path information"
ROUTE = '"route_len": 72'
NO_ROUTE = '"route_len": 0'

Lids = Mapping[int, int]
Cases = list[Raw | Program]


def blue_name(node: int) -> str:
    return f"{node_name(node)}-blue"


def blue_ip(node: int) -> str:
    return f"198.19.0.{node}"


def plain(lid: Lids) -> Cases:
    return [
        Raw("ipv4", resolve(src(MY_IP), dst(node_ip(2)))),
        Raw("ipv4-no-source", resolve(dst(node_ip(3)))),
        Raw("ipv4-destination-first", resolve(dst(node_ip(2)), src(MY_IP))),
        Raw("ipv4-twice-on-a-connection", [resolve(dst(node_ip(2)), tid=tid) for tid in (1, 2**64 - 1)]),
        Raw("ipv6", resolve(src(MY_IP6), dst(node_ip6(2)))),
        Raw("ipv6-no-source", resolve(dst(node_ip6(3)))),
        Raw("name", resolve(src(MY_NAME), dst(node_name(2)))),
        Raw("name-upper-case", resolve(src(MY_NAME.upper()), dst(node_name(3).upper()))),
        Raw("name-from-ipv4-source", resolve(src(MY_IP), dst(node_name(4)))),
        Raw("name-no-source", resolve(dst(node_name(2))), EDESTTYPE),
        Raw("gid", resolve(path(dgid=5, sgid=HOST))),
        Raw("gid-no-source", resolve(path(dgid=6))),
        Raw(
            "gid-service-id",
            resolve(path(SOURCE | DEST, dgid=7, sgid=HOST, pkey=0xFFFF, service_id=0x1061D2F)),
            view=views.without_service_id,
        ),
        Raw("lid", resolve(path(dlid=lid[8], slid=lid[HOST]))),
        Raw("lid-no-source", resolve(path(dlid=lid[9]))),
        Raw("lid-and-gid", resolve(path(dlid=lid[10], dgid=10))),
        Raw("loopback-ipv4", resolve(src(MY_IP), dst(MY_IP))),
        Raw("loopback-ipv6-no-source", resolve(dst(MY_IP6))),
        Raw("loopback-name", resolve(src(MY_NAME), dst(MY_NAME))),
        Raw("loopback-gid", resolve(path(dgid=HOST, sgid=HOST))),
        Raw("query-sa-gid", resolve(path(QUERY_SA, dgid=5, sgid=HOST))),
        Raw("query-sa-lid-service-id", resolve(path(QUERY_SA, dlid=lid[5], slid=lid[HOST], service_id=0x1061D2F))),
        Raw("query-sa-foreign-source", resolve(path(QUERY_SA, dgid=5, sgid=2)), ESRCADDR),
        Raw("query-sa-two-entries", resolve(path(QUERY_SA, dgid=5, sgid=HOST), dst(node_ip(2))), EINVAL),
        Raw("nodelay-warm", [resolve(dst(node_ip(2))), resolve(dst(node_ip(2), NODELAY))]),
        Raw(
            "nodelay-cold-ipv4", [resolve(dst(node_ip(4), flags)) for flags in (NODELAY, 0)], view=views.early_or_nodata
        ),
        Raw("nodelay-cold-gid", [resolve(path(flags, dgid=11)) for flags in (NODELAY, 0)], view=views.early_or_nodata),
        Raw("nodelay-unknown-gid", resolve(path(NODELAY, dgid=ABSENT + 1)), ENODATA),
        Raw("unknown-source-ipv4", resolve(src(node_ip(ABSENT)), dst(node_ip(2))), ESRCADDR),
        Raw("unknown-source-name", resolve(src("nobody"), dst(node_name(2))), ESRCADDR),
        Raw("unknown-source-gid", resolve(path(dgid=5, sgid=2)), ESRCADDR),
        Raw("unknown-source-lid", resolve(path(dlid=lid[5], slid=lid[2])), ESRCADDR),
        Raw("unknown-source-by-routing", resolve(dst("127.0.0.1")), ESRCADDR),
        # ibacm hands on the SA's status byte as if it were an ACM status.
        Raw("unknown-gid", resolve(path(dgid=ABSENT)), None, views.refusal),
        Raw("unknown-lid", resolve(path(dlid=ABSENT)), None, views.refusal),
        Raw("query-sa-unknown-gid", resolve(path(QUERY_SA, dgid=ABSENT, sgid=HOST)), None, views.refusal),
        # ibacm hands on connect()'s errno, ENETUNREACH, as the status.
        Raw("unroutable-ipv4", resolve(dst("198.19.255.1")), None, views.refusal),
        # ibacm picks its branch by the uninitialised bytes after the header.
        Raw("header-only", resolve(), None, views.refusal),
        Raw("bad-source-type", resolve(entry(SOURCE, 0x77), dst(node_ip(2))), ESRCTYPE),
        Raw("bad-destination-type", resolve(src(MY_IP), entry(DEST, 0x77)), EDESTTYPE),
        Raw("zero-destination-type", resolve(src(MY_IP), entry(DEST, 0)), EDESTTYPE),
        Raw("two-sources", resolve(src(MY_IP), src(MY_NAME), dst(node_ip(2))), ESRCADDR),
        Raw("two-destinations", resolve(src(MY_IP), dst(node_ip(2)), dst(node_ip(3))), EDESTADDR),
        Raw("no-destination", resolve(src(MY_IP)), EDESTTYPE),
        Raw("path-no-destination", resolve(path(sgid=HOST)), EDESTADDR),
        Raw("bad-version-closes", resolve(dst(node_ip(2)), version=2), None),
        Raw("bad-opcode-closes", query(9), None),
        Raw("perf", query(PERF_QUERY), view=views.without_counters),
        Raw("perf-endpoint-1", query(PERF_QUERY, [0, 1]), view=views.without_counters),
        Raw("perf-endpoint-absent", query(PERF_QUERY, [0, 9]), ESRCADDR),
        Raw("perf-by-address", query(PERF_QUERY, body=src(MY_IP)), view=views.without_counters),
        Raw("perf-by-unknown-name", query(PERF_QUERY, body=src("nobody")), ESRCADDR),
        Raw("endpoint-1-any-port", query(EP_QUERY, [1, 0]), view=views.without_provider),
        Raw("endpoint-1-port-2", query(EP_QUERY, [1, 2]), EINVAL),
        Raw("endpoint-absent", query(EP_QUERY, [2, 1]), EINVAL),
        # Byte for byte what the real clients send: no transaction id, and from librdmacm no path count.
        Raw("as-librdmacm-ipv4", resolve(dst(node_ip(2)), tid=0)),
        Raw("as-librdmacm-route-hint", resolve(src(MY_IP), dst(node_ip(2)), path(pkey=0xFFFF, numpath=0), tid=0)),
        Raw("as-librdmacm-af-ib", resolve(path(dgid=12, numpath=0), tid=0)),
        Raw("as-ib_acme-gid", resolve(path(dgid=13), tid=0)),
        Raw("as-ib_acme-endpoint", query(EP_QUERY, [1, 1], tid=0), view=views.without_provider),
        acme("ipv4", f"-f i -d {node_ip(2)}", FOUND),
        acme("ipv6-verified", f"-f i -s {MY_IP6} -d {node_ip6(2)} -v", "verification: success"),
        acme("names", f"-f n -s {MY_NAME} -d node[00002-00004]", FOUND),
        acme("gid-verified", f"-f g -d {node_gid(14)} -v", "verification: success"),
        acme("lid-repeated", f"-f l -s {lid[HOST]} -d {lid[15]} -C 20", FOUND),
        acme("loopback-cached-only", f"-f i -d {MY_IP} -c", FOUND),
        acme("unknown-source", f"-f i -s {node_ip(ABSENT)} -d {node_ip(2)}", "Cannot assign requested address"),
        acme("unknown-gid", f"-f g -d {node_gid(ABSENT)}", "failed", views.without_reason_text),
        acme("endpoints", "-e", MY_NAME, views.without_provider_text),
        acme("counters-by-column", "-P col", "Resolve Count", views.without_counters_text),
        acme("counters-of-all", "-P all", "Resolve Count", views.without_counters_text),
        acme("counters-by-address", f"-P s -s {MY_IP}", "Resolve Count", views.without_counters_text),
        rdmacm("ipv4", ROUTE, node_ip(2)),
        rdmacm("ipv4-from-source", ROUTE, node_ip(3), source=MY_IP),
        rdmacm("ipv6", ROUTE, node_ip6(2)),
        rdmacm("af-ib", ROUTE, node_gid(16), **AS_AF_IB),
        rdmacm("loopback-numeric", ROUTE, MY_IP, flags=RAI_NUMERICHOST),
    ]


def unanswered(lid: Lids) -> Cases:
    """These end by the daemon's timeout, so they have a short one. No other case waits for a timeout."""
    return [
        Raw("unknown-ipv4", resolve(src(MY_IP), dst(node_ip(ABSENT))), ETIMEDOUT),
        Raw("unknown-name", resolve(src(MY_NAME), dst("nobody")), ETIMEDOUT),
        rdmacm("unknown-no-route", NO_ROUTE, node_ip(ABSENT + 1), flags=RAI_NOROUTE),
    ]


def partitioned(lid: Lids) -> Cases:
    """A path request without a P_Key is left out here: ibacm serves it from the partition it opened last."""
    return [
        Raw("partition-ipv4", resolve(src(blue_ip(HOST)), dst(blue_ip(2)))),
        Raw("partition-gid-in-each", [resolve(path(dgid=5, pkey=pkey)) for pkey in (BLUE, 0xFFFF, BLUE & 0x7FFF)]),
        Raw("partition-not-ours", resolve(path(dgid=5, pkey=0x8456)), ESRCADDR),
        Raw("partition-not-theirs", resolve(path(dgid=6, pkey=BLUE)), None, views.refusal),  # the SA's status again
        # ibacm takes the endpoint index for a port number too, and so finds no second endpoint.
        Raw("partition-perf-endpoint-2", query(PERF_QUERY, [0, 2]), ESRCADDR, views.well_formed),
        acme("partition-name", f"-f n -s {blue_name(HOST)} -d {blue_name(2)} -v", f"pkey: {BLUE:#x}"),
        acme("partition-endpoints", "-e", blue_name(HOST), views.without_provider_text),
    ]


def preloaded(lid: Lids) -> Cases:
    return [
        Raw("hosts-file-ipv4", resolve(dst(node_ip(5)))),
        Raw("hosts-file-name", resolve(src(MY_NAME), dst(node_name(6)))),
        Raw("hosts-file-unlisted-peer", resolve(dst(node_ip6(2)))),
    ]
