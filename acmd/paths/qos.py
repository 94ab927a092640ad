"""Whether the SA has a QoS policy, and so whether a path depends on the service that it is for.

A policy can give each service ID, and each pair of ports, an SL, MTU and rate of its own, and the SA does not reveal
its rules. Its ClassPortInfo says only whether QoS is on. That is NVIDIA's default, and mostly there is no policy.

But every level of a policy must set an SL, so under a policy the SA refuses any query that demands another SL than the
level's own. With none it grants the demand. So this port repeats a query that the SA has just answered, and demands
that answer's SL xor 8. (SL xor 1 would not do, since dfsssp grants that under a policy.)

    OFF         QoS is off. One path serves all services.
    UNTESTED    QoS is on, and the test has not been made. Lookups wait for it, and if they cannot, act as under POLICY.
    NO_POLICY   The SA granted the demand. All is exactly as with QoS off.
    POLICY      The SA did anything else, as it also does under lash, dfsssp and nue. Nothing is inferred: each service
                has its own paths and tables, none is shared, and librdmacm, which names no service, asks the kernel.

A policy can be added, and QoS switched on, with no event. So OFF and NO_POLICY last only as long as a path does, and
the next lookup finds out again. POLICY is always safe, and each refusal costs a line in the SM's log, so that verdict
then lasts until the port's next event or a flush.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from functools import partial

import trio

from acmd.fabric.sa import SaClient, SaState
from acmd.fabric.transactions import URGENT, Turn
from acmd.host.os.askers import Process
from acmd.lookup.context import PortContext
from acmd.lookup.errors import ResolveError, SaUnavailable
from acmd.lookup.pending import PendingLookup, PendingLookups
from acmd.lookup.terms import CONFIRMED_FOR_S
from acmd.paths.answers import Answers
from acmd.paths.keys import SA_AGE_S, PathKey
from acmd.wire.ib import NO_GID
from acmd.wire.path import is_routed, sl_of
from acmd.wire.question import Step
from acmd.wire.sa import demanding_sl

_LIFE_S = SA_AGE_S - CONFIRMED_FOR_S  # A reply that rests on a verdict may be repeated for the rest of the time.
_OTHER_SL = 8
_NEXT_TRY_S = 10.0  # after no other port was found for the test


class Verdict(Enum):
    OFF = "off"
    UNTESTED = "untested"
    NO_POLICY = "no policy"
    POLICY = "policy"


class QosPolicy:
    """Owns one active port's verdict. `on_policy` is called when paths that served all services may no longer."""

    def __init__(self, context: PortContext, sa: SaClient, answers: Answers, on_policy: Callable[[], None]) -> None:
        self._context = context
        self._sa = sa
        self._answers = answers
        self._on_policy = on_policy
        self._tests: PendingLookups[None, None] = PendingLookups(context.lifetime, Step.PATH, context.counters.lookups)
        self.forget()

    def forget(self) -> None:
        self._forgotten_at = trio.current_time()
        self._result = Verdict.UNTESTED
        self._result_until = -math.inf

    @property
    def verdict(self) -> Verdict:
        """The latest verdict, however old."""
        return self._result if self._sa.qos else Verdict.OFF

    @property
    def service_matters(self) -> bool:
        return self._sa.qos and self._result is not Verdict.NO_POLICY

    def is_current(self, now: float) -> bool:
        if self._sa.qos:
            return now < self._result_until
        return self._forgotten_at <= self._sa.probed_at and now < self._sa.probed_at + _LIFE_S

    def find_out(self, asker: Process, key: PathKey | None = None) -> PendingLookup[None]:
        """Renew the verdict, unless it is current. `key` is a path that a client wants, so its query is not wasted."""
        return self._tests.join(None, partial(self._find_out, asker, key))

    @property
    def _is_due(self) -> bool:
        return self._sa.state is SaState.UP and not self.is_current(trio.current_time())

    async def _find_out(self, asker: Process, key: PathKey | None) -> None:
        await self._sa.known()
        if self._is_due and not self._sa.qos:
            await self._sa.probe(asker)
        if self._is_due and self._sa.qos:
            with suppress(SaUnavailable):
                async with self._sa.turn(Turn(URGENT)):
                    await self._test(asker, key)

    async def _test(self, asker: Process, wanted: PathKey | None) -> None:
        """The test needs a path to another port of this subnet. If the client's is none, that to the SM may be."""
        port = self._context.info
        begun = trio.current_time()
        for key in filter(None, (wanted, PathKey(port.gids[0], port.lid, 0, NO_GID, port.sm_lid))):
            if port.gid_with_guid(key.dgid) or port.owns_lid(key.dlid):
                continue
            answer = await self._answer(key, asker, is_wanted=key is wanted)
            if not answer or is_routed(answer):
                continue
            is_granted = await self._demand_another_sl(key, answer, asker)
            if is_granted:
                return self._conclude(Verdict.NO_POLICY, begun, _LIFE_S)
            if await self._answer(key, asker):  # Otherwise the peer has just left, and the refusal says nothing.
                return self._conclude(Verdict.POLICY, begun, _LIFE_S if is_granted is None else math.inf)
        return self._conclude(Verdict.UNTESTED, trio.current_time(), _NEXT_TRY_S)

    async def _answer(self, key: PathKey, asker: Process, *, is_wanted: bool = False) -> bytes | None:
        """None means that this peer will not do for the test. An unavailable SA ends the test, and raises."""
        try:
            path = await (self._answers.refresh if is_wanted else self._answers.ask_now)(key, asker)
        except SaUnavailable:
            raise
        except ResolveError:
            return None
        self._tests.running[None].has_uncounted_query |= is_wanted
        return path

    async def _demand_another_sl(self, key: PathKey, answer: bytes, asker: Process) -> bool | None:
        """Return whether the SA grants it, or None if it does not reply."""
        sl = sl_of(answer) ^ _OTHER_SL
        with suppress(SaUnavailable):
            reply = await self._sa.ask_now(demanding_sl(key.query, answer, sl), asker)
            return not reply.status and sl_of(reply.data) == sl
        return None

    def _conclude(self, result: Verdict, begun: float, life_s: float) -> None:
        if begun < self._forgotten_at:  # A flush has overtaken the test.
            return
        if self._result is Verdict.NO_POLICY and result is not Verdict.NO_POLICY:
            self._on_policy()
        self._result = result
        self._result_until = begun + life_s
        if result is Verdict.POLICY:
            self._context.report("the SA has a QoS policy, so each service has paths of its own")
