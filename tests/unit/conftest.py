import gc
import itertools
import logging
import math
import random
import socket
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
import trio
from hypothesis import settings

from acmd.ctl.connection import Daemon
from acmd.ctl.main import main
from acmd.host.os import logs
from acmd.host.os.threads import Worker
from acmd.sim.subnet import Subnet
from acmd.wire.control.protocol import ControlError, Refusal, from_json
from tests.unit.rig import Rig

settings.register_profile("seeded", derandomize=True, max_examples=150, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def short_dir():
    """pytest's own temporary paths can be too long for a unix socket."""
    with tempfile.TemporaryDirectory(prefix="acmd-") as folder:
        yield Path(folder)


@pytest.fixture
async def cleanup(request):
    logs.set_level(0)
    # A port draws at random when to fetch its table, and trio shuffles the order in which tasks get to draw.
    random.seed(1)
    trio._core._run._r.seed(request.node.name)
    with ExitStack() as stack:
        yield stack
    logging.getLogger("acmd").setLevel(logging.NOTSET)
    gc.unfreeze()  # or each daemon would stay in memory


@pytest.fixture
async def start(cleanup, short_dir, nursery):
    """Start a daemon, on node 1 of a subnet of 64 unless told otherwise, and let it find the SA and join."""
    numbers = itertools.count()

    async def start(options="", *, subnet=None, host=None, files=None, settle_s=0.5, **resources):
        subnet = subnet or Subnet(64)
        files = {"ibacm_opts.cfg": options, **(files or {})}
        rig = Rig(cleanup, short_dir / str(next(numbers)), subnet, host or subnet.host(1), files, **resources)
        await nursery.start(rig.run)
        await trio.sleep(settle_s)
        return rig

    return start


@pytest.fixture
async def rig(start):
    return await start()


@pytest.fixture
def acmctl(monkeypatch, capsys, autojump_clock):
    """Run acmctl in a thread, and return its exit status and output. The clock moves only while it asks the daemon."""

    async def run_at_once(worker, work):
        return work()

    monkeypatch.setattr(Worker, "run", run_at_once)

    async def acmctl(rig, *argv):
        token = trio.lowlevel.current_trio_token()
        one_at_a_time = trio.Lock()

        async def ask(command):
            async with one_at_a_time:
                autojump_clock.autojump_threshold = 0
                lines = await rig.control(command=command.name, **vars(command))
                autojump_clock.autojump_threshold = math.inf
                return lines

        def call(daemon, command, on_item=None, **others):
            result_type, item_type = command.reply_types()
            *lines, last = trio.from_thread.run(ask, command, trio_token=token)
            for line in lines:
                if "item" in line:
                    on_item(from_json(item_type, line["item"]))
            if "error" in last:
                raise ControlError(Refusal(last["kind"]), last["error"])
            return from_json(result_type, last["result"])

        monkeypatch.setattr(Daemon, "call", call)
        autojump_clock.autojump_threshold = math.inf
        try:
            code = await trio.to_thread.run_sync(main, list(argv))
        except SystemExit as usage:
            code = usage.code
        autojump_clock.autojump_threshold = 0
        return code, "".join(capsys.readouterr())

    return acmctl


@pytest.fixture
def hosts(monkeypatch):
    """The system's resolver, as a dictionary from a name to its addresses."""
    known = {}

    def getaddrinfo(name, *more, **options):
        return [(socket.AF_INET, socket.SOCK_DGRAM, 0, "", (address, 0)) for address in known.get(name, ())]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return known
