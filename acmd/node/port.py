"""One port of an adapter, through all its events. No path from before an event is served after it.

An event may mean a new LID, new partitions or a new SM with another policy, and events can come in any order. So the
port does not try to tell what has changed. Any event calls `restart`, which at once ends the active port with all its
paths, tasks and channels, so that a late reply has nowhere to land. The adapter is then read again:

    starting --(the port is usable)----> active      `active` is set
        |    --(it is down)------------> down        nothing runs until the next event
        |    --(any task fails)--------> failed      `fault` is set, and it starts again after a pause
        ^
        +-- `restart`, from any of these

Drivers do not announce every change. So the adapter is also read again while the SA is silent, and the port restarts if
anything differs. An error in any of the port's tasks, ours included, fails this port alone.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import trio

from acmd.base.tasks import Lifetime
from acmd.config.options import Options
from acmd.fabric.sa import SaClient
from acmd.host.interfaces import Device, DeviceError, Network, PortInfo
from acmd.host.os.logs import NOTICE
from acmd.lookup.context import Counters, Observer, PortContext
from acmd.node.active import ActivePort
from acmd.node.channels import Channels
from acmd.node.memory import PortMemory
from acmd.wire.ib import FULL_MEMBER, RATE_GBPS
from acmd.wire.text import Trouble

log = logging.getLogger(__name__)

RETRY_S = 2.0
_SHORTEST_REREAD_GAP_S = 1.0  # each P_Key that is read is a command to the firmware


def _changes(old: PortInfo, new: PortInfo) -> Iterator[str]:
    """What an operator should know of the difference between two times that a port was active."""
    if old.rate_code != new.rate_code:
        before, after = (RATE_GBPS.get(each.rate_code, "?") for each in (old, new))
        yield f"the link's rate has changed from {before} to {after} Gb/s"
    if lost := [f"{pkey:#06x}" for number, pkey in old.partitions.items() if number not in new.partitions]:
        yield f"no longer in partition {', '.join(lost)}"
    had = old.partitions.values()
    gained = [pkey for pkey in new.partitions.values() if pkey not in had]
    for membership, bit in (("full", FULL_MEMBER), ("limited", 0)):
        if listed := [f"{pkey:#06x}" for pkey in gained if pkey & FULL_MEMBER == bit]:
            yield f"now a {membership} member of partition {', '.join(listed)}"


class Port:
    """Owns the active port, if there is one, and the memory that outlives it.

    `restart` ends the active port at once. The next one starts when the adapter has been read, which may take a while.
    """

    def __init__(
        self,
        nursery: trio.Nursery,
        device: Device,
        info: PortInfo,
        options: Options,
        network: Network,
        counters: Counters,
        observer: Observer,
        on_change: Callable[[], None],
        invalidate: Callable[[], None],
    ) -> None:
        self._nursery = nursery
        self._device = device
        self._options = options
        self._network = network
        self._count_fault = counters.count_fault
        self._observer = observer
        self._on_change = on_change
        self._invalidate = invalidate
        self.info = info
        self.counters = counters.of_port(info.device, info.number)
        self.active: ActivePort | None = None
        self.fault: Trouble | None = None
        self.was_active = False
        self.best_gbps = 0.0  # the highest rate at which it has been active
        self._last_active: PortInfo | None = None
        self.starting_since: float | None = None
        self._memory = PortMemory()
        self._lifetime = Lifetime(nursery, self._fail)
        self._read_wanted = trio.Event()
        self._sm_lid = 0  # of the SM that was last reported; 0 while the port is not active
        self._sa_lost_at: float | None = None  # the first event or silence since the SA last answered

    @property
    def trouble(self) -> Trouble | None:
        """Why an InfiniBand port serves nothing."""
        if self.active or not self.info.infiniband:
            return None
        if self.starting_since is not None and not self.fault:
            return Trouble("the adapter has not answered yet", "see dmesg")
        return self.fault or Trouble("the port is not active", "check its cable and the subnet manager with ibstat")

    def restart(self, info: PortInfo | None = None) -> None:
        """Start again from `info`, if the caller has just read it, or else from a new reading."""
        self._note_sa_lost()
        self._begin_anew()
        self.starting_since = trio.current_time()
        self._lifetime.spawn(partial(self._live, self._lifetime, info))
        self._on_change()

    def reconfigure(self, options: Options) -> None:
        self._options = options
        self.restart()
        self._memory.reconfigure()

    def read_again(self) -> None:
        """Look for a change that had no event: mlx4 and mlx5 raise no SM_CHANGE, and the kernel hides GID_CHANGE."""
        self._read_wanted.set()

    def look_for_umad(self) -> None:
        """If the port started without a umad device, restart it once ib_umad has been loaded."""
        if self.active and self.active.sa.umad is None:
            self._lifetime.spawn(self._restart_with_umad)

    async def _restart_with_umad(self) -> None:
        with suppress(DeviceError):
            (await self._device.open_umad(self.info)).close()
            await trio.lowlevel.checkpoint_if_cancelled()
            self.restart()

    def stop(self) -> None:
        """End the active port. The requests that this wakes must no longer find it in the directory."""
        self._begin_anew()
        self._memory.close_queue_pairs()
        self._on_change()

    def _begin_anew(self) -> None:
        self._lifetime.end()
        self._lifetime = Lifetime(self._nursery, self._fail)
        self.active = None
        self.starting_since = None

    async def _read(self) -> PortInfo:
        self._read_wanted = trio.Event()
        ports = await self._device.ports()
        await trio.lowlevel.checkpoint_if_cancelled()
        return ports[self.info.number - 1]

    async def _live(self, lifetime: Lifetime, info: PortInfo | None) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        self._adopt(info or await self._read())
        if self.info.usable:
            await self._activate(lifetime)
        self.fault = None
        self.starting_since = None
        self._report()
        self._on_change()
        while self.info.infiniband:
            await self._read_wanted.wait()
            if (info := await self._read()) != self.info:
                log.info("%s: it has changed without an event", info.label)
                self.restart(info)
            await trio.sleep(_SHORTEST_REREAD_GAP_S)

    def _adopt(self, info: PortInfo) -> None:
        # Peers confirm our addresses at our queue pair, so it is kept when only the SM has changed. After a change
        # of LID it must be replaced: ibacm takes note of a peer's new LID only together with a new queue pair.
        if info._replace(sm_lid=0, sm_sl=0) != self.info._replace(sm_lid=0, sm_sl=0):
            self._memory.close_queue_pairs()
        # A new subnet prefix changes the peers' GIDs too. Under route_prot acm, learned addresses also hold LIDs.
        if info.gids[:1] != self.info.gids[:1] or self._options.route_prot == "acm":
            self._memory.learned.clear()
        self.info = info

    async def _activate(self, lifetime: Lifetime) -> None:
        info = self.info
        context = PortContext(info, self._options, self.counters, lifetime, self._observer, self._invalidate)
        channels = Channels(self._device, context, self._memory)
        await channels.open_for_sa()
        await trio.lowlevel.checkpoint_if_cancelled()
        self.active = ActivePort(context, self._network, channels, self._memory)
        self.active.sa.on_silence = partial(self._sa_is_silent, self.active.sa)
        self.was_active = True
        self.best_gbps = max(self.best_gbps, RATE_GBPS.get(info.rate_code, 0))

    def _tell(self, text: object) -> None:
        log.log(NOTICE, "%s: %s", self.info.label, text)
        self._observer.port_event(self.info.label, str(text))

    def _report(self) -> None:
        """Put the port's new state in the log and the history. A failover is reported when it has ended."""
        info = self.info
        if self.active:
            self._sm_lid = self._sm_lid or info.sm_lid
            if self._sm_lid == info.sm_lid:
                self._tell(f"active, at LID {info.lid} with the SM at LID {info.sm_lid}")
            for change in _changes(self._last_active or info, info):
                self._tell(change)
            self._last_active = info
            self._lifetime.spawn(partial(self._await_sa, self.active.sa))
        elif self.trouble:
            self._sm_lid = 0
            self._tell(self.trouble)

    def _note_sa_lost(self) -> None:
        if self._sa_lost_at is None:
            self._sa_lost_at = trio.current_time()

    def _sa_is_silent(self, sa: SaClient) -> None:
        self.read_again()
        if self._sa_lost_at is None:
            self._note_sa_lost()
            self._lifetime.spawn(partial(self._await_sa, sa))

    async def _await_sa(self, sa: SaClient) -> None:
        """Wait until the SA answers, and report a failover if it is that of another SM."""
        await sa.up()
        await trio.lowlevel.checkpoint_if_cancelled()
        info = self.info
        if self._sm_lid != info.sm_lid and self._sa_lost_at is not None:
            took_s = trio.current_time() - self._sa_lost_at
            self._tell(
                f"failover from the SM at LID {self._sm_lid} to the SM at LID {info.sm_lid}, "
                f"whose SA answered after {took_s:.1f} s; this port is at LID {info.lid}"
            )
        self._sm_lid = info.sm_lid
        self._sa_lost_at = None

    def _fail(self, error: Exception) -> None:
        """Restart this port alone after a pause, whether the fault is the adapter's or our own."""
        if isinstance(error, DeviceError):
            self.fault = Trouble(str(error))
            log.warning("%s: %s", self.info.label, error)
        else:
            self.fault = Trouble(f"restarting after an internal error ({type(error).__name__})", "see the log")
            self._count_fault()
            log.error("%s: restarting after an internal error", self.info.label, exc_info=error)
        self._observer.port_event(self.info.label, str(self.fault))
        self._sm_lid = 0
        self.stop()
        self._lifetime.spawn(self._retry)

    async def _retry(self) -> None:
        await trio.sleep(RETRY_S)
        await trio.lowlevel.checkpoint_if_cancelled()
        self.restart()
