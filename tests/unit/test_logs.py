import logging
import os
import re
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from acmd.host.os import logs
from acmd.host.os.logs import MOST_WAITING
from acmd.lookup.context import Observer, PortContext

log = logging.getLogger("acmd.test")


@pytest.fixture
def log_file(tmp_path, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    logs.configure(str(tmp_path / "log"), 0, journal=False)
    yield tmp_path / "log"
    logs.flush()
    logging.root.handlers[0].close()
    logging.getLogger("acmd").setLevel(logging.NOTSET)


@pytest.fixture
def fifo(tmp_path):
    """To open it for writing blocks, as on a hung file system, until someone reads."""
    os.mkfifo(tmp_path / "fifo")
    yield tmp_path / "fifo"
    os.close(os.open(tmp_path / "fifo", os.O_RDONLY | os.O_NONBLOCK))


def written(file):
    logs.flush()
    return file.read_text()


def log_fault(error):
    try:
        raise error
    except Exception:
        log.exception("a fault")


def test_text_cannot_forge_a_line(log_file):
    del logging.root.handlers[1:]  # pytest's own, since its workers cannot report a surrogate
    log.warning("peer %s", "x\n2030-01-01T00:00:00.000: error: forged\x1b[2J\udc80")
    assert written(log_file).endswith("peer x\\n2030-01-01T00:00:00.000: error: forged\\x1b[2J\\udc80\n")
    assert written(log_file).count("\n") == 1


def test_flood_of_one_message_hides_no_other(log_file):
    for number in range(10_000):
        log.warning("client %d", number)
    log.warning("port down")
    lines = written(log_file).splitlines()
    assert len(lines) < 30 and lines[-1].endswith("port down")


def test_flood_of_one_port_event_hides_no_other(log_file):
    port = PortContext(SimpleNamespace(label="sim0 port 1"), None, None, None, Observer(), None)
    for number in range(100):
        port.report(f"path {number} has changed", logs.NOTICE)
    port.report("the SA answers", logs.NOTICE)
    lines = written(log_file).splitlines()
    assert len(lines) < 30 and lines[-1].endswith("the SA answers")


def test_fault_is_logged_with_its_trace_whose_text_cannot_forge_a_line(log_file):
    log_fault(ValueError("x\n2030-01-01T00:00:00.000: error: forged\x1b[2J\r"))
    first, *trace = (line.partition(": error: ")[2] for line in written(log_file).splitlines())
    assert first == "a fault"
    assert all(line.startswith("| ") for line in trace)
    assert "in log_fault" in trace[1]
    assert trace[-2:] == ["| ValueError: x", "| 2030-01-01T00:00:00.000: error: forged\\x1b[2J\\r"]


def test_flood_of_one_fault_is_bounded_and_hides_no_other(log_file):
    for _ in range(1000):
        log_fault(ValueError("line\n" * 1000))
    log_fault(KeyError("another"))
    assert written(log_file).count("a fault") == 21
    assert written(log_file).count("\n") < 21 * 102
    assert written(log_file).endswith("KeyError: 'another'\n")


def test_mistake_in_a_log_call_is_logged_and_not_raised(log_file):
    logging.root.handlers[0].handle(logging.makeLogRecord({"msg": "LID %d", "args": ("text",), "levelno": 30}))
    assert "cannot format 'LID %d'" in written(log_file)


def test_journal_gets_priorities(log_file, capfd):
    logs.configure(None, 1, journal=True)
    log.info("detail")
    log.warning("fault")
    logs.flush()
    assert capfd.readouterr().err == "<6>detail\n<4>fault\n"


def test_full_disk_costs_only_the_lines(log_file, capfd):
    before = logs.lost_lines()
    logs.configure("/dev/full", 0, journal=False)
    log.warning("lost")
    logs.configure(str(log_file), 0, journal=False)
    log.warning("kept")
    assert "kept" in written(log_file) and "Traceback" not in capfd.readouterr().err
    assert logs.lost_lines() == before + 1


def test_console_gets_each_line_once_if_the_file_cannot_be_opened(log_file, capfd):
    logs.configure(str(log_file / "below"), 1, journal=False)
    log.info("detail")
    log.warning("fault")
    logs.flush()
    texts = sorted(line.split(": ", 2)[2] for line in capfd.readouterr().err.splitlines())
    assert texts == [f"cannot open the log {log_file}/below: Not a directory", "detail", "fault"]


def test_lines_keep_their_order_when_the_log_is_reopened(log_file):
    for number in range(500):
        if number % 100 == 0:
            logs.configure(str(log_file), 2, journal=False)
        log.debug("%d", number)
    assert [int(line.split()[-1]) for line in written(log_file).splitlines()] == list(range(500))


def test_hung_log_delays_no_caller_and_its_losses_are_counted_and_told(log_file, fifo):
    before = logs.lost_lines()
    logs.configure(str(fifo), 2, journal=False)
    for number in range(MOST_WAITING + 500):
        log.debug("line %d", number)
    assert logs.lost_lines() == before + 500
    with fifo.open() as reader:
        lines = [reader.readline() for _ in range(MOST_WAITING + 1)]
    assert lines[-2].endswith(f"line {MOST_WAITING - 1}\n")
    assert "500 lines were lost" in lines[-1]


def test_log_can_be_moved_off_a_hung_file(log_file, fifo):
    logs.configure(str(fifo), 0, journal=False)
    logs.configure(str(log_file), 0, journal=False)
    log.warning("kept")
    assert "kept" in written(log_file)


def test_reopening_a_hung_file_again_and_again_leaves_few_threads(log_file, fifo):
    for _ in range(100):
        logs.configure(str(fifo), 0, journal=False)
    writers = [thread for thread in threading.enumerate() if thread.name == "log"]
    assert len(writers) <= logs.MOST_WRITERS
    reader = os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)
    logs.flush()
    os.close(reader)


PROGRAM = """
import logging
from acmd.host.os import logs
logs.configure("stdout", 2, journal=False)
for number in range(4000):
    logging.getLogger("acmd").debug("line %d, of more than a pipe holds", number)
"""


def test_exit_writes_what_is_waiting():
    output = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=60).stdout
    assert re.findall(r"line (\d+)", output) == [str(number) for number in range(4000)]


def test_exit_does_not_wait_for_a_pipe_that_nobody_reads():
    with subprocess.Popen([sys.executable, "-c", PROGRAM], stdout=subprocess.PIPE) as program:
        assert program.wait(60) == 0
