import gc
import itertools
import logging
import random
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
import trio
from hypothesis import settings

from acmd.host.os import logs
from acmd.sim.subnet import Subnet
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
