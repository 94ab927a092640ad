"""One port's client of the Subnet Administrator.

Every request ends in bounded time. While the SA is silent, requests fail at once and only probes go out.
"""

from __future__ import annotations

import logging
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

import trio

from acmd.config.options import Options
from acmd.fabric.transactions import Reply, Transactions
from acmd.fabric.window import Window
from acmd.host.interfaces import Channel, PortInfo, Remote
from acmd.host.logs import NOTICE
from acmd.wire.ib import GSI_QPN, NO_GID, Gid
from acmd.wire.sa import BUSY, PROBE, REDIRECT, ClassPortInfo, SaMad
from acmd.wire.traps import changed_port

log = logging.getLogger(__name__)

_WELL_KNOWN_GUID = bytes.fromhex("0200000000000002")
_FIRST_BUSY_PAUSE_S, _LONGEST_BUSY_PAUSE_S = 0.05, 0.25  # a request keeps its slot meanwhile
_MOST_REDIRECTS = 4
_PROBE_GAPS_S = (0.25, 0.25, 0.5, 0.5, 0.5)
_SILENT_PROBE_EVERY_S = (3.0, 6.0)
_TABLE_PATIENCE_S = 5.0


class SaUnavailable(Exception):
    """The SA gave no answer, which says nothing about what was asked."""


class SaState(Enum):
    UNKNOWN = "unknown"
    UP = "up"
    SILENT = "silent"


@dataclass(slots=True)
class SaCounters:
    requests: int = 0
    resends: int = 0
    timeouts: int = 0
    busy: int = 0
    redirects: int = 0
    tables: int = 0
    table_failures: int = 0
    rechecks: int = 0
    changes: int = 0
    reports: int = 0


