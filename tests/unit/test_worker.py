"""An adapter's thread, with a job that hangs until the test lets it go."""

import threading

import pytest
import trio
import trio.testing

from acmd.host.interfaces import DeviceError
from acmd.host.machine import ADAPTER_PATIENCE_S as PATIENCE_S
from acmd.host.os.threads import Worker


async def test_a_hung_job_fails_its_caller_in_time_and_what_it_makes_later_is_undone(mock_clock):
    worker = Worker("adapter", PATIENCE_S)
    started = threading.Event()
    release = threading.Event()
    done = []

    def hang():
        started.set()
        release.wait()
        return "made late"

    async def call(work):
        with pytest.raises(DeviceError, match="has not answered for 10 s"):
            await worker.run(work, done.append)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(call, hang)
        await trio.to_thread.run_sync(started.wait)
        nursery.start_soon(call, lambda: done.append("never wanted"))
        await trio.testing.wait_all_tasks_blocked()
        mock_clock.jump(PATIENCE_S)
    worker.submit(lambda: done.append("closed"))
    release.set()
    assert await worker.run(lambda: done) == ["made late", "closed"]


async def test_an_error_reaches_the_caller_or_the_log_and_later_jobs_still_run(caplog):
    worker = Worker("adapter", PATIENCE_S)
    worker.submit(lambda: 1 / 0)
    with pytest.raises(KeyError):
        await worker.run(lambda: {}["missing"])
    assert await worker.run(lambda: 7) == 7
    assert "ZeroDivisionError" in caplog.text
