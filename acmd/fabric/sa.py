"""One port's client of the Subnet Administrator (SA).

Every request ends in bounded time. A probe is a Get of the SA's ClassPortInfo, which every SA answers, and which also
says whether QoS is on. The SA is in one of these states, and only `_become` changes it:

    UNKNOWN   The port has just started. Requests wait for the first probe, which also finds a transport that works.
    UP        A probe was answered.
    SILENT    A path query or a probe ran out of time, and meanwhile the SA answered no other, or only said BUSY.
              Requests fail at once, and a probe goes out every few seconds until one is answered.

Only path queries and probes say anything about the SA's state or its queue, since some SAs silently drop other kinds
of request. For the same reason each kind has a window of its own, so that one that is dropped delays no other.
"""

from __future__ import annotations

import logging
import math
import random
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from enum import Enum
from itertools import cycle, repeat

import trio

from acmd.base.tasks import Signal
from acmd.fabric.pace import LARGEST_WINDOW, Pace, SubnetSize
from acmd.fabric.transactions import Reply, Transactions, Turn, Window
from acmd.host.interfaces import Channel, Remote
from acmd.host.os.askers import DAEMON, Process
from acmd.host.os.logs import NOTICE
from acmd.lookup.context import PortContext
from acmd.lookup.errors import no_answer
from acmd.wire.ib import GSI_QPN, NO_GID, Gid
from acmd.wire.path import MASK_BITS
from acmd.wire.sa import BUSY, PROBE, REDIRECT, Attribute, ClassPortInfo, Method, SaMad
from acmd.wire.sa_records import changed_port
from acmd.wire.text import Trouble

log = logging.getLogger(__name__)

_WELL_KNOWN_GUID = bytes.fromhex("0200000000000002")
# After BUSY a request pauses for about half as long as the SA has been unhelpful, which is exponential back-off.
_SHORTEST_BUSY_S = 0.005
_BUSY_AFTER_IDLING_S = 0.2
_MOST_REDIRECTS = 2
_TABLE_TRIES = 3
_SILENT_PROBE_GAP_S = 3.0, 6.0
# After a failover all ports look for the SA in the order of their LIDs, at this rate and within this time.
_PROBES_PER_S = 2000
_LONGEST_STAGGER_S = 5.0
# A daemon that wakes this late was stopped or starved, and the reply may be lying unread.
_STALL_S = 1.0
# An SA that says nothing for this long fails the routes of a node with no daemon, which gives it 2 s.
_OUTDATED_AFTER_S = 3.0
# `acmctl check` gives up on the SA a little later than this, and `status` must then agree with it.
_REPORTED_SILENCE_S = 1.4
_IGNORED_REMEDY = "with NVIDIA's SM, check sa_enhanced_trust_model"


def _shows_state(request: SaMad) -> bool:
    """Every SA answers a probe, and a path query like the kernel's. One that demands an SL is not like that."""
    is_plain_query = request.attribute == Attribute.PATH_RECORD and not request.mask & MASK_BITS["sl"]
    return request.method == Method.GET and (is_plain_query or request.attribute == Attribute.CLASS_PORT_INFO)


class SaState(Enum):
    UNKNOWN = "unknown"
    UP = "up"
    SILENT = "silent"