class SaClient:
    """`channels` are those that may carry single requests, by name, best first; `umad` also carries tables."""

    def __init__(
        self, port: PortInfo, options: Options, channels: dict[str, Channel], umad: Channel | None, counters: SaCounters
    ) -> None:
        self._port, self._options, self._channels, self.umad, self.counters = port, options, channels, umad, counters
        gid = port.gids[0][:8] + _WELL_KNOWN_GUID if port.grh_required else NO_GID
        self._sm = self._target = Remote(port.sm_lid, GSI_QPN, port.sm_sl, gid)
        self._transactions = Transactions(self._report)
        self._heard_at = -math.inf
        self._wanted, self._known, self._up, self._fell_silent = (trio.Event() for _ in range(4))
        self.window = Window(options.sa_depth)
        self.transport = next(iter(channels))
        self.state = SaState.UNKNOWN
        self.qos = False
        self.probed_at = -math.inf
        self.on_port_change: Callable[[Gid], None] = lambda gid: None
        self.on_qos_change: Callable[[], None] = lambda: None

    async def receive(self, channel: Channel) -> None:
        await self._transactions.receive(channel, self._sm.lid)

    async def watch(self, stagger_s: float) -> None:
        """Find the SA, within `stagger_s` unless a client needs it sooner, and find it again whenever it is lost."""
        with trio.move_on_after(random.uniform(0, stagger_s)):
            await self._wanted.wait()
        await self.probe()
        while True:
            await self._fell_silent.wait()
            next_probe_at = trio.current_time() + random.uniform(*_SILENT_PROBE_EVERY_S)
            if not await self.probe():
                await trio.sleep_until(next_probe_at)

    async def known(self) -> None:
        """Wait until the first probe has ended, one way or the other."""
        self._wanted.set()
        await self._known.wait()

    async def up(self) -> None:
        await self._up.wait()

    async def probe(self) -> bool:
        """Ask for the ClassPortInfo by each transport in turn, and keep the one that the SA answers."""
        channels, patience_s = list(self._channels.values()), self._options.sa_patience_s
        gaps = [min(gap, patience_s / 3) for gap in _PROBE_GAPS_S]
        if self.state is SaState.SILENT:
            gaps, patience_s = gaps[: len(channels) - 1], min(patience_s, _SILENT_PROBE_EVERY_S[1])
        sends = [(channels[n % len(channels)], gap) for n, gap in enumerate([*gaps, math.inf])]
        begun = trio.current_time()
        reply = await self._converse(PROBE, lambda: sends, begun + patience_s)
        if reply is None:
            self._target = self._sm  # it may have sent us to an address that no longer answers
            if self._heard_at <= begun or self.state is SaState.UNKNOWN:
                self._become(SaState.SILENT)
            return False
        self.transport = next(name for name, channel in self._channels.items() if channel is reply.channel)
        self.probed_at = trio.current_time()
        if not reply.mad.status and self.qos != ClassPortInfo.decode(reply.mad.data).qos:
            self.qos = not self.qos
            self.on_qos_change()
        self._become(SaState.UP)
        return True

    def _become(self, state: SaState) -> None:
        if state is self.state:
            return
        if state is SaState.SILENT:
            log.warning("%s: %s", self._port.label, self.silence)
            self._target = self._sm
            self._fell_silent.set()
            self._up = trio.Event() if self._up.is_set() else self._up
        else:
            level = NOTICE if self.state is SaState.SILENT else logging.INFO
            log.log(level, "%s: the SA answers, over %s", self._port.label, self.transport)
            self._up.set()
            self._fell_silent = trio.Event() if self._fell_silent.is_set() else self._fell_silent
        self.state = state
        self._known.set()

    @property
    def silence(self) -> str:
        return f"no reply from the SA at LID {self._sm.lid}; check the subnet manager with sminfo"

    async def ask(self, request: SaMad, channel: Channel | None = None) -> SaMad:
        """The SA's reply, of any status but BUSY or redirect."""
        if self.state is SaState.UNKNOWN:
            await self.known()
        patience_s = self._options.sa_patience_s

        def sends() -> list[tuple[Channel, float]]:
            waits = self.window.resend_after_s(self._options.timeout_s, self._options.retries)
            return [(channel or self._channels[self.transport], wait_s) for wait_s in [*waits, math.inf]]

        with trio.move_on_after(patience_s) as queued:
            async with self.window.slots:
                queued.deadline = math.inf
                if self.state is SaState.SILENT:
                    raise SaUnavailable(self.silence)
                begun = trio.current_time()
                if reply := await self._converse(request, sends, begun + patience_s):
                    return reply.mad
                self.counters.timeouts += 1
                if self._heard_at <= begun:
                    self._become(SaState.SILENT)
                    raise SaUnavailable(self.silence)
        raise SaUnavailable(f"the SA at LID {self._sm.lid} is busy or losing requests; check the subnet manager's load")

    async def ask_table(self, request: SaMad) -> SaMad | None:
        """One attempt. Some SAs drop such a request, so its failure says nothing about the SA's health."""
        if self.umad is None:
            return None
        self.counters.tables += 1
        self.counters.requests += 1
        deadline = trio.current_time() + _TABLE_PATIENCE_S
        reply = await self._transactions.exchange(request, self._target, [(self.umad, math.inf)], deadline)
        return reply.mad if reply and not reply.mad.status else None

    async def _converse(
        self, request: SaMad, sends: Callable[[], list[tuple[Channel, float]]], deadline: float
    ) -> Reply | None:
        pause_s, redirects = _FIRST_BUSY_PAUSE_S, 0
        while trio.current_time() < deadline and redirects <= _MOST_REDIRECTS:
            self.counters.requests += 1
            on_resend = self._resending if request is not PROBE else self._count_resend
            reply = await self._transactions.exchange(request, self._target, sends(), deadline, on_resend)
            if reply is None:
                break
            self._heard_at = trio.current_time()
            if reply.mad.status & BUSY:
                self.counters.busy += 1
                self.window.congested()
                await trio.sleep_until(min(deadline, self._heard_at + pause_s * random.uniform(0.5, 1.5)))
                pause_s = min(_LONGEST_BUSY_PAUSE_S, 2 * pause_s)
            elif reply.mad.status & REDIRECT:
                redirects += 1
                self._redirect(ClassPortInfo.decode(reply.mad.data))
            else:
                self.window.answered(reply.latency_s)
                return reply
        return None

    def _count_resend(self) -> None:
        self.counters.requests += 1
        self.counters.resends += 1

    def _resending(self) -> None:
        self._count_resend()
        self.window.congested()

    def _redirect(self, to: ClassPortInfo) -> None:
        self.counters.redirects += 1
        old = self._target
        self._target = old._replace(lid=to.lid or old.lid, sl=to.sl, qpn=to.qpn or old.qpn, qkey=to.qkey or old.qkey)

    def _report(self, report: SaMad) -> None:
        self.counters.reports += 1
        if gid := changed_port(report):
            self.on_port_change(gid)
