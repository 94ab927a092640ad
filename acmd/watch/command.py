"""`acmd --watch`: counts the kernel's path queries, and reports how many of them acmd would have spared the SA.

It replies to nothing, opens no adapter, and takes no lock or socket, so it can run beside ibacm or with no daemon.
"""

from __future__ import annotations

import errno
import json
import signal
import time
from contextlib import ExitStack, suppress
from typing import NamedTuple

from acmd.fabric.pace import SubnetSize
from acmd.host.os.netlink_tap import Tap, open_tap
from acmd.host.os.process import CannotStart
from acmd.paths.burst import PATHS_PER_QUERY
from acmd.paths.keys import SA_AGE_S
from acmd.watch.estimate import Estimate
from acmd.wire import kernel
from acmd.wire.format import Malformed
from acmd.wire.netlink import message_at
from acmd.wire.question import local_port_text
from acmd.wire.text import printable

_POLL_S = 0.1  # the tap's queue cannot be waited on, and holds far more than the kernel asks in this time
_SEQUENCES = 1 << 32
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

RULE = (
    f"A repeat is a path that the SA would have given within the last {SA_AGE_S / 60:g} minutes.",
    f"A table answers the rest, once a burst has cost the SA a query for about every {PATHS_PER_QUERY}nd port.",
    f"Without --ports the subnet is taken to have {SubnetSize().ports:,}. On a smaller one a table comes sooner.",
    "This takes the SA to be quick and to have no QoS policy, and peers to answer echoes.",
)
UNSEEN = (
    "Lookups that librdmacm sends to ibacm's socket, and queries that programs send to the SA themselves.",
    "Queries that ibacm already spares: the counts are set against having no daemon.",
    "Other nodes, whose shared tables spare more; a busy SA and port events, under which acmd spares less.",
    "Any query at all, from inside a container that has a network of its own.",
)


class PortReport(NamedTuple):
    port: str
    queries: int
    spared: int
    repeats: int
    by_tables: int


class Watch:
    """All that has been heard since the start."""

    def __init__(self, ports: int | None = None) -> None:
        size = SubnetSize()
        if ports:
            size.note_count(ports)
        self._estimate = Estimate(size)
        self._sequence: int | None = None  # of the latest query that was counted
        self.missed = 0

    def hear(self, sent_at: float, datagram: bytes) -> None:
        """Anything but a path query is passed over. ibacm's replies, for one, come to the same group."""
        with suppress(Malformed):
            wanted = kernel.decode_kernel_request(datagram)
            if isinstance(wanted, kernel.PathWanted):
                self._estimate.add(wanted.question, sent_at)
                self._note_sequence(message_at(datagram).sequence)

    def _note_sequence(self, sequence: int) -> None:
        """The kernel numbers its queries, so a gap shows how many the full queue dropped."""
        step = 1 if self._sequence is None else (sequence - self._sequence) % _SEQUENCES
        if step < _SEQUENCES // 2:
            self.missed += step - 1
            self._sequence = sequence
        else:  # it was overtaken by a query from another CPU, and has been counted as missed
            self.missed = max(0, self.missed - 1)

    def ports(self) -> list[PortReport]:
        return [
            PortReport(
                port=local_port_text(device, number),
                queries=counts["queries"],
                spared=counts["repeats"] + counts["by_tables"],
                repeats=counts["repeats"],
                by_tables=counts["by_tables"],
            )
            for (device, number), counts in sorted(self._estimate.by_port.items())
        ]


def json_report(watch: Watch, seconds: float, *, final: bool) -> str:
    ports = [port._asdict() for port in watch.ports()]
    report = {"seconds": round(seconds, 1), "final": final, "ports": ports, "missed": watch.missed}
    return json.dumps(report | {"rule": RULE, "unseen": UNSEEN})


def text_report(watch: Watch, seconds: float, *, final: bool) -> str:
    lines = [f"After {seconds:.0f} s:"]
    for port in watch.ports():
        lines.append(
            f"  {printable(port.port)}: {port.queries} path queries, of which acmd would have spared {port.spared} "
            f"({port.spared * 100 // port.queries}%): {port.repeats} as repeats, {port.by_tables} by tables"
        )
    if not watch.ports():
        lines.append("  no path queries")
    if watch.missed:
        lines.append(f"  {watch.missed} more came while the watch was not reading, and are not counted")
    if final:
        lines += ["What is spared is an estimate:", *(f"  {sentence}" for sentence in RULE)]
        lines += ["The watch cannot see:", *(f"  {sentence}" for sentence in UNSEEN)]
    return "\n".join(lines)


def _why_not(error: OSError) -> str:
    if error.errno == errno.EPROTONOSUPPORT:
        return "the kernel has no RDMA; load the ib_core module"
    if error.errno == errno.EPERM:
        return f"{error.strerror}; run it as root, outside any container"
    return f"{error.strerror}; it needs Linux 5.8 or later, with eBPF"


def run_watch(interval_s: float, ports: int | None, *, as_json: bool) -> None:
    """Report at the start, at each interval, and when a signal ends the watch."""
    with ExitStack() as stack:
        try:
            tap = stack.enter_context(open_tap(kernel.NETLINK_RDMA, kernel.GROUP_MASK))
        except OSError as error:
            raise CannotStart(f"cannot watch the kernel's path queries: {_why_not(error)}") from None
        _report_until_stopped(tap, Watch(ports), interval_s, as_json=as_json)


def _report_until_stopped(tap: Tap, watch: Watch, interval_s: float, *, as_json: bool) -> None:
    stopped = False

    def stop(number: int, frame: object) -> None:
        nonlocal stopped
        stopped = True
        signal.signal(number, signal.SIG_DFL)  # a second one ends a watch whose output is blocked

    for number in _STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as SIGHUP is under nohup
            signal.signal(number, stop)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)

    report = json_report if as_json else text_report
    began_at = time.monotonic()
    report_at = began_at + interval_s
    greeting = f"Watching the kernel's path queries, with a report every {interval_s:g} s. Ctrl-C ends the watch."
    print(report(watch, 0, final=False) if as_json else greeting, flush=True)
    final = False
    while not final:
        time.sleep(_POLL_S)
        final = stopped
        for sent_at, datagram in tap.take():
            watch.hear(sent_at, datagram)
        now = time.monotonic()
        if final or now >= report_at:
            print(report(watch, now - began_at, final=final), flush=True)
            report_at = now + interval_s