class SaClient:
    """Owns the port's window and transactions, and knows whether the SA is there and has QoS on.

    `channels` are those that may carry single requests, by name, best first. Only `umad` can carry tables.
    """

    def __init__(
        self, context: PortContext, channels: dict[str, Channel], umad: Channel | None, size: SubnetSize
    ) -> None:
        port = context.info
        options = context.options
        gid = port.gids[0][:8] + _WELL_KNOWN_GUID if port.grh_required else NO_GID
        self._sm = Remote(port.sm_lid, GSI_QPN, port.sm_sl, gid)
        self._target = self._sm  # A redirect changes it.
        self._context = context
        self._counters = context.counters.sa
        self._transactions = Transactions(port.sm_lid, self._on_report)
        self._waiting_since: dict[object, float] = {}  # for each path query and probe, oldest first
        self._busy_at = -math.inf
        self._wanted = trio.Event()
        self._state_changed = Signal()
        self.channels = channels
        self.umad = umad
        self.transport = next(iter(channels))
        # A depth of 1 is ibacm's default, which its generator writes into every file, and no operator's choice.
        self.pace = Pace(size, LARGEST_WINDOW if options.sa_depth == 1 else options.sa_depth)
        self._windows: defaultdict[int, Window] = defaultdict(lambda: Window(self.pace))  # by attribute
        self.window = self._windows[Attribute.PATH_RECORD]
        self.state = SaState.UNKNOWN
        self.qos = False
        self.probed_at = -math.inf
        self.receive = self._transactions.receive
        self.on_port_change: Callable[[Gid], None] = lambda gid: None
        self.on_qos_change: Callable[[], None] = lambda: None
        self.on_silence: Callable[[], None] = lambda: None  # It is called before each probe of a silent SA.

    # ---- Whether the SA answers ----

    @property
    def is_silent(self) -> bool:
        return self.state is SaState.SILENT

    @property
    def silence(self) -> Trouble:
        if trio.current_time() - self._busy_at < 2 * _SILENT_PROBE_GAP_S[1]:
            return self._overload
        return Trouble(f"no reply from the SA at LID {self._sm.lid}", "check the subnet manager with sminfo")

    @property
    def _overload(self) -> Trouble:
        return Trouble(f"the SA at LID {self._sm.lid} is busy or losing requests", "check the subnet manager's load")

    @property
    def _unheard_since(self) -> float:
        """Since when a request has been waiting without any reply from the SA. It is infinite if none waits."""
        return max(next(iter(self._waiting_since.values()), math.inf), self.pace.heard_at)

    @property
    def trouble(self) -> Trouble | None:
        is_late = trio.current_time() - self._unheard_since > _REPORTED_SILENCE_S
        return self.silence if self.is_silent or is_late else None

    def refuse_kernel_at(self, now: float) -> float:
        """When the kernel's requests stop waiting for the SA and are refused, unless it is heard before then."""
        if self.is_silent:
            return -math.inf
        since = min(now, self._unheard_since)
        return since + self.pace.kernel_hold_s(since)

    def serve_stale_at(self, now: float) -> float:
        """When an outdated answer becomes better than none, unless the SA is heard before then."""
        if self.is_silent:
            return -math.inf
        return max(self.refuse_kernel_at(now), min(now, self._unheard_since) + _OUTDATED_AFTER_S)

    async def watch(self) -> None:
        """Find the SA, soon or as soon as a client needs it, and find it again whenever it is lost."""
        port = self._context.info
        with trio.move_on_after((port.lid >> port.lmc) / _PROBES_PER_S % _LONGEST_STAGGER_S):
            await self._wanted.wait()
        await self.probe()
        while True:
            await self._state_changed.wait_for(lambda: self.is_silent)
            self.on_silence()
            next_probe_at = trio.current_time() + random.uniform(*_SILENT_PROBE_GAP_S)
            if not await self.probe():
                await trio.sleep_until(next_probe_at)

    async def known(self) -> None:
        """Wait until the first probe has ended, one way or the other."""
        self._wanted.set()
        await self._state_changed.wait_for(lambda: self.state is not SaState.UNKNOWN)

    async def up(self) -> None:
        await self._state_changed.wait_for(lambda: self.state is SaState.UP)

    async def probe(self, asker: Process = DAEMON) -> bool:
        """Return whether the SA answers. Until it is known to, each transport is tried in turn."""
        channels: Iterable[Channel] = self.channels.values()
        if self.state is SaState.UP:
            channels = repeat(self.channels[self.transport])
        elif self.state is SaState.UNKNOWN:
            channels = cycle(channels)
        else:
            channels = [*channels, self.channels[self.transport]]  # The last one may follow a redirect.
        reply = await self._single(PROBE, asker, channels)
        if reply is None:
            return False
        self.transport = next(name for name, channel in self.channels.items() if channel is reply.channel)
        self.probed_at = trio.current_time()
        qos = bool(reply.mad.status) or ClassPortInfo.decode(reply.mad.data).qos  # An SA that will not say may have it.
        if qos != self.qos:
            self.qos = qos
            self.on_qos_change()
        self._become(SaState.UP)
        return True

    async def answers_over(self, transport: str, timeout_s: float, asker: Process) -> bool:
        """Probe over that transport, and draw no conclusion from the outcome."""
        channels = repeat(self.channels[transport])
        return await self._transact(PROBE, asker, channels, timeout_s / 3, timeout_s) is not None

    def _become(self, state: SaState) -> None:
        old = self.state
        if state is old:
            return
        if state is SaState.SILENT:
            self._context.report(self.silence, logging.WARNING)
        elif old is SaState.SILENT:
            self._context.report(f"the SA answers, over {self.transport}", NOTICE)
        else:
            log.info("%s: the SA answers, over %s", self._context.info.label, self.transport)
        self.state = state
        self._state_changed.notify()

    def _on_report(self, report: SaMad) -> None:
        self._counters.reports += 1
        if gid := changed_port(report):
            self.on_port_change(gid)

    # ---- Requests ----

    async def ask(self, request: SaMad, asker: Process = DAEMON, channel: Channel | None = None) -> SaMad:
        """Return the SA's reply, of any status but BUSY or redirect, or raise SaUnavailable."""
        async with self.turn(Turn(asker.uid), request.attribute):
            return await self.ask_now(request, asker, channel)

    @asynccontextmanager
    async def turn(self, turn: Turn, attribute: int = Attribute.PATH_RECORD) -> AsyncIterator[None]:
        """Hold a place in the window, or raise SaUnavailable if the SA is silent."""
        if self.state is SaState.UNKNOWN:
            await self.known()
        window = self._windows[attribute]
        if not self.window.requests:
            self.pace.was_idle()
        await window.acquire(turn)
        try:
            if self.is_silent:
                raise no_answer(self.silence)
            yield
        finally:
            window.release()

    async def ask_now(self, request: SaMad, asker: Process, channel: Channel | None = None) -> SaMad:
        """As `ask`, for a caller that holds a `turn`."""
        if reply := await self._single(request, asker, repeat(channel or self.channels[self.transport])):
            return reply.mad
        self._counters.timeouts += 1
        if not (self.is_silent or _shows_state(request)):
            raise no_answer(Trouble(f"the SA at LID {self._sm.lid} ignores this kind of request", _IGNORED_REMEDY))
        raise no_answer(self.silence if self.is_silent else self._overload)

    async def ask_table(self, request: SaMad, asker: Process) -> SaMad | None:
        """Return None if the SA refuses or ignores the GetTable, as some do with every one."""
        if self.umad is None or self.state is not SaState.UP:
            return None
        resend_after_s = self.pace.resend_table_after_s(trio.current_time())
        give_up_after_s = self._context.options.sa_timeout_s + 8 * resend_after_s
        reply = await self._transact(request, asker, repeat(self.umad, _TABLE_TRIES), resend_after_s, give_up_after_s)
        return reply.mad if reply and not reply.mad.status else None

    async def _single(self, request: SaMad, asker: Process, channels: Iterable[Channel]) -> Reply | None:
        """Send any request but a table's. A path query or a probe shows the SA's latency, or that it is silent."""
        begun = trio.current_time()
        options = self._context.options
        resend_after_s = self.pace.resend_after_s(begun, options.timeout_s)
        give_up_after_s = max(options.sa_timeout_s, resend_after_s)
        window_in_use = self.pace.window_in_use(self.window.requests, begun)
        token = object()
        if _shows_state(request):
            self._waiting_since[token] = begun
        try:
            reply = await self._transact(request, asker, channels, resend_after_s, give_up_after_s)
        finally:
            self._waiting_since.pop(token, None)
        # An SA may ignore a demand for an SL, but its reply to one has stood in the same queue as any query's.
        if reply and (_shows_state(request) or request.attribute == Attribute.PATH_RECORD):
            self.pace.answered(reply.latency_s, window_in_use, trio.current_time())
        if reply or not _shows_state(request):
            return reply
        self._target = self._sm  # It may have redirected us to an address that no longer answers.
        if self.pace.heard_at <= begun or self.state is SaState.UNKNOWN:
            self._become(SaState.SILENT)
        return None

    async def _transact(
        self, request: SaMad, asker: Process, channels: Iterable[Channel], wait_s: float, give_up_after_s: float
    ) -> Reply | None:
        """Send on each channel in turn, with exponential back-off, until a reply is neither BUSY nor a redirect."""
        begun = trio.current_time()
        deadline = begun + give_up_after_s
        is_table = request.method == Method.GET_TABLE
        redirects = 0
        with self._transactions.open(request) as transaction:
            for channel in channels:
                now = trio.current_time()
                if now >= deadline or redirects > _MOST_REDIRECTS:
                    return None
                self._counters.requests += 1
                self._counters.tables += is_table
                self._counters.resends += bool(transaction.tids)
                self._context.observer.sa_request(asker)
                # The kernel's MAD layer holds at most 16 requests, so a lost one must not be held for long.
                self._transactions.send(transaction, channel, self._target, deadline - now if is_table else 2 * wait_s)
                until = min(deadline, now + wait_s * random.uniform(1, 1.5))
                reply = await transaction.reply_by(until)
                if (late_s := trio.current_time() - until) > _STALL_S:
                    deadline += late_s + wait_s
                if reply is None:
                    if _shows_state(request):
                        self.pace.congested()
                    wait_s = max(wait_s, min(2 * wait_s, self._context.options.timeout_s))
                elif reply.mad.status & BUSY:
                    self._counters.busy += 1
                    self._busy_at = trio.current_time()
                    self.pace.congested()
                    busy_s = _SHORTEST_BUSY_S + self._busy_at - max(begun - _BUSY_AFTER_IDLING_S, self.pace.heard_at)
                    await trio.sleep_until(min(deadline, self._busy_at + busy_s * random.uniform(0.4, 0.7)))
                elif reply.mad.status & REDIRECT:
                    redirects += 1
                    self._redirect(ClassPortInfo.decode(reply.mad.data))
                else:
                    return reply
            # The last try of a table may be long in coming. A probe is repeated by its caller instead.
            reply = await transaction.reply_by(deadline if is_table else min(deadline, trio.current_time() + wait_s))
            return reply if reply and not reply.mad.status & (BUSY | REDIRECT) else None

    def _redirect(self, to: ClassPortInfo) -> None:
        self._counters.redirects += 1
        old = self._target
        self._target = old._replace(lid=to.lid or old.lid, sl=to.sl, qpn=to.qpn or old.qpn, qkey=to.qkey or old.qkey)
