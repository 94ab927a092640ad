"""One port's client of the Subnet Administrator.

Every request ends in bounded time. While the SA is silent, requests fail at once and only probes go out.
"""

from __future__ import annotations

import logging
import math
import random
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager
from enum import Enum
from functools import partial

import trio

from acmd.config.options import Options
from acmd.fabric.conversation import Conversations, Errand
from acmd.fabric.pace import Pace
from acmd.fabric.transactions import Reply
from acmd.fabric.window import Window
from acmd.host.interfaces import Channel, PortInfo, Remote
from acmd.host.os.askers import DAEMON, Process
from acmd.host.os.logs import NOTICE
from acmd.lookup.context import Observer
from acmd.lookup.errors import no_answer
from acmd.lookup.size import SubnetSize
from acmd.lookup.timing import LONGEST_TABLE_WAIT_S
from acmd.wire.control.status import SaCounts
from acmd.wire.ib import GSI_QPN, NO_GID, Gid
from acmd.wire.sa import PROBE, ClassPortInfo, SaMad
from acmd.wire.sa_records import changed_port
from acmd.wire.text import Trouble

log = logging.getLogger(__name__)

_WELL_KNOWN_GUID = bytes.fromhex("0200000000000002")
_SEARCH_GAPS_S = (0.25, 0.25, 0.5, 0.5, 0.5)
_SHORTEST_SILENT_PROBE_GAP_S = 3.0
_LONGEST_SILENT_PROBE_GAP_S = 6.0
# After a failover all ports look for the SA: at this rate between them, and within this time.
_PROBES_PER_S = 2000
_LONGEST_STAGGER_S = 5.0


class SaState(Enum):
    UNKNOWN = "unknown"
    UP = "up"
    SILENT = "silent"


class SaClient:
    """It owns the port's window and conversations, and knows whether the SA is there and has QoS on.

    `channels` are those that may carry single requests, by name, best first; `umad` also carries tables.
    """

    def __init__(
        self,
        port: PortInfo,
        options: Options,
        channels: dict[str, Channel],
        umad: Channel | None,
        size: SubnetSize,
        counters: SaCounts,
        observer: Observer,
    ) -> None:
        gid = port.gids[0][:8] + _WELL_KNOWN_GUID if port.grh_required else NO_GID
        self._sm = Remote(port.sm_lid, GSI_QPN, port.sm_sl, gid)
        self._label = port.label
        self._options = options
        self._size = size
        self._observer = observer
        self.channels = channels
        self.umad = umad
        self.counters = counters
        self.transport = next(iter(channels))
        self.window = Window(options.sa_depth)
        self.pace = Pace(size, options.sa_patience_s)
        self._talk = Conversations(self._sm, umad, options, self.pace, self.window, counters, observer, self._report)
        self.state = SaState.UNKNOWN
        self.qos = False
        self.probed_at = -math.inf
        self._wanted = trio.Event()
        self._state_changed = trio.Event()  # replaced each time that it is set
        self.on_port_change: Callable[[Gid], None] = lambda gid: None
        self.on_qos_change: Callable[[], None] = lambda: None
        self.on_silence: Callable[[], None] = lambda: None  # again and again, for as long as it lasts

    @property
    def silence(self) -> Trouble:
        return Trouble(f"no reply from the SA at LID {self._sm.lid}", "check the subnet manager with sminfo")

    @property
    def _overload(self) -> Trouble:
        return Trouble(f"the SA at LID {self._sm.lid} is busy or losing requests", "check the subnet manager's load")

    # ---- Whether the SA is there ----

    async def receive(self, channel: Channel) -> None:
        await self._talk.transactions.receive(channel, self._sm.lid)

    async def watch(self) -> None:
        """Find the SA, soon or as soon as a client needs it, and find it again whenever it is lost."""
        with trio.move_on_after(random.uniform(0, min(_LONGEST_STAGGER_S, self._size.ports / _PROBES_PER_S))):
            await self._wanted.wait()
        await self.probe()
        while True:
            while self.state is not SaState.SILENT:
                await self._state_changed.wait()
            self.on_silence()
            gap_s = random.uniform(_SHORTEST_SILENT_PROBE_GAP_S, _LONGEST_SILENT_PROBE_GAP_S)
            next_probe_at = trio.current_time() + gap_s
            if not await self.probe():
                await trio.sleep_until(next_probe_at)

    async def known(self) -> None:
        """Wait until the first probe has ended, one way or the other."""
        self._wanted.set()
        while self.state is SaState.UNKNOWN:
            await self._state_changed.wait()

    async def up(self) -> None:
        while self.state is not SaState.UP:
            await self._state_changed.wait()

    async def probe(self, asker: Process = DAEMON) -> bool:
        """Ask for the ClassPortInfo, outside the window."""
        begun = trio.current_time()
        if self.state is SaState.UP:
            reply = await self._single(Errand(PROBE, asker, self.pace.patience_s), None)
        else:
            reply = await self._search(asker)
        if reply is None:
            self._talk.target = self._sm  # it may have sent us to an address that no longer answers
            if self.pace.heard_at <= begun or self.state is SaState.UNKNOWN:
                self._become(SaState.SILENT)
            return False
        self.transport = next(name for name, channel in self.channels.items() if channel is reply.channel)
        self.probed_at = trio.current_time()
        if not reply.mad.status and self.qos != ClassPortInfo.decode(reply.mad.data).qos:
            self.qos = not self.qos
            self.on_qos_change()
        self._become(SaState.UP)
        return True

    async def _search(self, asker: Process) -> Reply | None:
        """Try each transport in turn."""
        channels = list(self.channels.values())
        patience_s = self._options.sa_patience_s
        gaps = [min(gap, patience_s / 3) for gap in _SEARCH_GAPS_S]
        if self.state is SaState.SILENT:
            gaps = gaps[: len(channels) - 1]
            patience_s = min(patience_s, _LONGEST_SILENT_PROBE_GAP_S)
        sends = [(channels[n % len(channels)], gap) for n, gap in enumerate([*gaps, math.inf])]
        errand = Errand(PROBE, asker, lambda begun: patience_s)
        return await self._talk.converse(errand, partial(self._talk.search, errand, sends))

    async def answers_over(self, transport: str, timeout_s: float, asker: Process) -> bool:
        """Try that transport twice, and draw no conclusion from it."""
        channel = self.channels[transport]
        errand = Errand(PROBE, asker, lambda begun: timeout_s)
        sends = [(channel, timeout_s / 3), (channel, math.inf)]
        return await self._talk.converse(errand, partial(self._talk.search, errand, sends)) is not None

    def _become(self, state: SaState) -> None:
        if state is self.state:
            return
        text = self.silence if state is SaState.SILENT else f"the SA answers, over {self.transport}"
        if state is SaState.SILENT:
            log.warning("%s: %s", self._label, text)
            self._talk.target = self._sm
        else:
            level = NOTICE if self.state is SaState.SILENT else logging.INFO
            log.log(level, "%s: the SA answers, over %s", self._label, self.transport)
        if SaState.SILENT in (state, self.state):
            self._observer.port_event(self._label, str(text))
        self.state = state
        self._state_changed.set()
        self._state_changed = trio.Event()

    def _report(self, report: SaMad) -> None:
        self.counters.reports += 1
        if gid := changed_port(report):
            self.on_port_change(gid)

    # ---- Requests ----

    async def ask(self, request: SaMad, asker: Process = DAEMON, channel: Channel | None = None) -> SaMad:
        """The SA's reply, of any status but BUSY or redirect."""
        async with self.turn(asker.uid):
            return await self.ask_now(request, asker, channel)

    @asynccontextmanager
    async def turn(self, share: Hashable) -> AsyncIterator[None]:
        """Hold a slot of the window. Those who wait get theirs share by share."""
        if self.state is SaState.UNKNOWN:
            await self.known()
        with trio.move_on_after(LONGEST_TABLE_WAIT_S) as queued:
            await self.window.acquire(share)
        if queued.cancelled_caught:
            raise no_answer(self._overload)
        try:
            yield
        finally:
            self.window.release()

    async def ask_now(self, request: SaMad, asker: Process, channel: Channel | None = None) -> SaMad:
        """As `ask`, within a `turn`."""
        if self.state is SaState.SILENT:
            raise no_answer(self.silence)
        errand = Errand(request, asker, self.pace.patience_s)
        if reply := await self._single(errand, channel):
            return reply.mad
        self.counters.timeouts += 1
        if self.pace.heard_at <= errand.begun:
            self._become(SaState.SILENT)
            raise no_answer(self.silence)
        raise no_answer(self._overload)

    async def _single(self, errand: Errand, channel: Channel | None) -> Reply | None:
        usual = self.channels[self.transport]
        return await self._talk.converse(errand, partial(self._talk.single, errand, channel or usual, usual))

    async def ask_table(self, request: SaMad, asker: Process, on_passed_over: Callable[[], None]) -> SaMad | None:
        """None if the SA refuses or ignores it, as some do with every such request."""
        if self.umad is None or self.state is not SaState.UP:
            return None
        errand = Errand(request, asker, self.pace.patience_s)
        usual = self.channels[self.transport]
        reply = await self._talk.table(errand, self.umad, usual, self._size.ports, on_passed_over)
        if reply is None and self.pace.heard_at <= errand.begun:
            self._become(SaState.SILENT)
        return reply.mad if reply and not reply.mad.status else None

    # ---- For a client that cannot wait, and asks the SA itself when it is refused ----

    def would_answer_by(self, deadline: float) -> bool:
        now = trio.current_time()
        return now + 1.5 * self.pace.expected_s(now) < deadline

    def is_in_doubt_since(self, moment: float) -> bool:
        """Whether requests are at the SA, of which none has come back since then to show its pace."""
        return bool(self._talk.transactions.open) and self.pace.heard_at < moment

    async def next_reply(self) -> None:
        await self._talk.next_reply.wait()
